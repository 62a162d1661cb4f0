"""Builds the CUDA kernels with what is installed, and checks and times them on this host's GPU.

It needs no network. Each stage writes its log, and its verdict in summary.json, as it goes. A stage
that fails or runs out of time says why, and does not stop the later ones.
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "check-gpu"
SITE = BUILD / "site"  # holds the extension modules, and any wheels that were carried along

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "torch", "nanobind", "pytest", "pytest-xdist")
_TYPES = ("float32", "bfloat16", "float16", "float64")
_GRACE_SECONDS = 10  # for an interrupted stage to print what it has found
# How the self-check, pytest, Python, the compilers and the sanitizer report a fault.
_COMPLAINT = re.compile(
    r"MISMATCH|ERROR(?! SUMMARY: 0 )|FAILED|(?:[Ee]rror|Exception)(?::| #)|CMake Error"
    r"|Fatal Python|ld: |^=+ +(?:Invalid|Barrier|Race|Warning|at )"
)
_COMPLAINTS_SHOWN, _LAST_LINES_SHOWN = 10, 5

Command = Sequence[str | Path]


@dataclasses.dataclass(frozen=True)
class Stage:
    """Commands that check one thing.

    Attributes:
        steps: they run in order. The commands of one step run at the same time.
        weight: its share of the time that is left, beside the later stages. None takes it all.
        proof: a pattern that the log must hold, since a command that checks nothing also succeeds.
        environment: variables to set.
        chained: whether a step needs those before it, so that a failure ends the stage.
    """

    steps: Sequence[Sequence[Command]]
    weight: int | None
    proof: str
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    chained: bool = False


def _build_steps(wheels: Sequence[Path]) -> list[list[Command]]:
    """CMake is called directly, so the version of scikit-build-core does not matter."""
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--upgrade"]
    configure: Command = [
        *("cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
        *(f"-DPython_EXECUTABLE={sys.executable}", "-DJAX_EMBAG_CUDA=ON"),
        "-Unanobind_DIR",  # A wheel may have brought another release since the last build.
        "-DEMBAG_ISAS=",  # The CPU's vector kernels would take longer to build than CUDA's.
    ]
    commands: list[Command] = [[*install, "--target", SITE, *wheels]] if wheels else []
    commands += [
        configure,
        ["cmake", "--build", BUILD],
        ["cmake", "--install", BUILD, "--prefix", SITE],
    ]
    return [[command] for command in commands]


def _sanitizer_steps(self_check: Command) -> list[list[Command]]:
    """One tool at a time, so that each has the GPU, and a stretch of the log, to itself."""
    sanitizer = [
        *("compute-sanitizer", "--error-exitcode", "1", "--print-limit", "20"),
        *("--report-api-errors", "no"),  # XLA tries calls that it expects to fail.
        *("--target-processes", "application-only"),  # Its children are only compilers.
        *("--launch-timeout", "120"),  # Python may take more than the default 10 s to reach CUDA.
        *("--kernel-name", "kns=embag"),
    ]
    # Each buffer gets an allocation of its own, or an overrun would stay inside XLA's pool.
    unpooled = "env", "XLA_PYTHON_CLIENT_ALLOCATOR=platform"
    # CUB's kernels work in our scratch, but their races and barriers are not ours to check.
    memcheck = *unpooled, *sanitizer, "--kernel-name", "kns=cub", "--tool", "memcheck"
    brief = *self_check, "bfloat16", "--width", "88"
    return [
        [[*memcheck, *self_check, "bfloat16", "float32"]],  # float32 has the quantized tables.
        [[*sanitizer, "--tool", "racecheck", *brief]],
        [[*sanitizer, "--tool", "synccheck", *brief]],
    ]


def plan(out: Path, wheels: Sequence[Path], rehearse: bool) -> dict[str, Stage]:
    """The stages, the most telling first."""
    python = [sys.executable, "-m"]
    self_check = [*python, "jax_embag", "--type"]
    self_checks: list[Command] = [
        [*prefix, *self_check, name]
        for prefix in ([], ["env", "JAX_EMBAG_BACKEND=jax"])
        for name in _TYPES
    ]
    gpu_alone = {"JAX_PLATFORMS": "cpu" if rehearse else "cuda"}
    gpu_first = {"JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu"}
    # Beside the CPU, JAX passes over a missing GPU in silence.
    find_gpu = [sys.executable, "-c", f"import jax; jax.devices({gpu_alone['JAX_PLATFORMS']!r})"]
    # The sanitizer then sees each launch, and no graph is captured while buffers come and go.
    without_graphs = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer="}
    tests: Command = [
        *(*python, "pytest", "tests", "-m", "kernels and not pure", "--verbose", "--tb", "short"),
        *("--numprocesses", "auto", "--maxprocesses", "12", "--continue-on-collection-errors"),
        # These test no kernel, and need packages that the host may lack.
        *("--ignore", "tests/formats/test_columns.py", "--ignore", "tests/raw/test_raw_ids.py"),
        *("--ignore", "tests/formats/test_frames.py", "--ignore", "tests/sparse/test_maps.py"),
        *("--ignore", "tests/cuda/test_option.py", "--ignore", "tests/formats/test_truncation.py"),
    ]
    benchmark: Command = [
        *(*python, "benchmarks", "--quick", "--suite", "large", "large-models", "host"),
        "kernels",
        *("--task", "forward", "dense", "rowwise", "--out", str(out)),
        *(("--match", "bfloat16") if rehearse else ()),  # A CPU takes minutes for each workload.
    ]
    stages = {
        "build": Stage(_build_steps(wheels), None, r"jax_embag/_cuda\.", chained=True),
        "self-check": Stage([self_checks], 2, "checks ok", gpu_alone),
        "tests": Stage([[find_gpu], [tests]], 4, r"\d+ passed", gpu_first, chained=True),
        "sanitizer": Stage(
            _sanitizer_steps(self_check), 3, "checks ok", gpu_alone | without_graphs
        ),
        "benchmark": Stage(
            [[find_gpu], [benchmark]], 4, "kernels: milliseconds", gpu_first, chained=True
        ),
    }
    if rehearse:
        del stages["sanitizer"]  # It starts no program without a driver.
    return stages


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Interrupts the processes and their children, and kills those that stay."""
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal_number)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())


