"""Wngrad: gradient descent whose step shrinks by one running scalar for each leaf."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag import tree as sparse_tree
from jax_embag._base.types import Array, PyTree, Shape
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._formats.stack_names import table_heights
from jax_embag._primitives.pool import pool
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse.sparse_rows import SparseRows, runs_of, with_runs
from jax_embag.optim import _building_blocks, _leaves, _paths
from jax_embag.optim._leaves import Leaf, Params, Updates
from jax_embag.optim._paths import Path


class ScaleByWngradState(NamedTuple):
    """`b` has a scalar for each parameter, in at least float32 and without Flax's boxes.

    For a stack it has a vector, with a number for each table.
    """

    b: PyTree


def _stacked_heights(path: Path) -> Shape | None:
    return next(filter(None, map(table_heights, _paths.names_of(path))), None)


def _bags_of_tables(stack: Leaf, heights: Shape) -> BagCSR:
    """A bag for each table, which lists the positions of its rows, or of its runs."""
    bounds, size = jnp.asarray(np.cumsum([0, *heights]), np.uint32), stack.shape[0]
    if size < sum(heights):
        raise ValueError(f"A stack's gradient has {size} rows, but its tables have {heights}.")
    if isinstance(stack, SparseRows):
        runs = runs_of(stack)
        shards, own = runs.count.size, np.uint32(size // runs.count.size)
        rows = meshes.replicate(jnp.where(runs.in_use(), runs.rows, own)).reshape(shards, -1)
        rows += own * jnp.arange(shards, dtype=np.uint32)[:, None]  # Each shard counts from 0.
        bounds, size = jnp.searchsorted(rows.ravel(), bounds), rows.size
    ids = jnp.arange(size, dtype=np.int32)
    return BagCSR(ids=ids, offsets=bounds.astype(np.int32), num_rows=size)


def _divided_by_row(x: Array, bags: BagCSR, divisors: Array) -> Array:
    by_row = jnp.expand_dims(segments.spread(bags, divisors), range(1, x.ndim))
    return x / meshes.reshard(by_row, meshes.explicit_mesh([x]), meshes.spec_of(x)[:1])


def _divided_by_table(stack: Leaf, divisors: Array, heights: Shape) -> Leaf:
    _leaves.check_state(divisors, (len(heights),), stack)
    bags = _bags_of_tables(stack, heights)
    if not isinstance(stack, SparseRows):
        return _divided_by_row(stack, bags, divisors)
    runs = runs_of(stack)
    old = jnp.ones_like(runs.rows, divisors.dtype) if runs.run_scales is None else runs.run_scales
    return with_runs(stack, runs.replace(run_scales=_divided_by_row(old, bags, divisors)))


def _growth_by_table(stack: Leaf, divisors: Array, heights: Shape) -> Array:
    bags, x = _bags_of_tables(stack, heights), _leaves.magnitudes(stack)
    by_row = (x * _divided_by_row(x, bags, divisors)).sum(range(1, x.ndim))
    return pool(bags, meshes.replicate(by_row)[:, None], None, dtype=x.dtype)[:, 0]


def _rule(initial_accumulator_value: float, eps: float) -> optax.GradientTransformation:
    initial_accumulator_value = _building_blocks.hyperparameter(
        initial_accumulator_value, "initial_accumulator_value"
    )
    eps = _building_blocks.hyperparameter(eps, "eps")
    if all(isinstance(x, float) and x == 0 for x in (initial_accumulator_value, eps)):
        raise ValueError(
            "initial_accumulator_value and eps are both 0, so the first step would divide by "
            "zero. Raise one of them."
        )

    def init(params: Params) -> ScaleByWngradState:
        def start(param: Array) -> Array:
            return jnp.full((), initial_accumulator_value, _leaves.wide_type(param))

        def for_each_table(path: Path, b: Array) -> Array:
            return jnp.full(len(heights), b) if (heights := _stacked_heights(path)) else b

        scalars = _leaves.map_unboxed(start, params)
        return ScaleByWngradState(jax.tree.map_with_path(for_each_table, scalars))

    def divisor(b: Array, leaf: Leaf) -> Array:
        return (b + jnp.asarray(eps, b.dtype)).astype(_leaves.wide_type(leaf))

    # In these two, the gradient may still be inside a Flax box.
    def scaled(path: Path, b: Array, gradient: PyTree) -> PyTree:
        def scale(g: Leaf) -> Leaf:
            if heights := _stacked_heights(path):
                return _divided_by_table(g, divisor(b, g), heights)
            return g / divisor(b, g)

        return sparse_tree.map(lambda g: _leaves.keeping_zeros(scale(g), g), gradient)

    def grown(path: Path, b: Array, gradient: PyTree) -> PyTree:
        def growth(g: Leaf) -> Array:
            if heights := _stacked_heights(path):
                return _growth_by_table(g, divisor(b, g), heights)
            x = _leaves.magnitudes(g)
            return jnp.sum(x * (x / divisor(b, g)))  # It overflows far later than x * x would.

        return b + sum(growth(g).astype(b.dtype) for g in sparse_tree.leaves(gradient))

    def update(
        updates: Updates, state: ScaleByWngradState, params: Params = None
    ) -> tuple[Updates, ScaleByWngradState]:
        updates = _leaves.presorted(updates)
        steps = jax.tree.map_with_path(scaled, state.b, updates)
        return steps, ScaleByWngradState(jax.tree.map_with_path(grown, state.b, updates))

    return optax.GradientTransformation(init, update)


def scale_by_wngrad(
    initial_accumulator_value: float = 100.0, eps: float = 1e-5
) -> optax.GradientTransformation:
    """Divides each leaf's gradient by its Wngrad accumulator; `wngrad` without the rate and sign.

        update = g / (b + eps)
        b += Σg² / (b + eps)

    Args:
        initial_accumulator_value: where each leaf's b starts.
        eps: added to b before dividing.

    Returns:
        A transformation whose state is a `ScaleByWngradState`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx = je.optim.scale_by_wngrad(2.0, eps=0.0)
        >>> tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))[0].tolist()
        [1.5, 2.0]
    """
    return _building_blocks.in_float32_or_wider(_rule(initial_accumulator_value, eps))


def wngrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 100.0,
    eps: float = 1e-5,
) -> optax.GradientTransformation:
    """The Wngrad optimizer, which keeps one scalar b for each leaf, however large the leaf.

        update = -learning_rate * g / (b + eps)
        b += Σg² / (b + eps)

    Both lines use the old b. Large gradients raise b, so it stays finite where SGD diverges.
    A `SparseRows` gradient gives the same values as its dense form, and the update stays sparse.
    Each table of a stack has a b of its own, so stacking changes no step.

    Args:
        learning_rate: a number or a schedule. The first step is that of SGD at a rate of
            `learning_rate / initial_accumulator_value`.
        initial_accumulator_value: where each leaf's b starts.
        eps: added to b before dividing.

    Returns:
        An `optax.GradientTransformation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx = je.optim.wngrad(1.0, initial_accumulator_value=2.0, eps=0.0)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> updates.tolist(), float(state[0].b)
        ([-1.5, -2.0], 14.5)
    """
    return _building_blocks.in_float32_or_wider(
        _rule(initial_accumulator_value, eps), _building_blocks.scale_by_rate(learning_rate)
    )
