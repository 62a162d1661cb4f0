"""Gives a vocabulary's rows to new keys, in place, at a cost in proportion to the number of ids.

GPUs run the reference. The C++ kernel takes new keys one by one, in order of first appearance, and
the reference ranks them in that same order, so both leave the same bits in every array.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base import hashing
from jax_embag._base.types import Array, Arrays, Function
from jax_embag._ffi.platforms import Call
from jax_embag._primitives.kernel import Kernel, Result
from jax_embag._primitives.key_index import (
    BUCKET_SLOTS,
    Hashed,
    find_keys,
    num_buckets,
    power_of_two,
)
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout

# In a slot of `counts`, the low 16 bits hold the count and the high 16 the key's tag.
MAX_COUNT = 0xFFFF
# Eviction takes its *victims*, the longest unused rows, from a window of blocks spread over the
# table. The window's size is a sum of three terms, with the factors below. It has room to spare:
# rows that the call uses cannot be victims, and up to half of the blocks lie past the table's end.
_BLOCK_ROWS = 16
_LEAST_WINDOW, _WINDOW_PER_VICTIM, _WINDOW_PER_ROW_IN_USE = 1024, 16, 3
_RESERVED = np.uint32(2**32 - 1)


class VocabularyArrays(NamedTuple):
    """A vocabulary's state. All but `free_rows` are uint32.

    Attributes:
        keys: `[V, 2]`; each row's key, unless the row is free.
        key_index: the hash table from keys to rows that `key_index.py` describes.
        last_used: `[V]`; the clock of the last call that named each row.
        free_rows: int32 `[V]`; a stack, of which the first `num_free` are valid.
        counts: `[buckets, 16]`; how often keys without a row have been seen. Each call puts their
            totals at the front of their buckets, and so pushes the oldest out.
        clock: the number of calls so far.
        hand: the number of blocks that have been searched for victims so far.
        num_free: the number of free rows.
    """

    keys: Array
    key_index: Array
    last_used: Array
    free_rows: Array
    counts: Array
    clock: Array
    hand: Array
    num_free: Array

    @classmethod
    def empty(cls, num_rows: int, min_count: int) -> "VocabularyArrays":
        def zeros(*shape: int) -> Array:
            return jnp.zeros(shape, np.uint32)

        buckets = num_buckets(num_rows)
        return cls(
            keys=zeros(num_rows, 2),
            key_index=zeros(buckets, BUCKET_SLOTS),
            last_used=zeros(num_rows),
            free_rows=jnp.arange(num_rows - 1, -1, -1, dtype=np.int32),
            # Orbax cannot store an empty array, so unused counts have one bucket.
            counts=zeros(max(buckets, 256) if min_count > 1 else 1, BUCKET_SLOTS),
            clock=zeros(),
            hand=zeros(),
            num_free=jnp.asarray(num_rows, np.uint32),
        )


class Insertion(Kernel[Arrays]):
    """A kernel that changes a vocabulary."""

    multiple_results = cpu_only = True

    def partition(self, run: Function, layout: Layout, *operands: Any, **params: Any) -> Arrays:
        """Every device inserts all the keys into its copy of the vocabulary."""
        specs = [()] * len(operands), [()] * len(self.result_types(*operands, **params))
        return meshes.map_shards(functools.partial(run, **params), layout.mesh, operands, *specs)

    def native(self, call: Call, *operands: Any, min_count: int, **params: Any) -> Arrays:
        """All the operands after the first two change in place."""
        arrays = jax.tree.leaves(operands)
        call = call._replace(squeezed=frozenset())  # Its handler takes no extra axis.
        in_place = range(2, len(arrays))
        return call(*arrays, in_place=in_place, min_count=np.uint32(min_count), **params)


class _InsertKeys(Insertion):
    """Inserts the first `used` keys of `raw [N, 2]`. Returns the state, `rows` and `new_rows`."""

    def result_types(
        self, raw: Array, _: Array, state: VocabularyArrays, **__: Any
    ) -> list[Result]:
        per_id = Result(raw.shape[:1], np.dtype(np.int32))
        return [*map(Result.like, state), per_id, per_id]

    def reference(
        self, raw: Array, used: Array, state: VocabularyArrays, *, min_count: int, evicts: bool
    ) -> Arrays:
        state, positions = state._replace(clock=state.clock + 1), _iota(raw.shape[0])
        if raw.size == 0:
            return [*state, positions, positions]
        is_used, hashed = positions < used, Hashed.of(raw, len(state.keys))
        found = jnp.where(is_used, find_keys.reference(state.keys, state.key_index, raw), -1)
        first, counts = _first_appearances(raw, is_used)
        is_first = (first == positions) & is_used
        admitted = is_first & (found < 0)
        if min_count > 1:
            state, counts = _add_counts(state, hashed, admitted, counts)
            admitted &= counts >= min_count
        state, in_use = _marked(state, jnp.where(is_first, found, -1))
        state, new_rows = _give_rows(state, raw, hashed, admitted, in_use if evicts else None)
        rows = jnp.where((found < 0) & is_used, new_rows[first], found)
        return [*state, rows, new_rows]


insert_keys = _InsertKeys("insert_keys")


def _iota(size: int) -> Array:
    return jnp.arange(size, dtype=np.int32)


def _count(mask: Array) -> Array:
    return mask.sum(dtype=np.int32)


def _ranks(mask: Array) -> Array:
    """How many marked elements come before each, along the last axis."""
    return jnp.cumsum(mask, -1, dtype=np.int32) - mask.astype(np.int32)


def _put(array: Array, index: Array, mask: Array, values: Any, *slot: Array) -> Array:
    """`array[index, *slot] = values`, where the mask allows it."""
    return array.at[jnp.where(mask, index, array.shape[0]), *slot].set(values, mode="drop")


def _groups(*keys: Array) -> tuple[Array, Array, Array]:
    """Groups equal keys. For each: its rank in its group, the group's first position, its size."""
    positions = _iota(keys[0].size)
    *ordered, order = jax.lax.sort((*keys, positions), num_keys=len(keys), is_stable=True)
    differs = jnp.stack([x != jnp.roll(x, 1) for x in ordered]).any(0)
    starts = jax.lax.cummax(jnp.where(differs, positions, 0))
    sizes = jnp.zeros_like(positions).at[starts].add(1)[starts]
    back = jnp.zeros_like(positions).at[order].set(positions, unique_indices=True)
    return (positions - starts)[back], order[starts][back], sizes[back]


