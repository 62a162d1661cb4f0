"""Applies a rule or a decay to one leaf, and gives a sparse update its `Recipe`."""

from collections.abc import Sequence

import jax.numpy as jnp

from jax_embag._base import compat
from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import Array, Arrays, Scalar
from jax_embag._formats.gradients import Gradient, SortedGrad
from jax_embag._primitives.kernel import Operand
from jax_embag._primitives.run_kernels import scaled_norms, step_runs, unscaled_norms
from jax_embag._primitives.step_kernel import Gives, Step
from jax_embag._primitives.step_rule import IDENTITY, StepRule
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import sparse_rows
from jax_embag._sparse.recipe import OptimizerCall, Recipe
from jax_embag._sparse.sparse_rows import SparseRows
from jax_embag.optim._leaves import Leaf


def apply(
    rule: StepRule,
    gradient: Leaf,
    states: Arrays,
    constants: Sequence[Scalar],
    parameter: Operand = None,
) -> tuple[Leaf, ...]:
    """Returns one parameter's step, followed by its new states."""
    dtype, table = states[0].dtype, parameter if rule.reads_parameter else None
    stacked = jnp.stack([jnp.asarray(x, dtype) for x in constants]) if constants else None
    if not isinstance(gradient, SparseRows):
        wide = jnp.asarray(0 if table is None else table, dtype)
        dense, new_states = rule.apply(gradient.astype(dtype), wide, states, stacked)
        return dense, *new_states
    if table is not None and accumulation_dtype(table.dtype) != dtype:
        raise ValueError(
            f"The optimizer's state is {dtype}, but a parameter of {table.dtype} needs "
            f"{accumulation_dtype(table.dtype)}. Make it with this optimizer's init."
        )
    runs = sparse_rows.runs_for(gradient, max(states, key=meshes.spec_of)).astype(dtype)
    step = Step(constants=stacked, states=states, table=table)
    update, new_states = (_by_element if rule.num_states else _by_row)(rule, runs, step)
    call = OptimizerCall(rule, _unsorted(gradient, runs), new_states)
    return _with_call(sparse_rows.with_gradient(gradient, update), call, step), *new_states


def with_decay(update: SparseRows, table: Array, rate: Scalar) -> SparseRows:
    """Returns the update plus `rate` times its touched rows of `table`, which is weight decay."""
    dtype, recipe = accumulation_dtype(table.dtype), sparse_rows.recipe_of(update)
    decay = jnp.asarray(rate, dtype)
    if recipe and recipe.step.decay is None and recipe.can_write(table):
        # The recipe goes on to cover this use of the update, so that must not count as a read.
        update, (call, step) = sparse_rows.with_recipe(update, None), recipe
        runs = sparse_rows.runs_for(update, table)
    else:
        runs = sparse_rows.runs_for(update, table).astype(dtype)
        call, step = OptimizerCall(IDENTITY, _unsorted(update, runs)), Step()
    decayed, _ = _by_element(IDENTITY, runs, Step(table=table, decay=decay))
    whole_step = step._replace(table=table, decay=decay)
    return _with_call(sparse_rows.with_gradient(update, decayed), call, whole_step)


def with_norms(update: SparseRows) -> tuple[SparseRows, Array]:
    """Returns a sorted update and its `unscaled_norms`, which the kernel that adds it can give."""
    runs = sparse_rows.runs_of(update)
    norms = unscaled_norms(runs)
    return _with_call(update, OptimizerCall(IDENTITY, runs, norms=norms), Step()), norms


def _by_element(rule: StepRule, runs: SortedGrad, step: Step) -> tuple[SortedGrad, Arrays]:
    """Returns the update, with a row stored for each run, and the new states."""
    *new_states, rows = step_runs(runs, step, rule=rule, gives=Gives.UPDATES)
    return runs.with_sums(rows), new_states


def _by_row(rule: StepRule, runs: SortedGrad, step: Step) -> tuple[SortedGrad, Arrays]:
    """`_by_element` for a rule that only scales each row, whose update needs no stored rows.

    The rule's step for a gradient of 1 is the row's factor.
    """
    squares = (scaled_norms(runs, unscaled_norms(runs)) ** 2).sum(axis=1)
    step = step._replace(mean_squares=squares / max(runs.values.shape[1], 1))
    ones = runs.with_row_values(jnp.ones_like(squares)[:, None])
    *new_states, factors = step_runs(ones, step, rule=rule, gives=Gives.UPDATES)
    scales = factors[:, 0] if runs.run_scales is None else factors[:, 0] * runs.run_scales
    return runs.replace(run_scales=scales), new_states


def _unsorted(sparse: SparseRows, runs: SortedGrad) -> Gradient:
    """The gradient that `runs` were sorted from, unless they were sharded anew on the way."""
    given = sparse_rows.gradient_of(sparse)
    return given.astype(runs.values.dtype) if given.sharding == runs.sharding else runs


def _with_call(update: SparseRows, call: OptimizerCall, step: Step) -> SparseRows:
    """Gives the update its recipe, unless the call computes in another type than the update.

    Outside `jit` a recipe is of no use, and would keep the old states in memory.
    """
    dtype = call.gradient.values.dtype
    if dtype != accumulation_dtype(update.dtype) or not compat.is_staging():
        return update
    rate = jnp.ones((), dtype) if step.rate is None else step.rate
    return sparse_rows.with_recipe(update, Recipe(call, step._replace(rate=rate)))
