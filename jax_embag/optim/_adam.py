"""Adam, whose moments change only in the rows that a gradient touches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base.types import Array, Arrays, PyTree, Scalar
from jax_embag.optim import _building_blocks, _leaves
from jax_embag.optim._leaves import Leaf, Params, Updates
from jax_embag.optim._step_kernel import StepKernel


class _Adam(StepKernel):
    num_states, num_constants = 2, 7

    def rule(self, gradient: Array, states: Arrays, constants: Array) -> tuple[Array, Arrays]:
        b1, one_minus_b1, correction1, b2, one_minus_b2, correction2, eps = constants
        mu = b1 * states[0] + one_minus_b1 * gradient
        nu = b2 * states[1] + one_minus_b2 * (gradient * gradient)
        return mu * correction1 / (jnp.sqrt(nu * correction2) + eps), [mu, nu]


_ADAM = _Adam("adam")


def _decay_rate(value: Scalar, name: str) -> Scalar:
    value = _building_blocks.hyperparameter(value, name, is_decay=True)
    if isinstance(value, float) and value >= 1:
        raise ValueError(f"{name} must be below 1, but got {value}.")
    return value


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    mask: PyTree = None,
) -> optax.GradientTransformation:
    """`optax.adamw`, with its state's layout. At step t, counted from 1:

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g²
        direction = mu / (1 - b1^t) / (√(nu / (1 - b2^t)) + eps)
        update = -learning_rate * (direction + weight_decay * parameter)

    With a `SparseRows` gradient, only the touched rows and their moments move, and t still counts
    every step. That is the way of `torch.optim.SparseAdam`, and not what a dense gradient gives.

    Args:
        learning_rate: a number or a schedule.
        b1: the first moment's decay.
        b2: the second moment's decay.
        eps: added to the root.
        weight_decay: decoupled from the moments. Unlike in `optax.adamw`, it is 0 by default.
        mask: which leaves decay, as in `optax.adamw`: a tree prefix of flags, or a function that
            makes one from the parameters. By default all do.

    Returns:
        An `optax.GradientTransformation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx = je.optim.adam(0.5, b1=0.5, b2=0.75)
        >>> gradient = je.SparseRows.from_rows([1], [2.0], (3,))
        >>> update, state = tx.update(gradient, tx.init(jnp.zeros(3)))
        >>> print(update.todense(), state[0].mu)
        [ 0.  -0.5  0. ] [0. 1. 0.]
    """
    decays = _decay_rate(b1, "b1"), _decay_rate(b2, "b2")
    epsilon = _building_blocks.hyperparameter(eps, "eps")

    def init(params: Params) -> optax.ScaleByAdamState:
        def zeros() -> PyTree:
            return jax.tree.map(lambda p: jnp.zeros_like(p, _leaves.wide_type(p)), params)

        return optax.ScaleByAdamState(jnp.zeros((), np.int32), zeros(), zeros())

    def update(
        updates: Updates, state: optax.ScaleByAdamState, params: Params = None
    ) -> tuple[Updates, optax.ScaleByAdamState]:
        count = optax.safe_increment(state.count)

        def step(gradient: Leaf, *moments: Array) -> tuple[Leaf, ...]:
            mu, nu = (_leaves.check_state(x, gradient.shape, gradient) for x in moments)

            def wide(x: Scalar) -> Array:
                return jnp.asarray(x, mu.dtype)

            terms = [(wide(b), wide(1 - b), 1 / (1 - wide(b) ** wide(count))) for b in decays]
            constants = jnp.stack([*terms[0], *terms[1], wide(epsilon)])
            return _ADAM.step(gradient, [mu, nu], constants)

        steps, mu, nu = _leaves.map_rule(step, updates, state.mu, state.nu)
        return steps, optax.ScaleByAdamState(count, mu, nu)

    return _building_blocks.in_float32_or_wider(
        optax.GradientTransformation(init, update),
        _building_blocks.add_decay(weight_decay, mask),
        _building_blocks.scale_by_rate(learning_rate),
    )
