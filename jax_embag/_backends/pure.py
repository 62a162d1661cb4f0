"""The kernels in pure JAX, for platforms that have no native ones.

These gather a row for every id, and leave it to XLA whether that array is ever stored.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._backends.matrix import BagMatrix
from jax_embag._norms import row_norms
from jax_embag._types import DType

NO_RANK = np.iinfo(np.int32).max


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[indices]`, with any value where the index is out of range."""
    if x.shape[0] == 0:
        return jnp.zeros((*indices.shape, *x.shape[1:]), x.dtype)
    return jnp.take(x, indices, axis=0, mode="clip")


def id_bags(offsets: jax.Array, *, num_ids: int) -> jax.Array:
    closing = jnp.zeros(num_ids, np.int32).at[offsets[1:]].add(1, mode="drop")
    return jnp.cumsum(closing, dtype=np.int32)


def _bag_of_id(matrix: BagMatrix) -> jax.Array:
    if matrix.offsets is None:
        return jax.lax.broadcasted_iota(np.int32, matrix.ids.shape, 0)
    return id_bags(matrix.offsets, num_ids=matrix.ids.size)


def _spread(matrix: BagMatrix, per_bag: jax.Array) -> jax.Array:
    """Gives each id its bag's value."""
    return take(per_bag, _bag_of_id(matrix))


def _rank_in_bag(matrix: BagMatrix) -> jax.Array:
    positions = jnp.arange(matrix.ids.size, dtype=np.int32).reshape(matrix.ids.shape)
    return positions - _spread(matrix, matrix.bag_starts())


def _sum_bags(matrix: BagMatrix, per_id: jax.Array) -> jax.Array:
    if matrix.offsets is None:
        return per_id.sum(axis=1, dtype=per_id.dtype)
    zeros = jnp.zeros((matrix.num_bags, *per_id.shape[1:]), per_id.dtype)
    return zeros.at[_bag_of_id(matrix)].add(per_id, indices_are_sorted=True, mode="drop")


def _max_bags(matrix: BagMatrix, per_id: jax.Array, least: float) -> jax.Array:
    if matrix.offsets is None:
        return per_id.max(axis=1, initial=least)
    floor = jnp.full((matrix.num_bags, *per_id.shape[1:]), least, per_id.dtype)
    return floor.at[_bag_of_id(matrix)].max(per_id, indices_are_sorted=True, mode="drop")


def _weighted(matrix: BagMatrix, rows: jax.Array, weights: jax.Array | None) -> jax.Array:
    factors = matrix.factors(weights, rows.dtype)
    return rows if factors is None else rows * factors[..., None]


def _divided(matrix: BagMatrix, pooled: jax.Array) -> jax.Array:
    if matrix.divisors is None:
        return pooled
    return (
        pooled / jnp.where(matrix.divisors == 0, 1, matrix.divisors).astype(pooled.dtype)[:, None]
    )


def _has_entry(matrix: BagMatrix) -> jax.Array:
    if matrix.divisors is None:
        return matrix.counting()
    return matrix.counting() & _spread(matrix, matrix.divisors != 0)


def poisoned(matrix: BagMatrix, pooled: jax.Array) -> jax.Array:
    bad = jnp.broadcast_to(~matrix.offsets_are_valid(), (matrix.num_bags,))
    if matrix.poison:
        bad |= _sum_bags(matrix, matrix.bad().astype(np.int32)) > 0
    return jnp.where(bad[:, None], jnp.nan, pooled)


def _sum_by_row(matrix: BagMatrix, per_id: jax.Array, keep: jax.Array) -> jax.Array:
    rows = jnp.where(keep, matrix.ids, matrix.num_rows)
    zeros = jnp.zeros((matrix.num_rows, per_id.shape[-1]), per_id.dtype)
    return zeros.at[rows].add(per_id, mode="drop")


def pool(
    matrix: BagMatrix, table: jax.Array, weights: jax.Array | None, *, dtype: DType
) -> jax.Array:
    rows = take(table, matrix.ids).astype(matrix.sum_type(dtype, table, weights))
    rows = jnp.where(_has_entry(matrix)[..., None], _weighted(matrix, rows, weights), 0)
    return poisoned(matrix, _divided(matrix, _sum_bags(matrix, rows))).astype(dtype)


