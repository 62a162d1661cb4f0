"""The kernels on row-sparse gradients as FFI calls. `ffi/common/run_operands.h` checks them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._backends import native
from jax_embag._backends.factors import Runs
from jax_embag._backends.platforms import Platform, Work
from jax_embag._types import Arrays

_Result = jax.ShapeDtypeStruct


def sort(
    on: Platform,
    keys: jax.Array,
    sources: jax.Array,
    weights: Any,
    tags: Any,
    *,
    num_rows: int,
    capacity: int,
) -> Any:
    carried = (sources, weights, tags)
    results = [
        _Result((), np.int32),
        _Result((capacity,), np.uint32),
        _Result((capacity + 1,), np.int32),
        *(_Result((0,), np.float32) if x is None else _like(x) for x in carried),
    ]
    outputs = native.call(
        on, "sort", [keys, *carried, native.height(num_rows)], results, Work(keys.size)
    )
    return *outputs[:3], *(y for x, y in zip(carried, outputs[3:], strict=True) if x is not None)


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return _Result(x.shape, x.dtype)


def _consume(
    on: Platform,
    kernel: str,
    runs: Runs,
    out_shape: tuple[int, ...] | None,
    tables: Arrays = (),
    constants: jax.Array | None = None,
    seed: jax.Array | None = None,
) -> Arrays:
    dtype = runs.values.dtype
    operands = [
        *(runs.count, runs.rows, runs.offsets, runs.sources, runs.weights, runs.tags),
        *(runs.values, runs.gate, jnp.ones((), dtype) if runs.scales is None else runs.scales),
        *(constants, seed),
    ]
    results = [*map(_like, tables), *([] if out_shape is None else [_Result(out_shape, dtype)])]
    aliases = {len(operands) + i: i for i in range(len(tables))}
    entries = 0 if runs.sources is None else runs.sources.size
    work = Work(entries, runs.values.shape[1] * dtype.itemsize)
    return native.call(on, kernel, [*operands, *tables], results, work, aliases)


def _row_for_each(runs: Runs) -> tuple[int, int]:
    return runs.rows.size, runs.values.shape[1]


def run_norms(on: Platform, runs: Runs) -> Arrays:
    return _consume(on, "run_norms", runs, runs.rows.shape)


def run_sums(on: Platform, runs: Runs) -> Arrays:
    return _consume(on, "run_sums", runs, _row_for_each(runs))


def add_runs(on: Platform, runs: Runs, table: jax.Array, decay: Any, seed: Any) -> Arrays:
    return _consume(on, "add_runs", runs, None, [table], decay, seed)


def take_steps(
    on: Platform, runs: Runs, states: Arrays, constants: jax.Array, *, rule: str
) -> Arrays:
    return _consume(on, rule, runs, _row_for_each(runs), states, constants)


def accumulate(
    on: Platform, count: jax.Array, rows: jax.Array, amounts: jax.Array, totals: jax.Array
) -> Arrays:
    results = [_like(totals), _like(amounts)]
    return native.call(on, "accumulate", [count, rows, amounts, totals], results, aliases={3: 0})


def after(on: Platform, *arrays: jax.Array) -> Arrays:
    return native.call(on, "after", arrays, [_Result((), np.float32)])