def _first_appearances(raw: Array, used: Array) -> tuple[Array, Array]:
    """For each key, the position where it first appears; and at that position, its count."""
    _, first, _ = _groups(raw[:, 0], raw[:, 1])
    return first, jnp.zeros_like(first).at[first].add(used.astype(np.int32))


def _marked(state: VocabularyArrays, rows: Array) -> tuple[VocabularyArrays, Array]:
    """Marks these distinct rows as used now, and counts them."""
    last_used = _put(state.last_used, rows, rows >= 0, state.clock)
    return state._replace(last_used=last_used), _count(rows >= 0)


def _add_counts(
    state: VocabularyArrays, hashed: Hashed, new: Array, counts: Array
) -> tuple[VocabularyArrays, Array]:
    """Adds each new key's earlier count, and stores the total at the front of the key's bucket."""
    buckets, tags = hashed.buckets(len(state.counts))[:, 0], hashed.hashes.high >> 16 << 16
    slots = state.counts[buckets]
    seen = slots ^ tags[:, None]
    newest = jnp.take_along_axis(seen, jnp.argmax(seen <= MAX_COUNT, 1, keepdims=True), 1)[:, 0]
    earlier = jnp.where(newest <= MAX_COUNT, newest, 0)
    totals = jnp.minimum(counts.astype(np.uint32) + earlier, MAX_COUNT)

    ranks, _, sizes = _groups(jnp.where(new, buckets, -1))
    sources = jnp.maximum(_iota(BUCKET_SLOTS)[None] - sizes[:, None], 0)
    table = _put(state.counts, buckets, new & (ranks == 0), jnp.take_along_axis(slots, sources, 1))
    return state._replace(
        counts=_put(table, buckets, new, tags | totals, sizes - 1 - ranks)
    ), totals


def _reserve_slots(index: Array, hashed: Hashed, waiting: Array) -> tuple[Array, Array, Array]:
    """Reserves a slot for each waiting key. Returns the index, buckets (-1 if full) and slots."""
    bucket = slot = jnp.full(waiting.shape, -1, np.int32)
    for choice in hashed.buckets(len(index)).T:
        ranks, _, _ = _groups(jnp.where(waiting, choice, -1))
        empty = index[choice] == 0
        chosen = empty & (_ranks(empty) == ranks[:, None])
        placed = waiting & chosen.any(1)
        bucket = jnp.where(placed, choice, bucket)
        slot = jnp.where(placed, jax.lax.argmax(chosen, 1, np.int32), slot)
        index, waiting = _put(index, choice, placed, _RESERVED, slot), waiting & ~placed
    return index, bucket, slot


