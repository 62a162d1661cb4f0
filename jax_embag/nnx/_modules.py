"""The layers as NNX modules."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict

from jax_embag._base.types import AnyArray, Array, DTypeLike
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._layers import collection, definitions, specs
from jax_embag._layers.collection import Vocabularies
from jax_embag._layers.initializers import Initializer, Pretrained, standard_normal
from jax_embag._layers.specs import TableSpec
from jax_embag._validation.scalars import as_python_scalar


class _Module(definitions.Layer, nnx.Module):
    def _create(self, embedding_init: Initializer, rngs: nnx.Rngs, **attributes: object) -> None:
        for name, value in attributes.items():
            setattr(self, name, value)
        for name, (initialize, shape, dtype) in self._parameters(embedding_init).items():
            metadata: dict[str, Any] = {"stack": name} if self._stacks() else {}
            setattr(self, name, nnx.Param(initialize(rngs.params(), shape, dtype), **metadata))

    def _table(self, name: str) -> Array:
        variable = getattr(self, name)
        is_quantized = isinstance(variable.get_value(), QuantizedTable)
        table: Array = variable.get_value() if is_quantized else variable[...]
        return table

    def _held_names(self) -> Iterable[str]:
        # After `nnx.update`, a checkpoint's unknown names show up as attributes. `nnx.merge`
        # ignores names and may put another stack under this attribute, so each stack's variable
        # also has its name in its metadata.
        for name, value in vars(self).items():
            metadata = value.get_metadata() if isinstance(value, nnx.Variable) else {}
            yield metadata.get("stack", name)

    @classmethod
    def _from_tables(
        cls, arrays: Mapping[str, AnyArray], *sizes: object, **options: object
    ) -> Self:
        return super()._from_tables(arrays, *sizes, **{"rngs": nnx.Rngs(0), **options})


class EmbeddingBag(definitions.EmbeddingBagLayer, _Module):
    """A table, `embedding`, and `jax_embag.embedding_bag` over it.

    Args:
        num_embeddings: the table's rows.
        features: its width.
        mode: "sum", "mean", "sqrtn" or "max". It and the next options are `embedding_bag`'s.
        dtype: the result's type; Flax's name for `out_dtype`. The table is never converted whole.
        param_dtype: the table's type.
        embedding_init: draws the table, by default from N(0, 1). The padding row starts as zeros.
        rngs: the source of the initializer's key.

    Examples:
        >>> from flax import nnx
        >>> import jax_embag as je
        >>> layer = je.nnx.EmbeddingBag(1000, 16, rngs=nnx.Rngs(0))
        >>> layer(je.pack_bags([[4, 1], [], [999]])).shape
        (3, 16)
    """

    embedding: nnx.Param[Array]

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        out_of_range: str = "error",
        out_dtype: DTypeLike | None = None,
        forward_mode: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = standard_normal,
        rngs: nnx.Rngs,
    ) -> None:
        self._create(**_arguments(locals()))


class Embedding(definitions.EmbeddingLayer, _Module):
    """A table, `embedding`, and `jax_embag.embedding` over it. See `EmbeddingBag`'s arguments.

    Examples:
        >>> import jax_embag as je
        >>> je.nnx.Embedding.from_pretrained([[1.0, 10.0], [2.0, 20.0]])([1]).tolist()
        [[2.0, 20.0]]
    """

    embedding: nnx.Param[Array]

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        out_of_range: str = "error",
        out_dtype: DTypeLike | None = None,
        forward_mode: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = standard_normal,
        rngs: nnx.Rngs,
    ) -> None:
        self._create(**_arguments(locals()))


class MultiEmbedding(definitions.MultiEmbeddingLayer, _Module):
    """Tables `embedding_0`, `embedding_1`, ..., and `jax_embag.multi_embedding` over them.

    Args:
        embedding_sizes: each table's rows.
        embedding_dims: each table's width, or one width for all.
        stacked: stores the tables of each width as one parameter, in the order of their fields, as
            `jax_embag.TableStack(layer.tables)` does. The other options are `EmbeddingBag`'s.

    Examples:
        >>> from flax import nnx
        >>> import jax_embag as je
        >>> je.nnx.MultiEmbedding([12, 50], [2, 8], rngs=nnx.Rngs(0))([[11, 3]]).shape
        (1, 10)
    """

    def __init__(
        self,
        embedding_sizes: Sequence[int],
        embedding_dims: Sequence[int] | int,
        *,
        stacked: bool = False,
        out_of_range: str = "error",
        out_dtype: DTypeLike | None = None,
        forward_mode: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = standard_normal,
        rngs: nnx.Rngs,
    ) -> None:
        embedding_sizes, embedding_dims = specs.field_sizes(embedding_sizes, embedding_dims)
        self._create(**_arguments(locals()))


class EmbeddingBagCollection(definitions.CollectionLayer, _Module):
    """A table `embedding_<name>` for each `TableSpec`, pooled for each of its features.

    If some tables have `VocabularyKeys`, `vocabularies` is a dict of their `Vocabulary`s, by table.
    Those are variables but not `Param`s, and `admit` fills them.

    Args:
        tables: `{name: TableSpec}`.
        stacked: stores the tables as `jax_embag.TableStack` does, which is faster for many tables.
            The other options are `EmbeddingBag`'s, and hold for every table.

    Examples:
        >>> from flax import nnx
        >>> import jax_embag as je
        >>> items = je.TableSpec(1000, 16, feature_names=["seen", "bought"])
        >>> layer = je.nnx.EmbeddingBagCollection({"items": items}, rngs=nnx.Rngs(0))
        >>> layer({"seen": [[4, 1]], "bought": je.pack_bags([[7]])})["seen"].shape
        (1, 16)
    """

    def __init__(
        self,
        tables: Mapping[str, TableSpec],
        *,
        stacked: bool = False,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        out_of_range: str = "error",
        out_dtype: DTypeLike | None = None,
        forward_mode: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = standard_normal,
        rngs: nnx.Rngs,
    ) -> None:
        specs.tables_of_features(tables)
        tables = FrozenDict(tables)  # Static attributes must hash.
        self._create(**_arguments(locals()))
        if vocabularies := collection.empty_vocabularies(tables):
            self.vocabularies = nnx.data({x: nnx.Variable(y) for x, y in vocabularies.items()})
            is_pretrained = isinstance(embedding_init, Pretrained)
            self._new_row_init = nnx.static(standard_normal if is_pretrained else embedding_init)

    def _vocabularies(self) -> Vocabularies:
        return {name: x.get_value() for name, x in getattr(self, "vocabularies", {}).items()}


def _arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`. Scalar arrays become hashable scalars."""
    return {name: as_python_scalar(value) for name, value in local_names.items() if name != "self"}
