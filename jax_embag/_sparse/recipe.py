"""Lets `table + update` take an optimizer's whole step in one kernel, without storing the update.

An optimizer's `update` calls a kernel that gives the new states and stores the update's rows, and
`table + update` calls one that adds those rows. Under `jit`, the addition then records a third call
that does both, and points the new states and the new table at that call's results. Nothing uses
the first two calls any more, so they are never run.

If other code reads the update, before or after the addition, the first two calls stay instead.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

from jax.extend.core import get_opaque_trace_state

from jax_embag._base import trace_edits
from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import Array, Arrays
from jax_embag._formats.gradients import Gradient
from jax_embag._primitives.kernel import Operand
from jax_embag._primitives.step_entries import step_table
from jax_embag._primitives.step_kernel import Gives, Step
from jax_embag._primitives.step_rule import StepRule
from jax_embag._sharding.table_sharding import TableSharding


@dataclasses.dataclass
class OptimizerCall:
    """The kernel call that an optimizer made for one table. Multiples of its update share this.

    Attributes:
        new_states: what it gave the optimizer.
        norms: the gradient's `unscaled_norms`, if it gave the optimizer those too.
        trace: the program that the call is recorded in. A branch's or a loop's is another.
        is_read: whether code has used its update. A later addition then leaves the call alone.
        undo: takes back its replacement, if there has been one.
    """

    rule: StepRule
    gradient: Gradient
    new_states: Arrays = ()
    norms: Operand = None
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)
    is_read: bool = False
    undo: Callable[[], None] | None = None

    def keep(self) -> None:
        """Makes sure that the call runs, because code is about to use its update."""
        if self.undo:
            self.undo()
        self.is_read, self.undo = True, None


class Recipe(NamedTuple):
    """An update, as the step that makes it from the call's gradient."""

    call: OptimizerCall
    step: Step

    def scaled(self, change: Callable[[Array], Array]) -> Self:
        """The recipe of the update times a scalar. `change` multiplies by that scalar."""
        rate, decay = (None if x is None else change(x) for x in (self.step.rate, self.step.decay))
        return self._replace(step=self.step._replace(rate=rate, decay=decay))

    def can_write(self, table: Array) -> bool:
        """Whether one kernel can make the update and add it to this table."""
        gradient, read = self.call.gradient, self.step.table
        return (
            not self.call.is_read
            and self.call.trace == get_opaque_trace_state()
            and (read is None or read is table)
            and gradient.sharding == TableSharding.of(table)
            and gradient.values.dtype == accumulation_dtype(table.dtype)
        )

    def write(self, table: Array, seed: Operand, result: Array) -> None:
        """Has one kernel give both the call's results and `result`, the table plus the update."""
        call, step = self.call, self.step._replace(table=table, seed=seed)
        norms = [] if call.norms is None else [call.norms]
        gives = Gives.TABLE | Gives.NORMS if norms else Gives.TABLE
        call.undo = trace_edits.redirect(
            [*call.new_states, result, *norms],
            lambda: step_table(call.gradient, step, call.rule, gives),
        )
