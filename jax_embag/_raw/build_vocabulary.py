"""Builds a vocabulary's arrays from its keys and their rows, on the host."""

import collections

import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, HostArray
from jax_embag._primitives.insert_keys import VocabularyArrays
from jax_embag._primitives.key_index import BUCKET_SLOTS, Hashed


def holding(words: HostArray, rows: HostArray, empty: VocabularyArrays) -> VocabularyArrays:
    """Returns the state `empty` with the key `words[i]` at `rows[i]`. No key or row may repeat."""
    num_rows = len(empty.keys)
    keys, is_free = np.zeros((num_rows, 2), np.uint32), np.ones(num_rows, bool)
    keys[rows], is_free[rows] = words, False
    free = np.flatnonzero(is_free)[::-1].astype(np.int32)
    choices, entries = map(np.asarray, _hash(words, rows, num_rows, len(empty.key_index)))
    owners = _place(choices, len(empty.key_index))
    # An empty slot has the owner -1, which selects the 0 that is appended to the entries.
    return empty._replace(
        keys=jnp.asarray(keys),
        key_index=jnp.asarray(np.append(entries, np.uint32(0))[owners]),
        free_rows=jnp.asarray(np.pad(free, (0, len(rows)))),
        num_free=jnp.asarray(len(free), np.uint32),
    )


@always_jit(2, 3)
def _hash(words: Array, rows: Array, num_rows: int, num_buckets: int) -> tuple[Array, Array]:
    hashed = Hashed.of(words, num_rows)
    return hashed.buckets(num_buckets), hashed.entries(rows)


def _place(choices: HostArray, num_buckets: int) -> HostArray:
    """Gives each key a slot in one of its two buckets, `choices [keys, 2]`.

    Returns `[num_buckets, BUCKET_SLOTS]`: the number of the key in each slot, or -1 if it is empty.
    """
    owners = np.full((num_buckets, BUCKET_SLOTS), -1, np.int32)
    order = np.argsort(choices[:, 0], kind="stable")
    buckets = choices[order, 0]
    sizes = np.bincount(buckets, minlength=num_buckets)
    slots = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[buckets]
    fits = slots < BUCKET_SLOTS
    owners[buckets[fits], slots[fits]] = order[fits]
    for key in order[~fits]:  # Fewer than one key in a thousand finds its first bucket full.
        _make_room(owners, choices, key)
    return owners


def _make_room(owners: HostArray, choices: HostArray, key: int) -> None:
    """Puts the key into `owners`. If both its buckets are full, other keys change buckets.

    The search is breadth-first over the buckets, so it finds a chain of such moves if one exists.
    """
    # For each bucket reached, the (bucket, slot) of a key that could move into it. The new key's
    # two buckets have None.
    came_from: dict[int, tuple[int, int] | None] = dict.fromkeys(choices[key].tolist())
    queue = collections.deque(came_from)
    while queue:
        bucket = queue.popleft()
        if owners[bucket, -1] < 0:
            place = bucket, int(np.argmin(owners[bucket]))
            while (source := came_from[place[0]]) is not None:
                owners[place], place = owners[source], source
            owners[place] = key
            return
        for slot, pair in enumerate(choices[owners[bucket]].tolist()):
            if (other := sum(pair) - bucket) not in came_from:
                came_from[other] = bucket, slot
                queue.append(other)
    raise ValueError(
        f"keys[{key}] finds no room in the index, because too many of the keys share its buckets. "
        "That does not happen by chance. Leave some of them out, or raise num_rows."
    )
