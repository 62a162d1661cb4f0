"""`quantize_tables`: from a trained NNX model to one for serving."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
from flax import nnx

from jax_embag._formats.quantized import QuantizedTable
from jax_embag._layers.definitions import Layer
from jax_embag._layers.initializers import standard_normal
from jax_embag._ops.quantize import quantize
from jax_embag.nnx._quantized_embed import reading_quantized

Model = TypeVar("Model")


def quantize_tables(model: Model, bits: int = 8, *, refine: bool = True) -> Model:
    """A copy of the model in which the tables of our layers and of `nnx.Embed` are quantized.

    Layers that share a table go on sharing it. A layer of another kind that uses the same variable
    keeps the floats. Vocabularies stay as they are.

    Under `nnx.eval_shape` it gives only shapes. A server can restore a quantized checkpoint into
    those, and so never holds the float tables.

    Args:
        model: an NNX module, which stays as it is.
        bits: as in `jax_embag.quantize`.
        refine: as in `jax_embag.quantize`.

    Examples:
        >>> from flax import nnx
        >>> import jax_embag as je
        >>> served = je.nnx.quantize_tables(je.nnx.EmbeddingBag(1000, 16, rngs=nnx.Rngs(0)), 4)
        >>> served.embedding.get_value(), served([[4, 1]]).shape
        (QuantizedTable(shape=(1000, 16), bits=4), (1, 16))
    """
    copy = nnx.clone(model)
    layers = [node for _, node in nnx.iter_graph(copy) if isinstance(node, Layer | nnx.Embed)]
    if not layers:
        raise ValueError(
            "The model has no nnx.Embed and none of our layers, so there is nothing to quantize."
        )
    # The list keeps the old variables alive, so that no id() is reused while they are replaced.
    places = [(x, name, getattr(x, name)) for x in layers for name in _table_names(x)]
    done: dict[int, Any] = {}
    for layer, name, variable in places:
        if id(variable) not in done:
            table = layer._table(name) if isinstance(layer, Layer) else variable[...]
            done[id(variable)] = variable.replace(quantize(table, bits, refine=refine))
        setattr(layer, name, done[id(variable)])
        if isinstance(layer, nnx.Embed):
            object.__setattr__(layer, "__class__", reading_quantized(type(layer)))
    # The clone shares the model's other arrays, which a further training step would donate.
    state = jax.tree.map(_copied, nnx.state(copy), is_leaf=lambda x: isinstance(x, QuantizedTable))
    nnx.update(copy, state)
    return copy


def _table_names(layer: Layer | nnx.Embed) -> Iterable[str]:
    return layer._parameters(standard_normal) if isinstance(layer, Layer) else ["embedding"]


def _copied(leaf: object) -> object:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf
