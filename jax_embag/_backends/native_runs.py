"""The kernels on row-sparse gradients as FFI calls. `ffi/common/run_operands.h` checks them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._backends import native
from jax_embag._backends.factors import Runs
from jax_embag._backends.native import Results
from jax_embag._backends.platforms import Platform, Work
from jax_embag._types import Arrays


def sort(
    on: Platform, results: Results, keys: jax.Array, *carried: Any, num_rows: int, **_: Any
) -> Any:
    """`carried` is the sources, weights and tags. Those that are None have no result."""
    own, absent = iter(results[3:]), jax.ShapeDtypeStruct((0,), np.float32)
    results = [*results[:3], *(absent if x is None else next(own) for x in carried)]
    operands = [keys, *carried, native.height(num_rows)]
    outputs = native.call(on, "sort", operands, results, Work(keys.size))
    return *outputs[:3], *(y for x, y in zip(carried, outputs[3:], strict=True) if x is not None)


def _consume(
    kernel: str,
    on: Platform,
    results: Results,
    runs: Runs,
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
    aliases = {len(operands) + i: i for i in range(len(tables))}
    entries = 0 if runs.sources is None else runs.sources.size
    work = Work(entries, runs.values.shape[1] * dtype.itemsize)
    return native.call(on, kernel, [*operands, *tables], results, work, aliases)


run_norms = functools.partial(_consume, "run_norms")
run_sums = functools.partial(_consume, "run_sums")


def add_runs(
    on: Platform, results: Results, runs: Runs, table: jax.Array, decay: Any, seed: Any
) -> Arrays:
    return _consume("add_runs", on, results, runs, [table], decay, seed)


def take_steps(
    on: Platform, results: Results, runs: Runs, states: Arrays, constants: jax.Array, *, rule: str
) -> Arrays:
    return _consume(rule, on, results, runs, states, constants)


def accumulate(on: Platform, results: Results, *operands: jax.Array) -> Arrays:
    """Takes the count, the rows, the amounts and the totals."""
    return native.call(on, "accumulate", operands, results, aliases={3: 0})


def after(on: Platform, *arrays: jax.Array) -> Arrays:
    return native.call(on, "after", arrays, [jax.ShapeDtypeStruct((), np.float32)])
