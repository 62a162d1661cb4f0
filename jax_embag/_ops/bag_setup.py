"""Builds a lookup's `BagCSR`. Its options become scales, and its mode becomes divisors."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.norms import norm_scales
from jax_embag._base.types import Array, DType
from jax_embag._formats.bag_csr import BagCSR, kernel_ids, saturated_int32
from jax_embag._primitives import id_statistics
from jax_embag._primitives.check_ids import reporting_bad_ids
from jax_embag._primitives.guard import guarded
from jax_embag._primitives.pool import pool, pool_with_vjp, row_dot
from jax_embag._sharding import mesh as meshes
from jax_embag._validation.options import Options


def shard_by_first_axis(ids: Array) -> Array:
    """Leaves only the ids' first axis sharded, so that a reshape can merge their axes."""
    return meshes.reshard(ids, meshes.explicit_mesh([ids]), meshes.spec_of(ids)[:1])


def as_kernels_take(ids: Array, offsets: Array | None) -> tuple[Array, Array | None]:
    """Makes the offsets int32. The ids stay sharded only by bags, or by parts."""
    if offsets is None:
        return shard_by_first_axis(ids) if ids.ndim > 1 else meshes.replicate(ids), None
    axes = max(meshes.spec_of(x)[0] for x in (ids, offsets)) if ids.ndim > 1 else ()
    ids, offsets = meshes.shard_leading((ids, offsets), axes)
    return ids, saturated_int32(offsets, ids.shape[-1])


def make_bags(ids: Array, offsets: Array | None, num_rows: int, options: Options) -> BagCSR:
    """Guards the ids and wraps them. They keep their shape, so errors show the user's positions."""
    heights = (num_rows,) if options.nan_on_bad_id else ()
    return BagCSR(
        ids=guarded(kernel_ids(ids, num_rows), offsets, heights),
        offsets=offsets,
        num_rows=num_rows,
        padding=options.padding,
        nan_on_bad_id=options.nan_on_bad_id,
    )


def single_ids(ids: Array, num_rows: int, options: Options) -> BagCSR:
    """A bag for each id."""
    bags = make_bags(shard_by_first_axis(ids), None, num_rows, options)
    return bags.replace(ids=meshes.reshape_leading(bags.ids, (ids.size, 1)))


def rows_to_write(ids: Array, num_rows: int, options: Options) -> BagCSR:
    """`single_ids` for a write. It has no result to turn into NaN, so it prints a bad id."""
    if options.nan_on_bad_id:
        ids = reporting_bad_ids(kernel_ids(ids, num_rows), num_rows)
    return single_ids(ids, num_rows, options).replace(nan_on_bad_id=False)


def weighted_sum(weights: Array | None, options: Options) -> Callable[..., Array]:
    """Binds the weights to `pool`, and returns a kernel in the form that `read_scaled` calls."""
    kernel = pool if options.forward_mode else pool_with_vjp
    return lambda bags, table, dtype: kernel(bags, table, weights, dtype=dtype)


def read_scaled(
    kernel: Callable[..., Array],
    bags: BagCSR,
    table: Array,
    options: Options,
    dtype: DType,
    wide: DType,
) -> Array:
    """Calls `kernel(bags, table, dtype=...)` with `max_norm` and `scale_grad_by_freq` applied.

    The table's gradient ignores `max_norm`. Sums run in `wide`.
    """
    if options.scale_grad_by_freq:
        bags = bags.replace(gradient_scales=inverse_counts(bags, wide))
    if options.max_norm is None:
        return kernel(bags, table, dtype=dtype)
    scales, boost = _max_norm_scales(bags, table, options.max_norm, options.norm_type, wide)
    if options.mode == "max":  # Its derivatives ignore the scales.
        boosted = kernel(bags.replace(scales=scales), table, dtype=wide)
        return _divided_straight_through(boosted, boost).astype(dtype)
    unboosted = jnp.ones_like(scales) if bags.gradient_scales is None else bags.gradient_scales
    bags = bags.replace(scales=scales, gradient_scales=unboosted * boost)
    return (kernel(bags, table, dtype=wide) / boost).astype(dtype)


