"""The transformations that the optimizers are put together from."""

from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag import tree as sparse_tree
from jax_embag._base import compat
from jax_embag._base.types import Array, PyTree, Scalar
from jax_embag._sparse import sparse_rows
from jax_embag._validation import scalars
from jax_embag._validation.arrays import is_traced
from jax_embag._validation.scalars import Number
from jax_embag.optim import _checks, _leaves, _steps
from jax_embag.optim._leaves import Leaf, Params, State, Updates


def hyperparameter(value: Number, name: str, *, is_decay: bool = False) -> Number | float:
    """Checks a hyperparameter, and refuses one that has been rounded to too coarse a type.

    `optax.inject_hyperparams` rounds to the parameters' type. In float16, an eps of 1e-8 becomes 0.
    In bfloat16, a decay of 0.999 becomes 1.
    """
    too_narrow = (jnp.float16, jnp.bfloat16) if is_decay else (jnp.float16,)
    if isinstance(value, Array) and value.dtype in too_narrow:
        raise ValueError(
            f"{name} has been rounded to {value.dtype}, which is too coarse for it. Pass "
            "hyperparam_dtype=jnp.float32 to optax.inject_hyperparams."
        )
    return scalars.hyperparameter(value, name)


def in_float32_or_wider(*parts: optax.GradientTransformation) -> optax.GradientTransformation:
    """Chains the parts, runs them in at least float32, and rounds the updates once at the end."""
    inner = parts[0] if len(parts) == 1 else optax.chain(*parts)

    def update(
        updates: Updates, state: State, params: Params = None, **_: object
    ) -> tuple[Updates, State]:
        steps, state = inner.update(sparse_tree.map(_leaves.widened, updates), state, params)
        return sparse_tree.map(_leaves.narrowed, steps, updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def check_rate(learning_rate: optax.ScalarOrSchedule) -> None:
    is_scalar = isinstance(learning_rate, Array | np.ndarray | Real)
    if not (callable(learning_rate) or (is_scalar and np.ndim(learning_rate) == 0)):
        raise TypeError(f"learning_rate must be a number or a schedule, but got {learning_rate!r}.")


def scale_by_rate(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """`optax.scale_by_learning_rate`, with the same state, for `SparseRows` leaves too."""
    check_rate(learning_rate)
    rate = optax.scale_by_learning_rate(learning_rate)

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        ones = sparse_tree.map(lambda leaf: jnp.ones((), _leaves.wide_type(leaf)), updates)
        factors, state = rate.update(ones, state)
        return sparse_tree.map(lambda leaf, factor: leaf * factor, updates, factors), state

    return optax.GradientTransformation(rate.init, update)


def add_decay(weight_decay: Scalar, mask: PyTree = None) -> optax.GradientTransformation:
    """Adds `weight_decay` times the parameter to each update that the mask selects.

    A `SparseRows` update gets the decay of its touched rows only.
    """
    weight_decay = hyperparameter(weight_decay, "weight_decay")

    def decayed(step: Leaf, param: Array, decays: bool | Array) -> Leaf:
        if not is_traced(decays) and not decays:
            return step
        rate = weight_decay * decays if is_traced(decays) else weight_decay
        if isinstance(step, sparse_rows.SparseRows):
            _checks.check_param(param, step)
            return _steps.with_decay(step, param, rate)
        return step + jnp.asarray(rate, step.dtype) * jnp.asarray(param, step.dtype)

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        if isinstance(weight_decay, float) and weight_decay == 0:
            return updates, state
        _checks.require_params(params, "weight_decay")
        steps, tree = compat.flatten(updates, is_leaf=_leaves.is_sparse)
        flags = compat.broadcast_prefix(_as_tree(mask, params), params)
        return tree.unflatten(map(decayed, steps, tree.flatten_up_to(params), flags)), state

    empty = optax.EmptyState() if mask is None else optax.MaskedState(optax.EmptyState())
    return optax.GradientTransformation(lambda _: empty, update)


def _as_tree(mask: PyTree, params: Params) -> PyTree:
    """Returns the mask as a tree prefix of flags, calling it first if it is a function."""
    # An Equinox module that holds flags is callable too, but its leaves are not.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        return mask(params)
    return True if mask is None else mask
