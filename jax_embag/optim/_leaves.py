"""Helpers that let one optimizer take array and `SparseRows` leaves alike."""

from collections.abc import Callable
from typing import TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import tree as sparse_tree
from jax_embag._base import compat
from jax_embag._base.promotion import accumulation_dtype, is_float
from jax_embag._base.types import Array, DType, Function, PyTree
from jax_embag._primitives.run_kernels import scaled_norms, unscaled_norms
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
    """Whether the node is a Flax wrapper that holds an array and metadata, such as its sharding."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def map_unboxed(function: Function, params: Params) -> PyTree:
    """Maps over the parameters, and leaves Flax's boxes out of the result.

    A box records its parameter's sharding, which would be wrong for a state of another shape.
    """

    def inside(box: PyTree) -> PyTree:
        arrays = jax.tree.leaves(box)
        return function(arrays[0]) if len(arrays) == 1 else jax.tree.map(function, box)

    return jax.tree.map(inside, params, is_leaf=is_flax_box)


def presorted(tree: PyTree) -> PyTree:
    """Sorts the entries of each `SparseRows`, so that later readers share one sort."""
    return sparse_tree.map(
        lambda leaf: sparse_rows.presorted(leaf) if is_sparse(leaf) else leaf, tree
    )


def map_rule(
    rule: Callable[..., tuple[Leaf, ...]], updates: PyTree, *states: PyTree, params: Params = None
) -> list[PyTree]:
    """Calls `rule(gradient, *states) -> (step, *states)` on each leaf, and returns a tree for each.

    With `params`, the rule gets the leaf's parameter last. The gradients may be inside Flax's boxes
    even if the states are not.
    """
    gradients, tree = compat.flatten(updates, is_leaf=is_sparse)
    leaves, layouts = zip(*map(compat.flatten, states), strict=True)
    for layout in layouts:
        layout.flatten_up_to(updates)  # Raises if the state is another model's.
    last = [] if params is None else [tree.flatten_up_to(params)]
    results = [rule(*column) for column in zip(gradients, *leaves, *last, strict=True)]
    return [x.unflatten([result[i] for result in results]) for i, x in enumerate([tree, *layouts])]


def magnitudes(leaf: Leaf) -> Array:
    """Returns an array with the leaf's sum of squares: the leaf, or its touched rows' norms."""
    if not is_sparse(leaf):
        return jnp.asarray(leaf)
    runs = sparse_rows.runs_of(leaf)
    return scaled_norms(runs, unscaled_norms(runs))


def type_of(leaf: Leaf) -> DType:
    dtype: DType = leaf.dtype if is_sparse(leaf) else jax.typeof(leaf).dtype
    return dtype


def wide_type(leaf: Leaf) -> DType:
    """The type of a leaf's optimizer state and arithmetic: float32, or float64 for float64."""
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


def widened(leaf: Leaf) -> Leaf:
    """Converts an array to at least float32. A `SparseRows` is that wide inside already."""
    if is_sparse(leaf):
        return leaf
    if not is_float(type_of(leaf)):
        raise TypeError(
            f"The optimizer needs float gradients, but got {type_of(leaf)}. Leave such leaves out "
            "with optax.masked or optax.partition."
        )
    return jnp.asarray(leaf, wide_type(leaf))


def keeping_zeros(scaled: Leaf, gradient: Leaf) -> Leaf:
    """Restores the zeros of `gradient` in `scaled`, where a bad id has made the scale NaN."""
    if isinstance(scaled, SparseRows):
        return scaled
    return jnp.where((gradient == 0) & jnp.isnan(scaled), 0, scaled)


def narrowed(step: Leaf, gradient: Leaf) -> Leaf:
    """Rounds a step to its gradient's type, except float16, which loses steps below 3e-8."""
    if isinstance(step, SparseRows):
        return sparse_rows.as_update(step)
    return step if type_of(gradient) == np.float16 else step.astype(type_of(gradient))