def _give_rows(
    state: VocabularyArrays, raw: Array, hashed: Hashed, admitted: Array, in_use: Array | None
) -> tuple[VocabularyArrays, Array]:
    """Gives the admitted keys free rows, and then victims' rows. Returns the state and the rows.

    `in_use` is the number of rows that the call has found, or None if nothing may be evicted.
    """
    index, bucket, slot = _reserve_slots(state.key_index, hashed, admitted)
    placed, num_free = bucket >= 0, state.num_free.astype(np.int32)
    ranks = _ranks(placed)
    rows = jnp.where(placed & (ranks < num_free), state.free_rows[num_free - 1 - ranks], -1)
    state, taken = _marked(state._replace(key_index=index), rows)
    state = state._replace(num_free=(num_free - taken).astype(np.uint32))
    if in_use is not None:
        state, victims = _choose_victims(state, _count(placed) - taken, in_use + taken, rows.size)
        victims = jnp.where(placed & (rows < 0), victims[ranks - taken], -1)
        state, _ = _marked(_evict(state, victims), victims)
        rows = jnp.maximum(rows, victims)
    entries = jnp.where(rows >= 0, hashed.entries(rows), 0)
    index = _put(state.key_index, bucket, placed, entries, slot)
    # Reading the index makes this write wait for `_evict`'s read, or XLA would copy the keys.
    keys = _put(state.keys, rows, placed & (index[bucket, slot] != 0), raw)
    return state._replace(key_index=index, keys=keys), rows


def _choose_victims(
    state: VocabularyArrays, wanted: Array, in_use: Array, most: int
) -> tuple[VocabularyArrays, Array]:
    """Picks the `wanted` longest unused rows in the next window, padded to `most` with -1."""
    num_rows = len(state.keys)
    blocks = power_of_two(-(-num_rows // _BLOCK_ROWS))
    stride = np.uint32(blocks * (hashing.GOLDEN >> 32) >> 32 | 1)
    size = (
        _LEAST_WINDOW
        + _WINDOW_PER_VICTIM * jnp.minimum(wanted, blocks).astype(np.uint32)
        + _WINDOW_PER_ROW_IN_USE * jnp.minimum(in_use, 8 * blocks).astype(np.uint32)
    )
    window = jnp.where(wanted > 0, jnp.minimum(size // _BLOCK_ROWS, blocks), 0)
    longest = jax.core.min_dim(_LEAST_WINDOW // _BLOCK_ROWS + most, blocks)
    steps = jnp.arange(longest, dtype=np.uint32)
    first_rows = ((state.hand + steps) * stride % blocks * _BLOCK_ROWS).astype(np.int32)
    rows = first_rows[:, None] + _iota(_BLOCK_ROWS)[None]
    inside = (steps < window)[:, None] & (rows < num_rows)
    ages = jnp.where(inside, state.clock - state.last_used[rows], 0).ravel()

    # Bit by bit, finds the greatest age that enough rows have reached. A sort would cost more.
    def refine(i: Array, cutoff: Array) -> Array:
        higher = cutoff | np.uint32(2**31) >> i.astype(np.uint32)
        return jnp.where(_count(ages >= higher) >= wanted, higher, cutoff)

    cutoff = jnp.maximum(jax.lax.fori_loop(0, 32, refine, jnp.zeros_like(state.clock)), 1)
    ties = (ages == cutoff) & (_ranks(ages == cutoff) < wanted - _count(ages > cutoff))
    chosen = (ages > cutoff) | ties
    victims = _put(jnp.full(most, -1, np.int32), _ranks(chosen), chosen, rows.ravel())
    return state._replace(hand=state.hand + window), victims


def _evict(state: VocabularyArrays, rows: Array) -> VocabularyArrays:
    """Empties the index slots of the keys that hold these rows. Negative rows are skipped."""
    hashed = Hashed.of(state.keys[rows], len(state.keys))
    buckets = hashed.buckets(len(state.key_index))
    matches = state.key_index[buckets] == hashed.entries(rows)[:, None, None]
    place = jax.lax.argmax(matches.reshape(rows.size, -1), 1, np.int32)
    bucket = jnp.where(place < BUCKET_SLOTS, buckets[:, 0], buckets[:, 1])
    return state._replace(
        key_index=_put(state.key_index, bucket, rows >= 0, 0, place % BUCKET_SLOTS)
    )
