"""Reads and writes the rows of a table that a sorted gradient touches."""

import dataclasses
import math

import jax.numpy as jnp

from jax_embag._base.promotion import FLOAT_TYPES
from jax_embag._base.types import Array, DType
from jax_embag._formats.bag_csr import BagCSR, kernel_ids
from jax_embag._formats.gradients import SortedGrad
from jax_embag._primitives.pool import pool
from jax_embag._primitives.put_rows import put_rows
from jax_embag._sharding import mesh as meshes


def ids(runs: SortedGrad, num_rows: int) -> Array:
    """The rows as signed ids, padded with `num_rows`."""
    return jnp.where(runs.in_use(), kernel_ids(runs.rows, num_rows), num_rows)


def _fitted(runs: SortedGrad, table: Array) -> SortedGrad:
    """The runs for an array whose columns may not be split as the table's are: state by row."""
    if not runs.sharding or not runs.sharding.columns or any(meshes.spec_of(table)[1:]):
        return runs
    sharding = dataclasses.replace(runs.sharding, columns=())
    return runs.with_sums(runs.rows[:, None]).replace(sharding=sharding)  # No value is read.


def get(runs: SortedGrad, table: Array, dtype: DType) -> Array:
    """`[R, D]`, with zeros for unused runs."""
    if runs.sharding:
        runs = _fitted(runs, table)
        return runs.map_shards(get, [runs.reshard(table)], [2], dtype=dtype)[0]
    height = table.shape[0]
    flat = jnp.reshape(table, (height, math.prod(table.shape[1:])))
    if flat.dtype not in FLOAT_TYPES:
        return flat.at[ids(runs, height)].get(mode="fill", fill_value=0).astype(dtype)
    return pool(BagCSR(ids=ids(runs, height)[:, None], num_rows=height), flat, None, dtype=dtype)


def put(runs: SortedGrad, table: Array, rows: Array) -> Array:
    table = jnp.asarray(table)
    if runs.sharding:
        runs = _fitted(runs, table)
        (new,) = runs.map_shards(put, [*map(runs.reshard, (table, rows))], [table.ndim])
        return meshes.reshard_like(new, table)
    return put_at(table, ids(runs, table.shape[0]), rows)


def put_at(table: Array, row_ids: Array, rows: Array) -> Array:
    """Writes rows into a table of any type. An id past its end writes nothing."""
    table = jnp.asarray(table)
    if table.dtype in FLOAT_TYPES:
        return put_rows(table, row_ids[:, None], rows)
    return table.at[row_ids].set(rows.astype(table.dtype), mode="drop")
