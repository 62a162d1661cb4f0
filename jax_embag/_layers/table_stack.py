"""`TableStack`: many tables in a few arrays, without Flax."""

from collections.abc import Mapping
from typing import Any, Literal, overload

from jax_embag._base.types import Array
from jax_embag._formats.table_input import TableInput
from jax_embag._layers import collection, specs
from jax_embag._layers.collection import Vocabularies
from jax_embag._layers.specs import TableSpec
from jax_embag._layers.stack_layout import Stacks
from jax_embag._ops.feature_lookup import Features, Pooled
from jax_embag._raw.vocabulary import Vocabulary


class TableStack:
    """Stores the tables of each width as one array, so that a step costs no more for many tables.

    It describes the tables and holds no array. It hashes, so it can be a static argument of `jit`.
    The array for width D is named `embedding_stack_D_<digest>`, where the digest stands for the
    names, heights and keys of its tables. They lie in the order of their sorted names, and rows of
    zeros make the array's height a multiple of 128.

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
        specs.tables_of_features(tables)
        self._tables = dict(sorted(tables.items()))
        self._stacks = Stacks(tables)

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

    def vocabularies(self) -> dict[str, Vocabulary]:
        """An empty `Vocabulary` for each table that has `VocabularyKeys`, by the table's name."""
        return collection.empty_vocabularies(self._tables)

    def insert(
        self, vocabularies: Vocabularies, raw: Features
    ) -> tuple[dict[str, Vocabulary], dict[str, Array]]:
        """Gives rows to the batch's new keys. Under `jit`, donate the vocabularies.

        Args:
            vocabularies: what `vocabularies` gave, or an earlier `insert`.
            raw: a `KeyedBags` or a dict of raw ids.

        Returns:
            The new vocabularies, and `{parameter: new rows}` for `optim.reset_rows`. Each vector
            holds the stack's rows that got a new key, and then -1.

        Examples:
            >>> import jax_embag as je
            >>> stack = je.TableStack({"user": je.TableSpec(3, 1, keys=je.VocabularyKeys())})
            >>> raw = je.pack_features({"user": ["ada", "bo", "ada"]}, raw=True)
            >>> vocabularies, new_rows = stack.insert(stack.vocabularies(), raw)
            >>> print(*new_rows.values())
            [ 0  1 -1]
        """
        return collection.insert(self._stacks.places, self._tables, vocabularies, raw)

    @overload
    def lookup(
        self,
        params: Mapping[str, TableInput],
        features: Features,
        *,
        concatenate: Literal[False] = False,
        vocabularies: Vocabularies | None = None,
        **options: Any,
    ) -> dict[str, Array]: ...

    @overload
    def lookup(
        self,
        params: Mapping[str, TableInput],
        features: Features,
        *,
        concatenate: Literal[True],
        vocabularies: Vocabularies | None = None,
        **options: Any,
    ) -> Array: ...

    @overload
    def lookup(
        self,
        params: Mapping[str, TableInput],
        features: Features,
        *,
        concatenate: bool,
        vocabularies: Vocabularies | None = None,
        **options: Any,
    ) -> Pooled: ...

    def lookup(
        self,
        params: Mapping[str, TableInput],
        features: Features,
        *,
        concatenate: bool = False,
        vocabularies: Vocabularies | None = None,
        **options: Any,
    ) -> Pooled:
        """Pools each given feature in its table.

        Args:
            params: what `stack` gave. It may have other entries too.
            features: `{feature: Bags or ids [B, L]}`, or a `KeyedBags`. The ids of a table with
                keys are raw ids, and those of the others may be.
            concatenate: whether to put the features side by side, in sorted order.
            vocabularies: those of the tables that have `VocabularyKeys`. They do not change.
            options: `embedding_bag`'s, from `padding_idx` on. They hold for every table.

        Returns:
            `{feature: [B, D]}`, or with `concatenate` one array of `[B, sum of the widths]`. A
            feature that is not pooled gives `[B, L, D]`, or L · D of those columns.
        """
        if unknown := [name for name in options if name not in specs.LOOKUP_OPTIONS]:
            raise TypeError(
                f"lookup has no options {unknown}, only {list(specs.LOOKUP_OPTIONS)}. A table's "
                "mode is in its TableSpec, and weights are in the bags."
            )
        layout = self._stacks.checked(params), self._stacks.places, self._tables
        return collection.look_up(
            *layout, vocabularies, features, concatenate=concatenate, stacked=True, **options
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableStack) and self._tables == other._tables

    def __hash__(self) -> int:
        return hash(tuple(self._tables.items()))

    def __repr__(self) -> str:
        return f"TableStack({self._tables})"
