"""`admit`: gives a batch's new keys rows in an NNX model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import optax
from flax import nnx
from flax.typing import PathParts

from jax_embag._base.types import Array, Function, PyTree
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._layers import collection, specs
from jax_embag._ops.feature_lookup import Features, feature_names
from jax_embag.nnx._modules import EmbeddingBagCollection
from jax_embag.optim._reset_and_grow import reset_rows

_Optimizer: TypeAlias = nnx.Optimizer[Any]
_Write: TypeAlias = tuple[Any, PyTree]  # a variable, and its new value


class _NewRows(NamedTuple):
    rows: Array
    initializer: Function


def admit(
    model: PyTree, optimizer: _Optimizer | Sequence[_Optimizer], raw: Features, *, key: Array
) -> None:
    """Gives rows to the batch's new keys, in every vocabulary of the model that serves a feature.

    Each new key gets a row from its layer's `embedding_init`, drawn as the rows of the whole table
    were, and the optimizer's initial state. So it inherits nothing from a key that had the row
    before. Call it in the jitted step, before the gradient, and donate the model and the optimizer.
    It then changes both in place.

    Args:
        model: a module with one or more `EmbeddingBagCollection`s.
        optimizer: the `nnx.Optimizer` of `model` that trains the tables, or a list of those if
            several do. If every table is frozen, pass an empty list.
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
    optimizers: Sequence[Any] = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers:
        if not isinstance(each, nnx.Optimizer):
            raise TypeError(f"optimizer must be an nnx.Optimizer, but got {type(each).__name__}.")
    paths = {id(variable): path for path, variable in nnx.to_flat_state(nnx.state(model))}
    # Nothing is written until the end, so that an error leaves the model as it was.
    writes: list[_Write] = []
    new_rows: dict[PathParts, _NewRows] = {}
    for layer in _with_vocabularies(model, raw):
        before = layer._vocabularies()
        after, rows = collection.insert(
            layer._layout(), layer.tables, before, raw, allows_others=True
        )
        writes += [(layer.vocabularies[x], after[x]) for x in after if after[x] is not before[x]]
        for name, ids in rows.items():
            if isinstance(layer._table(name), QuantizedTable):
                raise TypeError(f"{name} is quantized, so it cannot take new keys. Use its floats.")
            new_rows[paths[id(getattr(layer, name))]] = _NewRows(ids, layer._new_row_init)

    untrained = nnx.Not(nnx.Any(*(x.wrt for x in optimizers)))
    frozen = nnx.state(model, nnx.All(untrained, lambda path, _: path in new_rows))
    if optimizers and 0 < len(new_rows) == len(nnx.to_flat_state(frozen)):
        raise ValueError(
            "The optimizer trains none of the tables that take these keys, so it cannot reset "
            "their state. Pass the one that does, or an empty list if those tables are frozen."
        )
    writes += _resets(optax.identity(), frozen, (), new_rows, jax.random.fold_in(key, 2**31))
    for i, each in enumerate(optimizers):
        params = nnx.state(model, each.wrt)
        writes += _resets(each.tx, params, each.opt_state, new_rows, jax.random.fold_in(key, i))
    for variable, value in writes:
        variable.set_value(value)


def _with_vocabularies(model: PyTree, raw: Features) -> list[EmbeddingBagCollection]:
    layers = [node for _, node in nnx.iter_graph(model) if isinstance(node, EmbeddingBagCollection)]
    if not layers:
        raise ValueError("The model has no EmbeddingBagCollection, so it has no vocabulary.")
    served = {name for layer in layers for name in specs.tables_of_features(layer.tables)}
    if (names := feature_names(raw, None)) and served.isdisjoint(names):
        raise ValueError(
            f"No table serves any of {list(names)}; the features are {sorted(served)}."
        )
    layers = [layer for layer in layers if layer._vocabularies()]
    variables = []
    for layer in layers:
        layer._places()  # It refuses restored tables that the layer would not read.
        places = layer._layout()
        parameters = {places[table].parameter for table in layer.vocabularies}
        variables += [*layer.vocabularies.values(), *(getattr(layer, x) for x in parameters)]
    if len(set(map(id, variables))) < len(variables):
        raise ValueError(
            "Two collections share a table or a vocabulary, so one key could get another's row. "
            "Share the whole layer, or list all the features in one TableSpec."
        )
    return layers


def _resets(
    tx: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    new_rows: Mapping[PathParts, _NewRows],
    key: Array,
) -> list[_Write]:
    """Returns the variables of `params` and `state`, each with its value after `reset_rows`."""
    paths = [path for path in nnx.to_flat_state(params).paths if path in new_rows]
    if not paths:
        return []
    rows = nnx.from_flat_state({path: new_rows[path].rows for path in paths})
    initializers = nnx.from_flat_state({path: new_rows[path].initializer for path in paths})
    after = reset_rows(tx, params, state, rows, initializers, key=key)
    pairs = zip(_variables((params, state)), _variables(after), strict=True)
    return [(old, new.get_value()) for old, new in pairs]


def _variables(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(tree, lambda x: isinstance(x, nnx.Variable))
