"""A step with `HostTables`, beside the host's share of it and the device's.

Without a GPU, one core plays the device and another the host, or the two shares would compete.
"""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import tempfile
import threading
import time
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

    def __str__(self) -> str:
        return f"{self.rows // 10**6}M rows, {self.ids}, {self.hidden} units"

    def batches(self) -> list[Any]:
        rng, shape = np.random.default_rng(0), (_BATCHES, _BAGS, _BAG_SIZE)
        ranks = rng.zipf(1.1, shape) if self.ids == "zipf" else rng.integers(self.rows, size=shape)
        return [({"t": ids}, None) for ids in ranks % self.rows * 7919 % self.rows]

    def layers(self) -> list[jax.Array]:
        sizes = (_WIDTH, self.hidden), (self.hidden, self.hidden)
        return [jnp.full(size, 1 / size[0]) for size in sizes]


_WORKLOADS = [
    _Workload(rows, ids, hidden)
    for ids, hidden in (("zipf", 64), ("zipf", 512), ("uniform", 256))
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
    hosts = {x.native_id for x in threading.enumerate()}  # Python knows none of XLA's threads.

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


def _in_memory(workload: _Workload, effort: Effort) -> dict[str, Any]:
    table = np.full((workload.rows, _WIDTH), 0.01, np.float32)
    batches, layers = workload.batches(), workload.layers()
    max_rows = max(np.unique(ids["t"]).size for ids, _ in batches)
    host = je.HostTables({"t": table}, _TX, max_rows=max_rows)
    ((*resident, first_ids, _),) = host.stream(batches[:1])
    fetched = jax.tree.map(np.array, resident)

    def step_alone(_: int) -> None:
        for _ in range(_STEPS):
            resident[:] = _step(*resident, first_ids, layers)
        jax.block_until_ready(resident)

    def on_device(_: int) -> None:
        """The device's share is to take the working table in, and to step."""
        for _ in range(_STEPS):
            jax.block_until_ready(_step(*jax.device_put(fetched), first_ids, layers))

    def streaming(ahead: int, takes_steps: bool = True) -> Call:
        stream = host.stream(itertools.cycle(batches), ahead)
        streams.enter_context(contextlib.closing(stream))

        def call(_: int) -> int:
            for params, state, ids, _ in itertools.islice(stream, _STEPS):
                host.put(*(_step(params, state, ids, layers) if takes_steps else (params, state)))
            return host.steps  # It waits for the last write.

        return call

    with contextlib.ExitStack() as streams:
        calls = {"host": streaming(1, takes_steps=False), "device": on_device}
        calls["step alone"] = step_alone
        calls |= {f"ahead={ahead}": streaming(ahead) for ahead in (0, 1, 2)}
        calls["ahead=1"](0)  # All the threads now exist.
        with _a_core_for_each_share():
            times = {name: ms / _STEPS for name, ms in race(calls, effort).items()}
    ratio = times["ahead=1"] / max(times["host"], times["device"])
    return {"Workload": str(workload), "max_rows": max_rows, **times, "ahead=1 / slower": ratio}


def _in_files(workload: _Workload, folder: Path) -> dict[str, Any]:
    """Trains from the page cache and then from the disk, for a few steps each."""
    path, batches, layers = folder / "table.npy", workload.batches(), workload.layers()
    np.save(path, np.full((workload.rows, _WIDTH), 0.01, np.float32))

    def milliseconds(batches: list[Any]) -> float:
        tables = {"t": np.load(path, mmap_mode="r+")}
        host = je.HostTables(tables, _TX, max_rows=_BAGS * _BAG_SIZE, directory=folder)
        starts = []
        for params, state, ids, _ in host.stream(batches):
            starts.append(time.perf_counter())
            host.put(*_step(params, state, ids, layers))
        return float(1e3 * np.median(np.diff(starts)))

    cached = milliseconds(batches[: _STEPS * 2])
    gc.collect()  # Linux keeps the pages of a file that is mapped.
    with path.open() as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return {"Workload": str(workload), "cached": cached, "from disk": milliseconds(batches[-4:])}


def run(effort: Effort) -> Iterator[Report]:
    in_memory, in_files = [], []
    for workload in _WORKLOADS[: 2 if effort.rounds == 1 else None]:
        progress(f"[host] {workload}")
        in_memory.append(_in_memory(workload, effort))
        if workload.hidden < 512:
            with tempfile.TemporaryDirectory() as folder:
                in_files.append(_in_files(workload, Path(folder)))
    yield Report("host: milliseconds a step, in memory", in_memory)
    yield Report("host: milliseconds a step, in files", in_files)
