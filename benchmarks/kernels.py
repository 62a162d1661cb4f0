"""Times each kernel on the GPU, apart from the dispatch and the waiting that a call adds.

PyTorch's profiler reads CUPTI, which records every kernel, copy and memset of the process, XLA's
and ours included. On a CPU it sees PyTorch's operators alone, which serves only as a rehearsal.
"""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity

from benchmarks import bags, models
from benchmarks.contenders import OURS, PLAIN, TORCH, Contender, Task
from benchmarks.machine import on_gpu
from benchmarks.report import RATIO, Report, fastest_forms, progress
from benchmarks.timing import Call
from benchmarks.workloads import BATCHES, Workload

_CALLS = 2 * BATCHES


class Cost(NamedTuple):
    """What one call spends on a kernel."""

    launches: float
    milliseconds: float


Profile = dict[str, Cost]  # by the kernel's name, in the order of their first launches


def short_name(signature: str) -> str:
    """A kernel's name without its types. Our generic kernels get the name of their caller."""
    bare = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", signature)
    generic = r"(?:Each|Pack)Kernel<\d+, "
    return re.split(r"[<(]", re.sub(f"^{generic}", "", bare))[0].strip()


def profile(call: Call) -> Profile:
    for batch in range(BATCHES):
        call(batch)
    device = "CUDA" if on_gpu() else "CPU"
    with torch.profiler.profile(activities=[getattr(ProfilerActivity, device)]) as profiler:
        for number in range(_CALLS):
            call(number % BATCHES)
    microseconds = collections.defaultdict(list)
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        if event.device_type == getattr(DeviceType, device):
            microseconds[short_name(event.name)].append(event.time_range.elapsed_us())
    if on_gpu() and not microseconds:
        raise RuntimeError("The profiler saw no kernel. Is CUPTI installed, and allowed here?")
    return {name: Cost(len(x) / _CALLS, sum(x) / _CALLS / 1e3) for name, x in microseconds.items()}


def _total(kernels: Profile) -> float:
    return sum(cost.milliseconds for cost in kernels.values())


def _profiles_by_library(contenders: Mapping[str, Contender]) -> dict[str, Profile]:
    profiles = {name: profile(contender.call) for name, contender in contenders.items()}
    best = fastest_forms({name: _total(kernels) for name, kernels in profiles.items()})
    return {library: profiles[name] for library, name in best.items()}


def _breakdown(title: str, kernels: Profile) -> Report:
    rows = [
        {"Kernel": name, "Launches": launches, "ms": time, "Share": f"{time / _total(kernels):.0%}"}
        for name, (launches, time) in kernels.items()
    ]
    return Report(f"kernels: {title}", rows)


def _summary(name: str, profiles: Mapping[str, Profile], floor: float) -> dict[str, Any]:
    """`floor` is the milliseconds that the task's least traffic takes at the full bandwidth."""
    times = {x: _total(profiles[x]) for x in (OURS, PLAIN, TORCH) if profiles.get(x)}
    row: dict[str, Any] = {"Workload": name, **times}
    if ours := times.pop(OURS, None):
        row[RATIO] = min(times.values()) / ours if times else None
        row["Bandwidth"] = f"{floor / ours:.0%}"
    return row


def run(
    workloads: Sequence[Workload], many: Sequence[Workload], tasks: Sequence[Task], rate: float
) -> Iterator[Report]:
    """`many` are the workloads for a step on stacked tables. `rate` is the bandwidth, in GB/s."""
    rows = []
    for workload in (*workloads, *many):
        data = workload.data()
        for task in [Task.ROWWISE] if workload in many else tasks:
            progress(f"[kernels] {(name := f'{workload}: {task.value}')}")
            profiles = _profiles_by_library(
                {OURS: models.ours(data, models.STACKED)}
                if workload in many
                else bags.contenders_for(task, workload, data)
            )
            yield _breakdown(name, profiles[OURS])
            rows.append(
                _summary(name, profiles, bags.least_bytes(task, workload, data) / rate / 1e6)
            )
            progress(f"  {rows[-1]}")  # A run that is cut short keeps what it has measured.
    yield Report("kernels: milliseconds on the device", rows)
