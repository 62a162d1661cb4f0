"""The kernels on row-sparse gradients. Those that return a table change a donated one in place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _compat
from jax_embag._backends import native, native_runs, pure, pure_runs, selection
from jax_embag._backends.factors import Entries, Runs
from jax_embag._backends.platforms import Platform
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

    def natively(on: Platform, *leaves: Any, tree: Any, **params: Any) -> Arrays:
        return jax.tree.leaves(kernel(on, *tree.unflatten(leaves), **params))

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
    """Groups the entries by row, keeping their order."""
    carried = (entries.sources, entries.weights, entries.tags)
    capacity = jax.core.min_dim(entries.keys.size, num_rows)
    count, rows, offsets, *rest = _sort(
        entries.keys, *carried, num_rows=num_rows, capacity=capacity
    )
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
    )


def row_norms(runs: Runs) -> jax.Array:
    """`[R]`; the 2-norm of each run's scaled sum, and zeros for unused runs."""
    # Without the scales, XLA sees that clipping and the optimizer after it make the same call.
    (norms,) = _run_norms(runs.replace(scales=None))
    if runs.scales is None:
        return norms
    return jnp.where(runs.in_use(), norms * abs(runs.scales), 0)


def row_sums(runs: Runs) -> jax.Array:
    """`[R, D]`; each run's scaled sum, and zeros for unused runs."""
    return _run_sums(runs)[0]


def add_runs(runs: Runs, table: jax.Array, decay: Any = None, seed: Any = None) -> jax.Array:
    """Adds to each touched row its scaled sum and `decay` times itself, rounding once.

    With a uint32 `seed`, 16-bit rows round stochastically.
    """
    return _add_runs(runs, table, decay, seed)[0]


def take_steps(
    rule: str, runs: Runs, states: Sequence[jax.Array], constants: jax.Array
) -> tuple[Runs, Arrays]:
    """Applies one of `rules.RULES` to the touched rows. Gives the steps and the new states."""
    *new_states, steps = _take_steps(runs, states, constants, rule=rule)
    return runs.holding(steps), new_states


def accumulate(runs: Runs, amounts: jax.Array, totals: jax.Array) -> Arrays:
    """Adds `amounts [R]` to the touched `totals [V]`. Gives all the totals, and the touched."""
    return _accumulate(runs.count, runs.rows, amounts, totals)
