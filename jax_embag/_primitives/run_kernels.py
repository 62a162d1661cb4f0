"""`step_runs`, the kernel that sums each run of a sorted gradient, and its simplest uses.

Its reference stores a row for every entry. The native kernels do not.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base import rounding_noise
from jax_embag._base.norms import row_norms
from jax_embag._base.types import Array, Arrays, Function, PyTree
from jax_embag._ffi.platforms import Call, Work
from jax_embag._formats import segments
from jax_embag._formats.gradients import SortedGrad
from jax_embag._primitives.kernel import Operand, Result
from jax_embag._primitives.step_kernel import Gives, Step, StepKernel
from jax_embag._primitives.step_rule import IDENTITY, StepRule
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout
from jax_embag._sharding.table_sharding import Role, TableSharding


class _StepRuns(StepKernel):
    def result_types(
        self, runs: SortedGrad, step: Step, *, gives: Gives, **_: StepRule
    ) -> list[Result]:
        mesh = runs.sharding.mesh if runs.sharding else meshes.explicit_mesh(step.changed(gives))
        shards = meshes.num_shards(mesh, runs.sharding.columns) if runs.sharding else 1
        widths = {Gives.UPDATES: runs.values.shape[1], Gives.NORMS: shards}
        per_run = (
            Result((runs.rows.size, width), runs.values.dtype, runs.spec)
            for result, width in widths.items()
            if result in gives
        )
        return [x._replace(mesh=mesh) for x in (*map(Result.like, step.changed(gives)), *per_run)]

    def reference(self, runs: SortedGrad, step: Step, *, rule: StepRule, gives: Gives) -> Arrays:
        sums, scales = _unscaled_sums(runs), runs.joint_scales()
        in_use = runs.in_use()[:, None]
        gradient = sums if scales is None else jnp.where(in_use, sums * scales.reshape(-1, 1), 0)
        table = jnp.zeros((0, sums.shape[1]), sums.dtype) if step.table is None else step.table
        old = segments.take(table, runs.rows).reshape(sums.shape)
        wide = old.astype(sums.dtype)
        states = [segments.take(x, runs.rows) for x in step.states]
        states[: rule.num_states] = [x.reshape(sums.shape) for x in states[: rule.num_states]]
        updates, new_states = rule.apply(gradient, wide, states, step.constants, step.mean_squares)
        if step.rate is not None:
            updates *= step.rate
        if step.decay is not None:
            updates += jnp.where(step.decay == 0, 0, step.decay * wide)

        results = [_scatter(x, runs, rows) for x, rows in zip(step.states, new_states, strict=True)]
        if Gives.TABLE in gives:
            if step.seed is not None and old.dtype.itemsize == 2:
                new = rounding_noise.add_stochastically(old, updates, runs.rows, step.seed)
            else:
                new = (wide + updates).astype(old.dtype)
            results.append(_scatter(table, runs, new))
        if Gives.UPDATES in gives:
            results.append(jnp.where(in_use, updates, 0))
        if Gives.NORMS in gives:
            results.append(row_norms(sums, 2.0)[:, None])
        return results

    def partition(
        self, run: Function, layout: Layout, runs: SortedGrad, step: Step, **params: Any
    ) -> Arrays:
        """Each device works on its shard of the table and the states.

        On explicit axes, `sort` has left each device only the runs of its shard's rows. It cannot
        on automatic axes, so there every device gets all the runs, and skips those of other shards.
        """
        arrays = jax.tree.leaves([step.table, step.states])  # The first has the most axes.
        sharding = runs.sharding or TableSharding(None)
        if layout.is_guessed:
            sharding = layout.table(arrays[0].shape, None) if arrays else TableSharding(layout.mesh)
        height = sharding.rows_per_shard(arrays[0].shape[0]) if arrays and sharding.rows else 0
        shares_runs = sharding.rows and layout.is_guessed
        types, spec = self.result_types(runs, step, **params), sharding.spec(Role.TABLE)
        changed = step.changed(params["gives"])
        out_specs = [spec[: x.ndim] for x in changed]
        out_specs += [((), sharding.columns) if shares_runs else spec] * (len(types) - len(changed))
        joins_norms = layout.is_guessed and sharding.columns and Gives.NORMS in params["gives"]

        def on_device(local: SortedGrad, shard: Step) -> PyTree:
            if shard.seed is not None:
                shard = shard._replace(seed=_seed_of_shard(shard.seed, sharding, height))
            if sharding.columns and params["rule"].has_row_state:
                (norms,) = run(local, Step(), rule=IDENTITY, gives=Gives.NORMS)
                squares = jax.lax.psum(scaled_norms(local, norms)[:, 0] ** 2, sharding.columns)
                shard = shard._replace(mean_squares=squares / runs.values.shape[1])
            if not shares_runs:
                return run(local, shard, **params)
            # The rows of earlier shards wrap to large numbers, and so lie outside this one.
            rows = local.rows - meshes.shard_start(sharding.rows, height, np.uint32)
            results = run(local.replace(rows=rows), shard, **params)
            per_run = [jnp.where((rows < height)[:, None], x, 0) for x in results[len(changed) :]]
            return results[: len(changed)], jax.lax.psum(per_run, sharding.rows)

        def spec_of(x: Array) -> meshes.Spec:
            is_whole = x is step.constants or (shares_runs and x is step.mean_squares)
            return () if is_whole else spec

        results = [*runs.map_shards(on_device, [step], [spec_of], out_specs, sharding)]
        if joins_norms:  # The result's type has one column, since it knows of no shards.
            results[-1] = row_norms(results[-1], 2.0)[:, None]
        return list(meshes.place(results, sharding.mesh, [x.spec for x in types]))

    def native(self, call: Call, runs: SortedGrad, step: Step, **params: Any) -> Arrays:
        dtype = runs.values.dtype
        scale = jnp.ones((), dtype) if runs.scale is None else runs.scale
        operands = [runs.count, runs.rows, runs.offsets, runs.bag_ids, runs.weights]
        operands += [runs.position_in_bag, runs.values, runs.argmax, scale, runs.run_scales]
        entries = 0 if runs.bag_ids is None else runs.bag_ids.size
        work = Work(entries, runs.values.shape[1] * dtype.itemsize)
        return self.send(call, operands, step, work=work, **params)


step_runs = _StepRuns("step_runs")


def unscaled_norms(runs: SortedGrad) -> Array:
    """The 2-norm of each run's sum, and zeros for unused runs: `[R, number of column shards]`."""
    # Dropping the scales lets XLA merge the calls for a gradient and for a multiple of it.
    unscaled = runs.replace(scale=None, run_scales=None)
    return step_runs(unscaled, Step(), rule=IDENTITY, gives=Gives.NORMS)[0]


def scaled_norms(runs: SortedGrad, norms: Array) -> Array:
    """Turns `unscaled_norms` into the norms of the scaled sums."""
    if (scales := runs.joint_scales()) is None:
        return norms
    return jnp.where(runs.in_use()[:, None], norms * abs(scales).reshape(-1, 1), 0)


def run_sums(runs: SortedGrad) -> Array:
    """`[R, D]`: each run's scaled sum, and zeros for unused runs."""
    return step_runs(runs, Step(), rule=IDENTITY, gives=Gives.UPDATES)[0]


def add_runs(runs: SortedGrad, table: Array, seed: Operand = None) -> Array:
    """Adds each run's scaled sum to its row. The table must have the runs' sharding."""
    return step_runs(runs, Step(table=table, seed=seed), rule=IDENTITY, gives=Gives.TABLE)[0]


def _seed_of_shard(seed: Array, sharding: TableSharding, height: int) -> Array:
    """Derives a seed for this shard. Shards count from 0, so one seed would round all alike."""
    if sharding.columns:
        seed = rounding_noise.draw(seed, jax.lax.axis_index(sharding.columns))
    if sharding.rows:
        seed = rounding_noise.skip_draws(seed, meshes.shard_start(sharding.rows, height, np.uint32))
    return seed


def _unscaled_sums(runs: SortedGrad) -> Array:
    if runs.offsets is None or runs.bag_ids is None:
        return jnp.where(runs.in_use()[:, None], runs.values, 0)
    terms = segments.take(runs.values, runs.bag_ids)
    adds = (runs.bag_ids >= 0)[:, None]
    if runs.argmax is not None and runs.position_in_bag is not None:
        adds &= segments.take(runs.argmax, runs.bag_ids) == runs.position_in_bag[:, None]
    terms = jnp.where(adds, terms if runs.weights is None else terms * runs.weights[:, None], 0)
    run_of_entry = segments.segment_ids(runs.offsets, runs.bag_ids.size)
    zeros = jnp.zeros((runs.rows.size, terms.shape[1]), terms.dtype)
    return zeros.at[run_of_entry].add(terms, indices_are_sorted=True, mode="drop")


def _scatter(table: Array, runs: SortedGrad, rows: Array) -> Array:
    if table.size == 0:
        return table
    targets = jnp.where(runs.in_use(), runs.rows, jnp.asarray(table.shape[0], np.uint32))
    return table.at[targets].set(rows.reshape(runs.rows.size, *table.shape[1:]), mode="drop")
