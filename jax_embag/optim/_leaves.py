"""Helpers that let one optimizer take array and `SparseRows` leaves alike."""

from collections.abc import Callable
from typing import TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag import tree as sparse_tree
from jax_embag._base import compat
from jax_embag._base.promotion import accumulation_dtype, is_float
from jax_embag._base.types import Array, DType, Function, PyTree
from jax_embag._primitives.run_kernels import run_norms
from jax_embag._sparse import sparse_rows
from jax_embag._sparse.sparse_rows import SparseRows
from jax_embag._validation.arrays import describe

Leaf = Array | SparseRows
# optax's own types, except that a leaf of the updates may be a `SparseRows`.
Params: TypeAlias = PyTree
State: TypeAlias = PyTree
Updates: TypeAlias = PyTree


def is_sparse(node: object) -> TypeGuard[SparseRows]:
    return isinstance(node, SparseRows)


def is_flax_box(node: object) -> bool:
    """Whether Flax has wrapped an array with its sharding, which fits no state of another shape."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def as_transformation(tx: PyTree) -> optax.GradientTransformationExtraArgs:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"tx must be an optax transformation, such as optax.adam(0.01), but got {tx!r}."
        )
    return optax.with_extra_args_support(tx)


def map_unboxed(function: Function, params: Params) -> PyTree:
    """Maps over the parameters, and leaves Flax's boxes out of the result."""

    def inside(box: PyTree) -> PyTree:
        arrays = jax.tree.leaves(box)
        return function(arrays[0]) if len(arrays) == 1 else jax.tree.map(function, box)

    return jax.tree.map(inside, params, is_leaf=is_flax_box)


def presorted(tree: PyTree) -> PyTree:
    return sparse_tree.map(
        lambda leaf: sparse_rows.presorted(leaf) if is_sparse(leaf) else leaf, tree
    )


def map_rule(
    rule: Callable[..., tuple[Leaf, ...]], updates: PyTree, *states: PyTree
) -> list[PyTree]:
    """Maps `rule(gradient, *states) -> (step, *states)`. The states may lack Flax's boxes."""
    gradients, tree = compat.flatten(updates, is_leaf=is_sparse)
    layout = compat.flatten(states[0])[1]
    layout.flatten_up_to(updates)  # Raises if the state is another model's.
    columns = zip(gradients, *map(layout.flatten_up_to, states), strict=True)
    results = [rule(*column) for column in columns]
    trees = [tree, *[layout] * len(states)]
    return [own.unflatten([result[i] for result in results]) for i, own in enumerate(trees)]


def magnitudes(leaf: Leaf) -> Array:
    """Numbers whose squares add up to the leaf's: its elements, or its rows' norms."""
    return run_norms(sparse_rows.runs_of(leaf)) if is_sparse(leaf) else jnp.asarray(leaf)


def type_of(leaf: Leaf) -> DType:
    dtype: DType = leaf.dtype if is_sparse(leaf) else jax.typeof(leaf).dtype
    return dtype


def wide_type(leaf: Leaf) -> DType:
    """The type of a leaf's state and arithmetic."""
    return accumulation_dtype(type_of(leaf))


def check_state(stored: Array, shape: tuple[int, ...], gradient: Leaf) -> Array:
    state = jnp.asarray(stored)
    if state.shape != shape or state.dtype not in (np.float32, np.float64):
        raise ValueError(
            f"The optimizer's state is {describe(state)}, but a gradient of shape "
            f"{gradient.shape} needs float32 or float64 of shape {shape}. Make it with this "
            "optimizer's init, from the same parameters."
        )
    return state


def require_params(params: Params, purpose: str) -> None:
    if params is None:
        raise ValueError(f"{purpose} needs the parameters. Call update(grads, state, params).")


def check_param(param: Array, gradient: SparseRows) -> None:
    if jnp.shape(param) != gradient.shape:
        raise ValueError(
            f"A parameter has shape {jnp.shape(param)}, but its gradient is {gradient}."
        )


def widened(leaf: Leaf) -> Leaf:
    """The leaf in at least float32. A `SparseRows` already holds its values so."""
    if is_sparse(leaf):
        return leaf
    if not is_float(type_of(leaf)):
        raise TypeError(
            f"The optimizer needs float gradients, but got {type_of(leaf)}. Leave such leaves out "
            "with optax.masked or optax.partition."
        )
    return jnp.asarray(leaf, wide_type(leaf))


def keeping_zeros(scaled: Leaf, gradient: Leaf) -> Leaf:
    """Keeps zero gradients at zero when a bad id has made their shared scale factor NaN."""
    if isinstance(scaled, SparseRows):
        return scaled
    return jnp.where((gradient == 0) & jnp.isnan(scaled), 0, scaled)


def narrowed(step: Leaf, gradient: Leaf) -> Leaf:
    """The step in its gradient's type, except in float16, where steps below 3e-8 would be lost."""
    if isinstance(step, SparseRows):
        return sparse_rows.as_update(step)
    return step if type_of(gradient) == np.float16 else step.astype(type_of(gradient))