def inverse_counts(bags: BagCSR, dtype: DType) -> Array:
    """The scale that `scale_grad_by_freq` gives each id's gradient."""
    return 1 / jnp.maximum(id_statistics.id_counts(bags), 1).astype(dtype)


@jax.custom_jvp
def _divided_straight_through(x: Array, divisor: Array) -> Array:
    return x / divisor


_divided_straight_through.defjvps(lambda tangent, *_: tangent, None)


def _max_norm_scales(
    bags: BagCSR, table: Array, max_norm: float, p: float, dtype: DType
) -> tuple[Array, Array]:
    """Returns each id's scale times a power of two, and that power, to divide the sums by.

    A row of 1e38 needs a scale that float32 flushes to zero, and its norm may overflow. The power
    is 1 unless the batch has such a row.
    """
    # Scaling the norms by `unit` keeps them finite. It is skipped if `max_norm` would underflow.
    unit = 2.0**-32 if max_norm > 2.0**-60 else 1.0
    frozen = jax.lax.stop_gradient(table)
    norms = id_statistics.id_norms(bags, frozen, p=p, factor=unit, dtype=dtype)
    # The power brings `max_norm` to between 2³² and 2⁹⁶, far from both ends of float32,
    # and must itself be finite there. It is needed once a scale falls below 2⁻⁶⁴.
    exponent = math.frexp(max_norm)[1]
    power = 2.0 ** min(max(32 - exponent, min(32, 96 - exponent), 0), 100)
    is_huge = jnp.isfinite(norms) & (norms > min(max_norm, 1) * unit * 2.0**64)
    boost = jnp.where(is_huge.any(), np.asarray(power, dtype), 1)
    return norm_scales(norms, max_norm, unit, boost), boost


def as_weighted_sum(
    bags: BagCSR, weights: Array | None, mode: str, wide: DType
) -> tuple[BagCSR, Array | None]:
    """Returns the bags with the mode's divisors, and the weights that `pool` then needs."""
    weights = None if weights is None else weights.astype(wide)
    divisors, weights = _divisors_and_weights(bags, weights, mode, wide)
    return bags.replace(divisors=divisors), weights


def _divisors_and_weights(
    bags: BagCSR, weights: Array | None, mode: str, dtype: DType
) -> tuple[Array | None, Array | None]:
    """Returns the mode's divisors, and equivalent weights that carry the divisors' derivatives."""
    if mode not in ("mean", "sqrtn"):
        return None, weights
    if weights is None:
        sizes = id_statistics.bag_sizes(bags).astype(dtype)
        return sizes if mode == "mean" else jnp.sqrt(sizes), None

    # Over a table that holds a single 1, pool sums each bag's weights, and row_dot hands each id
    # its bag's value.
    one = jnp.ones((1, 1), dtype)
    same_bags = BagCSR(ids=jnp.zeros_like(bags.ids, np.int32), offsets=bags.offsets, num_rows=1)

    def total(per_id: Array) -> Array:
        return pool(same_bags, one, per_id, dtype=dtype)

    def spread(per_bag: Array) -> Array:
        if bags.offsets is None:
            return per_bag
        return row_dot(same_bags, one, per_bag, dtype=dtype)

    weights = jnp.where(bags.valid_mask(), weights, 0)
    if mode == "sqrtn":
        # Rescaling a bag's weights changes no result, and keeps their squares from overflowing.
        magnitudes = total(jnp.abs(jax.lax.stop_gradient(weights)))
        weights = weights * spread(1 / jnp.where(magnitudes == 0, 1, magnitudes))
    totals = total(weights if mode == "mean" else weights**2)
    nonzero = jnp.where(totals == 0, 1, totals)
    divisors = nonzero if mode == "mean" else jnp.sqrt(nonzero)

    # The kernels do not differentiate divisors. So the weights are divided by the ratio of the
    # divisor to its constant copy, which is exactly 1 but has all the divisor's derivatives.
    constant = jax.lax.stop_gradient(divisors)
    ratios = 1 + (divisors - constant) / constant
    weights = weights * spread(1 / ratios)
    return jnp.where(totals == 0, 0, constant)[:, 0], weights
