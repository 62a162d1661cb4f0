"""Writes rows into a table, in place when it is donated."""

import jax.numpy as jnp

from jax_embag._base.types import Array, Arrays, Function, PyTree
from jax_embag._ffi.platforms import Call
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._primitives.kernel import Kernel, Result
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout
from jax_embag._sharding.table_sharding import Role, TableSharding


class _PutRows(Kernel[Array]):
    """`table[ids] = rows`, for the `ids [N, 1]` that lie in the table. A single row is broadcast.

    XLA's scatter would do, but on the CPU jax 0.10.2 converts a whole bfloat16 table for it.
    """

    def result_types(self, table: Array, *_: Array) -> list[Result]:
        return [Result.like(table)]

    def reference(self, table: Array, ids: Array, rows: Array) -> Array:
        valid = BagCSR(ids=ids, num_rows=table.shape[0]).valid_mask()
        targets = jnp.where(valid, ids, table.shape[0])
        return table.at[targets[:, 0]].set(rows, mode="drop") if table.size else table

    def partition(self, run: Function, layout: Layout, table: Array, *updates: Array) -> Array:
        """Every device gets all the ids, and writes the rows that lie in its shard."""
        sharding = layout.table(table.shape, TableSharding.of(table))

        def on_device(shard: Array, ids: Array, rows: Array) -> PyTree:
            if sharding.rows:
                first = meshes.shard_start(sharding.rows, len(shard), ids.dtype)
                ids = jnp.where(ids < 0, -1, ids - first)
            return run(shard, ids, rows)

        spec = sharding.spec(Role.TABLE)[: table.ndim]
        specs = [spec, (), ((), sharding.columns)]
        mesh = layout.mesh if layout.is_guessed or any(spec) else None
        return meshes.map_shards(on_device, mesh, (table, *updates), specs, [spec])[0]

    def native(self, call: Call, table: Array, ids: Array, rows: Array) -> Arrays:
        return call(ids, table, rows, in_place=[1])


_put_rows = _PutRows("put_rows")


def put_rows(table: Array, ids: Array, rows: Array) -> Array:
    """Sets the rows that `ids [N, 1]` name. Equal ids must bring equal rows. A scalar fills them.

    The table may have any rank, because XLA copies a donated one that is reshaped around the call.
    """
    ids, rows = meshes.replicate((ids, rows.astype(table.dtype)))
    shape = (ids.shape[0] if rows.ndim else 1, *table.shape[1:])
    rows = rows.reshape(shape) if rows.ndim else jnp.broadcast_to(rows, shape)
    return _put_rows(table, ids, rows)
