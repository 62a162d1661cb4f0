"""Adam and row-wise Adam, whose moments change only in the rows that a gradient touches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base.types import Array, Arrays, DType, PyTree, Scalar
from jax_embag._primitives.step_rule import StepRule, safe_divide
from jax_embag._sharding import mesh as meshes
from jax_embag.optim import _building_blocks, _leaves, _steps
from jax_embag.optim._leaves import Leaf, Params, State, Updates

# The rules' constants are the second moment's three, then eps, and then the first moment's three.
_SECOND, _EPS, _FIRST = slice(0, 3), 3, slice(4, 7)


def _moment_constants(decay: Scalar, count: Array, dtype: DType) -> list[Scalar]:
    return [decay, 1 - decay, 1 / (1 - jnp.asarray(decay, dtype) ** count.astype(dtype))]


def _moved(mean: Array, value: Array, constants: Array) -> tuple[Array, Array]:
    """Moves a running mean towards `value`. Returns it without its bias, and as it is stored."""
    decay, one_minus_decay, correction = constants
    mean = decay * mean + one_minus_decay * value
    return mean * correction, mean


class _Adam(StepRule):
    num_constants, num_states = 7, 2

    def step(
        self, gradient: Array, _: Array, states: Arrays, constants: Array
    ) -> tuple[Array, Arrays]:
        first, mu = _moved(states[0], gradient, constants[_FIRST])
        second, nu = _moved(states[1], gradient * gradient, constants[_SECOND])
        return first / (jnp.sqrt(second) + constants[_EPS]), [mu, nu]


class _RowwiseRms(StepRule):
    """Row-wise Adam without a first moment."""

    num_constants, has_row_state = 4, True

    def row_factor(self, mean_square: Array, state: Array, constants: Array) -> tuple[Array, Array]:
        second, nu = _moved(state, mean_square, constants[_SECOND])
        return safe_divide(1, jnp.sqrt(second) + constants[_EPS]), nu


class _RowwiseAdam(_RowwiseRms):
    num_constants, num_states = 7, 1

    def step(
        self, gradient: Array, _: Array, states: Arrays, constants: Array
    ) -> tuple[Array, Arrays]:
        first, mu = _moved(states[0], gradient, constants[_FIRST])
        return first, [mu]


_ADAM = _Adam("adam")
_ROWWISE_RMS = _RowwiseRms("rowwise_rms")
_ROWWISE_ADAM = _RowwiseAdam("rowwise_adam")


def _zeros_like(params: Params) -> PyTree:
    return jax.tree.map(lambda p: jnp.zeros_like(p, _leaves.wide_type(p)), params)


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
    eps = _building_blocks.hyperparameter(eps, "eps")

    def init(params: Params) -> optax.ScaleByAdamState:
        count = jnp.zeros((), np.int32)
        return optax.ScaleByAdamState(count, _zeros_like(params), _zeros_like(params))

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        count = optax.safe_increment(state.count)

        def step(gradient: Leaf, *moments: Array) -> tuple[Leaf, ...]:
            mu, nu = (_leaves.check_state(x, gradient.shape, gradient) for x in moments)
            first, second = (_moment_constants(b, count, mu.dtype) for b in decays)
            return _steps.apply(_ADAM, gradient, [mu, nu], [*second, eps, *first])

        steps, mu, nu = _leaves.map_rule(step, updates, state.mu, state.nu)
        return steps, optax.ScaleByAdamState(count, mu, nu)

    return _building_blocks.in_float32_or_wider(
        optax.GradientTransformation(init, update),
        _building_blocks.add_decay(weight_decay, mask),
        _building_blocks.scale_by_rate(learning_rate),
    )


class RowwiseAdamState(NamedTuple):
    """`count` is the number of steps so far. The moments are in at least float32.

    `mu` has the parameters' shapes, and is None if b1 is 0. `nu` has a number for each row, and no
    Flax boxes.
    """

    count: Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


def rowwise_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
    mask: PyTree = None,
) -> optax.GradientTransformation:
    """`adam` with one second moment for each row, which halves its state. At step t:

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * mean(g²)
        direction = mu / (1 - b1^t) / (√(nu / (1 - b2^t)) + eps)
        update = -learning_rate * (direction + weight_decay * parameter)

    FBGEMM calls this partial row-wise Adam. Rows lie along the first axis. As in `adam`, a
    `SparseRows` gradient moves only the touched rows and their moments.

    Args:
        learning_rate: a number or a schedule.
        b1: the first moment's decay. With 0, no first moment is stored, so the state is one number
            for each row.
        b2: the second moment's decay.
        eps: added to the root.
        weight_decay: decoupled from the moments.
        mask: which leaves decay, as in `adam`.

    Returns:
        An `optax.GradientTransformation`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx = je.optim.rowwise_adam(1.0, b1=0.0, b2=0.75, eps=0.0)
        >>> gradient = je.SparseRows.from_rows([1], [[4.0, 0.0, 0.0, 0.0]], (3, 4))
        >>> update, state = tx.update(gradient, tx.init(jnp.zeros((3, 4))))
        >>> print(update.todense()[1], state[0].mu, state[0].nu)
        [-2.  0.  0.  0.] None [0. 1. 0.]
    """
    decays = _decay_rate(b1, "b1"), _decay_rate(b2, "b2")
    eps = _building_blocks.hyperparameter(eps, "eps")
    has_mu = not (isinstance(decays[0], float) and decays[0] == 0)

    def init(params: Params) -> RowwiseAdamState:
        nu = _leaves.map_unboxed(lambda p: meshes.full_for_rows(p, 0, _leaves.wide_type(p)), params)
        return RowwiseAdamState(
            jnp.zeros((), np.int32), _zeros_like(params) if has_mu else None, nu
        )

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        count = optax.safe_increment(state.count)

        def step(gradient: Leaf, *moments: Array) -> tuple[Leaf, ...]:
            mu = [_leaves.check_state(x, gradient.shape, gradient) for x in moments[:-1]]
            nu = _leaves.check_state(moments[-1], gradient.shape[:1], gradient)
            first, second = (_moment_constants(b, count, nu.dtype) for b in decays)
            if not has_mu:
                return _steps.apply(_ROWWISE_RMS, gradient, [nu], [*second, eps])
            return _steps.apply(_ROWWISE_ADAM, gradient, [*mu, nu], [*second, eps, *first])

        if (state.mu is not None) != has_mu:
            raise ValueError(
                "The optimizer's state was made with another b1: it has a first moment only if b1 "
                "is not 0. Make it with this optimizer's init."
            )
        steps, *mu, nu = _leaves.map_rule(step, updates, *[state.mu] * has_mu, state.nu)
        return steps, RowwiseAdamState(count, mu[0] if has_mu else None, nu)

    return _building_blocks.in_float32_or_wider(
        optax.GradientTransformation(init, update),
        _building_blocks.add_decay(weight_decay, mask),
        _building_blocks.scale_by_rate(learning_rate),
    )
