"""The kernels that sum each run of a sorted gradient: into a norm, a row, or the table itself.

Their references store a row for every entry. The native kernels do not.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base import compat, rounding_noise
from jax_embag._base.norms import row_norms
from jax_embag._base.types import Array, Arrays, Function, PyTree
from jax_embag._ffi.platforms import Call, Work
from jax_embag._formats import segments
from jax_embag._formats.gradients import SortedGrad
from jax_embag._primitives.example_inputs import Sample
from jax_embag._primitives.kernel import Examples, Kernel, Operand, Output, Result
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.automatic_axes import AutomaticLayout
from jax_embag._sharding.table_sharding import Role, TableSharding


class RunKernel(Kernel[Output]):
    """A kernel called as `kernel(runs, tables, constants, seed)`. Only `runs` is always given.

    The tables are changed in place when they are donated, and become the first results.
    """

    def partition_automatic(
        self, run: Callable[..., Output], layout: AutomaticLayout, runs: SortedGrad, *rest: PyTree
    ) -> Output:
        if not rest:
            return super().partition_automatic(run, layout, runs)
        sharding, results = layout.table(rest[0][0].shape), self.result_types(runs, *rest)
        return self.as_output(on_own_rows(sharding, run, results, runs, *rest))

    def native(
        self,
        call: Call,
        runs: SortedGrad,
        tables: Arrays = (),
        constants: Operand = None,
        seed: Operand = None,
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

    def examples(self, sample: Sample) -> Examples:
        return (((runs,), {}) for runs in sample.gradients)


class _RunNorms(RunKernel[Array]):
    """`[R]`: the 2-norm of each run's sum, without its scales."""

    def result_types(self, runs: SortedGrad) -> list[Result]:
        return [Result(runs.rows.shape, runs.values.dtype)]

    def reference(self, runs: SortedGrad) -> Array:
        return row_norms(_unscaled_sums(runs), 2.0)


class _RunSums(RunKernel[Array]):
    """`[R, D]`: each run's scaled sum."""

    def result_types(self, runs: SortedGrad) -> list[Result]:
        return [row_per_run(runs)]

    def reference(self, runs: SortedGrad) -> Array:
        return scaled_sums(runs)


class _AddRuns(RunKernel[Array]):
    """`table[row] += the scaled sum + decay * table[row]`, rounded once."""

    def result_types(self, runs: SortedGrad, tables: Arrays, *_: object) -> list[Result]:
        return [Result(tables[0].shape, tables[0].dtype)]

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

    def partition_automatic(
        self, _: Callable[..., Array], layout: AutomaticLayout, runs: SortedGrad, *rest: PyTree
    ) -> Array:
        sharding = layout.table(rest[0][0].shape)

        def add(runs: SortedGrad, tables: Arrays, decay: Operand, seed: Operand) -> Array:
            return _add_to_shard(runs, tables[0], decay, seed, sharding)

        return super().partition_automatic(add, layout, runs, *rest)

    def examples(self, sample: Sample) -> Examples:
        weighted, of_max = sample.gradients
        yield (weighted, [sample.table], None, None), {}
        yield (of_max, [sample.table], jnp.array(0.25, sample.wide), jnp.array(7, np.uint32)), {}


_run_norms = _RunNorms("run_norms")
_run_sums = _RunSums("run_sums")
_add_runs = _AddRuns("add_runs")


def unscaled_norms(runs: SortedGrad) -> Array:
    """`[R]`: the 2-norm of each run's sum on one device, and zeros for unused runs."""
    # Without the scales, XLA sees that clipping and the optimizer after it make the same call.
    return _run_norms(runs.replace(scale=None, run_scales=None))


def run_norms(runs: SortedGrad) -> Array:
    """The 2-norm of each run's scaled sum. There is a column for each shard of the columns."""
    return runs.map_shards(_scaled_norms, (), [2])[0]


def _scaled_norms(runs: SortedGrad) -> Array:
    norms, scales = unscaled_norms(runs), runs.joint_scales()
    return (norms if scales is None else jnp.where(runs.in_use(), norms * abs(scales), 0))[:, None]


def run_sums(runs: SortedGrad) -> Array:
    """`[R, D]`: each run's scaled sum, and zeros for unused runs."""
    return runs.map_shards(_run_sums, (), [2])[0]


def add_runs(runs: SortedGrad, table: Array, decay: Operand = None, seed: Operand = None) -> Array:
    """Adds to each touched row its scaled sum and `decay` times itself, rounding once.

    With a uint32 `seed`, 16-bit rows round stochastically. The table must have the runs' sharding.
    """
    args = table, decay, seed
    return runs.map_shards(_add_to_shard, args, [table.ndim], sharding=runs.sharding)[0]


def _add_to_shard(
    runs: SortedGrad, table: Array, decay: Operand, seed: Operand, sharding: TableSharding | None
) -> Array:
    if sharding and seed is not None:  # Each shard counts its rows and columns from 0.
        if sharding.columns:
            seed = rounding_noise.draw(seed, jax.lax.axis_index(sharding.columns))
        seed = rounding_noise.skip_draws(
            seed, meshes.shard_start(sharding.rows, len(table), np.uint32)
        )
    return _add_runs(runs, [table], decay, seed)


def on_own_rows(
    sharding: TableSharding,
    function: Function,
    results: list[Result],
    runs: SortedGrad,
    tables: Arrays,
    *rest: Operand,
) -> Arrays:
    """Calls `function(runs, tables, *rest)` on each shard of tables whose runs are not sharded.

    Every device gets all the runs, and the kernels pass over those of other devices' rows. The
    results are the new tables, and then any arrays with a row for each run.
    """
    leaves, tree = compat.flatten((runs, tables, *rest))
    rows, columns = sharding.spec(Role.TABLE)

    def on_shard(*shards: Array) -> Arrays:
        runs, tables, *rest = tree.unflatten(shards)
        # The rows of earlier shards wrap to large numbers.
        local = runs.rows - meshes.shard_start(rows, len(tables[0]), np.uint32)
        given = jax.tree.leaves(function(runs.replace(rows=local), tables, *rest))
        own = local < len(tables[0])
        per_run = (jnp.where(own, x.T, 0).T for x in given[len(tables) :])
        return [*given[: len(tables)], *(jax.lax.psum(x, rows) for x in per_run)]

    of_runs = [((), columns) if x.ndim == 2 else () for x in jax.tree.leaves(runs)]
    of_tables = [(rows, columns)[: x.ndim] for x in tables]
    in_specs = [*of_runs, *of_tables, *[()] * len(jax.tree.leaves(rest))]
    out_specs = [*of_tables, *(((), columns)[: len(x.shape)] for x in results[len(tables) :])]
    return meshes.map_shards(on_shard, sharding.mesh, leaves, in_specs, out_specs)


def row_per_run(runs: SortedGrad) -> Result:
    return Result((runs.rows.shape[0], runs.values.shape[1]), runs.values.dtype)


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
