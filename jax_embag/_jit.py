"""The `jit` around each operator's body."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

_Result = TypeVar("_Result")


def always_jit(*static_argnums: int) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """`jax.jit`, also under `jax.disable_jit`.

    The kernels only run compiled, and the bodies count on `jit` to turn NumPy arrays into JAX's.
    """

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        jitted = jax.jit(function, static_argnums=static_argnums)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            with jax.disable_jit(False):
                return jitted(*args)

        return call

    return decorate
