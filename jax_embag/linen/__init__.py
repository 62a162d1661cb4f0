"""Flax Linen layers."""

from jax_embag._base.exports import set_public_module as _set_public_module
from jax_embag._layers import require_flax as _require_flax

_require_flax()

from jax_embag.linen._modules import Embedding, EmbeddingBag, EmbeddingBagCollection, MultiEmbedding  # noqa: E402

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "MultiEmbedding"]
_set_public_module(__name__)
