"""A 64-bit hash in 32-bit arithmetic, which needs no x64. Users' tables depend on its every bit."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import AnyArray, Array

# 2⁶⁴ over the golden ratio, which is SplitMix64's increment.
GOLDEN = 0x9E3779B97F4A7C15


class Words(NamedTuple):
    """Unsigned 64-bit integers, as two uint32 arrays."""

    low: Array
    high: Array

    @classmethod
    def of(cls, pairs: AnyArray) -> "Words":
        """Reads uint32 `[..., 2]` as pairs of a low and a high word."""
        return cls(jnp.asarray(pairs[..., 0]), jnp.asarray(pairs[..., 1]))

    @classmethod
    def constant(cls, value: int) -> "Words":
        return cls.of(np.array([value % 2**32, (value >> 32) % 2**32], np.uint32))

    def xor(self, other: "Words") -> "Words":
        return Words(self.low ^ other.low, self.high ^ other.high)

    def shifted_right(self, bits: int) -> "Words":
        return Words(self.low >> bits | self.high << (32 - bits), self.high >> bits)

    def times(self, other: "Words") -> "Words":
        carried = _high_word(self.low, other.low)
        return Words(self.low * other.low, carried + self.low * other.high + self.high * other.low)


def _high_word(a: Array, b: Array) -> Array:
    """The upper half of `a * b`. jax 0.10.2 cannot compile `lax.mulhi` for several devices."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def mix(x: Words) -> Words:
    """The output function of SplitMix64. It must match the one in `ffi/cpu/key_index.h`."""
    x = x.xor(x.shifted_right(30)).times(Words.constant(0xBF58476D1CE4E5B9))
    x = x.xor(x.shifted_right(27)).times(Words.constant(0x94D049BB133111EB))
    return x.xor(x.shifted_right(31))


def below(x: Words, limit: Array) -> Array:
    """⌊x · limit / 2⁶⁴⌋. Unlike a 32-bit remainder, it is uniform for any uint32 limit."""
    middle = x.high * limit
    carry = middle + _high_word(x.low, limit) < middle
    return _high_word(x.high, limit) + carry.astype(np.uint32)
