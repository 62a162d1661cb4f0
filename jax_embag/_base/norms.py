"""Row norms in plain JAX, and the rule that `max_norm` scales by."""

import math

import jax
import jax.numpy as jnp

from jax_embag._base.types import Array, Scalar

# Added to a norm before dividing by it, as PyTorch does.
_EPSILON = 1e-7


def row_norms(rows: Array, p: float) -> Array:
    """The p-norm over the last axis, with a zero derivative wherever an element is zero."""
    magnitudes = jnp.abs(rows)
    largest = magnitudes.max(axis=-1, initial=0)
    if math.isinf(p):
        return largest
    unit = _unit(largest)
    return unit * _power(_power(magnitudes / unit[..., None], p).sum(axis=-1), 1 / p)


def norms_across_shards(norms: Array, axes: tuple[str, ...], p: float) -> Array:
    """Inside a `shard_map`: the norms of full rows, from their shards' norms along `axes`."""
    if not axes:
        return norms
    largest = jax.lax.pmax(norms, axes)
    if math.isinf(p):  # Whether a maximum keeps a NaN is up to the platform, but a sum does.
        return jnp.add(largest, jax.lax.psum(jnp.where(jnp.isnan(norms), norms, 0), axes))
    unit = _unit(largest)
    return unit * _power(jax.lax.psum(_power(norms / unit, p), axes), 1 / p)


def _unit(largest: Array) -> Array:
    """The divisor that keeps a row's powers from overflowing or vanishing: its largest element."""
    return jax.lax.stop_gradient(jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1))


def _power(x: Array, exponent: float) -> Array:
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** exponent)


def norm_scales(norms: Array, max_norm: float, unit: Scalar = 1, boost: Scalar = 1) -> Array:
    """The factor that brings a row of each norm within `max_norm`, times `boost`.

    `norms` comes multiplied by `unit`, which keeps a huge norm finite. `boost` keeps the factor of
    such a norm from underflowing to zero.
    """
    above = norms > max_norm * unit
    limit = max_norm * (unit * boost)
    return jnp.where(above, limit / (jnp.where(above, norms, 1) + _EPSILON * unit), boost)
