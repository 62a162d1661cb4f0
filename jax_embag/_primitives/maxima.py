"""Column-wise maxima of rows. Once the winners are known, the derivative is linear: `pick`."""

from typing import Any

import jax

from jax_embag._backends import native, pure
from jax_embag._backends.matrix import BagMatrix
from jax_embag._primitives import shards
from jax_embag._primitives.kernel import Kernel, Operands
from jax_embag._primitives.roles import Role
from jax_embag._types import DType

_TABLE, _POOLED, _WINNERS = Role.TABLE, Role.POOLED, Role.WINNERS

max_pool = Kernel("max_pool", (_TABLE,), (_POOLED,), pure.max_pool, native.max_pool, shards.maximum)
argmax_pool = Kernel(
    "argmax_pool",
    (_TABLE,),
    (_POOLED, _WINNERS),
    pure.argmax_pool,
    native.argmax_pool,
    shards.first_maximum,
)
# Only forward mode and second derivatives run `pick`, and it is a single gather of [B, D].
pick = Kernel("pick", (_TABLE, _WINNERS), (_POOLED,), pure.pick, None, shards.sum_of_picks)
pick_transpose = Kernel(
    "pick_transpose", (_POOLED, _WINNERS), (_TABLE,), pure.pick_transpose, native.pick_transpose
)


def _argmax_jvp(
    matrix: BagMatrix, operands: Operands, tangents: Operands, *, dtype: DType
) -> tuple[Operands, jax.Array]:
    maxima, winners = argmax_pool(matrix, *operands, dtype=dtype)
    return (maxima, winners), pick(matrix, *tangents, winners, dtype=dtype)


def _max_jvp(*args: Any, dtype: DType) -> tuple[jax.Array, jax.Array]:
    (maxima, _), tangent = _argmax_jvp(*args, dtype=dtype)
    return maxima, tangent


def _define_linear(kernel: Kernel, transposed: Kernel) -> None:
    def jvp(matrix: BagMatrix, operands: Operands, tangents: Operands, *, dtype: DType) -> Any:
        tangent = kernel(matrix, tangents[0], operands[1], dtype=dtype)
        return kernel(matrix, *operands, dtype=dtype), tangent

    def transpose(matrix: BagMatrix, known: dict[Role, Any], _: Role, dtype: DType) -> Any:
        return transposed(matrix, known[kernel.results[0]], known[_WINNERS], dtype=dtype)

    kernel.define_jvp(jvp)
    kernel.define_transpose(transpose)


argmax_pool.define_jvp(_argmax_jvp)
max_pool.define_jvp(_max_jvp)
_define_linear(pick, pick_transpose)
_define_linear(pick_transpose, pick)
