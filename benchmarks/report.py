"""Races contenders, and keeps the results as tables that print as Markdown and save as JSON."""

import dataclasses
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import machine
from benchmarks.contenders import (
    BARE,
    DEFAULT_PAGES,
    LIBRARIES,
    OURS,
    PLAIN,
    Contender,
    check_agreement,
)
from benchmarks.timing import Call, Effort, race

RATIO, OVER_BARE = "Peer / ours", "Ours / bare loop"


@dataclasses.dataclass(frozen=True)
class Result:
    milliseconds: float
    peak_megabytes: float | None
    compile_seconds: float | None


@dataclasses.dataclass(frozen=True)
class Report:
    title: str
    rows: list[dict[str, Any]]  # A row leaves out the columns that it has nothing for.

    def flagged(self, flaw: str | None) -> "Report":
        """With a flaw of plain JAX in the title, if a figure here rests on plain JAX."""
        if flaw and any(PLAIN in str(row) for row in self.rows):
            return Report(f"{self.title} (NOT A FAIR BASELINE: {flaw})", self.rows)
        return self

    def __str__(self) -> str:
        header = list(dict.fromkeys(column for row in self.rows for column in row))
        cells = [[_cell(row.get(column)) for column in header] for row in self.rows]
        lines = (f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *cells))
        return "\n".join(["", self.title, "", *lines])


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def fastest_forms(times: Mapping[str, float]) -> dict[str, str]:
    """For each library, the fastest of its contenders, which are named "library/form"."""
    return {name.partition("/")[0]: name for name in sorted(times, key=lambda x: -times[x])}


def measure(
    contenders: Mapping[str, Contender],
    effort: Effort,
    tolerance: float = 1e-4,
    order: float = math.inf,
    beside: Mapping[str, Call] | None = None,
) -> dict[str, Result]:
    """By library. Of the contenders named "library/form", the fastest counts.

    The calls `beside` them take part in the race, but do another job.
    """
    check_agreement(contenders, tolerance, order)
    times = race({**{name: x.call for name, x in contenders.items()}, **(beside or {})}, effort)
    results = {name: Result(times.pop(name), None, None) for name in beside or ()}
    for library, name in fastest_forms(times).items():
        # Pages that the allocator keeps between calls do not show in the resident size.
        peak, own = machine.peak_megabytes(contenders[name].call), contenders[name]
        peak = None if peak is None else max(peak, own.reserved_megabytes)
        results[library] = Result(times[name], peak, own.compile_seconds)
        if default := times.get(f"{library}/{DEFAULT_PAGES}"):
            results[f"{library}, {DEFAULT_PAGES}"] = Result(default, None, None)
    return results


def time_table(
    title: str, results: Mapping[str, Mapping[str, Result]], peers: Sequence[str]
) -> Report:
    """Each library's milliseconds, and the time of the fastest of `peers` over ours."""
    columns = [*LIBRARIES, *(f"{name}, {DEFAULT_PAGES}" for name in LIBRARIES), BARE]
    present = [name for name in columns if any(name in own for own in results.values())]
    rows: list[dict[str, Any]] = []
    for workload, own in results.items():
        times = {name: own[name].milliseconds if name in own else None for name in present}
        fastest = min((own[name].milliseconds for name in peers if name in own), default=None)
        ratio = None if fastest is None else fastest / own[OURS].milliseconds
        rows.append({"Workload": workload, **times, RATIO: ratio})
        if BARE in own:
            rows[-1][OVER_BARE] = own[OURS].milliseconds / own[BARE].milliseconds
    ratios = {name: [row[name] for row in rows if row.get(name)] for name in (RATIO, OVER_BARE)}
    if means := {name: statistics.geometric_mean(own) for name, own in ratios.items() if own}:
        rows.append({"Workload": "Geometric mean", RATIO: None, **means})
    return Report(title, rows)
