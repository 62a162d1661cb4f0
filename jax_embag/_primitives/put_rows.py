"""Writes rows into a table, in place when it is donated."""

import functools

import jax.numpy as jnp

from jax_embag._base.types import Array, Arrays, Function
from jax_embag._ffi.platforms import Call
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._primitives.example_inputs import Sample
from jax_embag._primitives.kernel import Examples, Kernel, Result
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.automatic_axes import AutomaticLayout
from jax_embag._sharding.table_sharding import Role, TableSharding


class _PutRows(Kernel[Array]):
    """`table[ids] = rows`, for the `ids [N, 1]` that lie in the table. One row may serve them all.

    XLA's scatter would do, but on the CPU jax 0.10.2 converts a whole bfloat16 table for it.
    """

    def result_types(self, table: Array, *_: Array) -> list[Result]:
        return [Result.like(table)]

    def reference(self, table: Array, ids: Array, rows: Array) -> Array:
        valid = BagCSR(ids=ids, num_rows=table.shape[0]).valid_mask()
        targets = jnp.where(valid, ids, table.shape[0])
        return table.at[targets[:, 0]].set(rows, mode="drop") if table.size else table

    def partition_automatic(self, _: Function, layout: AutomaticLayout, *operands: Array) -> Array:
        sharding = layout.table(operands[0].shape)
        spec = sharding.spec(Role.TABLE)[: operands[0].ndim]
        put = functools.partial(_put_own, axes=sharding.rows)
        return meshes.map_shards(put, layout.mesh, operands, [spec, (), ((), *spec[1:])], [spec])[0]

    def native(self, call: Call, table: Array, ids: Array, rows: Array) -> Arrays:
        return call(ids, table, rows, in_place=[1])

    def examples(self, sample: Sample) -> Examples:
        ids = jnp.array([[4], [-1], [17]], "int32")
        for count in (3, 1):
            yield (sample.table, ids, sample.floats(sample.dtype, count, sample.width)), {}


_put_rows = _PutRows("put_rows")


def put_rows(table: Array, ids: Array, rows: Array) -> Array:
    """Sets the rows that `ids [N, 1]` name. Equal ids must bring equal rows. A scalar fills them.

    The table may have any rank, because XLA copies a donated one that is reshaped around the call.
    """
    ids, rows = meshes.replicate((ids, rows.astype(table.dtype)))
    shape = (ids.shape[0] if rows.ndim else 1, *table.shape[1:])
    rows = rows.reshape(shape) if rows.ndim else jnp.broadcast_to(rows, shape)
    if (sharding := TableSharding.of(table)) is None:
        return _put_rows(table, ids, rows)
    rows = meshes.reshard(rows, sharding.mesh, ((), sharding.columns)[: rows.ndim])
    return sharding.map_shards(_put_own, (table, ids, rows), [table.ndim], axes=sharding.rows)[0]


def _put_own(table: Array, ids: Array, rows: Array, *, axes: meshes.Axes) -> Array:
    local = ids - meshes.shard_start(axes, len(table), ids.dtype)
    return _put_rows(table, jnp.where(ids < 0, -1, local), rows)
