"""Runs the examples on real data, and checks their results."""

import re
import subprocess
import sys

from tests.pages import ROOT

CHOSEN_PENALTIES = ("10", "25")  # what the demo's search finds
RIDGE_RMSE = 0.873  # docs/performance.md explains this baseline


def check_demo(python, folder):
    command = python, ROOT / "examples/movielens.py", "--penalties", *CHOSEN_PENALTIES
    output = subprocess.check_output(command, cwd=folder, text=True)
    print(output, flush=True)
    assert re.search(r"Kernels: (generic|avx2|avx512|neon)", output)
    assert float(re.search(r"^held-out RMSE: (\S+)", output, re.M)[1]) < RIDGE_RMSE


def check_online_example():
    command = sys.executable, ROOT / "examples/online.py", "--rows", "4000"
    output = subprocess.check_output(command, text=True)
    print(output, flush=True)
    quality = {name: float(x) for name, x in re.findall(r"^  (\w+).*: (\S+)$", output, re.M)}
    assert quality["vocabulary"] > quality["popularity"] > quality["hashing"] > 0.4


def check_search_example():
    output = subprocess.check_output([sys.executable, ROOT / "examples/search.py"], text=True)
    print(output, flush=True)
    assert float(re.search(r"WordLlama's own: (\S+)", output)[1]) < 1e-5
    floats, *kept = map(float, re.findall(r"([\d.]+)% \|", output))
    assert floats == 100
    assert all(got > least for got, least in zip(kept, (99, 94, 80), strict=True))


def check_language_model():
    script = ROOT / "examples/language_model.py"
    command = sys.executable, "-Werror", script, "--rows", "50000", "--steps", "200"
    output = subprocess.check_output(command, text=True)
    print(output, flush=True)
    dense, sparse = map(float, re.findall(r"([\d.]+) bits a byte", output))
    assert sparse <= dense < 2.1


if __name__ == "__main__":
    check_demo(sys.executable, ROOT)
    check_online_example()
    check_search_example()
    check_language_model()
