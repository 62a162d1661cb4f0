"""Builds a lookup's matrix: its options become scales, and its mode divisors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _mesh, _values
from jax_embag._backends.matrix import BagMatrix, kernel_ids
from jax_embag._limits import check_limits
from jax_embag._norms import norm_scales
from jax_embag._options import Options
from jax_embag._primitives import statistics, sums
from jax_embag._primitives.guard import guarded
from jax_embag._types import AnyArray, DType, HostArray


def check_ids(ids: AnyArray, num_rows: int, poison: bool, used: slice | None = slice(None)) -> None:
    """Checks the sizes, and the ids if known. `used` holds those read, or is None if traced."""
    check_limits(num_ids=ids.size)
    values: HostArray | None = _values.known(ids)
    if values is None:
        return
    if used is not None:
        values = values[used] if values.ndim else values
        if poison:
            _values.check_in_table(values, num_rows)
    _values.check_fits(values, "indices")


def split_by_first_axis(ids: jax.Array) -> jax.Array:
    """Gathers the ids along their other axes, which could not be merged if they were split."""
    result: jax.Array = _mesh.placed(ids, _mesh.explicit_mesh([ids]), _mesh.spec_of(ids)[:1])
    return result


def make_matrix(
    ids: jax.Array, offsets: jax.Array | None, num_rows: int, options: Options, native: bool
) -> BagMatrix:
    """The ids keep their shape, so that `checkify` reports positions as the caller knows them."""
    return guarded(
        BagMatrix(
            ids=kernel_ids(ids, num_rows),
            offsets=offsets,
            num_rows=num_rows,
            padding=options.padding,
            poison=options.poison,
            native=native,
        )
    )


def single_ids(ids: jax.Array, num_rows: int, options: Options, native: bool) -> BagMatrix:
    """A bag for each id."""
    matrix = make_matrix(split_by_first_axis(ids), None, num_rows, options, native)
    return matrix.replace(ids=_mesh.regrouped(matrix.ids, (ids.size, 1)))


def with_scales(matrix: BagMatrix, table: jax.Array, options: Options, dtype: DType) -> BagMatrix:
    """Applies `max_norm`, which the table's gradient ignores, and `scale_grad_by_freq`."""
    scales = gradient_scales = None
    if options.max_norm is not None:
        frozen = jax.lax.stop_gradient(table)
        norms = statistics.id_norms(matrix, frozen, p=options.norm_type, dtype=dtype)
        scales = norm_scales(norms, options.max_norm)
    if options.scale_grad_by_freq:
        gradient_scales = 1 / jnp.maximum(statistics.id_counts(matrix), 1).astype(dtype)
    return matrix.replace(scales=scales, gradient_scales=gradient_scales)


def divisors_and_weights(
    matrix: BagMatrix, weights: jax.Array | None, mode: str, dtype: DType
) -> tuple[jax.Array | None, jax.Array | None]:
    """The mode's divisors, and the weights to use with them, which carry their derivatives."""
    if mode not in ("mean", "sqrtn"):
        return None, weights
    if weights is None:
        sizes = statistics.bag_sizes(matrix).astype(dtype)
        return sizes if mode == "mean" else jnp.sqrt(sizes), None

    # Over a table that holds a single 1, pool sums each bag's weights, and row_dot hands each id
    # its bag's value.
    one = jnp.ones((1, 1), dtype)
    segments = BagMatrix(
        ids=jnp.zeros_like(matrix.ids, np.int32),
        offsets=matrix.offsets,
        num_rows=1,
        native=matrix.native,
    )

    def total(per_id: jax.Array) -> Any:
        return sums.pool(segments, one, per_id, dtype=dtype)

    def spread(per_bag: jax.Array) -> Any:
        if matrix.offsets is None:
            return per_bag
        return sums.row_dot(segments, one, per_bag, dtype=dtype)

    weights = jnp.where(matrix.counting(), weights, 0)
    if mode == "sqrtn":
        # The result does not depend on a bag's scale, but its squares could overflow or vanish.
        magnitudes = total(jnp.abs(jax.lax.stop_gradient(weights)))
        weights = weights * spread(1 / jnp.where(magnitudes == 0, 1, magnitudes))
    totals = total(weights if mode == "mean" else weights**2)
    nonzero = jnp.where(totals == 0, 1, totals)
    divisors = nonzero if mode == "mean" else jnp.sqrt(nonzero)

    # The kernels take a divisor d as a constant c. Dividing its bag's weights by d / c, which is
    # exactly 1, restores every derivative through d.
    constant = jax.lax.stop_gradient(divisors)
    ratios = 1 + (divisors - constant) / constant
    weights = weights * spread(1 / ratios)
    return jnp.where(totals == 0, 0, constant)[:, 0], weights
