"""Stochastic rounding, which lets 16-bit parameters take steps below their resolution."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base import compat, rounding_noise
from jax_embag._base.promotion import is_integer
from jax_embag._base.types import Array, DType, Function, PyTree
from jax_embag._formats.stack_names import without_digest
from jax_embag._sparse.sparse_rows import with_seed
from jax_embag._validation.scalars import integer
from jax_embag.optim import _checks, _leaves, _paths
from jax_embag.optim._leaves import Params, State, Updates
from jax_embag.optim._paths import Path


class StochasticRoundingState(NamedTuple):
    """`step` is the number of steps so far, as a uint32 scalar."""

    step: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StepAndTypes:
    """Replaces a `StochasticRoundingState` while `lazy` runs, and adds each parameter's true type.

    `lazy` widens the parameters to float32, which hides the ones that need rounding. Their types
    travel in the state, because that is the one thing that every optax wrapper passes on.
    """

    step: Array
    types: tuple[tuple[Path, DType], ...] = jax.tree.static()

    def as_stored(self, params: Params) -> Params:
        """Converts the widened parameters back to their true types."""
        types = dict(self.types)
        if all(dtype.itemsize > 2 for dtype in types.values()):
            return params
        _checks.require_params(params, "stochastic_rounding")
        if any(path not in types for path, _ in jax.tree.leaves_with_path(params)):
            raise ValueError(
                "A wrapper inside lazy has rearranged the parameters, so stochastic_rounding "
                "cannot tell their types. Use optax.chain(lazy(tx), stochastic_rounding(seed))."
            )
        return jax.tree.map_with_path(lambda path, param: param.astype(types[path]), params)


def with_types(state: State, tree: PyTree) -> State:
    """Records the types of the tree's leaves in each `StochasticRoundingState` inside `state`."""

    def record(node: StochasticRoundingState) -> _StepAndTypes:
        leaves = jax.tree.leaves_with_path(tree, is_leaf=_leaves.is_sparse)
        return _StepAndTypes(node.step, tuple((path, _leaves.type_of(x)) for path, x in leaves))

    return _map_nodes(record, StochasticRoundingState, state)


def without_types(state: State) -> State:
    return _map_nodes(lambda node: StochasticRoundingState(node.step), _StepAndTypes, state)


def _map_nodes(function: Function, kind: type, state: State) -> State:
    nodes, tree = compat.flatten(state, is_leaf=lambda node: isinstance(node, kind))
    return tree.unflatten(function(node) if isinstance(node, kind) else node for node in nodes)


def _as_bits(seed: Any) -> Array:
    """Turns an integer or a random key into a uint32 scalar."""
    if isinstance(seed, Array) and seed.shape == () and is_integer(seed.dtype):
        return seed.astype(np.uint32)
    is_key = isinstance(seed, Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    is_raw_key = getattr(seed, "shape", None) == (2,) and seed.dtype == np.uint32
    if (is_key and seed.shape == ()) or is_raw_key:
        return jax.random.bits(seed, dtype=np.uint32)
    number = integer(seed, "seed")
    return jnp.asarray((number ^ number >> 32) % 2**32, np.uint32)


def _rounded_step(step: Array, param: Array, seed: Array) -> Array:
    """Returns the float32 step that takes `param` exactly to the rounded `param + step`."""
    param = jnp.asarray(param)
    shape = math.prod(param.shape[:1]), math.prod(param.shape[1:])
    wide = jnp.broadcast_to(jnp.asarray(step, np.float32), param.shape)
    rows = jnp.arange(shape[0], dtype=np.uint32)
    new = rounding_noise.add_stochastically(param.reshape(shape), wide.reshape(shape), rows, seed)
    difference = new.reshape(param.shape).astype(np.float32) - param.astype(np.float32)
    return jnp.where(jnp.isfinite(param), difference, wide)


def _draw_order(updates: Updates) -> list[int]:
    """Returns the leaves' positions in the order in which the leaves draw their seeds.

    That is the tree's order, except that a layer's stacks are sorted by their names without the
    digests. A checkpoint whose names have no digests then resumes with the same random draws:
    `embedding_stack_1` sorts before `embedding_stack_10`, but after it once both have a digest.
    """
    sort_keys = []
    layer_starts: dict[Path, int] = {}  # The position of each layer's first stack.
    for i, (path, _) in enumerate(jax.tree.leaves_with_path(updates, _leaves.is_sparse)):
        names = _paths.names_of(path)
        for depth, name in enumerate(names):
            if stack := without_digest(name):
                sort_keys.append((layer_starts.setdefault(names[:depth], i), stack))
                break
        else:
            sort_keys.append((i, ""))
    return sorted(range(len(sort_keys)), key=sort_keys.__getitem__)


def stochastic_rounding(seed: int | Array) -> optax.GradientTransformation:
    """Makes updates to bfloat16 and float16 parameters round without bias. It goes last in a chain.

    Rounding to nearest drops any step below half a unit in the last place, which in bfloat16 is up
    to 0.4% of the value. With this, a value moves to either neighbour of the exact sum, with the
    probabilities that make that sum its mean. Wider parameters are left alone.

    A 16-bit array's update comes out as float32, and needs `params`.

    Args:
        seed: an integer or a random key. The same seed gives the same training run.

    Returns:
        An `optax.GradientTransformation` whose state is a `StochasticRoundingState`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table, tx = jnp.ones((1, 100_000), jnp.bfloat16), je.optim.stochastic_rounding(0)
        >>> step = je.SparseRows.from_rows([0], jnp.full(table.shape, 0.001), table.shape)
        >>> rounding, _ = tx.update(step, tx.init(table), table)
        >>> [round(float((table + x).mean(dtype=jnp.float32)), 4) for x in (step, rounding)]
        [1.0, 1.001]
    """
    bits = _as_bits(seed)

    def update(
        updates: Updates, state: StochasticRoundingState, params: Params = None, **_: object
    ) -> tuple[Updates, StochasticRoundingState]:
        params = state.as_stored(params) if isinstance(state, _StepAndTypes) else params
        steps, tree = compat.flatten(updates, is_leaf=_leaves.is_sparse)
        targets = steps if params is None else tree.flatten_up_to(params)
        step_seed = rounding_noise.draw(rounding_noise.draw(bits, 0), state.step)
        for number, i in enumerate(_draw_order(updates)):
            step, target = steps[i], targets[i]
            is_narrow = _leaves.type_of(target) in (jnp.bfloat16, jnp.float16)
            # Without the parameters, we cannot tell whether a float32 update is for a 16-bit table.
            if _leaves.is_sparse(step) and (is_narrow or params is None):
                steps[i] = with_seed(step, rounding_noise.draw(step_seed, number))
            elif is_narrow:
                _checks.require_params(params, "stochastic_rounding")
                steps[i] = _rounded_step(step, target, rounding_noise.draw(step_seed, number))
        return tree.unflatten(steps), jax.tree.map(lambda count: count + 1, state)

    return optax.GradientTransformationExtraArgs(
        lambda _: StochasticRoundingState(jnp.zeros((), np.uint32)), update
    )
