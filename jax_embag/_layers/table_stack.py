"""`TableStack`: many tables in a few arrays, without Flax."""

from collections.abc import Mapping
from typing import Any, Literal, overload

from jax_embag._base.types import Array
from jax_embag._formats.table_input import TableInput
from jax_embag._layers import specs
from jax_embag._layers.specs import TableSpec
from jax_embag._layers.stack_layout import Stacks
from jax_embag._ops.feature_lookup import Features, Pooled, look_up_features


class TableStack:
    """Stores the tables of each width as one array, so that a step costs no more for many tables.

    It describes the tables and holds no array. It hashes, so it can be a static argument of `jit`.
    The array for width D is named `embedding_stack_D_<digest>`, where the digest stands for the
    names and heights of its tables. They lie in the order of their sorted names, and rows of zeros
    make the array's height a multiple of 128.

    Args:
        tables: `{name: TableSpec}`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> stack = je.TableStack({"user": je.TableSpec(3, 1), "item": je.TableSpec(2, 1)})
        >>> params = stack.stack({"user": jnp.ones((3, 1)), "item": jnp.array([[10.0], [20.0]])})
        >>> name, first_row = stack.locate("user")
        >>> name, params[name].shape, first_row
        ('embedding_stack_1_b05d7009', (128, 1), 2)
        >>> stack.lookup(params, {"user": [[2]], "item": [[0, 1]]}, concatenate=True).tolist()
        [[30.0, 1.0]]
    """

    def __init__(self, tables: Mapping[str, TableSpec]) -> None:
        self._owners = specs.tables_of_features(tables)
        self._tables = dict(sorted(tables.items()))
        self._stacks = Stacks(specs.shapes_of(tables))

    def stack(self, tables: Mapping[str, TableInput]) -> dict[str, Array]:
        """Copies `{table name: array}` into `{parameter name: array}`.

        The arrays may be any of shape `[V, ...]`, so this converts an optimizer's state too. They
        may also be `QuantizedTable`s, with the same bits in each stack.
        """
        return self._stacks.stack(tables)

    def unstack(self, params: Mapping[str, TableInput]) -> dict[str, Array]:
        """The inverse of `stack`. Entries of `params` that are not stacks are ignored."""
        return self._stacks.unstack(params)

    def locate(self, table: str) -> tuple[str, int]:
        """The name of the parameter that holds this table, and the table's first row in it."""
        if table not in self._tables:
            raise ValueError(f"There is no table {table!r}; the tables are {list(self._tables)}.")
        return self._stacks.places[table][:2]

    @overload
    def lookup(
        self,
        params: Mapping[str, TableInput],
        features: Features,
        *,
        concatenate: Literal[False] = False,
        **options: Any,
    ) -> dict[str, Array]: ...

    @overload
    def lookup(
        self,
        params: Mapping[str, TableInput],
        features: Features,
        *,
        concatenate: Literal[True],
        **options: Any,
    ) -> Array: ...

    @overload
    def lookup(
        self,
        params: Mapping[str, TableInput],
        features: Features,
        *,
        concatenate: bool,
        **options: Any,
    ) -> Pooled: ...

    def lookup(
        self,
        params: Mapping[str, TableInput],
        features: Features,
        *,
        concatenate: bool = False,
        **options: Any,
    ) -> Pooled:
        """Pools each given feature in its table.

        Args:
            params: what `stack` gave. It may have other entries too.
            features: `{feature: Bags or ids [B, L]}`, or a `KeyedBags`.
            concatenate: whether to put the features side by side, in sorted order.
            options: `embedding_bag`'s, from `padding_idx` on. They hold for every table.

        Returns:
            `{feature: [B, D]}`, or with `concatenate` one array of `[B, sum of the widths]`.
        """
        if unknown := [name for name in options if name not in specs.LOOKUP_OPTIONS]:
            raise TypeError(
                f"lookup has no options {unknown}, only {list(specs.LOOKUP_OPTIONS)}. A table's "
                "mode is in its TableSpec, and weights are in the bags."
            )
        places = self._stacks.places
        tables = {x: (places[name], self._tables[name].mode) for x, name in self._owners.items()}
        stacks = self._stacks.checked(params)
        return look_up_features(
            stacks, tables, features, concatenate=concatenate, stacked=True, **options
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableStack) and self._tables == other._tables

    def __hash__(self) -> int:
        return hash(tuple(self._tables.items()))

    def __repr__(self) -> str:
        return f"TableStack({self._tables})"
