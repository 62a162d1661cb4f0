"""Weighted sums of rows, and their derivatives of every order.

With A the bags' matrix, the three kernels are the partial derivatives of one trilinear form,
`sum(cotangent * (A(weights) @ table))`. Each one's transposes are therefore the other two.
"""

import functools
from typing import Any

import jax

from jax_embag._backends import native, pure
from jax_embag._backends.matrix import BagMatrix
from jax_embag._primitives import shards
from jax_embag._primitives.kernel import Kernel, Operands
from jax_embag._primitives.roles import Role
from jax_embag._types import DType

_TABLE, _WEIGHTS, _POOLED = Role.TABLE, Role.PER_ID, Role.POOLED

pool = Kernel("pool", (_TABLE, _WEIGHTS), (_POOLED,), pure.pool, native.pool, shards.sum_of_bags)
pool_transpose = Kernel(
    "pool_transpose", (_POOLED, _WEIGHTS), (_TABLE,), pure.pool_transpose, native.pool_transpose
)
row_dot = Kernel(
    "row_dot", (_TABLE, _POOLED), (_WEIGHTS,), pure.row_dot, native.row_dot, shards.sum_of_dots
)

_BY_RESULT = {kernel.results[0]: kernel for kernel in (pool, pool_transpose, row_dot)}


def _jvp(
    kernel: Kernel, matrix: BagMatrix, operands: Operands, tangents: Operands, *, dtype: DType
) -> tuple[jax.Array, jax.Array]:
    perturbed = [i for i, tangent in enumerate(tangents) if tangent is not None]
    # Two terms are added before they are rounded.
    term_type = dtype if len(perturbed) == 1 else matrix.sum_type(dtype, *operands)
    terms = [
        kernel(
            matrix.for_table_gradient() if kernel.operands[i] is _TABLE else matrix,
            *operands[:i],
            tangents[i],
            *operands[i + 1 :],
            dtype=term_type,
        )
        for i in perturbed
    ]
    return kernel(matrix, *operands, dtype=dtype), sum(terms[1:], terms[0]).astype(dtype)


def transpose(matrix: BagMatrix, known: dict[Role, Any], wanted: Role, dtype: DType) -> Any:
    kernel = _BY_RESULT[wanted]
    return kernel(matrix, *(known[role] for role in kernel.operands), dtype=dtype)


for _kernel in _BY_RESULT.values():
    _kernel.define_jvp(functools.partial(_jvp, _kernel))
    _kernel.define_transpose(transpose)
