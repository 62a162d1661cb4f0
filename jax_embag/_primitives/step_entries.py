"""A step that writes the table, and on the CPU needs no sort."""

import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, Arrays
from jax_embag._ffi.platforms import Call, Work
from jax_embag._formats.gradients import CooGrad, Gradient
from jax_embag._primitives.join_columns import find_columns, fits_kernels
from jax_embag._primitives.kernel import Kernel, Result
from jax_embag._primitives.run_kernels import Gives, Step, call_step, step_runs
from jax_embag._primitives.sort import is_short, sort
from jax_embag._primitives.step_rule import StepRule

# Threads share more entries than this in a short table better in `coalesce`, which divides the work
# by entries and not by rows.
_MANY_ENTRIES = 2**14


class _StepEntries(Kernel[Arrays]):
    """`step_runs` on unsorted entries. It gives the new states and the new table.

    The values hold features of `width` columns side by side, which begin at the columns `starts`.
    Bag `s * len(starts) + f` is feature f's for sample s.
    """

    multiple_results = cpu_only = True
    native_on_automatic_mesh = False

    def result_types(self, _: CooGrad, step: Step, **__: object) -> list[Result]:
        return [*map(Result.like, step.changed(Gives.TABLE))]

    def reference(
        self, gradient: CooGrad, step: Step, *, rule: StepRule, starts: tuple[int, ...], width: int
    ) -> Arrays:
        features = [gradient.values[:, start : start + width] for start in starts]
        values = jnp.stack(features, axis=1).reshape(-1, width)
        runs = sort(gradient.replace(values=values), _height(step))
        return step_runs(runs, step, rule=rule, gives=Gives.TABLE)

    def native(
        self,
        call: Call,
        gradient: CooGrad,
        step: Step,
        *,
        rule: StepRule,
        starts: tuple[int, ...],
        width: int,
    ) -> Arrays:
        operands = [gradient.keys, gradient.bag_ids, gradient.weights, None]
        operands += [gradient.values, gradient.scale]
        options = {"starts": np.array(starts, np.int64), "width": np.int64(width)}
        work = Work(gradient.keys.size)
        return call_step(call, operands, step, rule=rule, gives=Gives.TABLE, work=work, **options)


_step_entries = _StepEntries("step_entries")


def _height(step: Step) -> int:
    table: Array = step.changed(Gives.TABLE)[-1]
    return table.shape[0]


def step_table(
    gradient: Gradient, step: Step, rule: StepRule, gives: Gives = Gives.TABLE
) -> Arrays:
    """`step_runs` for a step that adds to its table, on entries that need not be sorted."""
    if isinstance(gradient, CooGrad):
        is_plain = gives is Gives.TABLE and not gradient.sharding and gradient.argmax is None
        is_crowded = is_short(gradient, _height(step)) and gradient.keys.size > _MANY_ENTRIES
        if is_plain and not is_crowded and fits_kernels(gradient.values.shape):
            (values, starts), width = find_columns(gradient.values), gradient.values.shape[1]
            entries = gradient.replace(values=values)
            return _step_entries(entries, step, rule=rule, starts=starts, width=width)
        gradient = sort(gradient, _height(step))
    return step_runs(gradient, step, rule=rule, gives=gives)
