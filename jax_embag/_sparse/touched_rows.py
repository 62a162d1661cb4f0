"""Reads and writes the rows of a table that a sorted gradient touches: one for each run."""

import functools
import math

import jax.numpy as jnp

from jax_embag._base.jit import always_jit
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


def _sharded_like(runs: SortedGrad, table: Array) -> SortedGrad:
    """The runs for an array whose columns may be unsplit though the parameter's are split.

    One example is row-wise Adagrad's state. Only the runs' rows are read, so any values will do.
    """
    has_split_columns = any(meshes.spec_of(table)[1:])
    return runs if has_split_columns else runs.with_row_values(runs.rows[:, None])


@always_jit(2)
def _get_on_shards(runs: SortedGrad, table: Array, dtype: DType) -> Array:
    runs = _sharded_like(runs, table)
    on_device = functools.partial(get, dtype=dtype)
    return runs.map_shards(on_device, [table], [runs.spec], [runs.spec])[0]


@always_jit()
def _put_on_shards(runs: SortedGrad, table: Array, rows: Array) -> Array:
    runs = _sharded_like(runs, table)
    (new,) = runs.map_shards(put, [table, rows], [runs.spec] * 2, [runs.spec[: table.ndim]])
    return meshes.reshard_like(new, table)


def get(runs: SortedGrad, table: Array, dtype: DType) -> Array:
    """The touched rows as `[R, D]`, with zeros for unused runs."""
    if runs.sharding:
        return _get_on_shards(runs, table, dtype)
    return get_at(table, ids(runs, table.shape[0]), dtype)


def get_at(table: Array, row_ids: Array, dtype: DType) -> Array:
    """Reads rows of a table of any dtype, as `[N, D]`. An id past its end gives zeros."""
    flat = jnp.reshape(table, (table.shape[0], math.prod(table.shape[1:])))
    if flat.dtype not in FLOAT_TYPES:
        return flat.at[row_ids].get(mode="fill", fill_value=0).astype(dtype)
    return pool(BagCSR(ids=row_ids[:, None], num_rows=table.shape[0]), flat, None, dtype=dtype)


def put(runs: SortedGrad, table: Array, rows: Array) -> Array:
    """The table, with its touched rows replaced."""
    if runs.sharding:
        return _put_on_shards(runs, table, rows)
    return put_at(table, ids(runs, table.shape[0]), rows)


def put_at(table: Array, row_ids: Array, rows: Array) -> Array:
    """Writes rows into a table of any dtype. An id past its end writes nothing."""
    table = jnp.asarray(table)
    if table.dtype in FLOAT_TYPES:
        return put_rows(table, row_ids[:, None], rows)
    return table.at[row_ids].set(rows.astype(table.dtype), mode="drop")
