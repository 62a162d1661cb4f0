"""A batch of bags as a CSR matrix, with a row for each bag and a column for each table row."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import fits_int32
from jax_embag._base.promotion import accumulation_dtype, canonical
from jax_embag._base.types import Array, DType, Shaped
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import TableSharding

# When ids are renumbered for a shard, a stack or `vmap`, the padding id becomes NO_ROW, and every
# id outside its table becomes BAD_ID.
NO_ROW, BAD_ID = -1, -2


def kernel_ids(ids: Array, num_rows: int) -> Array:
    """The ids as int32 or int64. A huge unsigned id turns negative, and so stays out of range."""
    narrow = fits_int32(num_rows) and ids.dtype.itemsize <= 4
    return ids.astype(np.int32 if narrow else canonical(np.int64))


def saturated_int32(positions: Array, num_ids: int) -> Array:
    """Converts to int32. A value outside [0, num_ids] stays outside, and does not wrap into it."""
    if positions.dtype.itemsize == 8:
        positions = jnp.clip(positions.astype(np.int64), -1, num_ids + 1)
    return positions.astype(np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BagCSR:
    """Everything about a lookup that is not differentiated.

    The bags `[[4, 1], [], [3]]` are `ids=[4, 1, 3]` and `offsets=[0, 2, 2, 3]`. An id is *valid* if
    it lies before `offsets[-1]`, names a row of the table, and is not padding. The matrix's entry
    for a valid id is its weight times its scale, divided by its bag's divisor. The weights are
    differentiated, so they are passed beside this.

    Ragged bags may come in P *parts* of equally many bags, so that they can be sharded. The ids are
    then `[P, N]` and the offsets `[P, B / P + 1]`, and each part counts its offsets from 0.

    Attributes:
        ids: int32 or int64; `[N]` with offsets, and `[B, L]` without.
        offsets: int32 `[B + 1]`.
        divisors: `[B]`. A bag whose divisor is zero has no entries.
        scales: shaped like `ids`, or None for ones. `max_norm` sets them.
        gradient_scales: the same for the table's gradient. `scale_grad_by_freq` sets them.
        num_rows: the table's height.
        padding: an id that is passed over. It may lie outside the table.
        nan_on_bad_id: whether an id outside the table, unless it is padding, makes its bag NaN.
        offsets_checked: whether a kernel made the offsets, so that they are known to be valid.
        table_sharding: how the table is sharded. The kernels that compute the table's gradient
            need this, because the table is not among their operands.
    """

    ids: Array
    offsets: Array | None = None
    divisors: Array | None = None
    scales: Array | None = None
    gradient_scales: Array | None = None
    num_rows: int = jax.tree.static()
    padding: int | None = jax.tree.static(default=None)
    nan_on_bad_id: bool = jax.tree.static(default=False)
    offsets_checked: bool = jax.tree.static(default=False)
    table_sharding: TableSharding | None = jax.tree.static(default=None)

    @property
    def num_bags(self) -> int:
        if self.offsets is None:
            return self.ids.shape[0]
        return math.prod(self.offsets.shape[:-1]) * (self.offsets.shape[-1] - 1)

    @property
    def in_parts(self) -> bool:
        return self.offsets is not None and self.offsets.ndim == 2

    @property
    def bag_axes(self) -> meshes.Axes:
        """The mesh axes that shard the bags. Ragged bags can be sharded only if in parts."""
        if self.offsets is None:
            return meshes.spec_of(self.ids)[0]
        return max(meshes.spec_of(x)[0] for x in (self.ids, self.offsets)) if self.in_parts else ()

    @property
    def table_is_short(self) -> bool:
        """Whether `num_rows < min(num_bags, ids.size)`. Its dense gradient is then the smaller."""
        sizes = self.num_rows, self.num_bags, self.ids.size
        return all(isinstance(x, int) for x in sizes) and sizes[0] < min(sizes[1:])

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_gradient_scales(self) -> Self:
        return self.replace(scales=self.gradient_scales)

    def with_sharding_of(self, table: Shaped) -> Self:
        return self.replace(table_sharding=TableSharding.of(table))

    def bag_starts(self) -> Array:
        """The position of each bag's first id. Any parts must have been joined."""
        if self.offsets is None:
            return jnp.arange(self.num_bags, dtype=jnp.int32) * self.ids.shape[1]
        return self.offsets[:-1]

    def offsets_are_valid(self) -> Array:
        """Whether the offsets start at 0, never fall and stay within the ids; a flag per part."""
        if (offsets := self.offsets) is None or self.offsets_checked:
            return jnp.array(True)
        ordered = jnp.all(offsets[..., 1:] >= offsets[..., :-1], axis=-1)
        return ordered & (offsets[..., 0] == 0) & (offsets[..., -1] <= self.ids.shape[-1])

    def where_offsets_valid(self, per_bag: Array, otherwise: float) -> Array:
        """Returns `per_bag [B, D]`, with `otherwise` for the bags of any part with bad offsets."""
        valid = self.offsets_are_valid()
        if self.offsets is not None and valid.ndim:
            by_part = valid[:, None] & jnp.ones((1, self.offsets.shape[1] - 1), bool)
            valid = meshes.reshape_leading(by_part, (self.num_bags, 1))
        return jnp.where(valid, per_bag, otherwise)

    def valid_mask(self) -> Array:
        return self._used_mask() & self._in_table()

    def bad_mask(self) -> Array:
        """Marks the ids that would be valid if they did not lie outside the table."""
        return self._used_mask() & ~self._in_table()

    def scaled_weights(self, weights: Array | None, dtype: DType) -> Array | None:
        """Each id's weight times its scale. Either may be absent; if both are, it gives None."""
        present = [x.astype(dtype) for x in (weights, self.scales) if x is not None]
        return functools.reduce(jnp.multiply, present) if present else None

    def accumulation_dtype(self, dtype: DType, *operands: Array | None) -> DType:
        """The type that sums run in, for a result of `dtype` from these operands."""
        floats = (self.divisors, self.scales, *operands)
        return accumulation_dtype(dtype, *(x.dtype for x in floats if x is not None))

    def _in_table(self) -> Array:
        return (self.ids >= 0) & (self.ids < self.num_rows)

    def _used_mask(self) -> Array:
        """Marks the ids that belong to a bag and are not padding."""
        if self.offsets is None:
            in_bag = jnp.ones(self.ids.shape, bool)
        else:
            positions = jnp.arange(self.ids.shape[-1], dtype=jnp.int32)
            positions = positions[None] if self.in_parts else positions
            in_bag = positions < self.offsets[..., -1:]
            if not self.offsets_checked:
                in_bag &= self.offsets_are_valid()[..., None]
        return in_bag if self.padding is None else in_bag & (self.ids != self.padding)
