"""`sparse_value_and_grad` for NNX modules."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PathParts

from jax_embag._autodiff import sparse_grad
from jax_embag._base import compat
from jax_embag._base.promotion import is_float
from jax_embag._base.types import Array, Function, PyTree
from jax_embag._validation.scalars import flag, integer
from jax_embag.optim._paths import names_of

_Argnum = int | nnx.DiffState
# Within this context, NNX remembers which of the caller's objects each copy stands for.
_CONTEXT = "jax_embag.sparse_value_and_grad"


def sparse_value_and_grad(
    fun: Function,
    has_aux: bool = False,
    *,
    argnums: _Argnum | Sequence[_Argnum] = 0,
    sparse: nnx.filterlib.Filter = None,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """`nnx.value_and_grad`, with a `SparseRows` for each parameter that only row lookups read.

    Changes that `fun` makes to its arguments, such as to batch statistics and random streams, reach
    the caller. After a batch with a bad id, whose value is NaN, variables that hold floats keep
    their old values.

    Args:
        fun: returns a real scalar, or with `has_aux` a pair of that and anything else.
        has_aux: whether `fun` returns a pair.
        argnums: the positional argument, or arguments, whose `nnx.Param`s are differentiated. An
            `nnx.DiffState` chooses other variables.
        sparse: an NNX filter, such as `nnx.PathContains("embedding")`. The variables that match
            must get a `SparseRows`, and the others get arrays. By default the lookups decide.

    Examples:
        >>> from flax import nnx
        >>> import jax_embag as je
        >>> model = je.nnx.EmbeddingBag(1000, 16, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, je.optim.rowwise_adagrad(0.1), wrt=nnx.Param)
        >>> loss, grads = je.nnx.sparse_value_and_grad(lambda m: m([[4, 1]]).sum())(model)
        >>> _ = optimizer.update(model, grads)
        >>> grads["embedding"].get_value()
        SparseRows(float32[1000, 16])
    """
    sparse_grad.check_function(fun)
    has_aux = flag(has_aux, "has_aux")
    listed = argnums if isinstance(argnums, Sequence) else [argnums]
    choices = [x if isinstance(x, nnx.DiffState) else nnx.DiffState(x, nnx.Param) for x in listed]
    numbers = [integer(choice.argnum, "argnums") for choice in choices]

    @functools.wraps(fun)
    def transformed(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        positions = sparse_grad.check_positions(numbers, len(args))
        filters = {i: choice.filter for i, choice in zip(positions, choices, strict=True)}

        def of_chosen(*chosen: PyTree) -> tuple[PyTree, PyTree]:
            result, changes = call.run(fun, chosen)
            value, aux = sparse_grad.split_result(result, has_aux)
            return value, (aux, changes)

        with nnx.update_context(_CONTEXT):
            call = _Call(args, kwargs, filters)
            named = {sparse_grad.argument_name(fun, i): call.differentiated(i) for i in positions}
            prefix = None if sparse is None else tuple(_matches(sparse, x) for x in named.values())
            value, (aux, changes), gradients, is_bad = sparse_grad.differentiate(
                of_chosen, named, prefix
            )
            call.finish(changes, is_bad)
        gradient = gradients if isinstance(argnums, Sequence) else gradients[0]
        return (value, aux) if has_aux else value, gradient

    return transformed


def _matches(wanted: nnx.filterlib.Filter, tree: PyTree) -> PyTree:
    """For each variable or array of the tree, whether the filter takes it."""
    takes = nnx.filterlib.to_predicate(wanted)
    return jax.tree.map_with_path(
        lambda path, x: bool(takes(cast(PathParts, names_of(path)), x)), tree, is_leaf=_is_node
    )


def _is_node(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


class _Call:
    """One call of the loss, which runs on copies of the arguments' NNX objects.

    The objects of all arguments are split as one graph, so that variables that they share stay
    shared. `filters` has a filter for the position of each argument that is differentiated.
    """

    def __init__(
        self, args: Sequence[PyTree], kwargs: PyTree, filters: dict[int, nnx.filterlib.Filter]
    ) -> None:
        self._filters = filters
        self._flat = [compat.flatten(x, is_leaf=_is_node) for x in (*args, kwargs)]
        # NNX lists a shared variable under the first argument that has it, so the differentiated
        # arguments go first. `_places` has (argument, leaf within it) for each NNX object.
        order = [*filters, *(i for i in range(len(self._flat)) if i not in filters)]
        self._places = [
            (i, j) for i in order for j, leaf in enumerate(self._flat[i][0]) if _is_node(leaf)
        ]
        self._nodes = [self._flat[i][0][j] for i, j in self._places]
        with nnx.split_context(_CONTEXT) as context:
            parts: PyTree = context.split(self._nodes, self._is_chosen, ...)
        self._graph, self._chosen, self._rest = parts

    def _is_chosen(self, path: PathParts, variable: object) -> bool:
        """Whether this variable is differentiated. `path[0]` is its object's index in `_places`."""
        position = self._places[cast(int, path[0])][0]
        if position not in self._filters:
            return False
        matches = nnx.filterlib.to_predicate(self._filters[position])
        return len(path) == 1 or matches(path[1:], variable)

    def differentiated(self, position: int) -> PyTree:
        """The argument, with each NNX object replaced by the state that is differentiated."""
        leaves, tree = self._flat[position]
        leaves = list(leaves)
        for number, (i, j) in enumerate(self._places):
            if i == position:
                leaves[j] = self._chosen.get(number, nnx.State({}))
        return tree.unflatten(leaves)

    def run(self, fun: Function, chosen: Sequence[PyTree]) -> tuple[PyTree, PyTree]:
        """Calls `fun` on copies with the `chosen` values. Returns its result and changed state."""
        leaves = [list(argument_leaves) for argument_leaves, _ in self._flat]
        for position, value in zip(self._filters, chosen, strict=True):
            leaves[position] = self._flat[position][1].flatten_up_to(value)
        given = {number: leaves[i][j] for number, (i, j) in enumerate(self._places)}
        state = nnx.State({number: given[number] for number in self._chosen})
        with nnx.merge_context(_CONTEXT, inner=True) as context:
            nodes = context.merge(self._graph, state, self._rest)
        for (i, j), node in zip(self._places, nodes, strict=True):
            leaves[i][j] = node
        *args, kwargs = (tree.unflatten(x) for x, (_, tree) in zip(leaves, self._flat, strict=True))

        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(nodes))}
        result = fun(*args, **kwargs)

        def changed(path: PathParts, variable: object) -> bool:
            after = jax.tree.leaves(variable)
            return path not in before or [*map(id, before[path])] != [*map(id, after)]

        with nnx.split_context(_CONTEXT) as context:
            self._new_graph, changes, kept = context.split(nodes, changed, ...)
        self._kept_paths = nnx.to_flat_state(kept).paths
        return result, changes

    def finish(self, changes: PyTree, is_bad: Array | None) -> None:
        """Applies to the caller's objects the changes that `fun` made to the copies in `run`."""
        old = dict(nnx.to_flat_state(nnx.merge_state(self._chosen, self._rest)))
        if is_bad is not None:
            changes = nnx.map_state(lambda path, x: _unless_bad(is_bad, x, old.get(path)), changes)
        # If the graph is unchanged, write only the changed variables. A merge would write to all of
        # them, which Flax refuses for a model that `jit` closes over.
        if self._new_graph.with_no_outer_index() == self._graph:
            nnx.update(self._nodes, changes)
            return
        kept = nnx.from_flat_state({path: old[path] for path in self._kept_paths})
        with nnx.merge_context(_CONTEXT, inner=False) as context:
            context.merge(self._new_graph, kept, changes)


def _unless_bad(is_bad: Array, new: PyTree, old: PyTree) -> PyTree:
    """Returns the new variable, but with the old variable's floats if the batch was bad."""

    def choose(new: Array, old: Array) -> Array:
        dtype = jax.typeof(new).dtype
        fits = is_float(dtype) and jnp.shape(new) == jnp.shape(old)
        return jnp.where(is_bad, jnp.asarray(old, dtype), new) if fits else new

    (leaves, tree), (old_leaves, old_tree) = compat.flatten(new), compat.flatten(old)
    return tree.unflatten(map(choose, leaves, old_leaves)) if tree == old_tree else new