def _ending(status: int | None) -> str:
    if status is None:
        return "was still running"
    return f"exited with {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"


def _run_together(
    commands: Sequence[Command], environment: dict[str, str], log: TextIO, deadline: float
) -> dict[str, int | None]:
    """Gives each command's exit status, or None if it was still running at the deadline."""
    processes = {}
    try:
        for command in commands:
            print("$", text := shlex.join(map(str, command)), file=log, flush=True)
            processes[text] = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
            )
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes.values():
                process.wait(deadline - time.monotonic())
        statuses = {text: process.poll() for text, process in processes.items()}
    finally:
        _stop([*processes.values()])
    for text, status in statuses.items():
        print(f"# {_ending(status)}: {text}", file=log, flush=True)
    return statuses


def run_stage(stage: Stage, log_path: Path, seconds: float) -> tuple[str, list[str]]:
    """Gives "passed", "failed" or "out of time", and the reasons for the last two."""
    deadline = time.monotonic() + seconds
    environment = os.environ | stage.environment
    environment |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",  # A crash then says where it happened.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share the GPU.
    }
    statuses: dict[str, int | None] = {}
    reasons = []
    log_path.unlink(missing_ok=True)
    with log_path.open("a") as log:
        try:
            for step in stage.steps:
                statuses |= _run_together(step, environment, log, deadline)
                if None in statuses.values() or (stage.chained and any(statuses.values())):
                    break
        except OSError as error:  # A program is missing.
            reasons.append(str(error))
    text = log_path.read_text(errors="replace")
    reasons += [f"{_ending(status)}: {name}" for name, status in statuses.items() if status != 0]
    if not reasons and re.search(stage.proof, text):
        return "passed", []
    lines = [x for x in text.splitlines() if not x.startswith(("$ ", "# ")) and "PASSED" not in x]
    complaints = [*dict.fromkeys(filter(_COMPLAINT.search, lines))][:_COMPLAINTS_SHOWN]
    reasons = reasons or [f"it checked nothing: its log lacks {stage.proof!r}"]
    verdict = "out of time" if None in statuses.values() else "failed"
    return verdict, [*dict.fromkeys(reasons + complaints + lines[-_LAST_LINES_SHOWN:])]


def run_stages(stages: dict[str, Stage], out: Path, seconds: float, host: dict[str, str]) -> bool:
    """Adds to the folder's summary, so that stages can be run in separate commands."""
    deadline, path = time.monotonic() + seconds - _GRACE_SECONDS, out / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() else {}
    summary["host"] = host

    def record(name: str, verdict: str, **details: object) -> None:
        summary[name] = {"verdict": verdict, **details}
        path.write_text(json.dumps(summary, indent=1) + "\n")

    for name in stages:
        record(name, "not started")
    for number, (name, stage) in enumerate(stages.items()):
        start, log = time.monotonic(), out / f"{name}.log"
        weights = sum(later.weight or 0 for later in list(stages.values())[number:])
        share = 1 if stage.weight is None else stage.weight / weights
        record(name, "started")
        verdict, why = run_stage(stage, log, share * (deadline - start))
        record(name, verdict, seconds=round(time.monotonic() - start), why=why)
        print(f"== {name}: {verdict} after {summary[name]['seconds']} s", flush=True)
        print(*why or log.read_text(errors="replace").splitlines()[-12:], sep="\n", flush=True)
    return all(summary[name]["verdict"] == "passed" for name in stages)


def describe_host() -> dict[str, str]:
    installed = {x.name.lower(): x.version for x in importlib.metadata.distributions()}
    query = "nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv,noheader"
    no_checkout, commit = subprocess.getstatusoutput(
        shlex.join(["git", "-C", str(ROOT), "describe", "--always", "--dirty"])
    )
    return {
        "gpu": subprocess.getoutput(query),
        "commit": "unknown" if no_checkout else commit,
        "nvcc": subprocess.getoutput("nvcc --version").splitlines()[-1],
        "python": sys.version.split()[0],
        **{name: installed.get(name, "missing") for name in _PACKAGES},
    }


def main() -> int:
    names = list(plan(BUILD, [], False))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", choices=names, nargs="+", default=names, help="by default, all")
    parser.add_argument("--out", type=Path, default=BUILD / "results", help="the results' folder")
    parser.add_argument("--seconds", type=float, default=580, help="for all the stages together")
    parser.add_argument(
        "--wheels", type=Path, nargs="+", default=[], help="packages that the host lacks"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="build for CUDA, but run the rest on the CPU"
    )
    given = parser.parse_args()
    out = given.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    stages = plan(out, [wheel.resolve() for wheel in given.wheels], given.rehearse)
    host = describe_host() | {"ran on": "the CPU, as a rehearsal" if given.rehearse else "the GPU"}
    print(json.dumps(host, indent=1), flush=True)
    chosen = {name: stage for name, stage in stages.items() if name in given.stage}
    if not chosen:
        parser.error("the sanitizer cannot be rehearsed")
    passed = run_stages(chosen, out, given.seconds, host)
    print(f"The results are in {out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
