"""`embedding_bag`: checks its arguments on the host, then runs one compiled function."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _mesh, _values
from jax_embag._arrays import as_integers, as_reals, as_table, describe, require_vector
from jax_embag._backends import selection
from jax_embag._bags import Bags, saturated_int32
from jax_embag._jit import always_jit
from jax_embag._limits import check_limits
from jax_embag._ops import gradients, matrices
from jax_embag._options import Options, check_options
from jax_embag._promotion import canonical, is_integer, product_type, sum_type
from jax_embag._scalars import flag
from jax_embag._types import AnyArray, ArrayInput, DType


def embedding_bag(
    table: ArrayInput,
    indices: ArrayInput | Bags,
    offsets: ArrayInput | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: ArrayInput | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    out_of_range: str = "error",
    out_dtype: jax.typing.DTypeLike | None = None,
    forward_mode: bool = False,
) -> jax.Array:
    """Looks up bags of rows and pools each bag into one row, without storing the rows.

    With weights w (1 when absent), over the ids that count, a bag gives:

        sum    Σ w·row
        mean   Σ w·row / Σ w
        sqrtn  Σ w·row / √(Σ w²)
        max    the column-wise maximum

    An empty bag, or a zero divisor, gives zeros. Sums run in at least float32.

    Args:
        table: `[V, D]`; float32, bfloat16, float16 or float64.
        indices: the ids, as `[N]` with `offsets`, as `[..., L]` for bags of L ids, or as `Bags`.
        offsets: `[B]`; where each bag starts in `indices`.
        mode: "sum", "mean", "sqrtn" or "max".
        per_sample_weights: shaped like the ids, and differentiable. Refused with "max".
        include_last_offset: whether `offsets` ends with a closing offset, and so is `[B + 1]`.
            Ids past it are never read.
        padding_idx: an id that does not count. Negative counts from the end of the table.
        max_norm: a row whose norm is above this is read as `row * max_norm / (norm + 1e-7)`. The
            table is not changed, and its gradient passes straight through.
        norm_type: the order of that norm; above 0, and may be infinite.
        scale_grad_by_freq: divides each row's gradient by the number of times its id counts.
        out_of_range: with "error", an id outside the table raises if its value is known, and
            turns its bag into NaN if it is traced. With "skip" it is padding.
        out_dtype: the result's type. By default it is the type of `table * weights`.
        forward_mode: makes `jax.jvp` and `jax.jacfwd` work. Reverse mode works either way.

    Returns:
        `[B, D]`, or `[..., D]` for `indices` of `[..., L]`.

    Raises:
        IndexError: for a known id outside the table.
        ValueError: for a wrong shape or option, or known offsets that are out of order. Traced
            offsets that are out of order make the whole result NaN.
        TypeError: for a wrong type.

    Example:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])
        >>> je.embedding_bag(table, [0, 2, 1], [0, 2], mode="sum")
        Array([[ 4., 40.],
               [ 2., 20.]], dtype=float32)
    """
    table = as_table(table)
    options = check_options(
        table.shape[0],
        mode=mode,
        padding_idx=padding_idx,
        max_norm=max_norm,
        norm_type=norm_type,
        scale_grad_by_freq=scale_grad_by_freq,
        out_of_range=out_of_range,
        out_dtype=out_dtype,
        forward_mode=forward_mode,
    )
    closed = flag(include_last_offset, "include_last_offset")
    weights_name = "per_sample_weights"
    if isinstance(indices, Bags):
        _refuse_twice_given(indices, offsets, per_sample_weights)
        if indices.weights is not None:
            per_sample_weights, weights_name = indices.weights, "Bags.weights"
        offsets, closed = as_integers(indices.offsets, "offsets"), True
        indices = indices.indices

    ids = as_integers(indices, "indices")
    starts = None if offsets is None else require_vector(as_integers(offsets, "offsets"), "offsets")
    _check_shapes(ids, starts, closed)
    dtype = canonical(table.dtype)
    weights = None
    if per_sample_weights is not None:
        weights = _as_weights(per_sample_weights, weights_name, ids, options)
        dtype = product_type(np.zeros(0, dtype), weights)  # A table is never weakly typed.
    dtype = dtype if options.out_dtype is None else options.out_dtype
    if isinstance(weights, np.ndarray) and is_integer(weights.dtype):
        weights = weights.astype(sum_type(canonical(table.dtype), dtype))  # before JAX wraps them
    matrices.check_ids(ids, table.shape[0], options.poison, _check_offsets(ids, starts, closed))
    native = selection.use_native()
    return _pool_bags(table, ids, starts, weights, closed, dtype, options, native)


def _refuse_twice_given(bags: Bags, offsets: object, weights: object) -> None:
    if offsets is not None:
        raise ValueError("offsets was given beside a Bags, which has its own. Leave it out.")
    if weights is not None and bags.weights is not None:
        raise ValueError(
            "per_sample_weights was given beside a Bags that has weights. Give them only once."
        )


def _check_shapes(ids: AnyArray, offsets: AnyArray | None, closed: bool) -> None:
    if offsets is None:
        if ids.ndim == 0:
            raise ValueError(
                "indices is a scalar, but its last axis must run over a bag's ids. For one bag of "
                "one id, pass [id]."
            )
        num_bags = math.prod(ids.shape[:-1])
    else:
        if ids.ndim != 1:
            raise ValueError(
                f"indices must have one axis when there are offsets, but got {describe(ids)}. "
                "Flatten it, or leave out offsets to pool over its last axis."
            )
        if closed and offsets.size == 0:
            raise ValueError(
                "offsets is empty, but in a Bags or with include_last_offset it needs a closing "
                "offset. For no bags, pass [0]."
            )
        num_bags = offsets.size - closed
    check_limits(num_ids=ids.size, num_bags=num_bags)


def _as_weights(value: ArrayInput, name: str, ids: AnyArray, options: Options) -> AnyArray:
    if options.mode == "max":
        raise ValueError(
            f'{name} was given, but mode="max" takes no per_sample_weights. Leave them out, or '
            'use "sum", "mean" or "sqrtn".'
        )
    weights = as_reals(value, name)
    if weights.shape != ids.shape:
        raise ValueError(
            f"{name} has shape {weights.shape}, but indices has shape {ids.shape}. Give one "
            "weight for each id."
        )
    return weights


def _check_offsets(ids: AnyArray, offsets: AnyArray | None, closed: bool) -> slice | None:
    """Checks the offsets, if they are known. Returns the ids that are read, if that is known."""
    if offsets is None:
        return slice(None)
    values = _values.known(offsets)
    if values is not None:
        _values.check_offsets(values, ids.size)
    if not closed:
        return slice(0 if offsets.size == 0 else None)
    return None if values is None else slice(int(values[-1]))


@always_jit(4, 5, 6, 7)
def _pool_bags(
    table: jax.Array,
    ids: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    closed: bool,
    dtype: DType,
    options: Options,
    native: bool,
) -> jax.Array:
    ids = (
        matrices.split_by_first_axis(ids) if offsets is None and ids.ndim > 1 else _mesh.whole(ids)
    )
    weights, offsets = _mesh.like(weights, ids), _mesh.whole(offsets)
    if offsets is not None:
        offsets = saturated_int32(offsets, ids.size)
        if not closed:
            closing = jnp.full(1, 0 if offsets.size == 0 else ids.size, np.int32)
            offsets = jnp.concatenate([offsets, closing])
    matrix = matrices.make_matrix(ids, offsets, table.shape[0], options, native)
    if offsets is None:
        matrix = matrix.replace(ids=_mesh.regrouped(matrix.ids, (math.prod(ids.shape[:-1]),), 1))

    wide = matrix.sum_type(dtype, table, weights)
    if weights is not None:
        weights = _mesh.regrouped(weights.astype(wide), matrix.ids.shape)
    divisors, weights = matrices.divisors_and_weights(matrix, weights, options.mode, wide)
    matrix = matrices.with_scales(matrix, table, options, wide).replace(divisors=divisors)
    if options.mode == "max":
        pooled = gradients.max_pool(options.forward_mode)(matrix, table, dtype=dtype)
    else:
        pooled = gradients.pool(options.forward_mode)(matrix, table, weights, dtype=dtype)
    bags_shape = ids.shape[:-1] if offsets is None else (matrix.num_bags,)
    return _mesh.regrouped(pooled, bags_shape, 1)
