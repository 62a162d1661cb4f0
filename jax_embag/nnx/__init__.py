"""Flax NNX layers, and row-sparse gradients of NNX modules."""

from jax_embag._base.exports import set_public_module as _set_public_module
from jax_embag._layers import require_flax as _require_flax

_require_flax()

from jax_embag.nnx._admit import admit  # noqa: E402
from jax_embag.nnx._model_grad import sparse_value_and_grad  # noqa: E402
from jax_embag.nnx._modules import Embedding, EmbeddingBag, EmbeddingBagCollection, MultiEmbedding  # noqa: E402
from jax_embag.nnx._quantize_tables import quantize_tables  # noqa: E402

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "MultiEmbedding",
    "admit",
    "quantize_tables",
    "sparse_value_and_grad",
]
_set_public_module(__name__)
