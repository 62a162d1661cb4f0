"""Applies a rule or a decay to one leaf, and gives a sparse update its `Recipe`."""

from collections.abc import Sequence

import jax.numpy as jnp

from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import Array, Arrays, Scalar
from jax_embag._formats.gradients import Gradient, SortedGrad
from jax_embag._primitives.kernel import Operand
from jax_embag._primitives.run_kernels import Gives, Step, step_runs, unscaled_norms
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
        wide = None if table is None else jnp.asarray(table, dtype)
        dense, new_states = rule.apply(gradient.astype(dtype), wide, states, stacked)
        return dense, *new_states
    if table is not None and accumulation_dtype(table.dtype) != dtype:
        raise ValueError(
            f"The optimizer's state is {dtype}, but a parameter of {table.dtype} needs "
            f"{accumulation_dtype(table.dtype)}. Make it with this optimizer's init."
        )
    runs = sparse_rows.runs_for(gradient, max(states, key=meshes.spec_of)).astype(dtype)
    step = Step(constants=stacked, states=states, table=table)
    *new_states, rows = step_runs(runs, step, rule=rule, gives=Gives.UPDATES)
    call = OptimizerCall(rule, _unsorted(gradient, runs), new_states)
    return _with_call(_stored(gradient, runs, rows), call, step), *new_states


def with_decay(update: SparseRows, table: Array, rate: Scalar) -> SparseRows:
    """Returns the update plus `rate` times its touched rows of `table`, which is weight decay."""
    dtype, recipe = accumulation_dtype(table.dtype), sparse_rows.recipe_of(update)
    decay = {"table": table, "decay": jnp.asarray(rate, dtype)}
    extends = recipe and recipe.step.decay is None and recipe.can_write(table)
    if extends:  # The recipe will cover this use of the update, so it must not count as a read.
        update = sparse_rows.with_recipe(update, None)
    runs, step = sparse_rows.runs_for(update, table).astype(dtype), Step()._replace(**decay)
    (rows,) = step_runs(runs, step, rule=IDENTITY, gives=Gives.UPDATES)
    decayed = _stored(update, runs, rows)
    if recipe and extends:
        return sparse_rows.with_recipe(decayed, Recipe(recipe.call, recipe.step._replace(**decay)))
    return _with_call(decayed, OptimizerCall(IDENTITY, _unsorted(update, runs)), step)


def with_norms(update: SparseRows) -> tuple[SparseRows, Array]:
    """Returns a sorted update and its `unscaled_norms`, which the kernel that adds it can give."""
    runs = sparse_rows.runs_of(update)
    norms = unscaled_norms(runs)
    return _with_call(update, OptimizerCall(IDENTITY, runs, norms=norms), Step()), norms


def _stored(like: SparseRows, runs: SortedGrad, rows: Array) -> SparseRows:
    return sparse_rows.with_gradient(like, runs.with_sums(rows))


def _unsorted(sparse: SparseRows, runs: SortedGrad) -> Gradient:
    """The gradient that `runs` were sorted from, unless they were sharded anew on the way."""
    given = sparse_rows.gradient_of(sparse)
    return given.astype(runs.values.dtype) if given.sharding == runs.sharding else runs


def _with_call(update: SparseRows, call: OptimizerCall, step: Step) -> SparseRows:
    one = jnp.ones((), call.gradient.values.dtype)
    return sparse_rows.with_recipe(update, Recipe(call, step._replace(rate=one)))
