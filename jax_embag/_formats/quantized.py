"""Tables of 8, 4 or 2 bits an element, in PyTorch's layout. `ffi/common/types.h` describes it."""

import dataclasses
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.types import AnyArray, Array, ArrayInput, DType, HostArray
from jax_embag._formats.export_registry import exportable
from jax_embag._sharding import mesh as meshes
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_array, as_integers, describe, is_traced
from jax_embag._validation.scalars import choice, integer

_LAYOUTS = ("torch", "tbe")
_HALF = np.dtype("<f2")
# Conversions on the host take this many elements at a time, so that they need little memory.
BLOCK_ELEMENTS = 2**17


def check_bits(bits: int) -> int:
    if integer(bits, "bits") not in (8, 4, 2):
        raise ValueError(f"bits must be 8, 4 or 2, but got {bits}.")
    return int(bits)


def scale_type(bits: int, layout: str = "torch") -> DType:
    """The type of a row's scale and offset."""
    return np.dtype("<f4") if bits == 8 and layout == "torch" else _HALF


def row_bytes(features: int, bits: int, layout: str = "torch") -> int:
    return (features * bits + 7) // 8 + 2 * scale_type(bits, layout).itemsize


def too_fine_for_halves(pairs: HostArray, bits: int) -> HostArray:
    """Marks the rows whose values would move by over half a step if `pairs` became float16.

    `pairs [R, 2]` holds each row's scale and offset. A row's *grid* is the values `code * scale +
    offset` that it can hold, and a step is the scale.
    """
    with np.errstate(all="ignore"):
        errors = np.abs(pairs.astype(_HALF).astype(np.float32) - pairs)
    drift, step = errors[:, 0] * (2**bits - 1) + errors[:, 1], np.abs(pairs[:, 0])
    marked: HostArray = (drift > step / 2) & (step > 0)
    return marked


