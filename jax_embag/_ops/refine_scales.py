"""Fits each row's scale and offset for the least squared error."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array

# `{bits: (shares, rounds)}`. A fit finds only a local minimum, so a row gets several. Each starts
# from a grid that covers one of these shares of the row's range, and runs for this many rounds.
# These values came within 0.5% of PyTorch's widest search, or beat it, on WordLlama's table and on
# five distributions at widths from 16 to 1024.
_SEARCHES = {8: ((1.0,), 2), 4: ((1.0, 0.96, 0.92, 0.87, 0.81, 0.74), 16), 2: ((1.0, 0.75, 0.5), 8)}
# XLA allocates a program's temporaries on any thread of its pool, and malloc keeps a copy of that
# memory for each thread. Fitting this many elements at a time holds them to about 70 KB.
_BATCH_ELEMENTS = 2**12


@always_jit(1)
def fit_grid(rows: Array, bits: int) -> Array:
    """Returns `[R, 2]`: a scale and an offset for each of `rows [R, D]`, which run from 0 to 1."""
    height, width = rows.shape
    size = min(max(_BATCH_ELEMENTS // width, 1), height)

    def fit_batch(i: Array, lines: Array) -> Array:
        # The slices are clamped, so the last batch overlaps the one before it.
        batch = jax.lax.dynamic_slice_in_dim(rows, i * size, size)
        fitted = jax.vmap(lambda row: _fit_row(row, bits))(batch)
        return jax.lax.dynamic_update_slice_in_dim(lines, fitted, i * size, 0)

    blank = jnp.zeros((height, 2), np.float32)
    lines: Array = jax.lax.fori_loop(0, -(-height // size), fit_batch, blank)
    return lines


def _fit_row(row: Array, bits: int) -> Array:
    """Alternates two steps: round to the nearest codes, and fit a least-squares line to them."""
    (shares, rounds), top = _SEARCHES[bits], 2**bits - 1
    mean = row.mean()

    def codes_on(scale: Array, offset: Array) -> Array:
        return jnp.rint(jnp.clip((row - offset) * (1 / scale), 0, top))

    def refit(_: Array, line: tuple[Array, Array]) -> tuple[Array, Array]:
        centered = codes_on(*line) - top / 2
        terms = centered, centered * centered, centered * (row - mean)
        middle, squares, covariance = (x.mean() for x in terms)
        variance = squares - middle * middle
        scale = jnp.where(variance > 0, covariance / variance, line[0])
        return scale, mean - scale * (middle + top / 2)

    def fit(share: Array) -> tuple[Array, Array]:
        start = jnp.full_like(mean, share / top), mean * (1 - share)
        scale, offset = jax.lax.fori_loop(0, rounds, refit, start)
        error = jnp.square(codes_on(scale, offset) * scale + offset - row).sum()
        return jnp.stack([scale, offset]), error

    lines, errors = jax.lax.map(fit, jnp.array(shares, np.float32))
    best: Array = lines[errors.argmin()]
    return best
