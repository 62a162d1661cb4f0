"""Times contenders against each other in interleaved rounds."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

# Takes the number of a batch, and returns once the result is ready.
Call = Callable[[int], Any]

# Long enough for the last contender's idle threads to stop spinning.
_PAUSE_SECONDS = 0.1


def _run_for(call: Call, batches: int, seconds: float) -> list[float]:
    """Each call's time, over whole passes through the batches."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        for batch in range(batches):
            start = time.perf_counter()
            call(batch)  # Freeing the result is part of the cost.
            times.append(time.perf_counter() - start)
    return times


def race(calls: Mapping[str, Call], batches: int, rounds: int, seconds: float) -> dict[str, float]:
    """Milliseconds a call: the median over rounds of each round's median.

    A first round is thrown away, because a few dozen calls do not warm PyTorch up.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            time.sleep(_PAUSE_SECONDS)
            medians[name].append(statistics.median(_run_for(call, batches, seconds)))
    return {name: 1e3 * statistics.median(times[1:]) for name, times in medians.items()}
