"""The `jax.custom_vjp` definitions of the pooling gradients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_embag import _mesh
from jax_embag._backends.matrix import BagMatrix
from jax_embag._primitives import maxima, sums
from jax_embag._primitives.kernel import Kernel, Operands
from jax_embag._primitives.rules import jvp_of_perturbed
from jax_embag._types import DType


def _for_gradient_of(table: jax.Array, matrix: BagMatrix) -> BagMatrix:
    return matrix.replace(table_spec=_mesh.spec_of(table))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(dtype: DType, matrix: BagMatrix, table: jax.Array, weights: jax.Array | None) -> Any:
    return sums.pool(matrix, table, weights, dtype=dtype)


def _sum_forward(dtype: DType, *operands: Any) -> tuple[jax.Array, Operands]:
    return sums.pool(*operands, dtype=dtype), operands


def _sum_backward(_: DType, saved: Operands, cotangent: jax.Array) -> tuple[Any, ...]:
    matrix, table, weights = saved
    table_gradient = sums.pool_transpose(
        _for_gradient_of(table, matrix.for_table_gradient()), cotangent, weights, dtype=table.dtype
    )
    if weights is None:
        return None, table_gradient, None
    return None, table_gradient, sums.row_dot(matrix, table, cotangent, dtype=weights.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max(dtype: DType, matrix: BagMatrix, table: jax.Array) -> Any:
    return maxima.max_pool(matrix, table, dtype=dtype)


def _max_forward(dtype: DType, matrix: BagMatrix, table: jax.Array) -> tuple[jax.Array, Operands]:
    pooled, winners = maxima.argmax_pool(matrix, table, dtype=dtype)
    return pooled, (matrix, table, winners)


def _max_backward(_: DType, saved: Operands, cotangent: jax.Array) -> tuple[Any, ...]:
    matrix, table, winners = saved
    return None, maxima.pick_transpose(
        _for_gradient_of(table, matrix), cotangent, winners, dtype=table.dtype
    )


_sum.defvjp(_sum_forward, _sum_backward)
_max.defvjp(_max_forward, _max_backward)


def _differentiated_by(function: Callable[..., jax.Array], kernel: Kernel) -> Kernel:
    """A twin of `kernel` that turns into the `custom_vjp` function when it is differentiated.

    `vmap` over the function itself would batch its backward pass, and `grad(vmap(f))` would build
    a gradient of a shared table for every element. The twin has folded the batch away by then.
    """

    def jvp(matrix: BagMatrix, operands: Operands, tangents: Operands, *, dtype: DType) -> Any:
        return jvp_of_perturbed(functools.partial(function, dtype, matrix), operands, tangents)

    twin = dataclasses.replace(kernel, name=f"{kernel.name}_with_vjp")
    twin.define_jvp(jvp)
    return twin


_pool = _differentiated_by(_sum, sums.pool)
_pool.define_transpose(sums.transpose)  # for jax.linear_transpose
_max_pool = _differentiated_by(_max, maxima.max_pool)


def pool(forward_mode: bool) -> Kernel:
    return sums.pool if forward_mode else _pool


def max_pool(forward_mode: bool) -> Kernel:
    return maxima.max_pool if forward_mode else _max_pool
