"""Where a layer's tables start from: an initializer, existing arrays, or one packed matrix."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base import flax_boxes
from jax_embag._base.promotion import accumulation_dtype, canonical, common_type
from jax_embag._base.types import AnyArray, Array, ArrayInput, DTypeLike, Function, PyTree
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._formats.table_input import TableInput, as_any_table
from jax_embag._layers.specs import Shape, TableSpec, field_shapes, shapes_of, tables_of_features
from jax_embag._layers.stack_layout import stack_rows, wants_huge_pages
from jax_embag._validation.arrays import as_table, as_tables, describe

Initializer = Function


def standard_normal(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    # Drawn in 16 bits, the values would be few and their mean would not be 0.
    return jax.random.normal(key, shape, accumulation_dtype(np.dtype(dtype))).astype(dtype)


class Pretrained:
    """Takes the place of `embedding_init` in a layer that starts from these existing tables."""

    def __init__(self, tables: Mapping[str, AnyArray]) -> None:
        self.tables = tables

    def __repr__(self) -> str:
        return f"pretrained({', '.join(map(describe, self.tables.values()))})"


def pretrained_arguments(
    tables: Mapping[str, AnyArray], options: dict[str, object]
) -> dict[str, object]:
    """Constructor options for a layer that starts from these tables, by default in their type."""
    if "embedding_init" in options:
        raise TypeError("embedding_init was given beside existing tables. Leave it out.")
    if "param_dtype" in options and any(isinstance(x, QuantizedTable) for x in tables.values()):
        raise TypeError("param_dtype was given beside a quantized table. For results, use dtype.")
    dtype = common_type([canonical(table.dtype) for table in tables.values()])
    return {"param_dtype": dtype, **options, "embedding_init": Pretrained(tables)}


class Table(NamedTuple):
    """A table to initialize. Its row `padding` starts as zeros, unless it is pretrained."""

    name: str
    shape: Shape
    padding: int | None


def initializer_of(
    embedding_init: Initializer | Pretrained, tables: Sequence[Table]
) -> Initializer:
    """The initializer of the parameter that holds these tables: a single table, or a stack."""
    if not (callable(embedding_init) or isinstance(embedding_init, Pretrained)):
        raise TypeError(
            f"embedding_init must be a function of (key, shape, dtype), but got "
            f"{type(embedding_init).__name__}. To start from an array, use from_pretrained."
        )

    def copy(given: Pretrained, _: Array, shape: Shape, dtype: DTypeLike) -> PyTree:
        # A copy, so that donating the parameters leaves the caller's arrays alone.
        arrays = [given.tables[table.name] for table in tables]
        if any(isinstance(x, QuantizedTable) for x in arrays):
            return stack_rows(arrays, shape[0])
        if arrays[0].shape == shape and not wants_huge_pages(arrays[0]):
            return jnp.array(arrays[0], dtype, copy=True)
        return stack_rows([x.astype(dtype) if x.dtype != dtype else x for x in arrays], shape[0])

    def draw(initializer: Initializer, key: Array, shape: Shape, dtype: DTypeLike) -> PyTree:
        keys = [key] if len(tables) == 1 else jax.random.split(key, len(tables))
        drawn = [_drawn(initializer, *pair, dtype) for pair in zip(keys, tables, strict=True)]
        arrays = [flax_boxes.unboxed(x) for x in drawn]
        if arrays[0].shape == shape and not wants_huge_pages(arrays[0]):
            return drawn[0]
        return flax_boxes.map_boxed(lambda _: stack_rows(arrays, shape[0]), drawn[0])

    if isinstance(embedding_init, Pretrained):
        return functools.partial(copy, embedding_init)
    return flax_boxes.sharded_initializer(functools.partial(draw, embedding_init))


def _drawn(embedding_init: Initializer, key: Array, table: Table, dtype: DTypeLike) -> PyTree:
    """Draws one table and clears its padding row. A Flax partitioning box around it is kept."""

    def finish(array: Array) -> Array:
        if array.shape != table.shape:
            raise ValueError(
                f"embedding_init gave shape {array.shape} when asked for {table.shape}."
            )
        array = jnp.asarray(array)
        return array if table.padding is None else array.at[table.padding].set(0)

    return flax_boxes.map_boxed(finish, embedding_init(key, table.shape, dtype))


def specs_of_pretrained(
    embeddings: Mapping[str, TableInput], tables: Mapping[str, TableSpec] | None
) -> tuple[dict[str, AnyArray], Mapping[str, TableSpec]]:
    """Checks a collection's existing tables. Returns them and `tables`, or else default specs."""
    if not isinstance(embeddings, Mapping):
        raise TypeError(
            f"embeddings must be a dict of tables, but got {type(embeddings).__name__}."
        )
    arrays = {name: as_any_table(x, f"embeddings[{name!r}]") for name, x in embeddings.items()}
    if tables is None:
        return arrays, {name: TableSpec(x.shape[0], x.shape[1]) for name, x in arrays.items()}
    tables_of_features(tables)
    wanted = shapes_of(tables)
    if (got := {name: x.shape for name, x in arrays.items()}) != wanted:
        raise ValueError(f"embeddings has the shapes {got}, but tables describes {wanted}.")
    return arrays, tables


def pack(tables: Sequence[Array]) -> Array:
    """Puts the tables side by side in one matrix, with zeros below the shorter ones."""
    arrays = as_tables(tables, "tables", as_table)
    height = max(table.shape[0] for table in arrays)
    return jnp.hstack([jnp.pad(table, ((0, height - table.shape[0]), (0, 0))) for table in arrays])


def unpack(
    packed: ArrayInput, embedding_sizes: Sequence[int], embedding_dims: Sequence[int] | int
) -> list[AnyArray]:
    """The inverse of `pack`."""
    matrix = as_table(packed, "packed")
    shapes = field_shapes(embedding_sizes, embedding_dims)
    wanted = max(rows for rows, _ in shapes), sum(width for _, width in shapes)
    if matrix.shape != wanted:
        raise ValueError(
            f"packed has shape {matrix.shape}, but must be {wanted}: the largest of "
            "embedding_sizes, and the sum of embedding_dims."
        )
    tables, column = [], 0
    for rows, width in shapes:
        tables.append(matrix[:rows, column : column + width])
        column += width
    return tables
