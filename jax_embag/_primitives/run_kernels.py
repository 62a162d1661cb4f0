"""The kernels that sum each run of a sorted gradient: into a norm, a row, or the table itself.

Their references store a row for every entry. The native kernels do not.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base import rounding_noise
from jax_embag._base.norms import row_norms
from jax_embag._base.types import Array, Arrays, Function, PyTree
from jax_embag._ffi.platforms import Call, Work
from jax_embag._formats import segments
from jax_embag._formats.gradients import SortedGrad
from jax_embag._primitives.kernel import Kernel, Operand, Output, Result
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout
from jax_embag._sharding.table_sharding import Role, TableSharding


class RunKernel(Kernel[Output]):
    """A kernel that is called as `kernel(runs, tables, constants, seed)`.

    `tables` is a list of arrays with the table's height. `constants` and `seed` may be None. The
    results are the new tables, changed in place if donated, and then any array with a row per run.
    """

    def result_types(self, runs: SortedGrad, tables: Arrays, *_: Operand) -> list[Result]:
        """By default a kernel gives the tables, and a row of the runs' width for each run."""
        per_run = Result((runs.rows.size, runs.values.shape[1]), runs.values.dtype, runs.spec)
        mesh = runs.sharding.mesh if runs.sharding else meshes.explicit_mesh(tables)
        return [x._replace(mesh=mesh) for x in (*map(Result.like, tables), per_run)]

    def partition(
        self, run: Function, layout: Layout, runs: SortedGrad, tables: Arrays, *args: Operand
    ) -> Output:
        """Each device works on its shard of the tables.

        On explicit axes, `sort` has left each device only the runs of its shard's rows. It cannot
        on automatic axes, so there every device gets all the runs, and skips those of other shards.
        """
        sharding = runs.sharding or TableSharding(None)
        if layout.is_guessed:
            sharding = layout.table(tables[0].shape, None) if tables else TableSharding(layout.mesh)
        shares_runs = sharding.rows and layout.is_guessed

        def on_device(
            runs: SortedGrad, tables: Arrays, constants: Operand, seed: Operand
        ) -> PyTree:
            if seed is not None:
                seed = _seed_of_shard(seed, sharding, tables[0].shape[0])
            if not shares_runs:
                return run(runs, tables, constants, seed)
            # The rows of earlier shards wrap to large numbers, and so lie outside this one.
            rows = runs.rows - meshes.shard_start(sharding.rows, len(tables[0]), np.uint32)
            results = jax.tree.leaves(run(runs.replace(rows=rows), tables, constants, seed))
            is_local = (rows < len(tables[0]))[:, None]
            per_run = [jnp.where(is_local, x, 0) for x in results[len(tables) :]]
            return results[: len(tables)], jax.lax.psum(per_run, sharding.rows)

        types, spec = self.result_types(runs, tables, *args), sharding.spec(Role.TABLE)
        out_specs = [spec[: x.ndim] for x in tables]
        out_specs += [((), sharding.columns) if shares_runs else spec] * (len(types) - len(tables))
        results = runs.map_shards(on_device, (tables, *args), [spec, (), ()], out_specs, sharding)
        return self.as_output(meshes.place(results, sharding.mesh, [x.spec for x in types]))

    def native(
        self, call: Call, runs: SortedGrad, tables: Arrays, constants: Operand, seed: Operand
    ) -> Arrays:
        dtype = runs.values.dtype
        scale = jnp.ones((), dtype) if runs.scale is None else runs.scale
        operands = [runs.count, runs.rows, runs.offsets, runs.bag_ids, runs.weights]
        operands += [runs.position_in_bag, runs.values, runs.argmax, scale, runs.run_scales]
        operands += [constants, seed]
        entries = 0 if runs.bag_ids is None else runs.bag_ids.size
        work = Work(entries, runs.values.shape[1] * dtype.itemsize)
        in_place = range(len(operands), len(operands) + len(tables))
        return call(*operands, *tables, work=work, in_place=in_place)


class _RunNorms(RunKernel[Array]):
    """The 2-norm of each run's unscaled sum, with one column for each column shard of the table."""

    def result_types(self, runs: SortedGrad, *operands: PyTree) -> list[Result]:
        (sums,) = super().result_types(runs, *operands)
        shards = meshes.num_shards(sums.mesh, runs.sharding.columns) if runs.sharding else 1
        return [sums._replace(shape=(runs.rows.size, shards))]

    def reference(self, runs: SortedGrad, *_: PyTree) -> Array:
        return row_norms(_unscaled_sums(runs), 2.0)[:, None]


class _RunSums(RunKernel[Array]):
    def reference(self, runs: SortedGrad, *_: PyTree) -> Array:
        return scaled_sums(runs)


class _AddRuns(RunKernel[Array]):
    """`table[row] += the scaled sum + decay * table[row]`, rounded once."""

    def result_types(self, *operands: PyTree) -> list[Result]:
        return super().result_types(*operands)[:1]

    def reference(self, runs: SortedGrad, tables: Arrays, decay: Operand, seed: Operand) -> Array:
        (table,) = tables
        old, steps = gather_rows(table, runs), scaled_sums(runs)
        wide = old.astype(steps.dtype)
        if decay is not None:
            steps += jnp.where(decay == 0, 0, decay * wide)
        if seed is not None and table.dtype.itemsize == 2:
            new = rounding_noise.add_stochastically(old, steps, runs.rows, seed)
        else:
            new = (wide + steps).astype(table.dtype)
        return scatter_rows(table, runs, new)


_run_norms = _RunNorms("run_norms")
_run_sums = _RunSums("run_sums")
_add_runs = _AddRuns("add_runs")


def unscaled_norms(runs: SortedGrad) -> Array:
    """The 2-norm of each run's sum, and zeros for unused runs: `[R, number of column shards]`."""
    # Dropping the scales lets XLA merge this call in clipping with the one in the optimizer.
    return _run_norms(runs.replace(scale=None, run_scales=None), [], None, None)


def run_norms(runs: SortedGrad) -> Array:
    """`unscaled_norms`, of the scaled sums."""
    norms, scales = unscaled_norms(runs), runs.joint_scales()
    if scales is None:
        return norms
    return jnp.where(runs.in_use()[:, None], norms * abs(scales).reshape(-1, 1), 0)


def run_sums(runs: SortedGrad) -> Array:
    """`[R, D]`: each run's scaled sum, and zeros for unused runs."""
    return _run_sums(runs, [], None, None)


def add_runs(runs: SortedGrad, table: Array, decay: Operand = None, seed: Operand = None) -> Array:
    """Adds to each touched row its scaled sum and `decay` times itself, rounding once.

    With a uint32 `seed`, 16-bit rows round stochastically. The table must have the runs' sharding.
    """
    return _add_runs(runs, [table], decay, seed)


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


def scaled_sums(runs: SortedGrad) -> Array:
    sums, scales = _unscaled_sums(runs), runs.joint_scales()
    if scales is None:
        return sums
    return jnp.where(runs.in_use()[:, None], sums * scales.reshape(-1, 1), 0)


def gather_rows(table: Array, runs: SortedGrad) -> Array:
    return segments.take(table, runs.rows).reshape(runs.rows.size, runs.values.shape[1])


def scatter_rows(table: Array, runs: SortedGrad, rows: Array) -> Array:
    if table.size == 0:
        return table
    targets = jnp.where(runs.in_use(), runs.rows, jnp.asarray(table.shape[0], np.uint32))
    return table.at[targets].set(rows.reshape(runs.rows.size, *table.shape[1:]), mode="drop")
