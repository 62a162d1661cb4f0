"""Maps and collectives for gradients and updates. They take a `SparseRows` as one leaf."""

from collections.abc import Callable, Hashable

import jax

from jax_embag._base.types import Array, Function, PyTree
from jax_embag._sparse import coo, sparse_rows
from jax_embag._sparse.sparse_rows import SparseRows

__all__ = ["leaves", "map", "map_with_path", "pmean", "psum"]

_IsLeaf = Callable[[PyTree], bool] | None


def _stopping_at_sparse(is_leaf: _IsLeaf) -> Callable[[PyTree], bool]:
    return lambda node: isinstance(node, SparseRows) or (is_leaf is not None and is_leaf(node))


def map(f: Function, tree: PyTree, *rest: PyTree, is_leaf: _IsLeaf = None) -> PyTree:
    """`jax.tree.map`, except that `f` gets each `SparseRows` as one leaf.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> grads = {"table": je.SparseRows.from_rows([1], [256.0], (3,)), "bias": jnp.ones(())}
        >>> print(je.tree.map(lambda g: g / 128, grads)["table"].todense())
        [0. 2. 0.]
    """
    return jax.tree.map(f, tree, *rest, is_leaf=_stopping_at_sparse(is_leaf))


def map_with_path(f: Function, tree: PyTree, *rest: PyTree, is_leaf: _IsLeaf = None) -> PyTree:
    """`jax.tree.map_with_path`, except that `f` gets each `SparseRows` as one leaf."""
    return jax.tree.map_with_path(f, tree, *rest, is_leaf=_stopping_at_sparse(is_leaf))


def leaves(tree: PyTree, is_leaf: _IsLeaf = None) -> list[Array | SparseRows]:
    """`jax.tree.leaves`, with each `SparseRows` as one leaf."""
    return jax.tree.leaves(tree, is_leaf=_stopping_at_sparse(is_leaf))


def psum(tree: PyTree, axis_name: Hashable) -> PyTree:
    """`jax.lax.psum`. For a `SparseRows`, no array of the table's size is exchanged.

    Each device gets the others' ids, and the gradients of their lookups' results.

    Args:
        tree: any pytree of arrays and `SparseRows`.
        axis_name: an axis of `shard_map`, `pmap` or `vmap`, or a tuple of them.
    """
    axes: PyTree = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)

    def total(leaf: Array | SparseRows) -> PyTree:
        if isinstance(leaf, SparseRows):
            entries = coo.sum_over_devices(sparse_rows.coo_of(leaf), axes)
            return sparse_rows.with_gradient(leaf, entries)
        return jax.lax.psum(leaf, axes)

    return map(total, tree)


def pmean(tree: PyTree, axis_name: Hashable) -> PyTree:
    """`jax.lax.pmean`: the result of `psum`, divided by the size of the axis."""
    count = jax.lax.axis_size(axis_name)
    return map(lambda total: total / count, psum(tree, axis_name))
