"""Wngrad: gradient descent whose step shrinks by one running scalar for each leaf."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base import compat
from jax_embag._base.types import Array, PyTree, Shape
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._primitives.pool import pool
from jax_embag._primitives.run_kernels import scaled_norms
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse.sparse_rows import SparseRows, runs_of, with_gradient
from jax_embag.optim import _building_blocks, _leaves, _paths, _steps
from jax_embag.optim._leaves import Leaf, Params, Updates
from jax_embag.optim._paths import Path


class ScaleByWngradState(NamedTuple):
    """`b` has a scalar for each parameter, in at least float32 and without Flax's boxes.

    For a stack of tables, `b` has a vector with one number for each table.
    """

    b: PyTree


def _bags_of_tables(stack: Leaf, heights: Shape) -> BagCSR:
    """Groups the rows of a stack's gradient into a bag for each table.

    For a `SparseRows`, the bags hold runs. With `heights=(3, 2)`, an array gives the offsets
    `[0, 3, 5]`, and runs for the rows `[0, 2, 4]` give `[0, 2, 3]`.
    """
    offsets = jnp.asarray(np.cumsum([0, *heights]), np.uint32)
    size = stack.shape[0]
    if size < sum(heights):
        raise ValueError(f"A stack's gradient has {size} rows, but its tables have {heights}.")
    if isinstance(stack, SparseRows):
        runs = runs_of(stack)
        num_shards = runs.count.size
        shard_height = np.uint32(size // num_shards)
        # Each shard counts its rows from 0. Number them through, with unused runs at a shard's end.
        rows = jnp.where(runs.in_use(), runs.rows, shard_height)
        rows = meshes.replicate(rows).reshape(num_shards, -1)
        rows += shard_height * jnp.arange(num_shards, dtype=np.uint32)[:, None]
        offsets = jnp.searchsorted(rows.ravel(), offsets)
        size = rows.size
    ids = jnp.arange(size, dtype=np.int32)
    return BagCSR(ids=ids, offsets=offsets.astype(np.int32), num_rows=size)


def _divided_by_row(x: Array, bags: BagCSR, divisors: Array) -> Array:
    """Divides each row of `x` by the divisor of the table that it belongs to."""
    by_row = jnp.expand_dims(segments.spread(bags, divisors), range(1, x.ndim))
    return x / meshes.reshard(by_row, meshes.explicit_mesh([x]), meshes.spec_of(x)[:1])


def _divided(gradient: Leaf, divisor: Array, heights: Shape | None) -> Leaf:
    """Returns g / divisor. A stack has `heights`, and a divisor for each table."""
    if heights is None:
        return gradient / divisor
    _leaves.check_state(divisor, (len(heights),), gradient)
    bags = _bags_of_tables(gradient, heights)
    if not isinstance(gradient, SparseRows):
        return _divided_by_row(gradient, bags, divisor)
    runs = runs_of(gradient)
    scales = jnp.ones_like(runs.rows, divisor.dtype) if runs.run_scales is None else runs.run_scales
    return with_gradient(gradient, runs.replace(run_scales=_divided_by_row(scales, bags, divisor)))


def _step_and_growth(gradient: Leaf, divisor: Array, heights: Shape | None) -> tuple[Leaf, Array]:
    """Returns g / divisor, and Σg² / divisor, which for a stack is a sum for each table."""
    step = _leaves.keeping_zeros(_divided(gradient, divisor, heights), gradient)
    if isinstance(gradient, SparseRows) and isinstance(step, SparseRows):
        step, norms = _steps.with_norms(step)
        x = scaled_norms(runs_of(gradient), norms)
    else:
        x = jnp.asarray(gradient)
    if heights is None:
        # Dividing first overflows far later than x * x would.
        return step, jnp.sum(x * (x / divisor))
    bags = _bags_of_tables(gradient, heights)
    by_row = (x * _divided_by_row(x, bags, divisor)).sum(range(1, x.ndim))
    return step, pool(bags, meshes.replicate(by_row)[:, None], None, dtype=x.dtype)[:, 0]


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
            return jnp.full(len(heights), b) if (heights := _paths.stacked_heights(path)) else b

        scalars = _leaves.map_unboxed(start, params)
        return ScaleByWngradState(jax.tree.map_with_path(for_each_table, scalars))

    def divisor(b: Array, leaf: Leaf) -> Array:
        return (b + jnp.asarray(eps, b.dtype)).astype(_leaves.wide_type(leaf))

    def update(
        updates: Updates, state: ScaleByWngradState, params: Params = None
    ) -> tuple[Updates, ScaleByWngradState]:
        layout = compat.flatten(state.b)[1]
        boxes = layout.flatten_up_to(_leaves.presorted(updates))  # leaves, or Flax's boxes
        steps, grown = [], []
        for (path, b), box in zip(jax.tree.leaves_with_path(state.b), boxes, strict=True):
            leaves, tree = compat.flatten(box, _leaves.is_sparse)
            results = [
                _step_and_growth(g, divisor(b, g), _paths.stacked_heights(path)) for g in leaves
            ]
            steps.append(tree.unflatten(step for step, _ in results))
            grown.append(b + sum(growth.astype(b.dtype) for _, growth in results))
        return layout.unflatten(steps), ScaleByWngradState(layout.unflatten(grown))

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
    Each table of a stack has a separate b, so stacking the tables does not change their steps.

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
