"""Moves values between ids, bags and table rows in pure JAX. The kernels' references use these."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._formats.quantized import QuantizedTable, decode
from jax_embag._sharding import mesh as meshes


def take(x: Array | QuantizedTable, indices: Array) -> Array:
    """`x[indices]`, with an arbitrary value where the index is out of range."""
    if isinstance(x, QuantizedTable):
        return decode(take(x.packed, indices), x.bits, x.features)
    if x.shape[0] == 0:
        return jnp.zeros((*indices.shape, *x.shape[1:]), x.dtype)
    if (mesh := meshes.explicit_mesh([indices])) and any(spec := meshes.spec_of(indices)):
        return x.at[indices].get(mode="clip", out_sharding=meshes.sharding_of(mesh, spec))
    return jnp.take(x, indices, axis=0, mode="clip")


def segment_ids(offsets: Array, size: int) -> Array:
    """The segment of each position: offsets `[0, 2, 2, 3]` and size 4 give `[0, 0, 2, 3]`."""
    ends = jnp.zeros(size, np.int32).at[offsets[1:]].add(1, mode="drop")
    return jnp.cumsum(ends, dtype=np.int32)


def feature_ids(offsets: Array, size: int, num_features: int) -> Array:
    """The number of the feature that each of a `KeyedBags`'s ids belongs to; `size` per part."""
    if offsets.ndim == 1:
        return segment_ids(offsets[:: max((offsets.size - 1) // num_features, 1)], size)
    features: Array = meshes.map_parts(lambda part: feature_ids(part, size, num_features), offsets)
    return features


def bag_ids(bags: BagCSR) -> Array:
    """Each id's bag, or the number of bags for an id past the closing offset."""
    if bags.offsets is None:
        return jax.lax.broadcasted_iota(np.int32, bags.ids.shape, 0)
    return segment_ids(bags.offsets, bags.ids.size)


def spread(bags: BagCSR, per_bag: Array) -> Array:
    """Gives each id its bag's value."""
    return take(per_bag, bag_ids(bags))


def position_in_bag(bags: BagCSR) -> Array:
    positions = jnp.arange(bags.ids.size, dtype=np.int32).reshape(bags.ids.shape)
    return positions - spread(bags, bags.bag_starts())


def sum_by_bag(bags: BagCSR, per_id: Array) -> Array:
    if bags.offsets is None:
        return per_id.sum(axis=1, dtype=per_id.dtype)
    zeros = jnp.zeros((bags.num_bags, *per_id.shape[1:]), per_id.dtype)
    return zeros.at[bag_ids(bags)].add(per_id, indices_are_sorted=True, mode="drop")


def count_by_bag(bags: BagCSR, mask: Array) -> Array:
    return sum_by_bag(bags, mask.astype(np.int32))


def max_by_bag(bags: BagCSR, per_id: Array, initial: float) -> Array:
    if bags.offsets is None:
        return per_id.max(axis=1, initial=initial)
    floor = jnp.full((bags.num_bags, *per_id.shape[1:]), initial, per_id.dtype)
    return floor.at[bag_ids(bags)].max(per_id, indices_are_sorted=True, mode="drop")


def min_by_bag(bags: BagCSR, per_id: Array, initial: int) -> Array:
    """Do not write this as `-max_by_bag(-x)`: ptxas can drop negations from a chain of maxima."""
    if bags.offsets is None:
        return per_id.min(axis=1, initial=initial)
    ceiling = jnp.full((bags.num_bags, *per_id.shape[1:]), initial, per_id.dtype)
    return ceiling.at[bag_ids(bags)].min(per_id, indices_are_sorted=True, mode="drop")


def sum_by_row(bags: BagCSR, per_id: Array, mask: Array) -> Array:
    """`[num_rows, D]`: for each table row, the sum of `per_id` over its ids that `mask` marks."""
    rows = jnp.where(mask, bags.ids, bags.num_rows)
    zeros = jnp.zeros((bags.num_rows, per_id.shape[-1]), per_id.dtype)
    return zeros.at[rows].add(per_id, mode="drop")


def weigh(bags: BagCSR, rows: Array, weights: Array | None = None) -> Array:
    """Multiplies each id's row by its weight and its scale."""
    factors = bags.scaled_weights(weights, rows.dtype)
    return rows if factors is None else rows * factors[..., None]


def nan_for_bad_input(bags: BagCSR, pooled: Array) -> Array:
    """Makes every bag NaN if the offsets are bad. With `nan_on_bad_id`, also a bad id's bag."""
    bad = jnp.broadcast_to(~bags.offsets_are_valid(), (bags.num_bags,))
    if bags.nan_on_bad_id:
        bad |= count_by_bag(bags, bags.bad_mask()) > 0
    return jnp.where(bad[:, None], jnp.nan, pooled)
