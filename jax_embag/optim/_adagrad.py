"""Adagrad, with an accumulator for each element or for each row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._primitives.step_rule import StepRule, safe_divide
from jax_embag._sharding import mesh as meshes
from jax_embag.optim import _building_blocks, _leaves, _steps
from jax_embag.optim._leaves import Leaf, Params, State, Updates


class _Adagrad(StepRule):
    num_constants, num_states = 1, 1

    def step(
        self, gradient: Array, _: Array, states: Arrays, constants: Array
    ) -> tuple[Array, Arrays]:
        (eps,) = constants
        squares = states[0] + gradient * gradient
        return jnp.where(squares > 0, jax.lax.rsqrt(squares + eps), 0) * gradient, [squares]


class _RowwiseAdagrad(StepRule):
    num_constants, has_row_state = 1, True

    def row_factor(self, mean_square: Array, state: Array, constants: Array) -> tuple[Array, Array]:
        (eps,) = constants
        totals = state + mean_square
        # A row that has seen only zeros gets a factor of 0, where an eps of 0 would give NaN.
        return safe_divide(1, jnp.sqrt(totals) + eps), totals


_ADAGRAD = _Adagrad("adagrad")
_ROWWISE_ADAGRAD = _RowwiseAdagrad("rowwise_adagrad")


def adagrad(
    learning_rate: optax.ScalarOrSchedule, initial_accumulator_value: float = 0.1, eps: float = 1e-7
) -> optax.GradientTransformation:
    """`optax.adagrad`, with its state's layout. Sparse and dense gradients give the same values.

        s += g²
        update = -learning_rate * g / √(s + eps)

    Args:
        learning_rate: a number or a schedule.
        initial_accumulator_value: where each element's s starts.
        eps: added to s under the root.

    Returns:
        An `optax.GradientTransformation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx = je.optim.adagrad(1.0, initial_accumulator_value=12.0, eps=0.0)
        >>> gradient = je.SparseRows.from_rows([1], [2.0], (3,))
        >>> update, state = tx.update(gradient, tx.init(jnp.zeros(3)))
        >>> print(update.todense(), state[0].sum_of_squares)
        [ 0.  -0.5  0. ] [12. 16. 12.]
    """
    start = _building_blocks.hyperparameter(initial_accumulator_value, "initial_accumulator_value")
    eps = _building_blocks.hyperparameter(eps, "eps")

    def init(params: Params) -> optax.ScaleByRssState:
        return optax.ScaleByRssState(
            jax.tree.map(lambda p: jnp.full_like(p, start, _leaves.wide_type(p)), params)
        )

    def step(gradient: Leaf, squares: Array) -> tuple[Leaf, ...]:
        squares = _leaves.check_state(squares, gradient.shape, gradient)
        return _steps.apply(_ADAGRAD, gradient, [squares], [eps])

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        steps, squares = _leaves.map_rule(step, updates, state.sum_of_squares)
        return steps, optax.ScaleByRssState(squares)

    return _building_blocks.in_float32_or_wider(
        optax.GradientTransformation(init, update), _building_blocks.scale_by_rate(learning_rate)
    )


class RowwiseAdagradState(NamedTuple):
    """`m` holds each parameter's row accumulators, in at least float32 and without Flax's boxes."""

    m: PyTree


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-8,
    weight_decay: float | None = None,
) -> optax.GradientTransformation:
    """Adagrad with one accumulator m for each row, as FBGEMM's exact row-wise Adagrad.

        m += mean(g²)
        update = -learning_rate * (g / (√m + eps) + weight_decay * parameter)

    Rows lie along the first axis, so each element of a vector is a row, and so is a scalar.
    Without decay, a `SparseRows` gradient gives the same values as its dense form.

    Args:
        learning_rate: a number or a schedule.
        initial_accumulator_value: where each row's m starts.
        eps: added to the root.
        weight_decay: decoupled from m. With a `SparseRows` gradient, only the touched rows decay.

    Returns:
        An `optax.GradientTransformation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx = je.optim.rowwise_adagrad(1.0, eps=0.0)
        >>> gradient = je.SparseRows.from_rows([1], [[4.0, 0.0, 0.0, 0.0]], (3, 4))
        >>> update, state = tx.update(gradient, tx.init(jnp.zeros((3, 4))))
        >>> print(update.todense()[1], state[0].m)
        [-2.  0.  0.  0.] [0. 4. 0.]
    """
    start = _building_blocks.hyperparameter(initial_accumulator_value, "initial_accumulator_value")
    eps = _building_blocks.hyperparameter(eps, "eps")
    decay = _building_blocks.add_decay(0.0 if weight_decay is None else weight_decay)

    def initial(param: Array) -> Array:
        return meshes.full_for_rows(param, start, _leaves.wide_type(param))

    def init(params: Params) -> RowwiseAdagradState:
        return RowwiseAdagradState(_leaves.map_unboxed(initial, params))

    def step(gradient: Leaf, m: Array) -> tuple[Leaf, ...]:
        m = _leaves.check_state(m, gradient.shape[:1], gradient)
        return _steps.apply(_ROWWISE_ADAGRAD, gradient, [m], [eps])

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        steps, m = _leaves.map_rule(step, updates, state.m)
        return decay.update(steps, optax.EmptyState(), params)[0], RowwiseAdagradState(m)

    return _building_blocks.in_float32_or_wider(
        optax.GradientTransformation(init, update), _building_blocks.scale_by_rate(learning_rate)
    )
