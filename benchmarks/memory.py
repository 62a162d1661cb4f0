"""The temporary memory that XLA reserves, as rows, ids and width grow."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_embag as je
from benchmarks.in_jax import take
from benchmarks.report import Report
from benchmarks.timing import Effort

_TX = je.optim.rowwise_adagrad(0.1)


def _ours(table: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.sum(je.embedding_bag(table, ids, mode="sum") ** 2)


def _plain(table: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.sum(take(table, ids).sum(axis=1) ** 2)


def _step(table: jax.Array, ids: jax.Array, state: Any) -> Any:
    update, state = _TX.update(je.sparse_grad(_ours)(table, ids), state)
    return table + update, state


def _megabytes(function: Any, *args: Any) -> float:
    return float(function.lower(*args).compile().memory_analysis().temp_size_in_bytes / 1e6)


def run(_: Effort) -> Iterator[Report]:
    rows = []
    sizes = itertools.product([100_000], (2048, 20480), (16, 1024))
    for height, bags, width in [*sizes, (10_000_000, 2048, 16)]:
        table = jax.ShapeDtypeStruct((height, width), jnp.float32)
        ids, state = jax.ShapeDtypeStruct((bags, 32), jnp.int32), jax.eval_shape(_TX.init, table)
        step = jax.jit(_step, donate_argnums=(0, 2))
        rows.append(
            {
                "Workload": f"{height} x {width}, {bags} x 32",
                "dense gradient": _megabytes(jax.jit(jax.grad(_ours)), table, ids),
                "the same in plain JAX": _megabytes(jax.jit(jax.grad(_plain)), table, ids),
                "row-wise Adagrad step": _megabytes(step, table, ids, state),
            }
        )
    yield Report("memory: temporary megabytes", rows)
