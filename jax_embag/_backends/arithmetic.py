"""The optimizers' arithmetic on each element. The kernels have it in `ffi/common/arithmetic.h`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._types import Arrays


def adagrad(gradient: jax.Array, states: Arrays, constants: Any) -> tuple[jax.Array, Arrays]:
    (eps,) = constants
    squares = states[0] + gradient * gradient
    return jnp.where(squares > 0, jax.lax.rsqrt(squares + eps), 0) * gradient, [squares]


def adam(gradient: jax.Array, states: Arrays, constants: Any) -> tuple[jax.Array, Arrays]:
    b1, rest1, unbias1, b2, rest2, unbias2, eps = constants
    mu = b1 * states[0] + rest1 * gradient
    nu = b2 * states[1] + rest2 * (gradient * gradient)
    return mu * unbias1 / (jnp.sqrt(nu * unbias2) + eps), [mu, nu]


RULES = {"adagrad": adagrad, "adam": adam}


def advanced(seed: jax.Array, count: Any) -> jax.Array:
    """The seed whose draws are those of `seed` from `count` on."""
    return seed + jnp.asarray(count, np.uint32) * np.uint32(0x9E3779B9)


def draw(seed: jax.Array, counter: Any) -> jax.Array:
    """Random uint32 bits that follow from a seed and a counter alone."""
    bits = advanced(seed, jnp.asarray(counter, np.uint32) + 1)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def add_unbiased(old: jax.Array, step: jax.Array, rows: jax.Array, seed: jax.Array) -> jax.Array:
    """Adds a float32 step to 16-bit `[R, D]` rows, rounding so that the mean is the exact sum."""
    dtype, start = old.dtype, old.astype(np.float32)
    # The barrier keeps XLA from skipping a rounding that is widened again.
    nearest = jax.lax.optimization_barrier((start + step).astype(dtype))
    rounded = nearest.astype(np.float32)
    # In this order the error keeps a step that is too small to change even a float32 sum.
    error = (start - rounded) + step
    bits = jax.lax.bitcast_convert_type(nearest, np.uint16)
    towards_zero = jnp.signbit(error) != jnp.signbit(rounded)
    other = jax.lax.bitcast_convert_type(jnp.where(towards_zero, bits - 1, bits + 1), dtype)

    columns = jnp.arange(old.shape[1], dtype=np.uint32)[None]
    noise = draw(draw(seed, rows)[:, None], columns) >> 1
    uniform = (noise.astype(np.float32) + 0.5) * 2.0**-31
    gap = jnp.abs(other.astype(np.float32) - rounded)
    return jnp.where(uniform < jnp.abs(error) / gap, other, nearest)
