"""Installs the project by one route into clean environments, and checks it there."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.pages import PROJECT, README, README_OUTPUT, ROOT, code_of

INSTALLED = """
import sys
from pathlib import Path

home = Path(je.__file__).parent
assert home.is_relative_to(sys.prefix), home
assert (home / "py.typed").exists() and (home / "_cpu.pyi").exists()
assert "jax_embag_" in step.lower(table, state, words, labels).as_text(), "the step calls no kernel"
jax.export.deserialize(jax.export.export(jax.jit(abs))(1.0).serialize())  # as in docs/serving.md
print(f"Python {sys.version.split()[0]}, jax {jax.__version__}", file=sys.stderr)
"""

EXTRAS = PROJECT["optional-dependencies"]
# What an extra is for. Every extra also runs the README's example.
JOBS = {
    "flax": code_of("docs/layers.md"),
    "examples": code_of("docs/tutorial.md"),
    "search": (ROOT / "examples/search.py").read_text("utf-8"),
}


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, **options)


def create_environment(base_python, folder):
    """Returns the new environment's interpreter."""
    run(base_python, "-m", "venv", "--clear", folder / "env")
    return folder / "env/bin/python"


def package(route, python, folder):
    """Returns the URL that a user would hand to pip."""
    if route == "git":
        head = run("git", "rev-parse", "HEAD", cwd=ROOT, stdout=subprocess.PIPE).stdout.strip()
        # pip 23 refuses a git URL with no host. It keeps the wheel that it builds from a commit.
        return f"git+{ROOT.as_uri().replace('://', '://localhost', 1)}@{head}"
    build = sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT
    run(*build, stdout=subprocess.DEVNULL)
    (source,) = folder.glob("*.tar.gz")
    if route == "sdist":
        return source.as_uri()
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    return wheel.as_uri()


def install_and_check(python, requirement, folder):
    """Installs `requirement`, and runs the README's example in `folder`."""
    run(python, "-m", "pip", "install", "--quiet", requirement)
    run(python, "-m", "pip", "check")
    output = run(python, "-c", README + INSTALLED, cwd=folder, stdout=subprocess.PIPE).stdout
    assert output == README_OUTPUT, output
    print(f"{requirement}: the README's example runs on the kernels", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("route", choices=["sdist", "wheel", "git"], help="git takes HEAD")
    parser.add_argument(
        "--extras", nargs="*", choices=EXTRAS, default=EXTRAS, help="by default, all"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        url = package(given.route, sys.executable, folder)
        for extra in "", *given.extras:
            python = create_environment(sys.executable, folder)
            install_and_check(python, f"jax_embag[{extra}] @ {url}", folder)
            if extra in JOBS:
                run(python, "-c", JOBS[extra], cwd=folder)
