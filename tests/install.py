"""Installs the project by one route into a clean environment, and checks it there."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.demo import check_demo
from tests.pages import README, README_OUTPUT, ROOT

INSTALLED = """
import sys
from pathlib import Path

home = Path(je.__file__).parent
assert home.is_relative_to(sys.prefix), home
assert (home / "py.typed").exists() and (home / "_cpu.pyi").exists()
assert "jax_embag_" in step.lower(table, state, bags).as_text(), "the step calls no kernel"
jax.export.deserialize(jax.export.export(jax.jit(abs))(1.0).serialize())  # as in docs/serving.md
print(f"Python {sys.version.split()[0]}, jax {jax.__version__}", file=sys.stderr)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, **options)


def package(route, python, folder):
    """What a user would hand to pip."""
    if route == "git":
        return f"git+{ROOT.as_uri()}"
    build = sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT
    run(*build, stdout=subprocess.DEVNULL)
    (source,) = folder.glob("*.tar.gz")
    if route == "sdist":
        return source.as_uri()
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    return wheel.as_uri()


def check(route, base_python, extra, pytest_arguments, folder):
    run(base_python, "-m", "venv", folder / "env")
    python = folder / "env/bin/python"
    install = python, "-m", "pip", "install", "--quiet"
    url = package(route, python, folder)
    run(*install, f"jax_embag[{extra}] @ {url}" if extra else url)
    run(python, "-m", "pip", "check")
    output = run(python, "-c", README + INSTALLED, cwd=folder, stdout=subprocess.PIPE).stdout
    assert output == README_OUTPUT, output
    print(f"{route}: the README's example runs on the kernels", flush=True)
    if extra == "examples":
        check_demo(python, folder)
    if pytest_arguments is None:
        return
    run(*install, f"jax_embag[{','.join(filter(None, [extra, 'test']))}] @ {url}")
    # All but the package, which would hide the installed one.
    copy = shutil.copytree(
        ROOT, folder / "project", ignore=shutil.ignore_patterns(".*", "build", "jax_embag")
    )
    run(python, "-m", "pytest", *pytest_arguments, cwd=copy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("route", choices=["sdist", "wheel", "git"], help="git takes HEAD")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--extra", default="", help="with `examples`, it also runs the demo")
    parser.add_argument("--pytest", nargs=argparse.REMAINDER, help="then runs it, with the rest")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        check(given.route, given.python, given.extra, given.pytest, Path(temporary).resolve())
