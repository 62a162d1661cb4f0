"""A step with `HostTables`, beside the host's share of it and the device's.

Without a GPU, one core plays the device and another the host, or the two shares would compete.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_embag as je
from benchmarks import machine
from benchmarks.report import Report, progress
from benchmarks.timing import Call, Effort, race

_BAGS, _BAG_SIZE, _WIDTH = 2048, 32, 64
_BATCHES = 64  # Their rows do not fit a cache.
_STEPS = 16  # in a timed call, so that filling and draining the pipeline count for little
_TX = je.optim.rowwise_adagrad(0.01)


@dataclasses.dataclass(frozen=True)
class _Workload:
    rows: int
    ids: str
    hidden: int  # the units in each of the model's two dense layers
    in_files: bool = False

    def __str__(self) -> str:
        place = "files" if self.in_files else "memory"
        return f"{self.rows // 10**6}M rows in {place}, {self.ids}, {self.hidden} units"

    def batches(self) -> list[Any]:
        rng, shape = np.random.default_rng(0), (_BATCHES, _BAGS, _BAG_SIZE)
        ranks = rng.zipf(1.1, shape) if self.ids == "zipf" else rng.integers(self.rows, size=shape)
        return [({"t": ids}, None) for ids in ranks % self.rows * 7919 % self.rows]


_WORKLOADS = [
    _Workload(rows, ids, hidden, in_files)
    for ids, hidden, in_files in (
        ("zipf", 64, False),
        ("zipf", 512, False),
        ("uniform", 256, False),
        ("uniform", 256, True),
    )
    for rows in (10**6, 10**7)
]


@jax.jit(donate_argnums=(0, 1))
def _step(params: Any, state: Any, ids: Any, layers: list[jax.Array]) -> Any:
    def loss(params: Any) -> jax.Array:
        x = je.embedding_bag(params["t"], ids["t"])
        return functools.reduce(lambda x, layer: jnp.tanh(x @ layer), layers, x).sum()

    updates, state = _TX.update(je.sparse_grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


@contextlib.contextmanager
def _a_core_for_each_share() -> Iterator[None]:
    cores = sorted(os.sched_getaffinity(0))
    hosts = {x.native_id for x in threading.enumerate() if x.name.startswith("jax_embag_host")}

    def pin(of_hosts: list[int], of_others: list[int]) -> None:
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, of_hosts if thread in hosts else of_others)

    if not machine.on_gpu():
        pin(cores[-1:], cores[:1])
    try:
        yield
    finally:
        pin(cores, cores)


def _row(workload: _Workload, folder: Path, effort: Effort) -> dict[str, Any]:
    shape, batches = (workload.rows, _WIDTH), workload.batches()
    if workload.in_files:
        table: Any = np.lib.format.open_memmap(folder / "table.npy", "w+", np.float32, shape)
    else:
        table = np.empty(shape, np.float32)
    table[...] = 0.01
    max_rows = max(np.unique(ids["t"]).size for ids, _ in batches)
    directory = folder if workload.in_files else None
    host = je.HostTables({"t": table}, _TX, max_rows=max_rows, directory=directory)
    sizes = (_WIDTH, workload.hidden), (workload.hidden, workload.hidden)
    layers = [jnp.full(size, 1 / size[0]) for size in sizes]
    ((*resident, first_ids, _),) = host.stream(batches[:1])

    def on_device(_: int) -> None:
        for _ in range(_STEPS):
            resident[:] = _step(*resident, first_ids, layers)
        jax.block_until_ready(resident)

    def streaming(ahead: int, takes_steps: bool = True) -> Call:
        stream = host.stream(itertools.cycle(batches), ahead)
        streams.enter_context(contextlib.closing(stream))

        def call(_: int) -> int:
            for params, state, ids, _ in itertools.islice(stream, _STEPS):
                host.put(*(_step(params, state, ids, layers) if takes_steps else (params, state)))
            return host.steps  # It waits for the last write.

        return call

    with contextlib.ExitStack() as streams:
        calls = {"host": streaming(0, takes_steps=False), "device": on_device}
        calls |= {f"ahead={ahead}": streaming(ahead) for ahead in (0, 1, 2)}
        calls["ahead=1"](0)  # All the threads now exist.
        with _a_core_for_each_share():
            times = {name: time / _STEPS for name, time in race(calls, effort).items()}
    ratio = times["ahead=1"] / max(times["host"], times["device"])
    return {"Workload": str(workload), "max_rows": max_rows, **times, "ahead=1 / slower": ratio}


def run(effort: Effort) -> Iterator[Report]:
    rows = []
    for workload in _WORKLOADS[: 2 if effort.rounds == 1 else None]:
        progress(f"[host] {workload}")
        with tempfile.TemporaryDirectory() as folder:
            rows.append(_row(workload, Path(folder), effort))
    yield Report("host: milliseconds a step", rows)
