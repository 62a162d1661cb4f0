"""The options with which CI's runs share the tests out, tried on a suite of six cases."""

import re

from tests.support import ROOT, run_python

CONFTEST = """
from tests import ledger

pytest_addoption = ledger.add_options

def pytest_configure(config):
    config.pluginmanager.register(ledger.Ledger(config))
"""

SUITE = """
import os, pytest

@pytest.mark.parametrize("case", ["first", "second"])
def test_anywhere(case): pass

@pytest.mark.parametrize("case", ["first", "second"])
def test_with_a_package(case):
    if not os.environ.get("INSTALLED"):
        pytest.skip("needs a package")

@pytest.mark.skip(reason="needs what is never installed")
def test_nowhere(): pass

@pytest.mark.skip(reason="this system cannot")
def test_on_another_host(): pass
"""


def test_a_later_run_takes_what_was_skipped_and_fails_what_never_ran(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_cases.py").write_text(SUITE)
    (tmp_path / "test_file.py").write_text("import pytest; pytest.importorskip('never_installed')")

    def outcomes(*options, **variables):
        command = "-m", "pytest", "-rA", "--continue-on-collection-errors", *options
        output = run_python(*command, cwd=tmp_path, PYTHONPATH=str(ROOT), **variables).stdout
        found = re.findall(r"^(PASSED|FAILED|ERROR) (?:\S+::)?test_(\S+)", output, re.MULTILINE)
        return {name: outcome == "PASSED" for outcome, name in found}

    first = outcomes("--record=passed.txt", "--numprocesses=1")
    assert first == {"anywhere[first]": True, "anywhere[second]": True}
    assert outcomes("--sample", "--remaining=passed.txt", "--no-skips", INSTALLED="1") == {
        "anywhere[first]": True,
        "with_a_package[first]": True,
        "with_a_package[second]": True,
        "nowhere": False,
        "file.py": False,
    }
