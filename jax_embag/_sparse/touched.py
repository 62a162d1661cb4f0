"""Reads and writes the rows of a table that some runs touch."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_embag import _mesh
from jax_embag._backends import selection
from jax_embag._backends.factors import Runs
from jax_embag._backends.matrix import BagMatrix, kernel_ids
from jax_embag._primitives import sums
from jax_embag._primitives.rows import put_rows
from jax_embag._promotion import FLOAT_TYPES
from jax_embag._types import DType


def ids(runs: Runs, num_rows: int) -> jax.Array:
    """The rows as signed ids, padded with `num_rows`."""
    return jnp.where(runs.in_use(), kernel_ids(runs.rows, num_rows), num_rows)


def _matrix(runs: Runs, num_rows: int) -> BagMatrix:
    return BagMatrix(
        ids=ids(runs, num_rows)[:, None], num_rows=num_rows, native=selection.use_native()
    )


def get(runs: Runs, table: Any, dtype: DType) -> jax.Array:
    """`[R, D]`, with zeros for unused runs."""
    if runs.split:
        return runs.on_shards(functools.partial(get, dtype=dtype), [runs.split.placed(table)], [2])[
            0
        ]
    flat = jnp.reshape(table, (table.shape[0], math.prod(table.shape[1:])))
    if flat.dtype not in FLOAT_TYPES:
        return flat.at[ids(runs, table.shape[0])].get(mode="fill", fill_value=0).astype(dtype)
    rows: jax.Array = sums.pool(_matrix(runs, table.shape[0]), flat, None, dtype=dtype)
    return rows


def put(runs: Runs, table: Any, rows: jax.Array) -> jax.Array:
    table = jnp.asarray(table)
    if runs.split:
        (new,) = runs.on_shards(
            put, (runs.split.placed(table), runs.split.placed(rows)), [table.ndim]
        )
        return jnp.asarray(_mesh.like(new, table))
    if table.dtype not in FLOAT_TYPES:
        return jnp.asarray(table.at[ids(runs, table.shape[0])].set(rows, mode="drop"))
    return put_rows(_matrix(runs, table.shape[0]), table, rows)
