"""Times contenders against each other in interleaved rounds."""

import contextlib
import dataclasses
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.workloads import BATCHES

# Takes the number of a batch, and returns once the result is ready.
Call = Callable[[int], Any]

# Long enough for the last contender's idle threads to stop spinning.
_PAUSE_SECONDS = 0.05
# A contender is still warming up while memory moves to huge pages this fast.
_MOVING_KILOBYTES_A_SECOND = 40_000
_LONGEST_WARM_UP_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # the least that a contender runs in a round


def _run_for(call: Call, batches: Iterator[int], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or not times:
        batch = next(batches)
        start = time.perf_counter()
        call(batch)  # Freeing the result is part of the cost.
        times.append(time.perf_counter() - start)
    return times


def find_in_file(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None


def _huge_page_kilobytes() -> int:
    return int(find_in_file("/proc/meminfo", r"AnonHugePages:\s*(\d+)") or 0)


def _warm_up(call: Call, batches: Iterator[int], seconds: float) -> None:
    """A few dozen calls do not warm PyTorch up, and ours go on to move their tables."""
    deadline = time.perf_counter() + _LONGEST_WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        before = _huge_page_kilobytes()
        _run_for(call, batches, seconds)
        if _huge_page_kilobytes() - before < _MOVING_KILOBYTES_A_SECOND * seconds:
            return


def race(calls: Mapping[str, Call], effort: Effort) -> dict[str, float]:
    """Milliseconds a call once warm: the median over rounds of each round's median."""
    medians: dict[str, list[float]] = {name: [] for name in calls}
    batches = {name: itertools.cycle(range(BATCHES)) for name in calls}
    for name, call in calls.items():
        _warm_up(call, batches[name], 2 * effort.seconds)
    for _ in range(effort.rounds):
        for name, call in calls.items():
            time.sleep(_PAUSE_SECONDS)
            medians[name].append(statistics.median(_run_for(call, batches[name], effort.seconds)))
    return {name: 1e3 * statistics.median(times) for name, times in medians.items()}
