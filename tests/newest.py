"""Tests a wheel as a user installs it, with the newest releases that pip finds.

It runs every test that needs no Flax, and then the sample with JAX's upcoming flags. Flax can hold
JAX back, so Flax is installed last, for the demo and for the tests that were skipped without it.
Other arguments go to pytest.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.demo import check_demo
from tests.install import create_environment, install_and_check, package, run
from tests.pages import PROJECT, ROOT

# They switch to the implementations of remat, custom_vjp and custom_jvp that JAX is moving to.
UPCOMING_FLAGS = ("jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3")
START = time.monotonic()


def announce(stage):
    print(f"-- {stage} (after {time.monotonic() - START:.0f} s)", flush=True)


def check_that_jax_is_the_newest(python):
    """Fails if a package, a constraint or the release of Python has held JAX back."""
    (supported,) = (x for x in PROJECT["dependencies"] if x.startswith("jax>"))
    upgrade = python, "-m", "pip", "install", "--upgrade", "--no-deps", "--ignore-requires-python"
    report = run(
        *(*upgrade, "--dry-run", "--quiet", "--report", "-", supported),
        env=os.environ | {"PIP_CONSTRAINT": ""},
        stdout=subprocess.PIPE,
    )
    newer = [x["metadata"]["version"] for x in json.loads(report.stdout)["install"]]
    assert not newer, f"The environment did not get the newest JAX, which is {newer[0]}."


def with_upcoming_flags(python):
    """Returns the environment's variables. JAX would ignore one that it no longer knows."""
    variables = os.environ | {flag.upper(): "1" for flag in UPCOMING_FLAGS}
    code = f"import jax; assert all(getattr(jax.config, flag) for flag in {UPCOMING_FLAGS})"
    run(python, "-c", code, env=variables)
    return variables


def copy_of_the_project(folder):
    """Copies the checkout, with a link to the installed package in place of its source."""
    left_out = shutil.ignore_patterns(".*", "build", "jax_embag")
    copy = shutil.copytree(ROOT, folder / "project", ignore=left_out)
    (installed,) = folder.glob("env/lib/*/site-packages/jax_embag")
    (copy / "jax_embag").symlink_to(installed)
    return copy


def main(base_python, record, pytest_arguments, folder):
    """Returns whether all three runs of the tests pass. One that fails does not stop the next."""
    python = create_environment(base_python, folder)
    wheel = package("wheel", python, folder)
    install_and_check(python, wheel, folder)
    install_and_check(python, f"jax_embag[test] @ {wheel}", folder)
    check_that_jax_is_the_newest(python)

    project = copy_of_the_project(folder)

    def passes(*options, env=None):
        command = python, "-m", "pytest", *pytest_arguments, *options
        return subprocess.run(command, cwd=project, env=env).returncode == 0

    without_flax = "--doctest-ignore-import-errors"
    record.write_text("")
    announce("the newest JAX")
    verdicts = [passes(without_flax, f"--record={record}")]
    announce("the newest JAX, with its upcoming flags")
    verdicts.append(passes(without_flax, "--sample", env=with_upcoming_flags(python)))

    announce("the newest JAX that Flax allows")
    install_and_check(python, f"jax_embag[examples,test] @ {wheel}", folder)
    check_demo(python, folder)
    verdicts.append(passes(f"--remaining={record}", f"--record={record}"))
    announce(f"{sum(verdicts)} of {len(verdicts)} runs passed")
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", required=True, help="the interpreter to install for")
    parser.add_argument("--record", type=Path, required=True, help="lists the tests that passed")
    given, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        passed = main(given.python, given.record.resolve(), others, Path(temporary).resolve())
    sys.exit(0 if passed else 1)
