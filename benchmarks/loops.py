"""What `lazy`, accumulation and mixed precision cost beside the plain native step."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_embag as je
from benchmarks.report import Report, progress
from benchmarks.timing import Call, Effort, race
from benchmarks.workloads import MAIN, Data

_MICRO_BATCHES = 4


def _step(data: Data, tx: Any, dtype: str = "float32", calls: int = 1) -> Call:
    """One timed call takes this many steps."""
    table = je.nnx.Embedding.from_pretrained(data.tables[0]).embedding[...]
    batches, carried = (
        [jnp.asarray(batch[0].ids) for batch in data.batches],
        [table, tx.init(table)],
    )

    def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
        return (je.embedding_bag(table.astype(dtype), ids, out_dtype="float32") ** 2).sum()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table: jax.Array, state: Any, ids: jax.Array) -> Any:
        updates, state = tx.update(je.sparse_grad(loss)(table, ids), state, table)
        return optax.apply_updates(table, updates), state

    def call(batch: int) -> None:
        for i in range(calls):
            carried[:] = step(*carried, batches[(batch * calls + i) % len(batches)])
        carried[0].block_until_ready()

    return call


def run(effort: Effort) -> Iterator[Report]:
    rows = []
    for workload in MAIN[0], MAIN[2], MAIN[4]:
        progress(f"[loops] {workload}")
        data, adam = workload.data(), je.optim.adam(0.01)
        ids = data.batches[0][0].ids.size
        accumulating = je.optim.multi_steps(adam, _MICRO_BATCHES, max_ids=ids)
        calls = {
            "adagrad": _step(data, je.optim.adagrad(0.01)),
            "lazy(optax.adagrad)": _step(data, je.optim.lazy(optax.adagrad(0.01))),
            "adam": _step(data, adam),
            "lazy(optax.adam)": _step(data, je.optim.lazy(optax.adam(0.01))),
            "adam, read as bfloat16": _step(data, adam, "bfloat16"),
            "multi_steps(adam)": _step(data, accumulating, calls=_MICRO_BATCHES),
        }
        times = race(calls, effort)
        times["multi_steps(adam)"] /= _MICRO_BATCHES
        ratio = times["multi_steps(adam)"] / times["adam"]
        rows.append({"Workload": str(workload), **times, "multi_steps(adam) / adam": ratio})
    yield Report("loops: milliseconds for each batch", rows)
