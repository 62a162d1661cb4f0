"""An optimizer's arithmetic in JAX. `ffi/common/optimizer_rules.h` has the same rules in C++."""

import math
from typing import ClassVar

import jax.numpy as jnp

from jax_embag._base.types import Array, Arrays
from jax_embag._primitives.kernel import Operand

RULES: "list[StepRule]" = []


class StepRule:
    """Turns a gradient into a step. A subclass defines `step`, `row_factor`, or both.

    A rule's states are `num_states` arrays with the parameter's shape, and then, if it
    `has_row_state`, one with a number for each row. Its constants are the C++ rule's fields.
    """

    num_constants: ClassVar[int] = 0
    num_states: ClassVar[int] = 0
    has_row_state: ClassVar[bool] = False
    reads_parameter: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name
        RULES.append(self)

    def __repr__(self) -> str:
        return self.name

    def step(
        self, gradient: Array, parameter: Array, states: Arrays, constants: Array
    ) -> tuple[Array, Arrays]:
        """Returns each element's step, and its new states."""
        raise NotImplementedError

    def row_factor(self, mean_square: Array, state: Array, constants: Array) -> tuple[Array, Array]:
        """Returns the factor for each row's step, and the row's new state."""
        raise NotImplementedError

    def apply(
        self,
        gradient: Array,
        parameter: Array,
        states: Arrays,
        constants: Operand,
        mean_squares: Operand = None,
    ) -> tuple[Array, Arrays]:
        """Returns the step and the new states, for arrays whose rows lie along the first axis."""
        step = gradient
        new: list[Array] = []
        constants = jnp.zeros(0) if constants is None else constants
        if self.num_states:
            step, new_states = self.step(gradient, parameter, states[: self.num_states], constants)
            new += new_states
        if self.has_row_state:
            columns = tuple(range(1, gradient.ndim))
            if mean_squares is None:
                width = max(math.prod(gradient.shape[1:]), 1)
                mean_squares = jnp.sum(gradient**2, axis=columns) / width
            factors, row_state = self.row_factor(mean_squares, states[-1], constants)
            step *= jnp.expand_dims(factors, columns)
            new.append(row_state)
        return step, new


def safe_divide(x: Array | float, divisor: Array) -> Array:
    """`x / divisor`, or 0 where the divisor is 0."""
    return jnp.where(divisor == 0, 0, x / jnp.where(divisor == 0, 1, divisor))


IDENTITY = StepRule("identity")
