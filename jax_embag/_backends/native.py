"""The kernels on bags as XLA FFI calls. `ffi/common/operands.h` checks what is sent from here."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._backends.matrix import BagMatrix
from jax_embag._backends.platforms import Platform, Work
from jax_embag._limits import fits_int32
from jax_embag._promotion import sum_type
from jax_embag._types import Arrays, DType

_Result = jax.ShapeDtypeStruct
Results = Sequence[jax.ShapeDtypeStruct]
_NO_WORK = Work()


def call(
    on: Platform,
    kernel: str,
    operands: Sequence[jax.Array | None],
    results: Results,
    work: Work = _NO_WORK,
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Arrays:
    """An operand of None is sent as an empty array."""
    size = on.scratch_bytes(kernel, work)
    # Scratch is a result that nothing reads, so XLA allocates it and counts it as temporary.
    scratch = [] if size is None else [_Result((size,), np.uint8)]
    absent = jnp.zeros(0, np.float32)
    outputs = jax.ffi.ffi_call(
        on.prefix + kernel, [*results, *scratch], input_output_aliases=aliases
    )(*(absent if x is None else x for x in operands), **attributes)
    return outputs[: len(results)]


def height(num_rows: int) -> jax.Array:
    """Carries a table's height in an empty array's shape, where it may be symbolic."""
    return jnp.zeros((0, num_rows), np.float32)


def _call(
    on: Platform,
    kernel: str,
    matrix: BagMatrix,
    operands: Sequence[jax.Array | None],
    results: Results,
    row_bytes: Any = 0,
    **options: Any,
) -> Arrays:
    sums_fixed_bags = matrix.offsets is None and not kernel.endswith("transpose")
    return call(
        on,
        kernel,
        (_ids_for(on, matrix), matrix.offsets, *operands),
        results,
        Work(matrix.ids.size, row_bytes, matrix.ids.shape[1] if sums_fixed_bags else None),
        has_padding=matrix.padding is not None,
        padding=np.int64(matrix.padding or 0),
        **options,
    )


def _ids_for(on: Platform, matrix: BagMatrix) -> jax.Array:
    """The CPU's kernels come in every shape only for int32 ids."""
    limits = np.iinfo(np.int32)
    if matrix.ids.dtype == np.int32 or not (on.narrows_ids and fits_int32(matrix.num_rows)):
        return matrix.ids
    return jnp.clip(matrix.ids, limits.min, limits.max).astype(np.int32)


def _cast(x: jax.Array | None, dtype: DType) -> jax.Array | None:
    return None if x is None else x.astype(dtype)


def _sum(
    on: Platform,
    kernel: str,
    matrix: BagMatrix,
    rows: jax.Array,
    weights: jax.Array | None,
    out: _Result,
    **attributes: Any,
) -> jax.Array:
    wide = matrix.sum_type(out.dtype, rows, weights)
    operands = [rows, matrix.factors(weights, wide), _cast(matrix.divisors, wide)]
    row_bytes = rows.shape[1] * wide.itemsize
    return _call(on, kernel, matrix, operands, [out], row_bytes, **attributes)[0]


def pool(
    on: Platform, matrix: BagMatrix, table: jax.Array, weights: jax.Array | None, *, dtype: DType
) -> jax.Array:
    out = _Result((matrix.num_bags, table.shape[1]), dtype)
    return _sum(on, "pool", matrix, table, weights, out, poison=matrix.poison)


def pool_transpose(
    on: Platform,
    matrix: BagMatrix,
    cotangent: jax.Array,
    weights: jax.Array | None,
    *,
    dtype: DType,
) -> jax.Array:
    out = _Result((matrix.num_rows, cotangent.shape[1]), dtype)
    return _sum(on, "pool_transpose", matrix, cotangent, weights, out)


def row_dot(
    on: Platform, matrix: BagMatrix, table: jax.Array, cotangent: jax.Array, *, dtype: DType
) -> jax.Array:
    wide = matrix.sum_type(dtype, table, cotangent)
    operands = [table, cotangent.astype(wide), _cast(matrix.divisors, wide)]
    dots = _call(on, "row_dot", matrix, operands, [_Result(matrix.ids.shape, wide)])[0]
    return (dots if matrix.scales is None else dots * matrix.scales.astype(wide)).astype(dtype)


def _max_pool(
    on: Platform, matrix: BagMatrix, table: jax.Array, dtype: DType, with_winners: bool
) -> Arrays:
    shape, wide = (matrix.num_bags, table.shape[1]), matrix.sum_type(dtype, table)
    results = [_Result(shape, dtype), _Result(shape if with_winners else (0,), np.int32)]
    operands, row_bytes = [table, matrix.factors(None, wide)], shape[1] * wide.itemsize
    return _call(on, "max_pool", matrix, operands, results, row_bytes, poison=matrix.poison)


def max_pool(on: Platform, matrix: BagMatrix, table: jax.Array, *, dtype: DType) -> jax.Array:
    return _max_pool(on, matrix, table, dtype, with_winners=False)[0]


def argmax_pool(on: Platform, matrix: BagMatrix, table: jax.Array, *, dtype: DType) -> Arrays:
    return _max_pool(on, matrix, table, dtype, with_winners=True)


def pick_transpose(
    on: Platform, matrix: BagMatrix, cotangent: jax.Array, winners: jax.Array, *, dtype: DType
) -> jax.Array:
    out = _Result((matrix.num_rows, cotangent.shape[1]), dtype)
    row_bytes = cotangent.shape[1] * sum_type(dtype, cotangent.dtype).itemsize
    return _call(on, "pick_transpose", matrix, [cotangent, winners], [out], row_bytes)[0]


def id_norms(
    on: Platform, matrix: BagMatrix, table: jax.Array, *, p: float, dtype: DType
) -> jax.Array:
    out = _Result(matrix.ids.shape, dtype)
    return _call(on, "id_norms", matrix, [table], [out], p=np.float64(p))[0]


def id_counts(on: Platform, matrix: BagMatrix) -> jax.Array:
    out = _Result(matrix.ids.shape, np.int32)
    return _call(on, "id_counts", matrix, [height(matrix.num_rows)], [out])[0]


def bag_sizes(on: Platform, matrix: BagMatrix) -> jax.Array:
    out = _Result((matrix.num_bags,), np.int32)
    return _call(on, "bag_sizes", matrix, [height(matrix.num_rows)], [out], out.dtype.itemsize)[0]


def id_bags(on: Platform, results: Results, offsets: jax.Array, **_: Any) -> Arrays:
    return call(on, "id_bags", [offsets], results)


def put_rows(on: Platform, matrix: BagMatrix, table: jax.Array, rows: jax.Array) -> jax.Array:
    out = _Result(table.shape, table.dtype)
    return _call(on, "put_rows", matrix, [table, rows], [out], aliases={2: 0})[0]


def multi_take(
    on: Platform, results: Results, *arrays: jax.Array, poison: bool, **_: Any
) -> Arrays:
    return call(on, "multi_take", arrays, results, poison=poison)


def multi_take_transpose(
    on: Platform, results: Results, ids: jax.Array, cotangent: jax.Array, **_: Any
) -> Arrays:
    widest = functools.reduce(jax.core.max_dim, (table.shape[1] for table in results))
    work = Work(len(results) * (ids.shape[0] + 1), widest * sum_type(cotangent.dtype).itemsize)
    return call(on, "multi_take_transpose", [ids, cotangent], results, work)
