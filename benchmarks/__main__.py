"""The benchmark's command line."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import torch

from benchmarks import accuracy, bags, lookups, machine, memory, plot, workloads
from benchmarks.contenders import Task
from benchmarks.report import RATIO, Table
from benchmarks.timing import Effort

_SUITES = ("main", "neighbours", "scaling", "memory", "lookups", "skew", "multi", "multiply")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times jax_embag beside plain JAX, PyTorch and FBGEMM.",
    )
    tasks = [task.name.lower() for task in Task]
    parser.add_argument("--suite", choices=_SUITES, nargs="+", help="by default, all")
    parser.add_argument("--task", choices=tasks, nargs="+", default=tasks, help="by default, all")
    parser.add_argument("--match", default="", help="only bag workloads whose name holds this")
    parser.add_argument(
        "--quick", action="store_true", help="one short round, by default of five workloads"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="the folder for the JSON and the plot"
    )
    arguments = parser.parse_args()
    if not any(arguments.match in str(w) for w in workloads.MAIN + workloads.NEIGHBOURS):
        parser.error(f"no workload's name holds {arguments.match!r}")
    return arguments


def main() -> None:
    arguments = _arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_platforms", "cpu")
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    effort = Effort(rounds=1, seconds=0.1) if arguments.quick else Effort(rounds=5, seconds=0.15)
    facts = machine.describe() | machine.limits(effort)
    print(Table("machine", [{"Fact": k, "Value": v} for k, v in facts.items()]), flush=True)

    def of_bags(name: str, listed: Iterable[workloads.Workload]) -> Callable[..., Iterable[Table]]:
        chosen = [workload for workload in listed if arguments.match in str(workload)]
        tasks = [Task[task.upper()] for task in arguments.task if chosen]
        return lambda effort: bags.run(name, chosen, tasks, effort, facts["streaming reads, GB/s"])

    brief = arguments.quick and not (arguments.suite or arguments.match)
    suites = {
        "main": of_bags("main", workloads.MAIN[:5] if brief else workloads.MAIN),
        "neighbours": of_bags("neighbours", workloads.NEIGHBOURS),
        "scaling": bags.run_scaling,
        "memory": memory.run,
        "lookups": lookups.run_single,
        "skew": lookups.run_skewed,
        "multi": lookups.run_multi,
        "multiply": accuracy.run,
    }
    tables = []
    for name in arguments.suite or _SUITES[: 1 if brief else 2 if arguments.match else None]:
        for table in suites[name](effort):
            print(table, flush=True)
            tables.append(table)
        saved = {"machine": facts, "effort": dataclasses.asdict(effort)}
        saved["tables"] = {table.title: table.rows for table in tables}
        (arguments.out / "results.json").write_text(json.dumps(saved, indent=1))
    if ratios := [t for t in tables if t.title.startswith("main") and RATIO in t.rows[0]]:
        plot.draw(ratios, arguments.out / "speed.png")
    print(f"\nThe results are in {arguments.out}.")


if __name__ == "__main__":
    main()
