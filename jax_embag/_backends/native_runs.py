"""The kernels on row-sparse gradients as FFI calls. `ffi/common/run_operands.h` checks them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._backends import native, selection
from jax_embag._backends.factors import Runs
from jax_embag._types import Arrays

_Result = jax.ShapeDtypeStruct


def sort(
    keys: jax.Array, sources: jax.Array, weights: Any, tags: Any, *, num_rows: int, capacity: int
) -> Any:
    carried = (sources, weights, tags)
    results = [
        _Result((), np.int32),
        _Result((capacity,), np.uint32),
        _Result((capacity + 1,), np.int32),
        *(_Result((0,), np.float32) if x is None else _like(x) for x in carried),
        _Result((keys.size + 1, selection.cpu.SORT_SCRATCH_BYTES_PER_ID), np.uint8),
    ]
    outputs = native.call("sort", [keys, *carried, native.height(num_rows)], results)
    return *outputs[:3], *(y for x, y in zip(carried, outputs[3:6], strict=True) if x is not None)


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return _Result(x.shape, x.dtype)


def _consume(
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
    return native.call(kernel, [*operands, *tables], results, aliases)


def _row_for_each(runs: Runs) -> tuple[int, int]:
    return runs.rows.size, runs.values.shape[1]


def run_norms(runs: Runs) -> Arrays:
    return _consume("run_norms", runs, runs.rows.shape)


def run_sums(runs: Runs) -> Arrays:
    return _consume("run_sums", runs, _row_for_each(runs))


def add_runs(runs: Runs, table: jax.Array, decay: Any, seed: Any) -> Arrays:
    return _consume("add_runs", runs, None, [table], decay, seed)


def take_steps(runs: Runs, states: Arrays, constants: jax.Array, *, rule: str) -> Arrays:
    return _consume(rule, runs, _row_for_each(runs), states, constants)


def accumulate(count: jax.Array, rows: jax.Array, amounts: jax.Array, totals: jax.Array) -> Arrays:
    results = [_like(totals), _like(amounts)]
    return native.call("accumulate", [count, rows, amounts, totals], results, {3: 0})


def after(*arrays: jax.Array) -> Arrays:
    return native.call("after", arrays, [_Result((), np.float32)])
