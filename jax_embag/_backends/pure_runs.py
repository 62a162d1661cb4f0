"""The kernels on row-sparse gradients in pure JAX. These do store a row for every entry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._backends import arithmetic, pure
from jax_embag._backends.factors import Runs
from jax_embag._norms import row_norms
from jax_embag._types import Arrays


def sort(
    keys: jax.Array, sources: jax.Array, weights: Any, tags: Any, *, num_rows: int, capacity: int
) -> Any:
    """Gives a `Runs`' count, rows and offsets, and the three arrays in its order."""
    positions = jnp.arange(keys.size, dtype=np.int32)
    height = jnp.asarray(num_rows, np.uint32)
    ordered, order = jax.lax.sort_key_val(jnp.minimum(keys - 1, height), positions)
    kept = ordered < height
    starts = kept & (ordered != jnp.concatenate([height[None], ordered])[:-1])
    slots = jnp.where(starts, jnp.cumsum(starts, dtype=np.int32) - 1, capacity + 1)
    rows = jnp.full(capacity, height).at[slots].set(ordered, mode="drop")
    offsets = jnp.full(capacity + 1, kept.sum(dtype=np.int32)).at[slots].set(positions, mode="drop")
    permuted = [
        None if x is None else jnp.where(kept, pure.take(x, order), rest)
        for x, rest in ((sources, -1), (weights, 0), (tags, 0))
    ]
    return starts.sum(dtype=np.int32), rows, offsets, *permuted


def _unscaled_sums(runs: Runs) -> jax.Array:
    if runs.offsets is None or runs.sources is None:
        return jnp.where(runs.in_use()[:, None], runs.values, 0)
    terms = pure.take(runs.values, runs.sources)
    adds = (runs.sources >= 0)[:, None]
    if runs.gate is not None and runs.tags is not None:
        adds &= pure.take(runs.gate, runs.sources) == runs.tags[:, None]
    terms = jnp.where(adds, terms if runs.weights is None else terms * runs.weights[:, None], 0)
    run_of_entry = pure.id_bags(runs.offsets, num_ids=runs.sources.size)
    zeros = jnp.zeros((runs.rows.size, terms.shape[1]), terms.dtype)
    return zeros.at[run_of_entry].add(terms, indices_are_sorted=True, mode="drop")


def run_norms(runs: Runs) -> jax.Array:
    return row_norms(_unscaled_sums(runs), 2.0)


def run_sums(runs: Runs) -> jax.Array:
    sums = _unscaled_sums(runs)
    if runs.scales is None:
        return sums
    return jnp.where(runs.in_use()[:, None], sums * runs.scales.reshape(-1, 1), 0)


def _get(table: jax.Array, runs: Runs) -> jax.Array:
    return pure.take(table, runs.rows).reshape(runs.rows.size, runs.values.shape[1])


def _set(table: jax.Array, runs: Runs, rows: jax.Array) -> jax.Array:
    if table.size == 0:
        return table
    targets = jnp.where(runs.in_use(), runs.rows, jnp.asarray(table.shape[0], np.uint32))
    return table.at[targets].set(rows.reshape(runs.rows.size, *table.shape[1:]), mode="drop")


def add_runs(runs: Runs, table: jax.Array, decay: Any, seed: Any) -> jax.Array:
    old, steps = _get(table, runs), run_sums(runs)
    wide = old.astype(steps.dtype)
    if decay is not None:
        steps += jnp.where(decay == 0, 0, decay * wide)
    if seed is not None and table.dtype.itemsize == 2:
        return _set(table, runs, arithmetic.add_unbiased(old, steps, runs.rows, seed))
    return _set(table, runs, (wide + steps).astype(table.dtype))


def take_steps(runs: Runs, states: Arrays, constants: jax.Array, *, rule: str) -> Any:
    steps, new = arithmetic.RULES[rule](run_sums(runs), [_get(x, runs) for x in states], constants)
    stored = [_set(state, runs, rows) for state, rows in zip(states, new, strict=True)]
    return *stored, jnp.where(runs.in_use()[:, None], steps, 0)


def accumulate(count: jax.Array, rows: jax.Array, amounts: jax.Array, totals: jax.Array) -> Any:
    runs = Runs(count=count, rows=rows, values=amounts[:, None])
    new = _get(totals, runs) + runs.values
    return _set(totals, runs, new), jnp.where(runs.in_use(), new[:, 0], 0)
