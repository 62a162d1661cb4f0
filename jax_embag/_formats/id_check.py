"""What a lookup demands of its ids and offsets. `ffi/common/id_check.h` has the same rules."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, ArrayLike
from jax_embag._formats import segments


class Fault(NamedTuple):
    """The first value of an array that lies outside `[low, high]`. Ignore it unless `found`."""

    found: Array
    position: Array
    value: Array
    low: Array
    high: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IdCheck:
    """The ids and offsets of one lookup, and the heights of the tables that the ids must lie in.

    Attributes:
        ids: int32 or int64, of any shape.
        offsets: int32 `[..., B + 1]` for ids `[..., N]`. Ids past a closing offset are not checked.
        heights: each table's height. With offsets, each table takes an equal share of the bags, in
            order. Without offsets, the ids' last axis runs over the tables, unless there is only
            one table. If `heights` is empty, only the offsets are checked.
    """

    ids: Array
    offsets: Array | None
    heights: tuple[int, ...] = jax.tree.static()

    def faults(self) -> dict[str, Fault]:
        """`{"offsets": Fault, "indices": Fault}`, without arrays that are empty or unchecked."""
        faults = {}
        if (offsets := self.offsets) is not None and 0 not in offsets.shape:
            first = jnp.zeros_like(offsets[..., :1])
            low = jnp.concatenate([first, offsets[..., :-1]], -1)
            high = jnp.concatenate([first, jnp.full_like(offsets[..., 1:], self.ids.shape[-1])], -1)
            faults["offsets"] = _first_outside(offsets, low, high, True)
        if self.heights and 0 not in self.ids.shape:
            tables, heights = self._tables(), jnp.array(self.heights, self.ids.dtype)
            high = heights[0] if len(heights) == 1 else segments.take(heights, tables)
            faults["indices"] = _first_outside(self.ids, 0, high - 1, tables < len(heights))
        return faults

    def _tables(self) -> Array:
        """Each id's table, or the number of tables if it lies past the closing offset."""
        count, shape = len(self.heights), self.ids.shape
        if self.offsets is None and count == 1:
            return jnp.zeros(shape, np.int32)
        positions = jax.lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
        if self.offsets is None:
            return positions
        if count == 1:
            return (positions >= self.offsets[..., -1:]).astype(np.int32)
        edges = jnp.arange(count + 1) * ((self.offsets.shape[-1] - 1) // count)
        parts = self.offsets[..., edges].reshape(math.prod(shape[:-1]), count + 1)
        return jax.vmap(lambda part: segments.segment_ids(part, shape[-1]))(parts).reshape(shape)


def _first_outside(values: Array, low: ArrayLike, high: ArrayLike, read: ArrayLike) -> Fault:
    bad = ((values < low) | (values > high)) & read
    first = jnp.argmax(bad.ravel())
    position = jnp.array(jnp.unravel_index(first, values.shape), np.int32)
    found = (jnp.broadcast_to(x, values.shape).ravel()[first] for x in (values, low, high))
    return Fault(bad.any(), position, *found)
