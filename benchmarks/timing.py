"""Times contenders against each other in interleaved rounds."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from benchmarks.workloads import BATCHES

# Takes the number of a batch, and returns once the result is ready.
Call = Callable[[int], Any]

# Long enough for the last contender's idle threads to stop spinning.
_PAUSE_SECONDS = 0.05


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


def race(calls: Mapping[str, Call], effort: Effort) -> dict[str, float]:
    """Milliseconds a call: the median over rounds of each round's median.

    A first, longer round is thrown away, because a few dozen calls do not warm PyTorch up.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    batches = {name: itertools.cycle(range(BATCHES)) for name in calls}
    for seconds in [2 * effort.seconds] + [effort.seconds] * effort.rounds:
        for name, call in calls.items():
            time.sleep(_PAUSE_SECONDS)
            medians[name].append(statistics.median(_run_for(call, batches[name], seconds)))
    return {name: 1e3 * statistics.median(times[1:]) for name, times in medians.items()}
