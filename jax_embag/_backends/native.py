"""The kernels on bags as XLA FFI calls. `ffi/common/operands.h` checks what is sent from here."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._backends import selection
from jax_embag._backends.matrix import BagMatrix
from jax_embag._types import DType

_Result = jax.ShapeDtypeStruct


def call(
    kernel: str,
    operands: Sequence[jax.Array | None],
    results: Sequence[_Result],
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """An operand of None is sent as an empty array."""
    absent = jnp.zeros(0, np.float32)
    return jax.ffi.ffi_call(f"jax_embag_{kernel}", results, input_output_aliases=aliases)(
        *(absent if x is None else x for x in operands), **attributes
    )


def height(num_rows: int) -> jax.Array:
    """Carries a table's height in an empty array's shape, where it may be symbolic."""
    return jnp.zeros((0, num_rows), np.float32)


def _call(
    kernel: str,
    matrix: BagMatrix,
    operands: Sequence[jax.Array | None],
    results: Sequence[_Result],
    *,
    sorts: bool = False,
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Sequence[jax.Array]:
    # Scratch is a result that nothing reads, so XLA allocates it and counts it as temporary.
    scratch = _Result((matrix.ids.size + 1, selection.cpu.SCRATCH_BYTES_PER_ID), np.uint8)
    return call(
        kernel,
        (matrix.ids, matrix.offsets, *operands),
        [*results, scratch] if sorts else results,
        aliases,
        has_padding=matrix.padding is not None,
        padding=np.int64(matrix.padding or 0),
        **attributes,
    )


def _with_narrow_ids(matrix: BagMatrix) -> BagMatrix:
    """The pooling kernels come in every shape only for int32 ids, which halves their number."""
    limits, rows = np.iinfo(np.int32), matrix.num_rows
    if matrix.ids.dtype == np.int32 or not isinstance(rows, int) or rows > limits.max:
        return matrix
    return matrix.replace(ids=jnp.clip(matrix.ids, limits.min, limits.max).astype(np.int32))


def _cast(x: jax.Array | None, dtype: DType) -> jax.Array | None:
    return None if x is None else x.astype(dtype)


def _sum_operands(
    matrix: BagMatrix, rows: jax.Array, weights: jax.Array | None, dtype: DType
) -> list[jax.Array | None]:
    wide = matrix.sum_type(dtype, rows, weights)
    return [rows, matrix.factors(weights, wide), _cast(matrix.divisors, wide)]


def pool(
    matrix: BagMatrix, table: jax.Array, weights: jax.Array | None, *, dtype: DType
) -> jax.Array:
    out = _Result((matrix.num_bags, table.shape[1]), dtype)
    operands = _sum_operands(matrix, table, weights, dtype)
    return _call("pool", _with_narrow_ids(matrix), operands, [out], poison=matrix.poison)[0]


def pool_transpose(
    matrix: BagMatrix, cotangent: jax.Array, weights: jax.Array | None, *, dtype: DType
) -> jax.Array:
    out = _Result((matrix.num_rows, cotangent.shape[1]), dtype)
    operands = _sum_operands(matrix, cotangent, weights, dtype)
    return _call("pool_transpose", matrix, operands, [out], sorts=True)[0]


def row_dot(
    matrix: BagMatrix, table: jax.Array, cotangent: jax.Array, *, dtype: DType
) -> jax.Array:
    wide = matrix.sum_type(dtype, table, cotangent)
    operands = [table, cotangent.astype(wide), _cast(matrix.divisors, wide)]
    dots = _call("row_dot", matrix, operands, [_Result(matrix.ids.shape, wide)])[0]
    return (dots if matrix.scales is None else dots * matrix.scales.astype(wide)).astype(dtype)


def _max_pool(
    matrix: BagMatrix, table: jax.Array, dtype: DType, with_winners: bool
) -> Sequence[jax.Array]:
    shape = (matrix.num_bags, table.shape[1])
    results = [_Result(shape, dtype), _Result(shape if with_winners else (0,), np.int32)]
    scales = matrix.factors(None, matrix.sum_type(dtype, table))
    matrix = _with_narrow_ids(matrix)
    return _call("max_pool", matrix, [table, scales], results, poison=matrix.poison)


def max_pool(matrix: BagMatrix, table: jax.Array, *, dtype: DType) -> jax.Array:
    return _max_pool(matrix, table, dtype, with_winners=False)[0]


def argmax_pool(matrix: BagMatrix, table: jax.Array, *, dtype: DType) -> Sequence[jax.Array]:
    return _max_pool(matrix, table, dtype, with_winners=True)


def pick_transpose(
    matrix: BagMatrix, cotangent: jax.Array, winners: jax.Array, *, dtype: DType
) -> jax.Array:
    out = _Result((matrix.num_rows, cotangent.shape[1]), dtype)
    return _call("pick_transpose", matrix, [cotangent, winners], [out], sorts=True)[0]


def id_norms(matrix: BagMatrix, table: jax.Array, *, p: float, dtype: DType) -> jax.Array:
    out = _Result(matrix.ids.shape, dtype)
    return _call("id_norms", matrix, [table], [out], p=np.float64(p))[0]


def id_counts(matrix: BagMatrix) -> jax.Array:
    out = _Result(matrix.ids.shape, np.int32)
    return _call("id_counts", matrix, [height(matrix.num_rows)], [out], sorts=True)[0]


def bag_sizes(matrix: BagMatrix) -> jax.Array:
    return _call(
        "bag_sizes", matrix, [height(matrix.num_rows)], [_Result((matrix.num_bags,), np.int32)]
    )[0]


def id_bags(offsets: jax.Array, *, num_ids: int) -> jax.Array:
    return call("id_bags", [offsets], [_Result((num_ids,), np.int32)])[0]


def put_rows(matrix: BagMatrix, table: jax.Array, rows: jax.Array) -> jax.Array:
    out = _Result(table.shape, table.dtype)
    return _call("put_rows", matrix, [table, rows], [out], aliases={2: 0})[0]


def multi_take(ids: jax.Array, tables: Sequence[jax.Array], *, poison: bool) -> jax.Array:
    out = _Result((ids.shape[0], sum(table.shape[1] for table in tables)), tables[0].dtype)
    return call("multi_take", [ids, *tables], [out], poison=poison)[0]


def multi_take_transpose(
    ids: jax.Array, cotangent: jax.Array, *, shapes: Sequence[tuple[int, ...]]
) -> Sequence[jax.Array]:
    per_id = selection.cpu.MULTI_SCRATCH_BYTES_PER_ID
    scratch = _Result((len(shapes), ids.shape[0] + 1, per_id), np.uint8)
    results = [scratch, *(_Result(shape, cotangent.dtype) for shape in shapes)]
    return call("multi_take_transpose", [ids, cotangent], results)[1:]
