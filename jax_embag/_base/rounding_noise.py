"""Stochastic rounding to 16-bit floats. `ffi/common/rounding.h` gives the kernels the same bits."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, ArrayLike


def skip_draws(seed: Array, count: ArrayLike) -> Array:
    """The seed whose draw 0 is draw number `count` of `seed`."""
    return seed + jnp.asarray(count, np.uint32) * np.uint32(0x9E3779B9)


def draw(seed: Array, counter: ArrayLike) -> Array:
    """Random uint32 bits that depend only on a seed and a counter."""
    bits = skip_draws(seed, jnp.asarray(counter, np.uint32) + 1)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def add_stochastically(old: Array, step: Array, rows: Array, seed: Array) -> Array:
    """Adds a float32 step to 16-bit `[R, D]` rows, rounding so that the mean is the exact sum."""
    dtype, start = old.dtype, old.astype(np.float32)
    # Without the barrier, XLA would drop this rounding, since the result is widened again.
    nearest = jax.lax.optimization_barrier((start + step).astype(dtype))
    rounded = nearest.astype(np.float32)
    # Subtracting first preserves a step that is too small to change even a float32 sum.
    error = (start - rounded) + step
    bits = jax.lax.bitcast_convert_type(nearest, np.uint16)
    towards_zero = jnp.signbit(error) != jnp.signbit(rounded)
    other = jax.lax.bitcast_convert_type(jnp.where(towards_zero, bits - 1, bits + 1), dtype)

    columns = jnp.arange(old.shape[1], dtype=np.uint32)[None]
    noise = draw(draw(seed, rows)[:, None], columns) >> 1
    uniform = (noise.astype(np.float32) + 0.5) * 2.0**-31
    gap = jnp.abs(other.astype(np.float32) - rounded)
    return jnp.where(uniform < jnp.abs(error) / gap, other, nearest)
