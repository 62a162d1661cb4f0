"""Draws the ratios of the main workloads."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import RATIO, Report


def draw(tables: Sequence[Report], path: Path) -> None:
    """A panel for each table, with a bar from 1 to each workload's ratio."""
    figure = Figure(figsize=(3.4 + 2.1 * len(tables), 4.6), layout="constrained")
    panels = figure.subplots(1, len(tables), sharex=True, sharey=True, squeeze=False)[0]
    for panel, table in zip(panels, tables, strict=True):
        for place, row in enumerate(table.rows):
            if (ratio := row[RATIO]) is None:
                panel.text(1.1, place, "no peer", va="center", fontsize=8, color="gray")
                continue
            panel.barh(place, ratio - 1, left=1, color="#2a7ab0" if ratio >= 1 else "#c8553d")
            label = f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"
            panel.text(max(ratio, 1) * 1.1, place, label, va="center", fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(table.title.partition(": ")[2], fontsize=10)
        panel.set(xscale="log", xlim=(0.25, 100))
        panel.set_xticks([1, 3, 10, 30], ["1", "3", "10", "30"])
        panel.spines[["top", "right"]].set_visible(False)
    names = [row["Workload"] for row in max(tables, key=lambda table: len(table.rows)).rows]
    panels[0].set_yticks(range(len(names)), names, fontsize=9)
    panels[0].invert_yaxis()
    figure.supxlabel("The peer's time over ours; above 1, jax_embag is faster", fontsize=10)
    figure.savefig(path, dpi=100)
