"""Makes `Entries` from lookups and rows, and joins them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _mesh
from jax_embag._backends import pure
from jax_embag._backends.factors import Entries, Runs
from jax_embag._backends.matrix import BagMatrix
from jax_embag._backends.split import Split
from jax_embag._limits import check_limits
from jax_embag._primitives.runs import id_bags
from jax_embag._promotion import sum_type


def _keys(ids: jax.Array, counting: jax.Array) -> jax.Array:
    return jnp.where(counting, ids.astype(np.uint32) + 1, 0).ravel()


def of_whole_table(entries: Entries, axes: _mesh.Axes, height: int) -> Entries:
    """Renumbers the rows of this device's shard, one of those of `height` rows along `axes`."""
    first = _mesh.first_of_shard(axes, height, np.uint32)
    return entries.replace(keys=jnp.where(entries.keys == 0, 0, entries.keys + first))


def of_rows(ids: jax.Array, counting: jax.Array, rows: jax.Array, shape: Sequence[int]) -> Entries:
    """A row for each id, of a table of this shape."""
    ids, counting, rows = _mesh.whole((ids, counting, rows))
    values = rows.astype(sum_type(rows.dtype)).reshape(ids.size, math.prod(shape[1:]))
    sources = jnp.arange(ids.size, dtype=np.int32)
    return Entries(keys=_keys(ids, counting), sources=sources, values=values)


def _of_bags(matrix: BagMatrix, values: jax.Array) -> Entries:
    if matrix.offsets is None:
        bags = jax.lax.broadcasted_iota(np.int32, matrix.ids.shape, 0).ravel()
    else:
        bags = id_bags(matrix.offsets, matrix.ids.size)
    return Entries(keys=_keys(matrix.ids, matrix.counting()), sources=bags, values=values)


def of_sums(matrix: BagMatrix, cotangent: jax.Array, weights: jax.Array | None) -> Entries:
    """What `pool_transpose` would add up."""
    dtype = matrix.sum_type(cotangent.dtype, weights)
    entries = _of_bags(matrix, cotangent.astype(dtype))
    factors = matrix.factors(weights, dtype)
    factors = None if factors is None else factors.ravel()
    if matrix.divisors is None:
        return entries.replace(weights=factors)
    divisors = pure.take(matrix.divisors.astype(dtype), entries.sources)
    return entries.replace(
        sources=jnp.where(divisors == 0, -1, entries.sources),
        weights=(1 if factors is None else factors) / jnp.where(divisors == 0, 1, divisors),
    )


def of_maxima(matrix: BagMatrix, cotangent: jax.Array, winners: jax.Array) -> Entries:
    """What `pick_transpose` would add up."""
    entries = _of_bags(matrix, cotangent.astype(sum_type(cotangent.dtype)))
    starts = pure.take(matrix.bag_starts(), entries.sources)
    return entries.replace(gate=winners, tags=jnp.arange(starts.size, dtype=np.int32) - starts)


def _of_split_runs(runs: Runs, split: Split, num_rows: int) -> Entries:
    def of_shard(own: Runs) -> Any:
        part = of_whole_table(of_runs(own, num_rows), split.rows, num_rows // split.num_shards)
        before = (
            0
            if own.offsets is not None
            else _mesh.first_of_shard(split.rows, own.rows.size, np.int32)
        )
        weights = (
            jnp.ones(part.keys.shape, part.values.dtype) if part.weights is None else part.weights
        )
        return part.keys, part.sources + before, weights

    keys, sources, weights = runs.on_shards(of_shard, (), [1, 1, 1])
    scales = None if runs.scales is None or runs.scales.ndim else runs.scales
    shared: Any = {"values": runs.values, "gate": runs.gate, "tags": runs.tags, "scales": scales}
    result: Entries = _mesh.whole(
        Entries(keys=keys, sources=sources, weights=weights, split=split, **shared)
    )
    return result


def of_runs(runs: Runs, num_rows: int) -> Entries:
    if runs.split:
        return _of_split_runs(runs, runs.split, num_rows)
    keys = _keys(runs.rows, runs.in_use())
    if runs.offsets is None or runs.sources is None:
        sources = run_of_entry = jnp.arange(keys.size, dtype=np.int32)
    else:
        sources, run_of_entry = runs.sources, id_bags(runs.offsets, runs.sources.size)
        keys = pure.take(jnp.append(keys, np.uint32(0)), run_of_entry)
    weights, scales = runs.weights, runs.scales
    if scales is not None and scales.ndim:
        own, scales = pure.take(scales, run_of_entry), None
        weights = own if weights is None else weights * own
    return Entries(
        keys=keys,
        sources=sources,
        weights=weights,
        scales=scales,
        values=runs.values,
        gate=runs.gate,
        tags=runs.tags,
    )


def _moved(sources: jax.Array, by: Any) -> jax.Array:
    return jnp.where(sources < 0, -1, sources + by)


def _scaled_values(entries: Entries) -> jax.Array:
    return entries.values if entries.scales is None else entries.values * entries.scales


def join(parts: Sequence[Entries]) -> Entries:
    """The sum of the parts."""
    if len(parts) == 1:
        return parts[0]
    dtype = sum_type(*(part.values.dtype for part in parts))
    weighted = any(part.weights is not None for part in parts)
    gated = any(part.gate is not None for part in parts)
    split = next((part.split for part in parts if part.split), None)
    alike, start = [], 0
    for part in parts:
        part = part.astype(dtype).replace(split=split)
        if weighted and part.weights is None:
            part = part.replace(weights=jnp.ones(part.keys.shape, dtype))
        if gated and part.gate is None:
            gate, tags = (jnp.zeros(x.shape, np.int32) for x in (part.values, part.keys))
            part = part.replace(gate=gate, tags=tags)
        moved = _moved(part.sources, start)
        alike.append(part.replace(sources=moved, values=_scaled_values(part), scales=None))
        start += part.values.shape[0]
    return _checked(jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *alike))


def unstack(stacked: Entries) -> Entries:
    """The sum of entries that were stacked along a first axis."""
    size, height = stacked.values.shape[:2]
    starts = jnp.arange(size, dtype=np.int32)[:, None] * height
    moved = stacked.replace(
        sources=_moved(stacked.sources, starts),
        values=jax.vmap(_scaled_values)(stacked),
        scales=None,
    )
    return _checked(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), moved))


def _checked(entries: Entries) -> Entries:
    bags, width = entries.values.shape
    check_limits(
        width=width, num_ids=entries.keys.size, num_bags=bags, context=" in one sparse gradient"
    )
    return entries
