"""The kernels on row-sparse gradients. Those that return a table change a donated one in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _compat, _mesh
from jax_embag._backends import arithmetic, native, native_runs, pure, pure_runs, selection
from jax_embag._backends.factors import Entries, Runs
from jax_embag._backends.platforms import Platform
from jax_embag._primitives.shards import norm_over_shards
from jax_embag._primitives.shortcut import Shortcut
from jax_embag._types import Arrays


def _routine(
    name: str, reference: Callable[..., Any], kernel: Callable[..., Any], types: Callable[..., Any]
) -> Callable[..., Arrays]:
    """A `Shortcut` whose three functions take pytrees."""

    def result_types(*leaves: Any, tree: Any, native: bool, **params: Any) -> Any:
        return types(*tree.unflatten(leaves), **params)

    def in_jax(*leaves: Any, tree: Any, native: bool, **params: Any) -> Arrays:
        return jax.tree.leaves(reference(*tree.unflatten(leaves), **params))

    def natively(on: Platform, results: Any, *leaves: Any, tree: Any, **params: Any) -> Arrays:
        return jax.tree.leaves(kernel(on, results, *tree.unflatten(leaves), **params))

    shortcut = Shortcut(name, in_jax, natively, result_types)

    def call(*operands: Any, **params: Any) -> Arrays:
        leaves, tree = _compat.flatten(operands)
        return shortcut(*leaves, tree=tree, native=selection.use_native(), **params)

    return call


def _like(*arrays: Any) -> list[Any]:
    return [(x.shape, x.dtype) for x in arrays if x is not None]


def _sort_types(_: Any, *carried: Any, capacity: int, **__: Any) -> list[Any]:
    int32, uint32 = np.dtype(np.int32), np.dtype(np.uint32)
    return [((), int32), ((capacity,), uint32), ((capacity + 1,), int32), *_like(*carried)]


def _sum_types(runs: Runs) -> list[Any]:
    return [((runs.rows.shape[0], runs.values.shape[1]), runs.values.dtype)]


_id_bags = _routine(
    "id_bags", pure.id_bags, native.id_bags, lambda x, num_ids: [((num_ids,), x.dtype)]
)
_sort = _routine("sort", pure_runs.sort, native_runs.sort, _sort_types)
_run_norms = _routine(
    "run_norms",
    pure_runs.run_norms,
    native_runs.run_norms,
    lambda runs: [(runs.rows.shape, runs.values.dtype)],
)
_run_sums = _routine("run_sums", pure_runs.run_sums, native_runs.run_sums, _sum_types)
_add_runs = _routine(
    "add_runs", pure_runs.add_runs, native_runs.add_runs, lambda _, table, *__: _like(table)
)
_take_steps = _routine(
    "take_steps",
    pure_runs.take_steps,
    native_runs.take_steps,
    lambda runs, states, _, rule: _like(*states) + _sum_types(runs),
)
_accumulate = _routine(
    "accumulate",
    pure_runs.accumulate,
    native_runs.accumulate,
    lambda _, __, amounts, totals: _like(totals, amounts),
)


def id_bags(offsets: jax.Array, num_ids: int) -> jax.Array:
    """For each position, how many bags end at or before it: its bag, up to the closing offset."""
    return _id_bags(offsets, num_ids=num_ids)[0]


def sort(entries: Entries, num_rows: int) -> Runs:
    """Groups the entries by row, keeping their order. Each shard keeps those of its own rows."""
    carried, split = (entries.sources, entries.weights, entries.tags), entries.split
    if split is None:
        sorted_ = _sort_rows(entries.keys, carried, num_rows)
    else:
        height = num_rows // split.num_shards

        def sort_own(keys: jax.Array, carried: Any) -> Any:
            own = keys - _mesh.first_of_shard(split.rows, height, np.uint32)  # The rest wrap.
            count, *rest = _sort_rows(own, carried, height)
            return count[None], rest

        ndims = [1] * (3 + len(jax.tree.leaves(carried)))
        sorted_ = split.each(sort_own, (entries.keys, carried), ndims)
    count, rows, offsets, *rest = sorted_
    sources, weights, tags = _compat.flatten(carried)[1].unflatten(rest)
    return Runs(
        count=count,
        rows=rows,
        offsets=offsets,
        sources=sources,
        weights=weights,
        tags=tags,
        values=entries.values,
        gate=entries.gate,
        scales=entries.scales,
        split=split,
    )


def _sort_rows(keys: jax.Array, carried: Any, num_rows: int) -> Arrays:
    return _sort(keys, *carried, num_rows=num_rows, capacity=jax.core.min_dim(keys.size, num_rows))


def run_norms(runs: Runs) -> jax.Array:
    """`[R]`; the 2-norm of each run's scaled sum, and zeros for unused runs."""
    # Without the scales, XLA sees that clipping and the optimizer after it make the same call.
    unscaled = runs.replace(scales=None)
    if runs.split is None:
        (norms,) = _run_norms(unscaled)
    else:
        columns = runs.split.columns
        (norms,) = unscaled.on_shards(
            lambda own: norm_over_shards(run_norms(own), columns, 2.0), (), [1]
        )
    if runs.scales is None:
        return norms
    return jnp.where(runs.in_use(), norms * abs(runs.scales), 0)


def run_sums(runs: Runs) -> jax.Array:
    """`[R, D]`; each run's scaled sum, and zeros for unused runs."""
    return (runs.on_shards(_run_sums, (), [2]) if runs.split else _run_sums(runs))[0]


def add_runs(runs: Runs, table: jax.Array, decay: Any = None, seed: Any = None) -> jax.Array:
    """Adds to each touched row its scaled sum and `decay` times itself, rounding once.

    With a uint32 `seed`, 16-bit rows round stochastically. The table must lie as the runs' split
    says.
    """
    if (split := runs.split) is None:
        return _add_runs(runs, table, decay, seed)[0]

    def add_own(runs: Runs, table: jax.Array, decay: Any, seed: Any) -> Arrays:
        if seed is not None:
            if split.columns:  # A shard numbers its columns from 0, so it needs a seed of its own.
                seed = arithmetic.draw(seed, jax.lax.axis_index(split.columns))
            seed = arithmetic.advanced(
                seed, _mesh.first_of_shard(split.rows, len(table), np.uint32)
            )
        return _add_runs(runs, table, decay, seed)

    return runs.on_shards(add_own, (table, decay, seed), [table.ndim])[0]


def take_steps(
    rule: str, runs: Runs, states: Sequence[jax.Array], constants: jax.Array
) -> tuple[Runs, Arrays]:
    """Applies one of `arithmetic.RULES` to the touched rows. Gives the steps and the new states."""
    take = functools.partial(_take_steps, rule=rule)
    if runs.split is None:
        *new_states, steps = take(runs, states, constants)
    else:
        placed, ndims = [*map(runs.split.placed, states)], [*(state.ndim for state in states), 2]
        *new_states, steps = runs.on_shards(take, (placed, constants), ndims)
        new_states = [*map(_mesh.like, new_states, states)]
    return runs.holding(steps), new_states


def accumulate(runs: Runs, amounts: jax.Array, totals: jax.Array) -> Arrays:
    """Adds `amounts [R]` to the touched `totals [V]`. Gives all the totals, and the touched."""
    if runs.split is None:
        return _accumulate(runs.count, runs.rows, amounts, totals)
    return runs.on_shards(accumulate, [*map(runs.split.placed, (amounts, totals))], [1, 1])