def pool_transpose(
    matrix: BagMatrix, cotangent: jax.Array, weights: jax.Array | None, *, dtype: DType
) -> jax.Array:
    cotangent = cotangent.astype(matrix.sum_type(dtype, cotangent, weights))
    rows = _weighted(matrix, _spread(matrix, _divided(matrix, cotangent)), weights)
    return _sum_by_row(matrix, rows, _has_entry(matrix)).astype(dtype)


def row_dot(
    matrix: BagMatrix, table: jax.Array, cotangent: jax.Array, *, dtype: DType
) -> jax.Array:
    wide = matrix.sum_type(dtype, table, cotangent)
    rows = _weighted(matrix, take(table, matrix.ids).astype(wide), None)
    dots = (rows * _spread(matrix, _divided(matrix, cotangent.astype(wide)))).sum(axis=-1)
    return jnp.where(_has_entry(matrix), dots, 0).astype(dtype)


def argmax_pool(matrix: BagMatrix, table: jax.Array, *, dtype: DType) -> Sequence[jax.Array]:
    counting = matrix.counting()[..., None]
    rows = _weighted(matrix, take(table, matrix.ids).astype(matrix.sum_type(dtype, table)), None)
    # Whether a maximum keeps a NaN is up to the platform, so NaNs are tracked apart.
    is_nan = counting & jnp.isnan(rows)
    has_nan = _sum_bags(matrix, is_nan.astype(np.int32)) > 0
    best = _max_bags(matrix, jnp.where(counting & ~is_nan, rows, -jnp.inf), -jnp.inf)
    best = jnp.where(has_nan, jnp.nan, best)
    wins = is_nan | (counting & (rows == _spread(matrix, best)))
    ranks = jnp.where(wins, _rank_in_bag(matrix)[..., None], NO_RANK)
    winners = -_max_bags(matrix, -ranks, -NO_RANK)
    empty = winners == NO_RANK
    return poisoned(matrix, jnp.where(empty, 0, best)).astype(dtype), jnp.where(empty, -1, winners)


def max_pool(matrix: BagMatrix, table: jax.Array, *, dtype: DType) -> jax.Array:
    return argmax_pool(matrix, table, dtype=dtype)[0]


def pick(matrix: BagMatrix, table: jax.Array, winners: jax.Array, *, dtype: DType) -> jax.Array:
    if table.shape[0] == 0:
        return jnp.zeros(winners.shape, dtype)
    rows = take(matrix.ids.ravel(), matrix.bag_starts()[:, None] + winners)
    picked = jnp.take_along_axis(table, rows, axis=0, mode="clip")
    return jnp.where((winners < 0) | (rows < 0), 0, picked).astype(dtype)


def pick_transpose(
    matrix: BagMatrix, cotangent: jax.Array, winners: jax.Array, *, dtype: DType
) -> jax.Array:
    won = _spread(matrix, winners) == _rank_in_bag(matrix)[..., None]
    rows = _spread(matrix, cotangent.astype(matrix.sum_type(dtype, cotangent)))
    return _sum_by_row(matrix, jnp.where(won, rows, 0), matrix.counting()).astype(dtype)


def id_norms(matrix: BagMatrix, table: jax.Array, *, p: float, dtype: DType) -> jax.Array:
    norms = row_norms(take(table, matrix.ids).astype(dtype), p)
    return jnp.where(matrix.counting(), norms, 0)


def _sum_over_equal(ids: jax.Array, values: jax.Array) -> jax.Array:
    """Gives each of the flat ids the sum of the values at all the ids that equal it."""
    ordered, order = jax.lax.sort_key_val(ids, jnp.arange(ids.size, dtype=np.int32))
    run = jnp.cumsum(ordered != jnp.concatenate([ordered[:1], ordered[:-1]]), dtype=np.int32)
    run_of_id = jnp.zeros_like(run).at[order].set(run)
    return take(jnp.zeros_like(values).at[run_of_id].add(values), run_of_id)


def id_counts(matrix: BagMatrix) -> jax.Array:
    counting = matrix.counting()
    counts = _sum_over_equal(matrix.ids.ravel(), counting.ravel().astype(np.int32))
    return jnp.where(counting, counts.reshape(counting.shape), 0)


def bag_sizes(matrix: BagMatrix) -> jax.Array:
    return _sum_bags(matrix, matrix.counting().astype(np.int32))
