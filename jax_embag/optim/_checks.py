"""Checks of the arguments that several optimizers take."""

import jax.numpy as jnp
import optax

from jax_embag._base.types import Array, PyTree
from jax_embag._sparse.sparse_rows import SparseRows


def as_transformation(tx: PyTree) -> optax.GradientTransformationExtraArgs:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"tx must be an optax transformation, such as optax.adam(0.01), but got {tx!r}."
        )
    return optax.with_extra_args_support(tx)


def require_params(params: PyTree, purpose: str) -> None:
    if params is None:
        raise ValueError(f"{purpose} needs the parameters. Call update(grads, state, params).")


def check_param(param: Array, gradient: Array | SparseRows) -> None:
    if jnp.shape(param) != gradient.shape:
        raise ValueError(
            f"A parameter has shape {jnp.shape(param)}, but its gradient is {gradient}."
        )
