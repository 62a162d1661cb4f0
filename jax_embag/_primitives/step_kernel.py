"""What the kernels that take a step share: their operands, their results and their base class."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jax_embag._base import compat
from jax_embag._base.types import Array, Arrays
from jax_embag._ffi.platforms import Call
from jax_embag._primitives.kernel import Kernel, Operand
from jax_embag._primitives.step_rule import StepRule


class Step(NamedTuple):
    """A step's operands other than the gradient. A touched row's update is

        rate * (the rule's step for the row's gradient) + decay * table[row]

    Attributes:
        constants: the rule's.
        mean_squares: `[R]`; replaces those of the gradient's own rows.
        rate: a scalar, or None for 1.
        decay: a scalar, or None for 0.
        seed: a uint32 scalar, with which the addition to a 16-bit table rounds stochastically.
        states: the rule's.
        table: needed only to be added to, for a decay, or by the rule.
    """

    constants: Operand = None
    mean_squares: Operand = None
    rate: Operand = None
    decay: Operand = None
    seed: Operand = None
    states: Arrays = ()
    table: Operand = None

    def changed(self, gives: "Gives") -> list[Array]:
        """The arrays that the step changes, in place if they are donated."""
        return jax.tree.leaves([self.states, self.table if Gives.TABLE in gives else None])


class Gives(enum.Flag):
    """Which results a step gives after the new states, in this order."""

    TABLE = enum.auto()  # with the updates added, rounded once
    UPDATES = enum.auto()  # `[R, D]`, with zeros for unused runs
    NORMS = enum.auto()  # of the runs' unscaled sums: `[R, the number of column shards]`


class StepKernel(Kernel[Arrays]):
    """A kernel that is called as `kernel(gradient, step, rule=..., gives=...)`."""

    multiple_results = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        compat.define_dce_rule(self.primitive, self._drop_unused_table)

    def _drop_unused_table(
        self, used: Sequence[bool], eqn: JaxprEqn
    ) -> tuple[list[bool], JaxprEqn | None]:
        """If only the new states are used, writing the table would make XLA copy it."""
        if not any(used):
            return [False] * len(eqn.invars), None
        gives, k = eqn.params["gives"], len(eqn.params["tree"].unflatten(eqn.invars)[1].states)
        if Gives.TABLE in gives and not used[k]:
            others = [*eqn.outvars[:k], *eqn.outvars[k + 1 :]]
            eqn = eqn.replace(outvars=others, params=eqn.params | {"gives": gives ^ Gives.TABLE})
        return [True] * len(eqn.invars), eqn

    def send(
        self,
        call: Call,
        gradient: list[Operand],
        step: Step,
        *,
        rule: StepRule,
        gives: Gives,
        **options: Any,
    ) -> Arrays:
        """Calls the handler with the gradient's arrays, and then the step's in their order."""
        *others, _, table = step
        operands = [*gradient, *others]
        in_place = range(len(operands), len(operands) + len(step.changed(gives)))
        options |= {f"gives_{x.name}".lower(): x in gives for x in Gives}
        return call(*operands, *step.states, table, in_place=in_place, rule=rule.name, **options)
