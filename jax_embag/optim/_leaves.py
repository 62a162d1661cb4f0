"""What lets one optimizer take array and `SparseRows` leaves alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _compat, _mesh
from jax_embag._arrays import describe
from jax_embag._backends.arithmetic import RULES
from jax_embag._primitives import runs as kernels
from jax_embag._promotion import is_float, sum_type
from jax_embag._sparse import sparse_rows
from jax_embag._sparse.sparse_rows import SparseRows
from jax_embag._types import Arrays, DType


def is_sparse(node: Any) -> bool:
    return isinstance(node, SparseRows)


def is_flax_box(node: Any) -> bool:
    """Whether it wraps an array, and may say how to shard it. That fits no state of other shape."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=is_sparse)


def map_leaves(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    return jax.tree.map(function, tree, *rest, is_leaf=is_sparse)


def in_order(tree: Any) -> Any:
    return map_leaves(lambda leaf: sparse_rows.in_order(leaf) if is_sparse(leaf) else leaf, tree)


def map_rule(rule: Callable[..., Any], updates: Any, *states: Any) -> list[Any]:
    """Maps `rule(gradient, *states) -> (step, *states)`. The states may lack Flax's boxes."""
    gradients, tree = _compat.flatten(updates, is_leaf=is_sparse)
    layout = _compat.flatten(states[0])[1]
    layout.flatten_up_to(updates)  # Raises if the state is another model's.
    columns = zip(gradients, *map(layout.flatten_up_to, states), strict=True)
    results = [rule(*column) for column in columns]
    trees = [tree, *[layout] * len(states)]
    return [own.unflatten([result[i] for result in results]) for i, own in enumerate(trees)]


def take_step(rule: str, gradient: Any, states: Arrays, constants: jax.Array) -> tuple[Any, ...]:
    """Applies one of `RULES` to an array, or to the touched rows. Gives the step and the states."""
    if not is_sparse(gradient):
        step, new = RULES[rule](gradient.astype(constants.dtype), states, constants)
        return step, *new
    runs = sparse_rows.runs_for(gradient, max(states, key=_mesh.spec_of)).astype(constants.dtype)
    steps, new = kernels.take_steps(rule, runs, states, constants)
    return sparse_rows.with_runs(gradient, steps), *new


def magnitudes(leaf: Any) -> jax.Array:
    """Numbers whose squares add up to the leaf's: its elements, or its rows' norms."""
    return kernels.run_norms(sparse_rows.runs_of(leaf)) if is_sparse(leaf) else jnp.asarray(leaf)


def type_of(leaf: Any) -> DType:
    dtype: DType = leaf.dtype if is_sparse(leaf) else jax.typeof(leaf).dtype
    return dtype


def wide_type(leaf: Any) -> DType:
    """The type of a leaf's state and arithmetic."""
    return sum_type(type_of(leaf))


def check_state(stored: Any, shape: tuple[int, ...], gradient: Any) -> jax.Array:
    state = jnp.asarray(stored)
    if state.shape != shape or state.dtype not in (np.float32, np.float64):
        raise ValueError(
            f"The optimizer's state is {describe(state)}, but a gradient of shape "
            f"{gradient.shape} needs float32 or float64 of shape {shape}. Make it with this "
            "optimizer's init, from the same parameters."
        )
    return state


def require_params(params: Any, purpose: str) -> None:
    if params is None:
        raise ValueError(f"{purpose} needs the parameters. Call update(grads, state, params).")


def check_param(param: Any, gradient: SparseRows) -> None:
    if jnp.shape(param) != gradient.shape:
        raise ValueError(
            f"A parameter has shape {jnp.shape(param)}, but its gradient is {gradient}."
        )


def widened(leaf: Any) -> Any:
    """An array in at least float32. A `SparseRows` is that inside already."""
    if is_sparse(leaf):
        return leaf
    if not is_float(type_of(leaf)):
        raise TypeError(
            f"The optimizer needs float gradients, but got {type_of(leaf)}. Leave such leaves out "
            "with optax.masked or optax.partition."
        )
    return jnp.asarray(leaf, wide_type(leaf))


def keeping_zeros(scaled: Any, gradient: Any) -> Any:
    """A bad id's NaN reaches a factor that all rows share. It must not reach the untouched ones."""
    if is_sparse(gradient):
        return scaled
    return jnp.where((gradient == 0) & jnp.isnan(scaled), 0, scaled)


def narrowed(step: Any, gradient: Any) -> Any:
    return step if is_sparse(step) else step.astype(type_of(gradient))