def halves_that_span(low: HostArray, high: HostArray, bits: int) -> HostArray:
    """Float16 scales and offsets `[R, 2]` whose grids cover `low [R, 1]` to `high [R, 1]`.

    The offset is rounded down and the scale up, so that no value is clipped.
    """
    largest = np.finfo(_HALF).max
    offset = low.astype(_HALF)
    offset = np.where(offset > low, np.nextafter(offset, -largest), offset)
    exact = (high - offset) / np.float32(2**bits - 1)
    scale = exact.astype(_HALF)
    scale = np.where((scale < exact) | (scale <= 0), np.nextafter(abs(scale), largest), scale)
    return np.hstack([scale, offset])


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTable:
    """A table whose elements are `code * scale + offset`, with a scale and an offset for each row.

    It stands wherever a table is read, `table[ids]` included, and has no gradient. It is a pytree
    of one array, which may be sharded by rows. Make one with `quantize` or `from_packed`.

    Attributes:
        packed: uint8 `[V, bytes]`, in PyTorch's layout.
        bits: 8, 4 or 2.
        features: the table's width.
    """

    packed: Any
    bits: int = jax.tree.static()
    features: int = jax.tree.static()

    @classmethod
    def from_packed(
        cls, packed: ArrayInput, bits: int, *, features: int | None = None, layout: str = "torch"
    ) -> Self:
        """A table from PyTorch's or FBGEMM's bytes.

        On the CPU, bytes in PyTorch's layout that are aligned to 64 are read in place, as those
        from `np.load(path, mmap_mode="r")` are.

        Args:
            packed: uint8 `[V, bytes]`.
            bits: 8, 4 or 2.
            features: the width, where the last byte of codes is not full, or where FBGEMM's
                `row_alignment` has padded the rows.
            layout: "torch" for that of `torch.ops.quantized`, or "tbe" for that of FBGEMM's
                table-batched inference.

        Examples:
            >>> import numpy as np
            >>> import jax_embag as je
            >>> row = np.array([[0x21, 0, 0x3C, 0, 0]], np.uint8)  # the scale 1 and the offset 0
            >>> je.QuantizedTable.from_packed(row, 4).dequantize().tolist()
            [[1.0, 2.0]]
        """
        bits, layout = check_bits(bits), choice(layout, "layout", _LAYOUTS)
        array = as_array(packed, "packed")
        if features is not None:
            features = integer(features, "features", least=0)
        if layout == "tbe" and array.ndim == 2 and array.dtype == np.uint8:
            array = _without_alignment(_on_host(array), bits, features)
        features = _width_of(array, bits, features, layout)
        if layout == "tbe":
            rows = _on_host(array)
            pairs = np.ascontiguousarray(rows[:, :4]).view(_HALF).astype(scale_type(bits))
            array = np.hstack([rows[:, 4:], pairs.view(np.uint8)])
        return cls(array if isinstance(array, Array) else jax.device_put(array), bits, features)

    def to_packed(self, layout: str = "torch") -> HostArray:
        """The bytes that `from_packed` reads, on the host. They may be read-only.

        At 8 bits, "tbe" rounds each scale and offset to float16, and raises if one overflows. A
        row that this would move by more than half a step gets the nearest codes on a new grid.
        """
        rows = _on_host(self.packed)
        if choice(layout, "layout", _LAYOUTS) == "torch":
            return rows
        codes, pairs = np.hsplit(rows, [-row_bytes(0, self.bits)])
        exact = np.ascontiguousarray(pairs).view(scale_type(self.bits))
        with np.errstate(over="ignore"):
            halves = exact.astype(_HALF)
        if (lost := np.flatnonzero((np.isinf(halves) & np.isfinite(exact)).any(1))).size:
            raise ValueError(
                f"Row {lost[0]} has the scale and offset {exact[lost[0]].tolist()}, which overflow "
                'the float16 of the layout "tbe". Use the layout "torch", or rescale the table.'
            )
        result = np.hstack([halves.view(np.uint8), codes])
        coarse = np.flatnonzero(too_fine_for_halves(exact, self.bits))
        step = max(BLOCK_ELEMENTS // max(self.features, 1), 1)
        for start in range(0, coarse.size if codes.size else 0, step):
            block = coarse[start : start + step]
            result[block] = _on_a_grid_of_halves(codes[block] * exact[block, :1] + exact[block, 1:])
        return result

    def dequantize(self) -> Array:
        """The float32 table `[V, D]` that this stands for."""
        return decode(self.checked("The table").packed, self.bits, self.features)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(rows, features)`, as for the table of floats."""
        return (*self.packed.shape[:-1], self.features)

    @property
    def dtype(self) -> DType:
        """float32, the type of the elements as a lookup reads them."""
        return np.dtype(np.float32)

    @property
    def nbytes(self) -> int:
        """The stored size, with each row's scale and offset."""
        return int(self.packed.size)

    def checked(self, name: str) -> Self:
        """Returns the table, after checking its bytes, which a tree map or a restore may change."""
        _width_of(self.packed, self.bits, self.features, "torch", f"{name}'s bytes")
        if meshes.spec_of(self.packed)[1]:
            raise ValueError(f"{name} is quantized, so only its rows can be split. Use P(axis).")
        return self

    def __getitem__(self, ids: Any) -> Array:
        """`dequantize()[ids]`, at the cost of those rows. `ids` are integers, a slice or `...`.

        As in JAX, a negative id counts from the end. An id outside the table raises if it is known,
        and gives a row of NaN if it is traced.
        """
        packed, height = self.checked("The table").packed, self.shape[0]
        if ids is ... or isinstance(ids, slice):
            return decode(packed[ids], self.bits, self.features)
        if isinstance(ids, tuple):
            raise TypeError(
                "A QuantizedTable gives whole rows. Index those, as in table[ids][:, 0]."
            )
        ids = as_integers(ids, "ids")
        known = known_values.on_host(ids)
        if known is not None and (bad := known[(known < -height) | (known >= height)]).size:
            raise IndexError(f"An id is {bad[0]}, but the table has {height} rows.")
        return take(self, ids)

    __iter__ = None  # Python would otherwise iterate by indexing, a call for each row.

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A QuantizedTable can only be looked up. For an array, call dequantize().")

    def __repr__(self) -> str:
        if not hasattr(self.packed, "shape"):
            return f"QuantizedTable({self.packed!r})"
        return f"QuantizedTable(shape={self.shape}, bits={self.bits})"


@always_jit(1, 2)
def decode(rows: Array, bits: int, features: int) -> Array:
    """The float32 values `[..., features]` of packed rows `[..., bytes]`."""
    dtype, leading = scale_type(bits), rows.shape[:-1]
    codes, pairs = rows[..., : -2 * dtype.itemsize], rows[..., -2 * dtype.itemsize :]
    pairs = jax.lax.bitcast_convert_type(pairs.reshape(*leading, 2, dtype.itemsize), dtype)
    parts = jnp.stack([codes >> shift & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    codes = parts.reshape(*leading, codes.shape[-1] * (8 // bits))[..., :features]
    pairs = pairs.astype(np.float32)
    return codes.astype(np.float32) * pairs[..., :1] + pairs[..., 1:]


@always_jit()
def take(table: QuantizedTable, ids: Array) -> Array:
    """`jnp.take(table.dequantize(), ids, axis=0)`, at the cost of those rows."""
    if ids.dtype.itemsize < 4:  # `jnp.take` adds the height to a negative id, in the id's own type.
        ids = ids.astype(np.int32)
    # Bytes that are all ones make the scale a NaN.
    return decode(jnp.take(table.packed, ids, axis=0, fill_value=255), table.bits, table.features)


def _on_host(packed: AnyArray) -> HostArray:
    if (rows := known_values.on_host(packed)) is None:
        where = "are traced" if is_traced(packed) else "lie partly in another process"
        raise TypeError(f"The bytes {where}, but this conversion runs on the host.")
    return rows


def _on_a_grid_of_halves(values: HostArray) -> HostArray:
    """Quantizes rows of floats to 8 bits in the layout "tbe", with float16 scales and offsets."""
    pairs = halves_that_span(values.min(1, keepdims=True), values.max(1, keepdims=True), 8)
    codes = np.rint((values - pairs[:, 1:]) / pairs[:, :1]).clip(0, 255)
    return np.hstack([pairs.view(np.uint8), codes.astype(np.uint8)])


def _without_alignment(rows: HostArray, bits: int, features: int | None) -> HostArray:
    """Cuts off the zeros that FBGEMM pads each row with, up to a multiple of `row_alignment`."""
    size = rows.shape[1]
    alignment = size & -size  # the largest power of two that divides the size
    if features is not None:
        used = row_bytes(features, bits, "tbe")
        return rows[:, :used] if size - used < alignment else rows
    if alignment > 1 and size > row_bytes(0, bits, "tbe") and not rows[:, -1].any():
        raise ValueError(
            f"Each row of {size} bytes ends in a zero, which may be codes or the padding of "
            "FBGEMM's row_alignment. Pass the table's width as features."
        )
    return rows


def _width_of(
    packed: AnyArray, bits: int, features: int | None, layout: str, name: str = "packed"
) -> int:
    extra = row_bytes(0, bits, layout)
    if features is None:
        wanted = f"D * {bits} / 8 + {extra}"
        features = max(packed.shape[-1] - extra, 0) * (8 // bits) if packed.ndim else 0
    else:
        wanted = str(row_bytes(features, bits, layout))
    if packed.dtype != np.uint8 or packed.shape[1:] != (row_bytes(features, bits, layout),):
        error = ValueError if packed.dtype == np.uint8 else TypeError
        raise error(
            f"{name} must be uint8[rows, {wanted}], but got {describe(packed)}. In the layout "
            f'"{layout}", a row has {wanted} bytes: its {bits}-bit codes, and {extra} for its '
            "scale and offset."
        )
    check_limits(num_rows=packed.shape[0], width=features)
    return features
