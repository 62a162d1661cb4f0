"""`embedding_bag` and whole training steps against the peers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from benchmarks import bare, in_jax, in_torch
from benchmarks.contenders import FBGEMM, LIBRARIES, OURS, PLAIN, TORCH, Contender, Task
from benchmarks.machine import on_gpu
from benchmarks.report import Report, Result, measure, progress, time_table
from benchmarks.timing import Effort, race
from benchmarks.workloads import PADDING, Data, Workload

_MAKERS = (in_jax.ours, in_jax.plain, in_torch.native, in_torch.fbgemm, bare.step)
_PEERS = {Task.ROWWISE: [FBGEMM], Task.ADAGRAD: [TORCH], Task.ADAM: [TORCH]}
_Results = Mapping[str, Mapping[str, Result]]


def least_bytes(task: Task, workload: Workload, data: Data) -> float:
    """What must cross to or from memory if no table is cached, and each row crosses once a pass."""
    total = 0
    for table, (ids, *_), target in zip(data.tables, data.batches[0], data.targets, strict=True):
        rows = len(np.unique(ids[ids != PADDING] if workload.padded else ids))
        total += ids.nbytes + target.nbytes + rows * table[0].nbytes
        state = {Task.ROWWISE: 4, Task.ADAGRAD: 4 * table.shape[1], Task.ADAM: 8 * table.shape[1]}
        if task.is_step:
            total += 2 * rows * (table[0].nbytes + state[task])
        elif task is Task.DENSE:
            total += table.nbytes
    return total


def contenders_for(task: Task, workload: Workload, data: Data) -> dict[str, Contender]:
    return {k: v for make in _MAKERS for k, v in make(task, workload, data).items()}


def run(
    name: str, workloads: Sequence[Workload], tasks: Sequence[Task], effort: Effort, rate: float
) -> Iterator[Report]:
    """`rate` is the machine's streaming bandwidth, in GB/s."""
    results: dict[Task, dict[str, dict[str, Result]]] = {task: {} for task in tasks}
    shares = {}
    for number, workload in enumerate(workloads, 1):
        data = workload.data()
        # Sums in another order differ by rounding, and PyTorch sums gradients in 16 bits.
        tolerance = 1e-4 if workload.dtype == "float32" else 0.03
        for task in tasks:
            progress(f"[{name} {number}/{len(workloads)}] {workload}: {task.value}")
            contenders = contenders_for(task, workload, data)
            # A step's division magnifies the rounding of an element whose gradient is near zero.
            order = 2 if task.is_step or workload.dtype != "float32" else np.inf
            own = results[task][str(workload)] = measure(contenders, effort, tolerance, order)
            del contenders
            speed = least_bytes(task, workload, data) / own[OURS].milliseconds / 1e6
            share = shares[task, str(workload)] = f"{speed / rate:.0%}"
            times = (f"{library} {result.milliseconds:.3g} ms" for library, result in own.items())
            progress(f"  {', '.join(times)}; {share} of the bandwidth")
    for task in tasks:
        # FBGEMM, the row-wise step's peer, is only run on the CPU.
        peers = _PEERS[task] if task in _PEERS and not on_gpu() else (PLAIN, TORCH, FBGEMM)
        table = time_table(f"{name}: {task.value}", results[task], peers)
        for row in table.rows:
            row["Bandwidth"] = shares.get((task, row["Workload"]))
        yield table
    for task in tasks:
        yield _cost_table(
            f"{name}: peak megabytes and compile seconds, {task.value}", results[task]
        )


def _cost_table(title: str, results: _Results) -> Report:
    rows = []
    for workload, own in results.items():
        present = [name for name in LIBRARIES if name in own]
        memory = {f"{name}, MB": own[name].peak_megabytes for name in present}
        seconds = {f"{name}, s": own[name].compile_seconds for name in (OURS, PLAIN) if name in own}
        rows.append({"Workload": workload, **memory, **seconds})
    return Report(title, rows)


def run_scaling(effort: Effort) -> Iterator[Report]:
    """The row-wise Adagrad step against itself, with other numbers of rows and ids."""
    base = Workload(1_000_000, 64, 2048, 32)
    workloads = [
        base,
        *(dataclasses.replace(base, rows=rows) for rows in (100_000, 10_000_000)),
        *(dataclasses.replace(base, bags=bags) for bags in (205, 20480)),
    ]
    progress("[scaling]")
    calls = {str(w): in_jax.ours(Task.ROWWISE, w, w.data())[OURS].call for w in workloads}
    times = race(calls, dataclasses.replace(effort, seconds=3 * effort.seconds))
    rows = [
        {"Workload": name, OURS: time, "Over the first": time / times[str(base)]}
        for name, time in times.items()
    ]
    yield Report(f"scaling: {Task.ROWWISE.value}", rows)
