"""The benchmark's command line."""

import argparse
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from benchmarks import (
    accuracy,
    bags,
    dots,
    frames,
    host,
    in_keras,
    kernels,
    lookups,
    loops,
    machine,
    memory,
    models,
    packing,
    plot,
    quantized,
    vocabulary,
    workloads,
)
from benchmarks.contenders import Task
from benchmarks.report import RATIO, Report
from benchmarks.timing import Effort

_SUITES = (
    *("main", "widths", "shapes", "models", "scaling", "loops", "memory"),
    *("lookups", "skew", "multi", "multiply"),
    *("packing", "frames", "vocabulary", "dots", "quantized", "quantizing", "host", "keras"),
)
_GPU_SUITES = ("large", "large-models", "kernels")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times jax_embag beside plain JAX, PyTorch and FBGEMM.",
    )
    tasks = [task.name.lower() for task in Task]
    parser.add_argument(
        "--suite",
        choices=(*_SUITES, *_GPU_SUITES),
        nargs="+",
        help=f"by default all, but {', '.join(_GPU_SUITES)} only on a GPU",
    )
    parser.add_argument("--task", choices=tasks, nargs="+", default=tasks, help="by default, all")
    parser.add_argument("--match", default="", help="only bag workloads whose name holds this")
    parser.add_argument(
        "--quick", action="store_true", help="one short round, by default of five workloads"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="the folder for the JSON and the plot"
    )
    arguments = parser.parse_args()
    if not any(
        arguments.match in str(w) for w in workloads.MAIN + workloads.WIDTHS + workloads.LARGE
    ):
        parser.error(f"no workload's name holds {arguments.match!r}")
    return arguments


def main() -> None:
    arguments = _arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    machine.choose_device()
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    effort = Effort(rounds=1, seconds=0.1) if arguments.quick else Effort(rounds=5, seconds=0.15)
    facts = machine.describe() | machine.limits(effort)
    print(Report("machine", [{"Fact": k, "Value": v} for k, v in facts.items()]), flush=True)

    rate = facts["copies, GB/s read and written" if machine.on_gpu() else "streaming reads, GB/s"]

    tasks = [Task[task.upper()] for task in arguments.task]

    def matching(listed: Iterable[workloads.Workload]) -> list[workloads.Workload]:
        return [workload for workload in listed if arguments.match in str(workload)]

    def of_bags(name: str, listed: Iterable[workloads.Workload]) -> Callable[..., Iterable[Report]]:
        chosen = matching(listed)
        return lambda effort: bags.run(name, chosen, tasks if chosen else [], effort, rate)

    brief = arguments.quick and not (arguments.suite or arguments.match)
    suites: dict[str, Callable[[Effort], Iterable[Report]]] = {
        "main": of_bags("main", workloads.MAIN[:5] if brief else workloads.MAIN),
        "widths": of_bags("widths", workloads.WIDTHS),
        "shapes": lambda effort: bags.run("shapes", workloads.SHAPES, [Task.FORWARD], effort, rate),
        "large": of_bags("large", workloads.LARGE),
        "large-models": functools.partial(models.run, "large-models", workloads.LARGE_MODELS),
        "kernels": lambda _: kernels.run(
            matching(workloads.LARGE), matching(workloads.LARGE_MODELS), tasks, rate
        ),
        "models": functools.partial(models.run, "models", workloads.MODELS),
        "scaling": bags.run_scaling,
        "loops": loops.run,
        "memory": memory.run,
        "lookups": lookups.run_single,
        "skew": lookups.run_skewed,
        "multi": lookups.run_multi,
        "multiply": accuracy.run,
        "packing": packing.run,
        "frames": frames.run,
        "vocabulary": vocabulary.run,
        "host": host.run,
        "keras": in_keras.run,
        "dots": dots.run,
        "quantized": quantized.run_lookups,
        "quantizing": quantized.run_quantizing,
    }
    tables = []
    usual = _SUITES[: 1 if brief else 2 if arguments.match else None]
    names = arguments.suite or ((*_GPU_SUITES, *usual) if machine.on_gpu() and not brief else usual)
    # Once it has run, the profiler can slow launches down, so its suite comes last.
    for name in sorted(names, key=lambda name: name == "kernels"):
        for table in suites[name](effort):
            tables.append(table.flagged(machine.baseline_flaw()))
            print(tables[-1], flush=True)
        saved = {"machine": facts, "effort": dataclasses.asdict(effort)}
        saved["tables"] = {table.title: table.rows for table in tables}
        (arguments.out / "results.json").write_text(json.dumps(saved, indent=1))
    if ratios := [t for t in tables if t.title.startswith("main") and RATIO in t.rows[0]]:
        plot.draw(ratios, arguments.out / "speed.png")
    print(f"\nThe results are in {arguments.out}.")


if __name__ == "__main__":
    main()
