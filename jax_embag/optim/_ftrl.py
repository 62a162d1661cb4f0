"""FTRL-Proximal, whose L1 penalty sets parameters to exactly zero."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._primitives.step_rule import StepRule, safe_divide
from jax_embag.optim import _building_blocks, _checks, _leaves, _steps
from jax_embag.optim._leaves import Leaf, Params, State, Updates


class _Ftrl(StepRule):
    num_constants, num_states, reads_parameter = 3, 2, True

    def step(
        self, gradient: Array, parameter: Array, states: Arrays, constants: Array
    ) -> tuple[Array, Arrays]:
        inverse_rate, l1, curvature = constants
        square = gradient * gradient
        n = states[0] + square
        root = jnp.sqrt(n)
        # This is the root's growth, without the cancellation.
        growth = safe_divide(square, root + jnp.sqrt(states[0]))
        z = states[1] + (gradient - growth * inverse_rate * parameter)
        step = safe_divide(jnp.clip(z, -l1, l1) - z, root * inverse_rate + curvature) - parameter
        moves = inverse_rate != 0
        return jnp.where(moves, step, 0), [
            jnp.where(moves, n, states[0]),
            jnp.where(moves, z, states[1]),
        ]


_FTRL = _Ftrl("ftrl")


class FtrlState(NamedTuple):
    """`count` is the number of steps so far. `n` and `z` have the parameters' shapes."""

    count: Array  # type: ignore[assignment]
    n: PyTree
    z: PyTree


def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    l1: float = 0.0,
    l2: float = 0.0,
    *,
    initial_accumulator_value: float = 0.1,
    beta: float = 0.0,
) -> optax.GradientTransformation:
    """FTRL-Proximal, as Keras's `Ftrl` with its default power of -0.5. For a parameter w:

        z += g - (√(n + g²) - √n) * w / learning_rate
        n += g²
        w = (clip(z, -l1, l1) - z) / ((beta + √n) / learning_rate + 2 * l2)

    The update is the new w less the old, so `update` needs the parameters. Where |z| ≤ l1, w is
    exactly zero after `optax.apply_updates`.

    The new w follows from z and n, so an element forgets most of its initial value at its first
    step. With an array gradient, that step comes at once for every element. With a `SparseRows`, a
    row keeps its initial value until it is touched. A learning rate of 0 changes nothing.

    Args:
        learning_rate: a number or a schedule.
        l1: the strength of the L1 penalty.
        l2: the strength of the L2 penalty.
        initial_accumulator_value: where each element's n starts.
        beta: added to the root.

    Returns:
        An `optax.GradientTransformation` whose state is an `FtrlState`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table, tx = jnp.zeros(3), je.optim.ftrl(1.0, l1=2.0, initial_accumulator_value=0.0)
        >>> gradient = je.SparseRows.from_rows([0, 1], [4.0, 1.0], (3,))
        >>> update, state = tx.update(gradient, tx.init(table), table)
        >>> print(table + update, state.z)
        [-0.5  0.   0. ] [4. 1. 0.]
    """
    _building_blocks.check_rate(learning_rate)
    start = _building_blocks.hyperparameter(initial_accumulator_value, "initial_accumulator_value")
    l1 = _building_blocks.hyperparameter(l1, "l1")
    l2 = _building_blocks.hyperparameter(l2, "l2")
    beta = _building_blocks.hyperparameter(beta, "beta")

    def init(params: Params) -> FtrlState:
        def full(value: float) -> PyTree:
            return jax.tree.map(lambda p: jnp.full_like(p, value, _leaves.wide_type(p)), params)

        return FtrlState(jnp.zeros((), np.int32), full(start), full(0))

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        _checks.require_params(params, "ftrl")
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate

        def step(gradient: Leaf, n: Array, z: Array, param: Array) -> tuple[Leaf, ...]:
            _checks.check_param(param, gradient)
            states = [_leaves.check_state(x, gradient.shape, gradient) for x in (n, z)]
            inverse_rate = safe_divide(1, jnp.asarray(rate, states[0].dtype))
            curvature = jnp.asarray(beta, inverse_rate.dtype) * inverse_rate
            curvature += 2 * jnp.asarray(l2, inverse_rate.dtype)
            return _steps.apply(_FTRL, gradient, states, [inverse_rate, l1, curvature], param)

        steps, n, z = _leaves.map_rule(step, updates, state.n, state.z, params=params)
        return steps, FtrlState(optax.safe_increment(state.count), n, z)

    return _building_blocks.in_float32_or_wider(optax.GradientTransformation(init, update))
