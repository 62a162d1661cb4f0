"""Wngrad: gradient descent whose step shrinks by one running scalar for each leaf."""

from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._options import hyperparameter
from jax_embag._promotion import is_float, sum_type


class ScaleByWngradState(NamedTuple):
    """`b` has a scalar of at least float32 in place of each parameter and its Flax box."""

    b: Any


def _widened(x: jax.Array) -> jax.Array:
    dtype = jax.typeof(x).dtype
    if not is_float(dtype):
        raise TypeError(
            f"Wngrad needs float gradients, but got {dtype}. Leave such leaves out with "
            "optax.masked or optax.partition."
        )
    return jnp.asarray(x, sum_type(dtype))


def _in_float32_or_wider(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Runs `inner` on widened gradients, and rounds its updates once, to the gradients' types."""

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        steps, state = inner.update(jax.tree.map(_widened, updates), state, params)
        return jax.tree.map(lambda s, u: s.astype(jnp.result_type(u)), steps, updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _is_flax_box(node: Any) -> bool:
    """Whether it wraps one array, and may say how to shard it. That cannot apply to a scalar."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def _rule(initial_accumulator_value: float, eps: float) -> optax.GradientTransformation:
    initial_accumulator_value = hyperparameter(
        initial_accumulator_value, "initial_accumulator_value"
    )
    eps = hyperparameter(eps, "eps")
    if all(isinstance(x, float) and x == 0 for x in (initial_accumulator_value, eps)):
        raise ValueError(
            "initial_accumulator_value and eps are both 0, so the first step would divide by "
            "zero. Raise one of them."
        )

    def init(params: Any) -> ScaleByWngradState:
        def start(param: Any) -> jax.Array:
            dtype = sum_type(*map(jnp.result_type, jax.tree.leaves(param)))
            return jnp.full((), initial_accumulator_value, dtype)

        return ScaleByWngradState(jax.tree.map(start, params, is_leaf=_is_flax_box))

    # In these two, the gradient and the step may still be boxed.
    def scaled(b: jax.Array, gradient: Any) -> Any:
        divisor = b + jnp.asarray(eps, b.dtype)
        return jax.tree.map(lambda g: g / divisor.astype(g.dtype), gradient)

    def grown(b: jax.Array, gradient: Any, step: Any) -> Any:
        # g * (g / b) overflows far later than g * g would.
        pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(step), strict=True)
        return b + sum(jnp.sum(g * s).astype(b.dtype) for g, s in pairs)

    def update(updates: Any, state: ScaleByWngradState, params: Any = None) -> tuple[Any, Any]:
        steps = jax.tree.map(scaled, state.b, updates)
        return steps, ScaleByWngradState(jax.tree.map(grown, state.b, updates, steps))

    return optax.GradientTransformation(init, update)


def scale_by_wngrad(
    initial_accumulator_value: float = 100.0, eps: float = 1e-5
) -> optax.GradientTransformation:
    """Divides each leaf's gradient by its Wngrad accumulator; `wngrad` without the rate and sign.

    Args:
        initial_accumulator_value: where each leaf's b starts.
        eps: added to b before dividing.

    Returns:
        A transformation whose state is a `ScaleByWngradState`.
    """
    return _in_float32_or_wider(_rule(initial_accumulator_value, eps))


def wngrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 100.0,
    eps: float = 1e-5,
) -> optax.GradientTransformation:
    """The Wngrad optimizer, which keeps one scalar b for each leaf, however large the leaf.

        update = -learning_rate * g / (b + eps)
        b += Σg² / (b + eps)

    Both lines use the old b. Large gradients raise b, so it stays finite where SGD diverges.

    Args:
        learning_rate: a number or a schedule. The first step is that of SGD at a rate of
            `learning_rate / initial_accumulator_value`.
        initial_accumulator_value: where each leaf's b starts.
        eps: added to b before dividing.

    Returns:
        An `optax.GradientTransformation`.

    Example:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx = je.optim.wngrad(1.0, initial_accumulator_value=2.0, eps=0.0)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> updates.tolist(), float(state[0].b)
        ([-1.5, -2.0], 14.5)
    """
    if not callable(learning_rate) and not isinstance(learning_rate, (jax.Array, np.ndarray, Real)):
        raise TypeError(f"learning_rate must be a number or a schedule, but got {learning_rate!r}.")
    return _in_float32_or_wider(
        optax.chain(
            _rule(initial_accumulator_value, eps), optax.scale_by_learning_rate(learning_rate)
        )
    )
