"""`quantize`: packs a table a block of rows at a time, so that it needs little memory."""

import contextlib
import mmap
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_embag._base.types import Array, ArrayInput, HostArray
from jax_embag._formats.quantized import (
    BLOCK_ELEMENTS,
    QuantizedTable,
    check_bits,
    halves_that_span,
    row_bytes,
    scale_type,
    too_fine_for_halves,
)
from jax_embag._formats.table_input import ALIGNMENT
from jax_embag._ops.refine_scales import fit_grid
from jax_embag._primitives.kernel import Kernel, Result
from jax_embag._sharding import mesh as meshes
from jax_embag._validation.arrays import as_table, is_traced
from jax_embag._validation.scalars import flag


def quantize(table: ArrayInput, bits: int = 8, *, refine: bool = True) -> QuantizedTable:
    """Stores each element in 8, 4 or 2 bits, with a scale and an offset for each row.

    It runs on the host. Beyond its result it needs only a few megabytes, also for a table that is a
    memory-mapped file. The result is on the table's devices, with its rows sharded alike. Under
    `jax.eval_shape` it gives the result's shape, as a target to restore a checkpoint into.

    Args:
        table: `[V, D]` floats, of any width.
        bits: 8, 4 or 2.
        refine: fits each row's scale and offset for less squared error, which may clip its extreme
            elements. Without it they span the row's range, and the bytes equal PyTorch's.

    Raises:
        ValueError: for a row that is not finite, or whose scale or offset overflows. At 4 and 2
            bits those are float16.

    Examples:
        >>> import jax_embag as je
        >>> table = je.quantize([[0.0, 1.0, 2.0, 3.0], [10.0, 10.0, 40.0, 20.0]], bits=2)
        >>> table.nbytes, je.embedding_bag(table, [[0, 1]], mode="sum").tolist()
        (10, [[10.0, 11.0, 42.0, 23.0]])
    """
    bits, refine = check_bits(bits), flag(refine, "refine")
    if isinstance(table, QuantizedTable):
        raise TypeError(f"table is already quantized, at {table.bits} bits. Start from its floats.")
    if is_traced(table):
        floats = as_table(table)
        return QuantizedTable(_only_the_shape(floats, bits=bits), bits, floats.shape[1])
    # A PyTorch tensor is converted block by block, because converting it copies it.
    is_tensor = hasattr(table, "detach") and getattr(table, "ndim", 0) == 2
    source: Any = table if is_tensor else as_table(table)
    with jax.core.eval_context():  # A function that is being traced may close over the table.
        if isinstance(source, Array):
            packed = _packed_shards(source, bits, refine)
        else:
            packed = jax.device_put(_packed(source, 0, bits, refine))
    return QuantizedTable(packed, bits, source.shape[1])


class _OnlyTheShape(Kernel[Array]):
    """Stands for the bytes of a traced table. It has their shape, and refuses to be compiled."""

    has_native = False

    def result_types(self, table: Array, *, bits: int) -> list[Result]:
        shape = table.shape[0], row_bytes(table.shape[1], bits)
        return [Result(shape, np.dtype(np.uint8), meshes.spec_of(table)[:1])]

    def reference(self, table: Array, *, bits: int) -> Array:
        raise TypeError("table is traced, but quantize runs on the host. Call it outside jit.")


_only_the_shape = _OnlyTheShape("quantize")


def _packed_shards(source: Array, bits: int, refine: bool) -> Array:
    """Packs each shard of rows once, and puts its bytes on every device that holds those rows."""
    sharding = source.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[:1]))
    by_start: dict[int, HostArray] = {}
    parts: list[Array] = []
    for shard in jax.device_put(source, sharding).addressable_shards:
        if (start := shard.index[0].start or 0) not in by_start:
            rows = np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data
            with jax.set_mesh(None):
                by_start[start] = _packed(rows, start, bits, refine)
        parts.append(jax.device_put(by_start[start], shard.device if source.committed else None))
    shape = len(source), row_bytes(source.shape[1], bits)
    if isinstance(sharding, NamedSharding):
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)
    return parts[0]


