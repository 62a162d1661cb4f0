"""The norm of all the gradients together, and clipping by that norm."""

import jax
import jax.numpy as jnp
import optax

from jax_embag import tree as sparse_tree
from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import PyTree
from jax_embag._validation.scalars import hyperparameter
from jax_embag.optim import _building_blocks, _leaves
from jax_embag.optim._leaves import Leaf, Params, State, Updates


def global_norm(tree: PyTree) -> jax.Array:
    """The 2-norm of all the leaves together, in at least float32. Repeated ids are summed first.

    Args:
        tree: any pytree of arrays and `SparseRows`.

    Examples:
        >>> import jax_embag as je
        >>> gradient = je.SparseRows.from_rows([1, 1], [1.0, 2.0], (3,))
        >>> float(je.optim.global_norm({"table": gradient, "bias": 4.0}))
        5.0
    """
    parts = [_leaves.magnitudes(_leaves.widened(leaf)) for leaf in sparse_tree.leaves(tree)]
    dtype = accumulation_dtype(*(part.dtype for part in parts))
    return jnp.sqrt(sum((jnp.sum(x.astype(dtype) ** 2) for x in parts), jnp.zeros((), dtype)))


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm`: scales all the leaves down if their `global_norm` is too large.

        update = g * min(1, max_norm / global_norm(g))

    If the norm is NaN, elements that were zero stay zero, where optax would make them NaN.

    Args:
        max_norm: the largest norm that passes unchanged.

    Returns:
        An `optax.GradientTransformation`.

    Examples:
        >>> import jax_embag as je
        >>> tx = je.optim.clip_by_global_norm(1.0)
        >>> gradient = je.SparseRows.from_rows([1, 1], [1.0, 3.0], (3,))
        >>> print(tx.update(gradient, tx.init(None))[0].todense())
        [0. 1. 0.]
    """
    max_norm = hyperparameter(max_norm, "max_norm")

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        updates = _leaves.presorted(updates)
        norm = global_norm(updates)
        limit = jnp.asarray(max_norm, norm.dtype)
        factor = jnp.where(norm <= limit, 1, limit / norm)

        def clipped(leaf: Leaf) -> Leaf:
            return _leaves.keeping_zeros(leaf * factor.astype(_leaves.wide_type(leaf)), leaf)

        return sparse_tree.map(clipped, updates), state

    return _building_blocks.in_float32_or_wider(
        optax.GradientTransformation(lambda _: optax.EmptyState(), update)
    )
