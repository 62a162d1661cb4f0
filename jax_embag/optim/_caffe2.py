"""Caffe2's Wngrad and SparseWngrad operators, as plain functions."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import AnyArray, Array, ArrayInput
from jax_embag._ops import bag_setup
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import sparse_rows
from jax_embag._validation import bag_arguments
from jax_embag._validation.arrays import as_floats, as_integers, as_reals, describe
from jax_embag._validation.options import Options, check_options
from jax_embag._validation.scalars import hyperparameter


class WngradUpdate(NamedTuple):
    """What `wngrad_update` returns. `effective_lr` has the shape of `seq_b`."""

    param: Array
    seq_b: Array
    effective_lr: Array
    update: Array


class SparseWngradUpdate(NamedTuple):
    """What `sparse_wngrad_update` returns."""

    param: Array
    seq_b: Array


def wngrad_update(
    param: ArrayInput, seq_b: ArrayInput, grad: ArrayInput, lr: ArrayInput, eps: float = 1e-5
) -> WngradUpdate:
    """One step of Caffe2's `Wngrad`. The step is added, so pass a negative `lr` to descend.

        effective_lr = lr / (seq_b + eps)
        update = effective_lr * grad
        param += update
        seq_b += Σ grad² / (seq_b + eps)

    Args:
        param: a float array of any shape. The new `param` and `update` have its type.
        seq_b: the accumulator, with one element. The new `seq_b` is at least float32.
        grad: shaped like `param`.
        lr: the rate, with one element.
        eps: added to `seq_b` before dividing.

    Examples:
        >>> import jax_embag as je
        >>> step = je.optim.wngrad_update([1.0, 2.0], 2.0, [3.0, 4.0], -1.0, eps=0.5)
        >>> print(step.param.round(6), step.seq_b)
        [-0.2  0.4] 12.0
    """
    param = as_floats(param, "param")
    grad = _as_gradient(grad, param.shape, "the shape of param")
    return _dense(param, _one_number(seq_b, "seq_b"), grad, _one_number(lr, "lr"), _eps(eps))


def sparse_wngrad_update(
    param: ArrayInput,
    seq_b: ArrayInput,
    indices: ArrayInput,
    grad: ArrayInput,
    lr: ArrayInput,
    eps: float = 1e-5,
    *,
    out_of_range: str = "error",
) -> SparseWngradUpdate:
    """One step of Caffe2's `SparseWngrad`. The step is added, so pass a negative `lr` to descend.

        param[indices] += lr / (seq_b + eps) * grad
        seq_b += Σ grad² / seq_b

    Repeated ids add their steps. Unlike in `wngrad_update`, the second line has no `eps`, and it
    squares each id's gradient before repeats are merged. Under `jit` with `param` donated, this
    works in place and costs only the named rows.

    Args:
        param: a float array `[V, ...]`.
        seq_b: the accumulator, with one element. The new `seq_b` is at least float32.
        indices: ids of any shape.
        grad: `[*indices.shape, *param.shape[1:]]`.
        lr: the rate, with one element.
        eps: added to `seq_b` before dividing the step.
        out_of_range: with "error", an id outside the table raises if its value is known, and is
            printed on stderr if it is traced. It never changes a row or `seq_b`.

    Examples:
        >>> import jax_embag as je
        >>> step = je.optim.sparse_wngrad_update([1.0, 2.0], 2.0, [0, 1], [3.0, 4.0], -1.0, eps=0.5)
        >>> print(step.param.round(6), step.seq_b)
        [-0.2  0.4] 14.5
    """
    param = as_floats(param, "param")
    if param.ndim == 0:
        raise ValueError("param is a scalar, but needs a first axis for the ids to index.")
    options = check_options(param.shape[0], out_of_range=out_of_range)
    ids = as_integers(indices, "indices")
    grad = _as_gradient(grad, ids.shape + param.shape[1:], "a row of param for each id")
    check_limits(num_rows=param.shape[0], width=math.prod(param.shape[1:]))
    bag_arguments.check_ids(ids, param.shape[0], options)
    scalars = _one_number(seq_b, "seq_b"), _one_number(lr, "lr"), _eps(eps)
    return _sparse(param, ids, grad, *scalars, options)


def _one_number(value: ArrayInput, name: str) -> AnyArray | float:
    if isinstance(value, int | float):
        return float(value)
    array = as_reals(value, name)
    if array.size != 1:
        raise ValueError(f"{name} must have one element, but got {describe(array)}.")
    return array


def _eps(eps: float) -> AnyArray | float:
    return _one_number(hyperparameter(eps, "eps"), "eps")


def _as_gradient(value: ArrayInput, shape: tuple[int, ...], meaning: str) -> AnyArray:
    grad = as_floats(value, "grad")
    if grad.shape != shape:
        raise ValueError(f"grad has shape {grad.shape}, but must be {shape}: {meaning}.")
    return grad


def _widen(param: Array, grad: Array, *scalars: Array) -> list[Array]:
    """Converts the gradient and the scalars to the step's type, and the scalars to shape `()`."""
    strong = (x.dtype for x in (param, grad, *scalars) if not jax.typeof(x).weak_type)
    wide = accumulation_dtype(param.dtype, *strong)
    return [grad.astype(wide), *(jnp.asarray(x, wide).reshape(()) for x in scalars)]


def _like_accumulator(value: Array, seq_b: Array) -> Array:
    """Gives a result the shape of `seq_b`, and also its widened type unless that type is weak."""
    dtype = value.dtype if jax.typeof(seq_b).weak_type else accumulation_dtype(seq_b.dtype)
    return value.astype(dtype).reshape(jnp.shape(seq_b))


@always_jit()
def _dense(param: Array, seq_b: Array, grad: Array, lr: Array, eps: Array) -> WngradUpdate:
    grad, b, lr, eps = _widen(param, grad, seq_b, lr, eps)
    rate = lr / (b + eps)
    update = rate * grad
    return WngradUpdate(
        param=(param.astype(update.dtype) + update).astype(param.dtype),
        seq_b=_like_accumulator(b + jnp.sum(grad * (grad / (b + eps))), seq_b),
        effective_lr=_like_accumulator(rate, seq_b),
        update=update.astype(param.dtype),
    )


@always_jit(6)
def _sparse(
    param: Array, ids: Array, grad: Array, seq_b: Array, lr: Array, eps: Array, options: Options
) -> SparseWngradUpdate:
    ids, grad = meshes.replicate((ids, grad))
    grad, b, lr, eps = _widen(param, grad, seq_b, lr, eps)
    bags = bag_setup.rows_to_write(ids, param.shape[0], options)
    valid = bags.valid_mask()
    grad = jnp.where(valid, grad.reshape(ids.size, math.prod(param.shape[1:])), 0)
    # Without a valid id there is no growth. The `where` avoids 0 / 0 if b is 0 as well.
    growth = jnp.sum(grad * (grad / jnp.where(valid.any(), b, 1)))
    # The addition sums the steps of equal ids first and in order, so each row is rounded once.
    param += sparse_rows.of_rows(bags.ids, lr / (b + eps) * grad, param.shape)
    return SparseWngradUpdate(param, _like_accumulator(b + growth, seq_b))
