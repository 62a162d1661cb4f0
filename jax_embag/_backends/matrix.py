"""A batch of bags as a sparse matrix, with a row per bag and a column per table row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._limits import fits_int32
from jax_embag._mesh import Spec
from jax_embag._promotion import canonical, sum_type
from jax_embag._types import DType

# The padding of a matrix whose ids have been renumbered, for a shard or under `vmap`.
NO_ROW = -1


def kernel_ids(ids: jax.Array, num_rows: int) -> jax.Array:
    """The ids as int32 or int64. One that wraps turns negative, and so stays out of range."""
    narrow = fits_int32(num_rows) and ids.dtype.itemsize <= 4
    return ids.astype(np.int32 if narrow else canonical(np.int64))


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BagMatrix:
    """Everything about a lookup that is not differentiated.

    The entry for an id is its weight times its scale, over its bag's divisor.

    Attributes:
        ids: int32 or int64; `[N]` with offsets, `[B, L]` without.
        offsets: int32 `[B + 1]`.
        divisors: `[B]`. A bag whose divisor is zero has no entries.
        scales: shaped like `ids`.
        gradient_scales: replaces `scales` in derivatives with respect to the table.
        num_rows: the table's height.
        padding: an id that does not count. It may lie outside the table.
        poison: whether any other id outside the table turns its bag into NaN. It never counts.
        native: whether to use native kernels on the platforms that have them.
        table_spec: the mesh axes of the table's rows and columns, for kernels that get no table.
    """

    ids: jax.Array
    offsets: jax.Array | None = None
    divisors: jax.Array | None = None
    scales: jax.Array | None = None
    gradient_scales: jax.Array | None = None
    num_rows: int = _static()
    padding: int | None = _static(None)
    poison: bool = _static(False)
    native: bool = _static()
    table_spec: Spec = dataclasses.field(default=((), ()), metadata={"static": True})

    @property
    def num_bags(self) -> int:
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def replace(self, **changes: Any) -> "BagMatrix":
        return dataclasses.replace(self, **changes)

    def for_table_gradient(self) -> "BagMatrix":
        return self.replace(scales=self.gradient_scales)

    def bag_starts(self) -> jax.Array:
        if self.offsets is None:
            return jnp.arange(self.num_bags, dtype=jnp.int32) * self.ids.shape[1]
        return self.offsets[:-1]

    def offsets_are_valid(self) -> jax.Array:
        if self.offsets is None:
            return jnp.array(True)
        ordered = jnp.all(self.offsets[1:] >= self.offsets[:-1])
        return ordered & (self.offsets[0] == 0) & (self.offsets[-1] <= self.ids.size)

    def counting(self) -> jax.Array:
        """Marks the ids that count."""
        return self._offered() & self._in_range()

    def bad(self) -> jax.Array:
        """Marks the ids that lie outside the table and are not padding."""
        return self._offered() & ~self._in_range()

    def factors(self, weights: jax.Array | None, dtype: DType) -> jax.Array | None:
        """The weights times the scales, or None if both are absent."""
        present = [x.astype(dtype) for x in (weights, self.scales) if x is not None]
        return present[0] * present[1] if len(present) == 2 else next(iter(present), None)

    def sum_type(self, dtype: DType, *operands: jax.Array | None) -> DType:
        """The type that sums run in, for a result of `dtype` from these operands."""
        floats = (self.divisors, self.scales, *operands)
        return sum_type(dtype, *(x.dtype for x in floats if x is not None))

    def _in_range(self) -> jax.Array:
        return (self.ids >= 0) & (self.ids < self.num_rows)

    def _offered(self) -> jax.Array:
        if self.offsets is None:
            offered = jnp.ones(self.ids.shape, bool)
        else:
            positions = jnp.arange(self.ids.size, dtype=jnp.int32)
            offered = (positions < self.offsets[-1]) & self.offsets_are_valid()
        return offered if self.padding is None else offered & (self.ids != self.padding)
