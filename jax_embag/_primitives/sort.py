"""Groups a gradient's entries by row: by sorting them, or for a short table by summing them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base import compat
from jax_embag._base.types import Array, Arrays, Function
from jax_embag._ffi.platforms import Call, Work, height_operand
from jax_embag._formats import segments
from jax_embag._formats.gradients import CooGrad, SortedGrad
from jax_embag._primitives.kernel import Kernel, Result
from jax_embag._primitives.run_kernels import run_sums
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout
from jax_embag._sharding.table_sharding import TableSharding

# The arrays that move with the keys: `bag_ids`, `weights` and `position_in_bag`.
Entries = Sequence[Array | None]

_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)
# A table's gradient is summed without a sort if its sums fit a core's second-level cache, and take
# about as few bytes for each id as the sort's arrays would.
_MAX_COALESCED_BYTES, _COALESCED_BYTES_PER_ID = 2**20, 48


class _Sort(Kernel[Arrays]):
    """A stable sort by key. It gives a `SortedGrad`'s count, rows and offsets, then the entries.

    With a `sharding`, each shard keeps the runs of its rows, and their results are concatenated.
    """

    multiple_results = True

    def result_types(
        self, keys: Array, entries: Entries, *, num_rows: int, sharding: TableSharding | None = None
    ) -> list[Result]:
        if sharding:
            local = self.result_types(keys, entries, num_rows=sharding.rows_per_shard(num_rows))
            shards = meshes.num_shards(sharding.mesh, sharding.rows)
            return [
                Result((shards * math.prod(x.shape),), x.dtype, (sharding.rows,), sharding.mesh)
                for x in local
            ]
        runs = jax.core.min_dim(keys.size, num_rows)
        index = [Result((), _INT32), Result((runs,), _UINT32), Result((runs + 1,), _INT32)]
        return [*index, *(Result(x.shape, x.dtype) for x in entries if x is not None)]

    def reference(self, keys: Array, entries: Entries, *, num_rows: int) -> Arrays:
        runs, height = jax.core.min_dim(keys.size, num_rows), jnp.asarray(num_rows, np.uint32)
        positions = jnp.arange(keys.size, dtype=np.int32)
        ordered, order = jax.lax.sort_key_val(jnp.minimum(keys - 1, height), positions)
        kept = ordered < height
        starts = kept & (ordered != jnp.concatenate([height[None], ordered])[:-1])
        slots = jnp.where(starts, jnp.cumsum(starts, dtype=np.int32) - 1, runs + 1)
        rows = jnp.full(runs, height).at[slots].set(ordered, mode="drop")
        offsets = jnp.full(runs + 1, kept.sum(dtype=np.int32)).at[slots].set(positions, mode="drop")
        moved = [
            jnp.where(kept, segments.take(x, order), dropped)
            for x, dropped in zip(entries, (-1, 0, 0), strict=True)
            if x is not None
        ]
        return [starts.sum(dtype=np.int32), rows, offsets, *moved]

    def partition(
        self,
        run: Function,
        layout: Layout,
        *operands: Any,
        num_rows: int,
        sharding: TableSharding | None = None,
    ) -> Arrays:
        if sharding is None:
            return super().partition(run, layout, *operands, num_rows=num_rows)
        height = sharding.rows_per_shard(num_rows)

        def on_device(keys: Array, entries: Entries) -> Arrays:
            # The keys of earlier shards wrap to large numbers, and are dropped like later ones.
            local = keys - meshes.shard_start(sharding.rows, height, np.uint32)
            count, *others = run(local, entries, num_rows=height)
            return [count[None], *others]

        specs = [(sharding.rows,)] * len(self.result_types(*operands, num_rows=height))
        return meshes.map_shards(on_device, sharding.mesh, operands, [(), ()], specs)

    def native(self, call: Call, keys: Array, entries: Entries, *, num_rows: int) -> Arrays:
        results = [*call.results[:3], *entries]
        return call(keys, *entries, height_operand(num_rows), work=Work(keys.size), results=results)


class _Coalesce(Kernel[Arrays]):
    """The count, rows and values of a `SortedGrad` that stores each run's sum.

    The table must have no more rows than there are entries, and the CPU then needs no sort. A GPU
    would need atomics to do without one, so there the reference runs `sort` and `run_sums`.
    """

    multiple_results = cpu_only = True

    def result_types(self, gradient: CooGrad, *, num_rows: int) -> list[Result]:
        sums = Result((num_rows, gradient.values.shape[1]), gradient.values.dtype)
        return [Result((), _INT32), Result((num_rows,), _UINT32), sums]

    def reference(self, gradient: CooGrad, *, num_rows: int) -> Arrays:
        runs = _sorted(gradient, num_rows)
        return [runs.count, runs.rows, run_sums(runs)]

    def native(self, call: Call, gradient: CooGrad, *, num_rows: int) -> Arrays:
        entries = gradient.bag_ids, gradient.weights, gradient.position_in_bag
        return call(gradient.keys, *entries, gradient.values, work=Work(gradient.keys.size))


_sort = _Sort("sort")
_coalesce = _Coalesce("coalesce")


def is_short(gradient: CooGrad, num_rows: int) -> bool:
    """Whether the sums of all the rows fit a cache, and take little more room than a sort would."""
    size, (num_bags, width) = gradient.keys.size, gradient.values.shape
    if not all(isinstance(x, int) for x in (size, num_bags, width, num_rows)):
        return False
    row_bytes = width * gradient.values.dtype.itemsize
    room = min(_MAX_COALESCED_BYTES, num_bags * row_bytes + size * _COALESCED_BYTES_PER_ID)
    return num_rows <= size and 0 < num_rows * row_bytes <= room


def sort(gradient: CooGrad, num_rows: int) -> SortedGrad:
    """Groups the entries into runs. Each shard of the table keeps the runs of its rows."""
    if gradient.sharding or gradient.argmax is not None or not is_short(gradient, num_rows):
        return _sorted(gradient, num_rows)
    count, rows, sums = _coalesce(gradient.replace(scale=None), num_rows=num_rows)
    return SortedGrad(count=count, rows=rows, values=sums, scale=gradient.scale)


def _sorted(gradient: CooGrad, num_rows: int) -> SortedGrad:
    entries = gradient.bag_ids, gradient.weights, gradient.position_in_bag
    count, rows, offsets, *moved = _sort(
        gradient.keys, entries, num_rows=num_rows, sharding=gradient.sharding
    )
    bag_ids, weights, positions = compat.flatten(entries)[1].unflatten(moved)
    index = {"count": count, "rows": rows, "offsets": offsets}
    return gradient.convert(
        SortedGrad, bag_ids=bag_ids, weights=weights, position_in_bag=positions, **index
    )
