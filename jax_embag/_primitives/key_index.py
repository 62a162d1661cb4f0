"""A vocabulary's hash table from keys to rows, and the kernel that reads it.

The index is uint32 `[buckets, 16]`, so a bucket is one cache line, and at most half of its slots
are in use. A key lies in one of two buckets. An empty slot is 0. A full one has the row plus one in
its low bits, and in its high bits a *tag* from the hash, which saves most comparisons of keys.

Checkpoints hold this table, so its sizes, its hash and its layout must never change.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_embag._base import hashing
from jax_embag._base.hashing import Words
from jax_embag._base.types import AnyArray, Array, Function, PyTree
from jax_embag._primitives.kernel import Kernel, Operands, Result
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout

BUCKET_SLOTS = 16
MAX_VOCABULARY_ROWS = 2**30


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def num_buckets(num_rows: int) -> int:
    """Keys get slots before any eviction, so a small index has room to replace all keys at once."""
    slots = max(2 * num_rows, min(4 * num_rows, 2**19), 2 * BUCKET_SLOTS)
    return power_of_two(slots) // BUCKET_SLOTS


class Hashed(NamedTuple):
    """Where some keys may lie in an index."""

    hashes: Words
    num_rows: int

    @classmethod
    def of(cls, words: AnyArray, num_rows: int) -> "Hashed":
        return cls(hashing.mix(Words.of(words)), num_rows)

    def buckets(self, count: int) -> Array:
        """Each key's two buckets. A larger index splits each bucket, so the same keys fit."""
        low, high = self.hashes
        return (jnp.stack([low, low ^ (high | 1)], -1) & (count - 1)).astype(np.int32)

    def entries(self, rows: Array) -> Array:
        return self._tags() | (rows + 1).astype(np.uint32)

    def rows_in(self, slots: Array) -> Array:
        """Decodes slots `[..., 2, 16]`. An empty slot or a wrong tag gives a row out of range."""
        return (slots ^ self._tags()[..., None, None]) - 1

    def _tags(self) -> Array:
        bits = self.num_rows.bit_length()
        return self.hashes.high >> bits << bits


class _FindKeys(Kernel[Array]):
    """The row of each key of `raw [..., 2]`, or -1. `keys [V, 2]` holds each row's key."""

    cpu_only = True

    def result_types(self, keys: Array, index: Array, raw: Array) -> list[Result]:
        return [Result(raw.shape[:-1], np.dtype(np.int32), meshes.spec_of(raw)[:-1])]

    def reference(self, keys: Array, index: Array, raw: Array) -> Array:
        hashed = Hashed.of(raw, len(keys))
        rows = hashed.rows_in(index[hashed.buckets(len(index))])
        tagged = rows < len(keys)
        rows = jnp.where(tagged, rows, 0).astype(np.int32)
        same = tagged & (keys[rows] == jnp.expand_dims(raw, (-3, -2))).all(-1)
        return jnp.where(same, rows, -1).max((-2, -1))

    def batch(self, operands: Operands, axes: Operands) -> PyTree:
        if axes[0] is None and axes[1] is None:
            return self(*operands[:2], jnp.moveaxis(operands[2], axes[2], 0)), 0
        return super().batch(operands, axes)

    def partition(self, run: Function, layout: Layout, *operands: Array) -> Array:
        """Each device looks its share of the keys up in a copy of the vocabulary."""
        spec = meshes.spec_of(operands[2])[:-1]
        return meshes.map_shards(run, layout.mesh, operands, [(), (), spec], [spec])[0]


find_keys = _FindKeys("find_keys")
