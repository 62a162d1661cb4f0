"""`admit`: gives a batch's new keys rows in an NNX model."""

from collections.abc import Iterable
from typing import Any

import jax
import optax
from flax import nnx

from jax_embag._base.types import Array, PyTree
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._layers import collection
from jax_embag._ops.feature_lookup import Features
from jax_embag.nnx._modules import EmbeddingBagCollection
from jax_embag.optim._reset_and_grow import reset_rows


def admit(model: PyTree, optimizer: nnx.Optimizer[Any], raw: Features, *, key: Array) -> None:
    """Gives rows to the batch's new keys, in every vocabulary of the model that serves a feature.

    Each new key's row is drawn from its layer's `embedding_init`, at the scale that this has for
    the whole table, and gets the optimizer's initial state. So a key inherits nothing from a key
    that had the row before. Call it in the jitted step, before the gradient, and donate the model
    and the optimizer. It then changes both in place.

    Args:
        model: a module with one or more `EmbeddingBagCollection`s.
        optimizer: the `nnx.Optimizer` of `model` that trains the tables.
        raw: a `KeyedBags` or a dict of raw ids. Features without a vocabulary are passed over.
        key: a random key for the new rows.

    Examples:
        >>> import jax
        >>> from flax import nnx
        >>> import jax_embag as je
        >>> tables = {"user": je.TableSpec(1000, 16, keys=je.VocabularyKeys())}
        >>> model = je.nnx.EmbeddingBagCollection(tables, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, je.optim.rowwise_adagrad(0.1), wrt=nnx.Param)
        >>> raw = je.pack_features({"user": ["ada", "bo"]}, raw=True)
        >>> je.nnx.admit(model, optimizer, raw, key=jax.random.key(0))
        >>> print(model.vocabularies["user"].lookup(je.raw_ids(["bo", "cy"])))
        [ 1 -1]
    """
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(f"optimizer must be an nnx.Optimizer, but got {type(optimizer).__name__}.")
    paths = {id(variable): path for path, variable in nnx.to_flat_state(nnx.state(model))}
    # Nothing is written until the end, so that an error leaves the model as it was.
    writes: list[tuple[Any, PyTree]] = []
    tables, rows, initializers = {}, {}, {}
    for layer in _collections(model):
        before, places = layer._vocabularies(), layer._layout()
        after, new_rows = collection.insert(places, layer.tables, before, raw, allows_others=True)
        writes += [(layer.vocabularies[x], after[x]) for x in after if after[x] is not before[x]]
        layer._places()  # It refuses restored tables that the layer would not read.
        for name, ids in new_rows.items():
            path = paths[id(table := getattr(layer, name))]
            if isinstance(table.get_value(), QuantizedTable):
                raise TypeError(f"{name} is quantized, so it cannot take new keys. Use its floats.")
            writes.append((table, None))
            tables[path], rows[path], initializers[path] = table, ids, layer._new_row_init
    if len({id(variable) for variable, _ in writes}) < len(writes):
        raise ValueError(
            "Two collections share a table or a vocabulary, so one key could get another's row. "
            "Share the whole layer, or list all the features in one TableSpec."
        )
    writes = [(variable, value) for variable, value in writes if value is not None]

    trained = nnx.state(model, optimizer.wrt)
    is_trained = set(nnx.to_flat_state(trained).paths).__contains__
    frozen = nnx.from_flat_state({path: x for path, x in tables.items() if not is_trained(path)})
    for i, (tx, params, state) in enumerate(
        [(optimizer.tx, trained, optimizer.opt_state), (optax.identity(), frozen, ())]
    ):
        if own := [path for path in nnx.to_flat_state(params).paths if path in tables]:
            chosen = (nnx.from_flat_state({x: y[x] for x in own}) for y in (rows, initializers))
            new = reset_rows(tx, params, state, *chosen, key=jax.random.fold_in(key, i))
            pairs = zip(_variables((params, state)), _variables(new), strict=True)
            writes += [(old, variable.get_value()) for old, variable in pairs]
    for variable, value in writes:
        variable.set_value(value)


def _collections(model: PyTree) -> list[EmbeddingBagCollection]:
    layers = [node for _, node in nnx.iter_graph(model) if isinstance(node, EmbeddingBagCollection)]
    if not layers:
        raise ValueError("The model has no EmbeddingBagCollection, so it has no vocabulary.")
    return layers


def _variables(tree: PyTree) -> Iterable[Any]:
    return jax.tree.leaves(tree, lambda x: isinstance(x, nnx.Variable))
