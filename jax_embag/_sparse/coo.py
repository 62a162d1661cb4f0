"""Makes a `CooGrad` from a lookup, from rows or from runs, and adds several together."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._formats.gradients import CooGrad, SortedGrad
from jax_embag._primitives.bag_batching import fold_parts
from jax_embag._primitives.list_entries import coo_keys, list_entries
from jax_embag._primitives.max_pool import scatter_argmax
from jax_embag._primitives.pool import pool_transpose
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import TableSharding


def from_shard(coo: CooGrad, axes: meshes.Axes, height: int) -> CooGrad:
    """Turns the row numbers of this device's shard of `height` rows into the whole table's."""
    first = meshes.shard_start(axes, height, np.uint32)
    return coo.replace(keys=jnp.where(coo.keys == 0, 0, coo.keys + first))


def of_rows(ids: Array, valid: Array, rows: Array, shape: Sequence[int]) -> CooGrad:
    """Makes one entry for each id and its row, in a table of `shape`. Columns may stay sharded."""
    sharding = TableSharding.of_columns(rows) if len(shape) == 2 else None
    ids, valid = meshes.replicate((ids, valid))
    rows = meshes.gather_leading(rows, 1) if sharding else meshes.replicate(rows)
    values = rows.astype(accumulation_dtype(rows.dtype)).reshape(ids.size, math.prod(shape[1:]))
    bag_ids = jnp.arange(ids.size, dtype=np.int32)
    return CooGrad(keys=coo_keys(ids, valid), bag_ids=bag_ids, values=values, sharding=sharding)


def empty(table: Array) -> CooGrad:
    """A gradient that touches no row. Its one entry is dropped."""
    row = jnp.zeros((1, *table.shape[1:]), table.dtype)
    return of_rows(jnp.zeros(1, np.int32), jnp.zeros(1, bool), row, table.shape)


def of_sums(bags: BagCSR, cotangent: Array, weights: Array | None) -> CooGrad:
    """The entries that `pool_transpose` would add up."""
    dtype = bags.accumulation_dtype(cotangent.dtype, weights)
    if _is_cheaper_dense(bags):
        return _of_dense(bags, pool_transpose(bags, cotangent, weights, dtype=dtype))
    bags, weights = meshes.replicate((bags, weights))
    if bags.in_parts:
        bags, weights = fold_parts(bags), None if weights is None else weights.ravel()
    divisors = None if bags.divisors is None else bags.divisors.astype(dtype)
    plain = bags.replace(divisors=divisors, scales=None, gradient_scales=None)
    keys, bag_ids, *factors = list_entries(
        plain, bags.scaled_weights(weights, dtype), for_max=False
    )
    entries = CooGrad(
        keys=keys, bag_ids=bag_ids, weights=next(iter(factors), None), values=cotangent
    )
    return entries.sharded_as(bags.table_sharding).astype(dtype)


def of_maxima(bags: BagCSR, cotangent: Array, argmax: Array) -> CooGrad:
    """The entries that `scatter_argmax` would add up."""
    dtype = accumulation_dtype(cotangent.dtype)
    if _is_cheaper_dense(bags):
        return _of_dense(bags, scatter_argmax(bags, cotangent, argmax, dtype=dtype))
    bags = meshes.replicate(bags.replace(scales=None))
    bags = fold_parts(bags) if bags.in_parts else bags
    keys, bag_ids, positions = list_entries(bags, None, for_max=True)
    entries = CooGrad(
        keys=keys, bag_ids=bag_ids, values=cotangent, argmax=argmax, position_in_bag=positions
    )
    return entries.sharded_as(bags.table_sharding).astype(dtype)


def _is_cheaper_dense(bags: BagCSR) -> bool:
    """Whether devices exchange less for a replicated table's dense gradient than for cotangents."""
    return bags.table_sharding is None and any(bags.bag_axes) and bags.table_is_short


def _of_dense(bags: BagCSR, gradient: Array) -> CooGrad:
    """The rows of a dense gradient that these bags touch."""
    plain = bags.replace(divisors=None, scales=None, gradient_scales=None)
    ones = jnp.ones((bags.num_bags, 1), np.float32)
    touched = pool_transpose(plain, ones, None, dtype=ones.dtype)[:, 0] > 0
    return of_rows(jnp.arange(bags.num_rows, dtype=np.uint32), touched, gradient, gradient.shape)


@always_jit(1)
def _of_sharded_runs(runs: SortedGrad, num_rows: int) -> CooGrad:
    assert runs.sharding is not None
    axes, height = runs.sharding.rows, runs.sharding.rows_per_shard(num_rows)

    def entries_of(shard: SortedGrad) -> Arrays:
        part = from_shard(of_runs(shard, height), axes, height)
        bag_ids = part.bag_ids
        if shard.offsets is None:  # The shards' values are concatenated.
            bag_ids += meshes.shard_start(axes, shard.rows.size, np.int32)
        ones = jnp.ones(part.keys.shape, part.values.dtype)
        return part.keys, bag_ids, ones if part.weights is None else part.weights

    keys, bag_ids, weights = runs.map_shards(entries_of, (), (), [(axes,)] * 3)
    entries = runs.convert(CooGrad, keys=keys, bag_ids=bag_ids, weights=weights)
    return entries.sharded_as(runs.sharding)


def of_runs(runs: SortedGrad, num_rows: int) -> CooGrad:
    """The entries of a sorted gradient, with each run's scale folded into their weights."""
    if runs.sharding:
        return _of_sharded_runs(runs, num_rows)
    keys = coo_keys(runs.rows, runs.in_use())
    if runs.offsets is None or runs.bag_ids is None:
        bag_ids = run_of_entry = jnp.arange(keys.size, dtype=np.int32)
    else:
        # With the runs taken for bags, the bag of each entry is its run, or -1 past the last run.
        bag_ids = runs.bag_ids
        as_bags = BagCSR(ids=bag_ids, offsets=runs.offsets, num_rows=0)
        _, run_of_entry = list_entries(as_bags, None, for_max=False)
        keys = jnp.where(run_of_entry < 0, 0, segments.take(keys, run_of_entry))
    weights = runs.weights
    if runs.run_scales is not None:
        scales = segments.take(runs.run_scales, run_of_entry)
        weights = scales if weights is None else weights * scales
    return runs.convert(CooGrad, keys=keys, bag_ids=bag_ids, weights=weights)


def _shifted(bag_ids: Array, by: int | Array) -> Array:
    return jnp.where(bag_ids < 0, -1, bag_ids + by)


def _scaled_values(coo: CooGrad) -> Array:
    return coo.values if coo.scale is None else coo.values * coo.scale


def sum_parts(parts: Sequence[CooGrad]) -> CooGrad:
    if len(parts) == 1:
        return parts[0]
    dtype = accumulation_dtype(*(part.values.dtype for part in parts))
    weighted = any(part.weights is not None for part in parts)
    has_argmax = any(part.argmax is not None for part in parts)
    sharding = next((part.sharding for part in parts if part.sharding), None)
    alike, start = [], 0
    for part in parts:
        part = part.astype(dtype)
        if weighted and part.weights is None:
            part = part.replace(weights=jnp.ones(part.keys.shape, dtype))
        if has_argmax and part.argmax is None:
            argmax, positions = (jnp.zeros(x.shape, np.int32) for x in (part.values, part.keys))
            part = part.replace(argmax=argmax, position_in_bag=positions)
        moved = _shifted(part.bag_ids, start)
        part = part.replace(bag_ids=moved, values=_scaled_values(part), scale=None)
        alike.append(part.sharded_as(sharding))
        start += part.values.shape[0]
    return _checked(jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *alike))


def sum_stacked(stacked: CooGrad) -> CooGrad:
    """The sum of gradients that were stacked along a first axis."""
    size, height = stacked.values.shape[:2]
    starts = jnp.arange(size, dtype=np.int32)[:, None] * height
    moved = stacked.replace(
        bag_ids=_shifted(stacked.bag_ids, starts),
        values=jax.vmap(_scaled_values)(stacked),
        scale=None,
    )
    return _checked(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), moved))


def sum_over_devices(local: CooGrad, axes: meshes.Axes) -> CooGrad:
    """Sums the gradients of the devices along `axes`, by gathering their ids and cotangents."""

    def gather(x: Array) -> PyTree:
        if not set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes):  # They are `vmap`'s.
            return jax.lax.all_gather(x, tuple(axes))
        x, _ = meshes.vary_together([x, jax.lax.axis_index(tuple(axes))])
        return jax.lax.all_gather(x, tuple(axes), to="invarying")

    return sum_stacked(jax.tree.map(gather, local))


def _checked(coo: CooGrad) -> CooGrad:
    num_bags, width = coo.values.shape
    check_limits(
        width=width, num_ids=coo.keys.size, num_bags=num_bags, context=" in one sparse gradient"
    )
    return coo
