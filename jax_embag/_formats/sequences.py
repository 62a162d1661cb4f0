"""Ragged bags as sequences: each id's place in its bag, and the bags padded to one length."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, Function, PyTree
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR, saturated_int32
from jax_embag._sharding import mesh as meshes

KEEP = "first", "last"  # the ends that a long bag may keep


def by_part(function: Function, offsets: Array, ids: Array, *others: PyTree) -> PyTree:
    """Calls `function(offsets, are_valid, ids, *others)` on the batch, or on each of its parts."""

    def on_part(offsets: Array, ids: Array, *others: PyTree) -> PyTree:
        offsets, size = saturated_int32(offsets, ids.shape[0]), jnp.zeros(ids.shape[:1])
        are_valid = BagCSR(ids=size, offsets=offsets, num_rows=0).offsets_are_valid()
        return function(offsets, are_valid, ids, *others)

    if offsets.ndim == 1:
        return on_part(*meshes.replicate((offsets, ids, *others)))
    return meshes.map_parts(on_part, offsets, ids, *others)


def padded_positions(offsets: Array, length: int, keep: str, num_ids: int) -> Array:
    """`[B, length]`: where each bag's ids lie, and `num_ids` after a bag's end."""
    starts, stops = offsets[:-1, None], offsets[1:, None]
    starts = starts if keep == "first" else jnp.maximum(starts, stops - length)
    steps = jnp.arange(length, dtype=np.int32)[None]
    return jnp.where(steps < stops - starts, starts + steps, num_ids)


@always_jit()
def positions(offsets: Array, ids: Array) -> Array:
    def of_part(offsets: Array, are_valid: Array, ids: Array) -> Array:
        bags = BagCSR(ids=jnp.zeros(ids.shape[:1], np.int32), offsets=offsets, num_rows=1)
        places = jnp.where(bags.valid_mask(), segments.position_in_bag(bags), 0)
        return jnp.where(are_valid, places, -1)

    places: Array = by_part(of_part, offsets, ids)
    return places


@always_jit(2, 3)
def to_padded(offsets: Array, ids: Array, length: int, keep: str) -> list[Array]:
    """Returns the padded ids and their mask. `ids` may be the words of raw ids."""

    def of_part(offsets: Array, are_valid: Array, ids: Array) -> list[Array]:
        source = padded_positions(offsets, length, keep, ids.shape[0])
        mask = source < ids.shape[0]
        in_bag = mask if ids.ndim == 1 else mask[..., None]
        padded = jnp.where(in_bag, segments.take(ids, source), 0)
        return [jnp.where(are_valid, padded, ~jnp.zeros((), ids.dtype)), mask | ~are_valid]

    arrays: list[Array] = by_part(of_part, offsets, ids)
    if offsets.ndim == 1:
        return arrays
    return [meshes.reshape_leading(x, (len(x) * x.shape[1],), x.ndim - 2) for x in arrays]


@always_jit(4)
def select(offsets: Array, ids: Array, weights: Array | None, first: int, count: int) -> PyTree:
    """The offsets, ids and weights of `count` bags from `first` on. The ids move to the front."""

    def of_part(offsets: Array, are_valid: Array, *per_id: Array | None) -> PyTree:
        chosen = jax.lax.dynamic_slice_in_dim(offsets, first, count + 1)
        moved = jax.tree.map(lambda x: jnp.roll(x, -chosen[0], axis=0), per_id)
        return jnp.where(are_valid, chosen - chosen[0], -1), *moved

    return by_part(of_part, offsets, ids, weights)
