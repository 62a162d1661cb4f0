"""The `jit` around each operator's body."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax

Result = TypeVar("Result")


def always_jit(*static_argnums: int) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """`jax.jit`, also under `jax.disable_jit`.

    The kernels run only when compiled, and operators rely on `jit` to convert NumPy arrays.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        jitted = jax.jit(function, static_argnums=static_argnums)

        @functools.wraps(function)
        def call(*args: object) -> Result:
            with jax.disable_jit(False):
                result: Result = jitted(*args)
            return result

        return call

    return decorate
