"""Chooses the tests of one run, so that several runs together leave none out.

CI tests in several environments, and each lacks something: Flax, PyTorch or the CUDA kernels. A run
with `--record` lists the tests that passed. A later run with `--remaining` takes the others.
"""

import re
from pathlib import Path

import pytest

# The sample is for another release or mode of JAX. These test the kernels and their build.
NOT_SAMPLED = (
    "tests/cuda/",
    "tests/native/",
    "tests/ffi/test_huge_pages.py",
    "tests/ffi/test_self_check.py",
    "tests/ffi/test_threads.py",
    "tests/ops/test_large.py",
    "tests/ops/test_properties.py",
    "tests/primitives/test_bag_kernels.py",
    "tests/primitives/test_run_kernels.py",
)
# JAX is replacing these, and a case that uses one is seldom a test's first.
UPCOMING = "remat|custom_jvp|custom_vjp"
# `--no-skips` accepts a reason that starts with this, since no environment could run that test.
HOST_LIMIT = "this system"


def add_options(parser):
    parser.addoption("--sample", action="store_true", help="run one case of a test on each path")
    parser.addoption("--record", type=Path, help="add the tests that pass to this file")
    parser.addoption(
        "--remaining", type=Path, help="run the tests that this file lacks, beside any sample"
    )
    parser.addoption(
        "--no-skips", action="store_true", help="fail a skipped test that `--remaining` lacks"
    )


def sample_of(items):
    """Each test's first case on the kernels and on the pure-JAX path, and all `UPCOMING` cases."""
    sampled = [item for item in items if not item.nodeid.startswith(NOT_SAMPLED)]
    firsts = {}
    for item in sampled:
        test = item.nodeid.partition("[")[0]
        firsts.setdefault((test, bool(item.get_closest_marker("pure"))), item)
    return {*firsts.values(), *(item for item in sampled if re.search(UPCOMING, item.name))}


class Ledger:
    """The plugin behind the options of `add_options`."""

    def __init__(self, config):
        self.options = config.option
        remaining = self.options.remaining
        self.passed_earlier = set(remaining.read_text("utf-8").splitlines() if remaining else ())
        self.passed = []

    def pytest_collection_modifyitems(self, config, items):
        if not self.options.sample and not self.options.remaining:
            return
        chosen = sample_of(items) if self.options.sample else set()
        if self.options.remaining:
            chosen |= {item for item in items if item.nodeid not in self.passed_earlier}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]

    def fail_if_never_run(self, report):
        if self.options.no_skips and report.skipped and report.nodeid not in self.passed_earlier:
            reason = report.longrepr[-1].removeprefix("Skipped: ")
            if not reason.startswith(HOST_LIMIT):
                report.outcome = "failed"
                report.longrepr = f"It passed in no earlier run, and was skipped here: {reason}"
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return self.fail_if_never_run((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return self.fail_if_never_run((yield))

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.passed.append(report.nodeid)

    def pytest_sessionfinish(self, session):
        # Under xdist the main process gets every report, so the workers write nothing.
        if self.options.record and not hasattr(session.config, "workerinput"):
            with self.options.record.open("a", encoding="utf-8") as file:
                file.writelines(f"{test}\n" for test in self.passed)
