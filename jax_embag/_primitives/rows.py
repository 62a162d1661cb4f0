"""Writing rows into a table, in place when it is donated."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_embag import _mesh
from jax_embag._backends import native as native_kernels
from jax_embag._backends.matrix import BagMatrix
from jax_embag._backends.platforms import Platform
from jax_embag._backends.split import Split
from jax_embag._primitives.shortcut import Shortcut
from jax_embag._types import Arrays


def _matrix(table: jax.Array, ids: jax.Array, native: bool) -> BagMatrix:
    return BagMatrix(ids=ids, num_rows=table.shape[0], native=native)


def _scatter(table: jax.Array, ids: jax.Array, rows: jax.Array, *, native: bool) -> Arrays:
    targets = jnp.where(_matrix(table, ids, native).counting(), ids, table.shape[0])
    return [table.at[targets[:, 0]].set(rows, mode="drop") if table.size else table]


def _put(on: Platform, _: Any, table: jax.Array, ids: jax.Array, rows: jax.Array) -> Arrays:
    return [native_kernels.put_rows(on, _matrix(table, ids, True), table, rows)]


def _types(table: Any, *_: Any, **__: Any) -> list[tuple[Any, Any]]:
    return [(table.shape, table.dtype)]


# jax 0.10.2 converts a whole bfloat16 table to float32 and back to scatter into it on the CPU.
_put_rows = Shortcut("put_rows", _scatter, _put, _types)


def put_rows(matrix: BagMatrix, table: jax.Array, rows: jax.Array) -> jax.Array:
    """Sets the row of each bag of one id. Equal ids must bring equal rows.

    The table may have any rank, because XLA copies a donated one that is reshaped around the call.
    """
    ids, rows = _mesh.whole((matrix.ids, rows.astype(table.dtype)))
    rows = rows.reshape(matrix.num_bags, *table.shape[1:])
    if (split := Split.of(table)) is None:
        return _put_rows(table, ids, rows, native=matrix.native)[0]

    def put_own(table: jax.Array, ids: jax.Array, rows: jax.Array) -> Arrays:
        own = ids - _mesh.first_of_shard(split.rows, len(table), ids.dtype)
        return _put_rows(table, jnp.where(ids < 0, -1, own), rows, native=matrix.native)

    rows = _mesh.placed(rows, split.mesh, ((), split.columns)[: rows.ndim])
    result: jax.Array = split.each(put_own, (table, ids, rows), [table.ndim])[0]
    return result
