"""A row-sparse gradient, kept as the factors of a product so that no row is stored for each id.

Both forms are made so that zeros in every field touch no row. `ffi/common/run_jobs.h` describes
them to the kernels.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _mesh
from jax_embag._backends.split import Split
from jax_embag._types import Arrays, DType


@dataclasses.dataclass(frozen=True, kw_only=True)
class Factors:
    """Entry i stands for `weights[i] * values[sources[i]]`.

    Attributes:
        values: `[B, D]`, float32 or float64; usually a lookup's cotangent.
        sources: int32 `[N]`. An entry whose source is -1 touches its row and adds nothing.
        weights: `[N]`, of the values' type, or None for ones.
        gate: int32 `[B, D]`. For `max`, an entry adds only the elements at which this is its tag.
        tags: int32 `[N]`.
        scales: a scalar that multiplies everything, or one for each run, or None for 1.
        split: the table's. Every device holds all the `Entries`, and the `Runs` of its own rows.
    """

    values: jax.Array
    sources: jax.Array | None = None
    weights: jax.Array | None = None
    gate: jax.Array | None = None
    tags: jax.Array | None = None
    scales: jax.Array | None = None
    split: Split | None = dataclasses.field(default=None, metadata={"static": True})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def astype(self, dtype: DType) -> Self:
        floats = {name: getattr(self, name) for name in ("values", "weights", "scales")}
        return self.replace(**jax.tree.map(lambda x: x.astype(dtype), floats))

    def scaled(self, factor: Any) -> Self:
        factor = jnp.asarray(factor, self.values.dtype)
        return self.replace(scales=factor if self.scales is None else self.scales * factor)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Entries(Factors):
    """Entries in any order.

    Attributes:
        keys: uint32 `[N]`; the row that each entry adds to, plus one. A key of 0 drops its entry.
    """

    sources: jax.Array
    keys: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Runs(Factors):
    """Entries grouped into a run for each touched row.

    With a split, each array but the shared ones is that of every shard of rows, laid end to end,
    and a row is counted from its shard's first.

    Attributes:
        count: an int32 scalar; how many runs are in use.
        rows: uint32 `[R]`; the row of each run, rising.
        offsets: int32 `[R + 1]`; each run's first entry. If None, there are no entries and run i's
            sum is `values[i]`.
    """

    count: jax.Array
    rows: jax.Array
    offsets: jax.Array | None = None

    def in_use(self) -> jax.Array:
        if self.split is None:
            return jnp.arange(self.rows.size, dtype=np.int32) < self.count
        return self.on_shards(Runs.in_use, (), [1])[0]

    def on_shards(self, function: Callable[..., Any], args: Any, ndims: Sequence[int]) -> Arrays:
        """`Split.each`, for a function that takes one shard's runs first."""
        split = self.split
        assert split is not None

        def of_shard(runs: Runs, *own: Any) -> Any:
            return function(runs.replace(count=runs.count[0]), *own)

        def placed(x: jax.Array) -> Any:
            """The caller may have moved the leaves since they were made."""
            rows = split.rows if x.ndim == 1 or self.offsets is None else ()
            spec = (rows, split.columns)[: x.ndim]
            return _mesh.placed(x, split.mesh, spec) if any(spec) else _mesh.whole(x)

        return split.each(of_shard, (jax.tree.map(placed, self.replace(split=None)), *args), ndims)

    def holding(self, values: jax.Array) -> "Runs":
        """The same rows, with these `[R, D]` values."""
        return Runs(count=self.count, rows=self.rows, values=values, split=self.split)
