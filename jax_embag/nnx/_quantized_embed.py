"""Flax's `Embed` on a quantized table. Flax's own lookup would dequantize the whole table first."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_embag._base.types import Array, Function
from jax_embag._formats import quantized


class QuantizedEmbed(nnx.Embed):
    """An `nnx.Embed` that dequantizes only the rows that it looks up."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        table = self.embedding.get_value()
        take: Function = quantized.take
        if out_sharding is not None:
            take = jax.sharding.auto_axes(take, out_sharding=out_sharding)
        # Flax gives every id the one row of such a table.
        ids = jnp.zeros_like(inputs) if self.num_embeddings == 1 else inputs
        (rows,) = self.promote_dtype((take(table, ids),), dtype=self.dtype, inexact=False)
        return jnp.asarray(rows)


@functools.cache
def reading_quantized(kind: type[nnx.Embed]) -> type[nnx.Embed]:
    """The class to give an `Embed` whose table is quantized. A subclass keeps its own methods."""
    if issubclass(kind, QuantizedEmbed):
        return kind
    return QuantizedEmbed if kind is nnx.Embed else type(kind.__name__, (kind, QuantizedEmbed), {})