def _packed(table: Any, first_row: int, bits: int, refine: bool) -> HostArray:
    """Packs a table into memory that is aligned, so that JAX need not copy it.

    `first_row` is the number of the table's first row in error messages.
    """
    height, width = table.shape
    shape = height, row_bytes(width, bits)
    memory = np.empty(shape[0] * shape[1] + ALIGNMENT, np.uint8)
    packed = np.ndarray(shape, np.uint8, memory, offset=-memory.ctypes.data % ALIGNMENT)
    step = max(min(BLOCK_ELEMENTS // max(width, 1), height), 1)
    for start in range(0, height, step):
        start = min(start, height - step)  # The last block overlaps, to save a compilation.
        block = np.asarray(as_table(table[start : start + step]))
        with np.errstate(all="ignore"):
            rows = block.astype(np.float32, order="C")
            packed[start : start + step] = _packed_block(rows, first_row + start, bits, refine)
        _release_file_pages(table)
    return packed


def _packed_block(rows: HostArray, first_row: int, bits: int, refine: bool) -> HostArray:
    top = np.float32(2**bits - 1)
    filled = rows if rows.size else np.zeros((len(rows), 1), np.float32)
    low, high = filled.min(1, keepdims=True), filled.max(1, keepdims=True)
    pairs, inverse = _over_the_range(low, high, bits)
    if (bad := np.flatnonzero(~np.isfinite(pairs).all(1))).size:
        raise ValueError(
            f"Row {first_row + bad[0]} runs from {low[bad[0], 0]} to {high[bad[0], 0]}, which "
            f"{bits} bits cannot hold: its scale and offset must be finite in {pairs.dtype}."
        )
    codes = _codes(rows, pairs, inverse, top)
    if refine and rows.size:
        spans = np.where(high > low, high - low, np.float32(1))
        fitted = np.asarray(fit_grid((rows - low) / spans, bits)) * spans
        fitted += low * np.array([0, 1], np.float32)
        grids = [fitted.astype(pairs.dtype)]
        # The nearest float16 to a tiny scale may be far too small, or zero.
        if bits < 8 and (too_fine := too_fine_for_halves(fitted, bits)[:, None]).any():
            grids.append(np.where(too_fine, halves_that_span(low, high, bits), pairs))
        for grid in grids:
            new_codes = _codes(rows, grid, 1 / grid[:, :1].astype(np.float32), top)
            # Rounding or an overflow can make a fitted grid worse, so each row keeps the better.
            better = _errors(rows, new_codes, grid, spans) < _errors(rows, codes, pairs, spans)
            pairs, codes = np.where(better, grid, pairs), np.where(better, new_codes, codes)
    return np.hstack([_bytes_of(codes.astype(np.uint8), bits), pairs.view(np.uint8)])


def _over_the_range(low: HostArray, high: HostArray, bits: int) -> tuple[HostArray, HostArray]:
    """The scales and offsets `[R, 2]` that span each row, and the factor that gives its codes.

    The factor is about 1 / scale. Every step rounds as PyTorch's does, so that the bytes are equal.
    """
    top, dtype = np.float32(2**bits - 1), scale_type(bits)
    if bits == 8:
        return np.hstack([(high - low) / top, low]), top / (high - low + np.float32(1e-8))
    offset = low.astype(dtype)
    scale = ((high - offset) / top).astype(dtype)
    scale[scale == 0] = 1
    return np.hstack([scale, offset]), 1 / scale.astype(np.float32)


def _codes(rows: HostArray, pairs: HostArray, inverse: HostArray, top: np.float32) -> HostArray:
    codes: HostArray = np.rint((rows - pairs[:, 1:].astype(np.float32)) * inverse).clip(0, top)
    return codes


def _errors(rows: HostArray, codes: HostArray, pairs: HostArray, unit: HostArray) -> HostArray:
    """Each row's squared error `[R, 1]`. Dividing by `unit` keeps the squares from overflowing."""
    scale, offset = np.hsplit(pairs.astype(np.float32), 2)
    differences = (codes * scale + offset - rows) / unit
    errors: HostArray = np.einsum("ij,ij->i", differences, differences)[:, None]
    return errors


def _bytes_of(codes: HostArray, bits: int) -> HostArray:
    """Packs `8 // bits` codes into each byte, the first one into the lowest bits."""
    per_byte = 8 // bits
    packed = codes[:, ::per_byte].copy()
    for i in range(1, per_byte):
        part = codes[:, i::per_byte]
        packed[:, : part.shape[1]] |= part << i * bits
    return packed


def _release_file_pages(table: object) -> None:
    """Releases the pages of a read-only mapped file from this process. They stay in the cache."""
    while isinstance(table, np.ndarray):
        table = table.base
    if isinstance(table, mmap.mmap) and memoryview(table).readonly:
        with contextlib.suppress(OSError):  # This fails if the pages are locked.
            table.madvise(mmap.MADV_DONTNEED)
