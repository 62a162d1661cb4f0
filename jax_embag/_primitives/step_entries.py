"""A step that writes the table, and on the CPU needs no sort."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, Arrays
from jax_embag._ffi.platforms import Call
from jax_embag._formats.gradients import CooGrad, Gradient
from jax_embag._primitives.join_columns import find_columns, fits_kernels
from jax_embag._primitives.kernel import Result
from jax_embag._primitives.run_kernels import step_runs
from jax_embag._primitives.sort import is_short, sort
from jax_embag._primitives.step_kernel import Gives, Step, StepKernel
from jax_embag._primitives.step_rule import StepRule

# Threads share more entries than this in a short table better in `coalesce`, which divides the work
# by entries and not by rows.
_MANY_ENTRIES = 2**14


class _StepEntries(StepKernel):
    """`step_runs` on unsorted entries. It gives nothing for each run.

    The values hold features of `width` columns side by side, which begin at the columns `starts`.
    Bag `s * len(starts) + f` is feature f's for sample s.
    """

    cpu_only = True
    native_on_automatic_mesh = False

    def result_types(self, _: CooGrad, step: Step, *, gives: Gives, **__: object) -> list[Result]:
        return [*map(Result.like, step.changed(gives))]

    def reference(
        self, gradient: CooGrad, step: Step, *, starts: tuple[int, ...], width: int, **params: Any
    ) -> Arrays:
        features = [gradient.values[:, start : start + width] for start in starts]
        values = jnp.stack(features, axis=1).reshape(-1, width)
        return step_runs(sort(gradient.replace(values=values), _height(step)), step, **params)

    def native(self, call: Call, gradient: CooGrad, step: Step, **params: Any) -> Arrays:
        operands = [gradient.keys, gradient.bag_ids, gradient.weights, None]
        operands += [gradient.values, gradient.scale]
        params |= {
            "starts": np.array(params["starts"], np.int64),
            "width": np.int64(params["width"]),
        }
        return self.send(call, operands, step, **params)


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
            return _step_entries(entries, step, rule=rule, gives=gives, starts=starts, width=width)
        gradient = sort(gradient, _height(step))
    return step_runs(gradient, step, rule=rule, gives=gives)
