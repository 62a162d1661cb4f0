"""The command for GPU hosts reports each stage, whatever became of the others."""

import json
import re
import sys

import pytest

from tests.kernels import ON_GPU
from tests.support import output_of
from tools import check_gpu
from tools.check_gpu import Stage


def stage(*programs, weight=1):
    return Stage([[[sys.executable, "-S", "-c", code] for code in programs]], weight, "(?m)^ok$")


def test_a_failed_stage_does_not_hide_the_later_ones(tmp_path):
    summary = tmp_path / "summary.json"
    stages = {
        "one of two fails": stage("print('ok')", "exit(3)"),
        "no program": Stage([[["no-such-program"]]], 1, ""),
        "checks nothing": stage("pass"),
        "good": stage(f"print('ok', open({str(summary)!r}).read(), sep='\\n')"),
    }
    assert not check_gpu.run_stages(stages, tmp_path, 600, {})
    assert check_gpu.run_stages({"alone": stage("print('ok')")}, tmp_path, 600, {})
    verdicts = {k: v.get("verdict") for k, v in json.loads(summary.read_text()).items()}
    assert list(verdicts.values()) == [None, "failed", "failed", "failed", "passed", "passed"]
    assert (tmp_path / "good.log").read_text().count('"failed"') == 3  # It was written by then.


def test_a_stage_that_hangs_is_stopped(tmp_path):
    hanging = stage("import time; time.sleep(3600)")
    verdict, why = check_gpu.run_stage(hanging, tmp_path / "log", 0.2)
    assert verdict == "out of time"
    assert re.match("was still running: .*sleep", why[0])


@pytest.mark.parametrize(
    ("program", "reasons"),
    [
        ("raise SystemExit(3)", "^exited with 3: .*SystemExit"),
        ("import os; os.kill(os.getpid(), 9)", r"^was killed \(Killed"),
        ("import os; os.abort()", r"\(Abort.*\nFatal Python error"),
        (
            "print('MIS' + 'MATCH in pool', *range(99), sep='\\n'); raise SystemExit(1)",
            "\nMISMATCH in pool",
        ),
        ("print('last' + ' words')", "^it checked nothing.*\nlast words"),
    ],
)
def test_a_failed_stage_says_why(tmp_path, capsys, program, reasons):
    assert not check_gpu.run_stages({"bad": stage(program)}, tmp_path, 600, {})
    why = "\n".join(json.loads((tmp_path / "summary.json").read_text())["bad"]["why"])
    assert re.search(reasons, why, re.DOTALL)
    assert why in capsys.readouterr().out


@pytest.mark.skipif(ON_GPU, reason="this system has a GPU")
@pytest.mark.parametrize("name", ["tests", "benchmark"])
def test_a_stage_does_not_fall_back_to_the_cpu(tmp_path, name):
    on_gpu = check_gpu.plan(tmp_path, [], rehearse=False)[name]
    verdict, why = check_gpu.run_stage(on_gpu, tmp_path / "log", 600)
    assert verdict == "failed"
    assert re.match("exited with 1: .*jax.devices.*\nRuntimeError: .*cuda", "\n".join(why))


# It fails as the tool does when it finds a race, and also if another instance is running.
SANITIZER = """#!/bin/sh
mkdir "$0.running" || exit 9
echo "checks ok"
sleep 0.1
rmdir "$0.running"
case "$*" in *racecheck*) echo "========= Error: Race reported"; exit 1; esac
echo "========= ERROR SUMMARY: 0 errors"
"""


def test_the_sanitizers_tools_run_in_turn_and_a_failure_names_its_tool(tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    sanitizer = check_gpu.plan(tmp_path, [], rehearse=False)["sanitizer"]
    verdict, (command, complaint, *_) = check_gpu.run_stage(sanitizer, tmp_path / "log", 600)
    assert (verdict, complaint) == ("failed", "========= Error: Race reported")
    assert re.match("exited with 1: .*--tool racecheck", command)
    passed = re.findall(r"# exited with 0: .*--tool (\w+)", (tmp_path / "log").read_text())
    assert passed == ["memcheck", "synccheck"]


@pytest.mark.parametrize(
    ("name", "flag", "printed"),
    [("tests", "--collect-only", "tests collected"), ("benchmark", "--help", "usage:")],
)
def test_a_stage_starts_without_the_packages_that_a_gpu_host_may_lack(
    name, flag, printed, tmp_path
):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    lacking = ["equinox", "fbgemm_gpu", "pandas", "polars", "pyarrow", "torchrec", "wordllama"]
    (command,) = check_gpu.plan(tmp_path, [], rehearse=True)[name].steps[-1]
    _, _, module, *arguments = command
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({lacking})); "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    assert printed in output_of("-c", program, *arguments, flag)
