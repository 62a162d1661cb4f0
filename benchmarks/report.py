"""Runs a race for each workload, and prints the results as Markdown tables."""

import dataclasses
import statistics
import sys
from collections.abc import Mapping, Sequence

from benchmarks.contenders import Contender, check_agreement
from benchmarks.timing import race
from benchmarks.workloads import BATCHES

OURS, PLAIN, TORCH = "jax_embag", "plain JAX", "torch"


@dataclasses.dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # the least that a contender runs in a round


def measure(
    title: str, contenders: Mapping[str, Contender], tasks: Sequence[str], effort: Effort
) -> dict[str, dict[str, float]]:
    """Milliseconds by task and library. Contenders named "library/form" count at their best."""
    print(f"timing {title}", file=sys.stderr, flush=True)
    check_agreement(contenders)
    results: dict[str, dict[str, float]] = {}
    for task in tasks:
        calls = {name: getattr(contender, task) for name, contender in contenders.items()}
        best = results[task] = {}
        for name, time in race(calls, BATCHES, effort.rounds, effort.seconds).items():
            library = name.partition("/")[0]
            best[library] = min(time, best.get(library, time))
    return results


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def print_times(title: str, times: Mapping[str, Mapping[str, float]]) -> None:
    rows, ratios = [], []
    for workload, ms in times.items():
        ratios.append(
            [peer / ms[OURS] for peer in (ms[PLAIN], ms[TORCH], min(ms[PLAIN], ms[TORCH]))]
        )
        cells = [f"{ms[name]:.3g}" for name in (OURS, PLAIN, TORCH)]
        rows.append([workload, *cells, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print_table(
        f"{title}: milliseconds, then each peer's time over ours",
        ["Workload", OURS, PLAIN, TORCH, f"vs {PLAIN}", f"vs {TORCH}", "vs the faster"],
        [*rows, ["Geometric mean", "", "", "", *means]],
    )
