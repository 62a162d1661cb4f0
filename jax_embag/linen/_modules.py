"""The layers as Linen modules. Their parameters have the same names as in the NNX layers."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict

from jax_embag._base.types import AnyArray, Array, DTypeLike
from jax_embag._formats.quantized import QuantizedTable, row_bytes
from jax_embag._layers import collection, definitions, specs
from jax_embag._layers.collection import Vocabularies
from jax_embag._layers.initializers import Initializer, standard_normal
from jax_embag._layers.specs import TableSpec
from jax_embag._validation.scalars import as_python_scalar, float_type


def _only_the_shape(stored: object, _: Array, shape: specs.Shape, dtype: DTypeLike) -> Array:
    """A cheap initializer for a parameter that exists. A quantized one has its bytes' shape."""
    if isinstance(table := nn.meta.unbox(stored), QuantizedTable):
        if table.features != shape[1]:
            raise ValueError(f"The layer needs a table of shape {shape}, but got {table}.")
        shape = shape[0], row_bytes(shape[1], table.bits)
    return jnp.empty(shape, dtype)


class _Module(definitions.Layer, nn.Module):
    _: dataclasses.KW_ONLY
    out_of_range: str = "error"
    out_dtype: DTypeLike | None = None
    forward_mode: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer = standard_normal

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            vars(self)[name] = as_python_scalar(value)
        self._parameters(self.embedding_init)  # Bad options are refused here, not at `init`.
        super().__post_init__()

    @classmethod
    def _from_tables(cls, arrays: Mapping[str, AnyArray], *sizes: object, **options: Any) -> Self:
        # Build a throwaway module first, so that bad sizes are refused before any table is copied.
        super()._from_tables(arrays, *sizes, **options | {"parent": None})
        # Copy the tables now: the caller may change or donate them before `init` reads them.
        dtype = options.get("param_dtype")
        dtype = None if dtype is None else float_type(dtype, "param_dtype")
        copies = {
            name: jax.tree.map(lambda x: jnp.array(x, dtype, copy=True), table)
            for name, table in arrays.items()
        }
        return super()._from_tables(copies, *sizes, **options)

    def setup(self) -> None:
        self._used_names()  # It refuses restored tables that the layer would not read.
        for name, (initialize, shape, dtype) in self._parameters(self.embedding_init).items():
            # Flax traces the initializer of an existing parameter too, only to check its shape.
            if self.has_variable("params", name):
                initialize = functools.partial(_only_the_shape, self.get_variable("params", name))
            setattr(self, name, self.param(name, initialize, shape, dtype))

    def _table(self, name: str) -> Array:
        table: Array = getattr(self, name)
        return table

    def _held_names(self) -> Iterable[str]:
        return self.variables.get("params", {})


class _RowOptions(_Module):
    _: dataclasses.KW_ONLY
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False


class EmbeddingBag(definitions.EmbeddingBagLayer, _RowOptions):
    """A table, `embedding`, and `jax_embag.embedding_bag` over it.

    It takes the arguments of `jax_embag.nnx.EmbeddingBag`, apart from `rngs`.

    Examples:
        >>> import jax
        >>> import jax_embag as je
        >>> layer, bags = je.linen.EmbeddingBag(1000, 16), je.pack_bags([[4, 1], [], [999]])
        >>> layer.apply(layer.init(jax.random.key(0), bags), bags).shape
        (3, 16)
    """

    num_embeddings: int
    features: int
    mode: str = "mean"
    _: dataclasses.KW_ONLY
    include_last_offset: bool = False

    __call__ = definitions.EmbeddingBagLayer.__call__


class Embedding(definitions.EmbeddingLayer, _RowOptions):
    """A table, `embedding`, and `jax_embag.embedding` over it.

    Examples:
        >>> import jax
        >>> import jax_embag as je
        >>> je.linen.Embedding(1000, 16).init_with_output(jax.random.key(0), [4, 1])[0].shape
        (2, 16)
    """

    num_embeddings: int
    features: int

    __call__ = definitions.EmbeddingLayer.__call__


class MultiEmbedding(definitions.MultiEmbeddingLayer, _Module):
    """Tables `embedding_0`, `embedding_1`, ..., and `jax_embag.multi_embedding` over them.

    With `stacked=True`, the tables are stored as `jax_embag.TableStack(layer.tables)` stores them.
    For the packed matrix, call `layer.apply(variables, method="to_packed")`.

    Examples:
        >>> import jax
        >>> import jax_embag as je
        >>> layer = je.linen.MultiEmbedding([12, 50], [2, 8])
        >>> layer.init_with_output(jax.random.key(0), [[11, 3]])[0].shape
        (1, 10)
    """

    embedding_sizes: Sequence[int]
    embedding_dims: Sequence[int] | int
    stacked: bool = dataclasses.field(default=False, kw_only=True)

    __call__ = definitions.MultiEmbeddingLayer.__call__
    to_packed = definitions.MultiEmbeddingLayer.to_packed

    def __post_init__(self) -> None:
        # As tuples they hash, so the module can be a static argument of jit.
        sizes = specs.field_sizes(self.embedding_sizes, self.embedding_dims)
        self.embedding_sizes, self.embedding_dims = sizes
        super().__post_init__()


class EmbeddingBagCollection(definitions.CollectionLayer, _RowOptions):
    """A table `embedding_<name>` for each `TableSpec`, pooled for each of its features.

    With `stacked=True`, the tables are stored as `jax_embag.TableStack` stores them. To get them
    apart, call `layer.apply(variables, method="to_tables")`.

    The `Vocabulary` of a table with `VocabularyKeys` is a variable of the table's name, in the
    collection "vocabularies". `layer.insert` takes and gives the dict of those.

    Examples:
        >>> import jax
        >>> import jax_embag as je
        >>> layer = je.linen.EmbeddingBagCollection({"items": je.TableSpec(1000, 16)})
        >>> layer.init_with_output(jax.random.key(0), {"items": [[4, 1]]})[0]["items"].shape
        (1, 16)
    """

    tables: Mapping[str, TableSpec]
    stacked: bool = dataclasses.field(default=False, kw_only=True)

    __call__ = definitions.CollectionLayer.__call__
    to_tables = definitions.CollectionLayer.to_tables

    def __post_init__(self) -> None:
        specs.tables_of_features(self.tables)
        self.tables = FrozenDict(self.tables)  # so that the module hashes
        super().__post_init__()

    def setup(self) -> None:
        super().setup()
        for name, arguments in collection.with_vocabulary(self.tables).items():
            self.variable("vocabularies", name, collection.empty_vocabulary, *arguments)

    @nn.nowrap
    def _vocabularies(self) -> Vocabularies:
        names = collection.with_vocabulary(self.tables)
        return {name: self.get_variable("vocabularies", name) for name in names}
