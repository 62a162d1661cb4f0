"""The option JAX_EMBAG_CUDA: which compiler a build asks for, and what CMake does with it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cmake
import pytest

from ffi.cuda import build_host
from tests.support import ROOT, no_driver, output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver is Linux's")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
TOOLKIT = Path(sys.prefix) / "toolkit"

# A driver that sees one GPU of the compute capability in the variable GPU, or none for 0.
DRIVER = """
#include <cstdlib>
static int Capability() { return std::atoi(std::getenv("GPU")); }
extern "C" {
int cuInit(unsigned) { return Capability() ? 0 : 100; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == 75 ? Capability() / 10 : Capability() % 10, 0;
}
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the driver, an nvcc of two releases that compiles nothing, and the build folders."""
    folder = tmp_path_factory.mktemp("cmake")
    (folder / "driver.cc").write_text(DRIVER)
    build = "c++", "-shared", "-fPIC", "driver.cc", "-o", "libcuda.so.1"
    subprocess.run(build, cwd=folder, check=True)
    for release in ("11.5", "13.0"):
        (nvcc := folder / release / "bin" / "nvcc").parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'")
        nvcc.chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def without_nvcc(folder):
    """The variables of a host that has every program of this one but nvcc."""
    (programs := folder / "programs").mkdir()
    found = {x.name: x for path in reversed(os.get_exec_path()) for x in Path(path).glob("*")}
    for name in found.keys() - {"nvcc"}:
        (programs / name).symlink_to(found[name].absolute())
    return {"PATH": str(programs), "CUDA_HOME": str(folder), "CUDA_PATH": "", "CUDACXX": ""}


@pytest.fixture(scope="module")
def configure(folder):
    def run(option, *settings, driver=False, gpu=0, nvcc="nvcc", **variables):
        environment = {k: v for k, v in os.environ.items() if k != "CUDAARCHS"}
        environment |= {"CUDACXX": nvcc} | variables
        build = folder / "builds" / nvcc.replace("/", "_")
        result = subprocess.run(
            [
                *(f"{cmake.CMAKE_BIN_DIR}/cmake", "-S", ROOT, "-B", build, *settings),
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-DJAX_EMBAG_CUDA={option}",
            ],
            env=environment | ({"LD_LIBRARY_PATH": str(folder), "GPU": str(gpu)} if driver else {}),
            capture_output=True,
            text=True,
        )
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    return run


@pytest.mark.parametrize(
    ("option", "driver", "status", "message"),
    [
        ("ON", False, 1, "JAX_EMBAG_CUDA is ON, but nvcc was not found"),
        ("maybe", False, 1, "must be AUTO, ON or OFF"),
        ("AUTO", True, 0, "an NVIDIA driver but no nvcc"),
        ("OFF", True, 0, "Generating done"),
    ],
)
def test_without_nvcc(configure, option, driver, status, message):
    got, output = configure(option, driver=driver, nvcc="missing")
    assert (got, message in output) == (status, True), output


@no_driver
def test_auto_builds_nothing_without_a_driver(configure):
    status, output = configure("AUTO", nvcc="missing")
    assert (status, "no NVIDIA driver, so no CUDA kernels" in output) == (0, True), output


@needs_nvcc
def test_auto_builds_for_the_given_architectures_beside_a_driver(configure):
    status, output = configure("AUTO", "-DCMAKE_CUDA_ARCHITECTURES=86", driver=True)
    assert (status, "CUDA kernels for 86" in output) == (0, True), output


@needs_nvcc
@pytest.mark.parametrize(
    ("gpu", "architectures"),
    [(86, "86"), (0, "75-virtual;80-real;90-real"), (990, "75-virtual;80-real;90-real")],
)
def test_the_default_architectures_include_ptx(configure, gpu, architectures):
    status, output = configure("AUTO", "-UCMAKE_CUDA_ARCHITECTURES", driver=True, gpu=gpu)
    assert (status, f"CUDA kernels for {architectures} " in output) == (0, True), output


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [("AUTO", 0, "does not work on this host, so no CUDA kernels"), ("ON", 1, "CMake Error")],
)
def test_an_nvcc_that_does_not_work(configure, folder, option, status, message):
    got, output = configure(option, driver=True, nvcc=str(folder / "13.0/bin/nvcc"))
    assert (got, message in output) == (status, True), output


@pytest.mark.skipif(not TOOLKIT.exists(), reason="needs `make .venv/toolkit`")
def test_a_host_with_only_a_driver_uses_the_packaged_compiler(configure, without_nvcc):
    variables = without_nvcc | {"PYTHONPATH": str(TOOLKIT)}
    status, output = configure("AUTO", driver=True, gpu=90, nvcc="packaged", **variables)
    assert (status, f"CUDA kernels for 90 with {TOOLKIT.resolve()}" in output) == (0, True), output


ASK = """
import json, sys, tomllib
system = tomllib.load(open("pyproject.toml", "rb"))["build-system"]
sys.path[:0] = system["backend-path"]
backend, settings = __import__(system["build-backend"]), json.loads(sys.argv[1])
for kind in ("wheel", "editable", "sdist"):
    asked = getattr(backend, f"get_requires_for_build_{kind}")(settings)
    print(any(name.startswith("cuda-toolkit[nvcc,") for name in asked))
"""


@pytest.mark.parametrize(
    ("variables", "settings", "asks"),
    [
        ({"LD_LIBRARY_PATH": "{}"}, None, True),
        pytest.param({}, None, False, marks=no_driver),
        ({"JAX_EMBAG_CUDA": "on"}, None, True),
        ({"JAX_EMBAG_CUDA": "OFF", "LD_LIBRARY_PATH": "{}"}, None, False),
        ({"JAX_EMBAG_CUDA": "OFF"}, {"cmake.define.JAX_EMBAG_CUDA": "ON"}, True),
        ({"CMAKE_ARGS": "-DJAX_EMBAG_CUDA:STRING=OFF", "LD_LIBRARY_PATH": "{}"}, None, False),
        ({"JAX_EMBAG_CUDA": "ON", "CUDA_HOME": "{}/13.0"}, None, False),
        ({"JAX_EMBAG_CUDA": "ON", "CUDA_HOME": "{}/11.5"}, None, True),
        ({"JAX_EMBAG_CUDA": "ON", "CUDACXX": "mine"}, None, False),
        ({"JAX_EMBAG_CUDA": "ON"}, {"cmake.args": ["-DCMAKE_CUDA_COMPILER=mine"]}, False),
    ],
)
def test_a_build_asks_for_nvcc_if_it_needs_one(folder, without_nvcc, variables, settings, asks):
    variables = without_nvcc | {name: value.format(folder) for name, value in variables.items()}
    answers = output_of("-c", ASK, json.dumps(settings), **variables).split()
    assert answers == [str(asks), str(asks), "False"]


@pytest.mark.parametrize(
    ("glibc", "release"), [("2.9", "13.0"), ("2.41", "13.0"), ("2.42", "13.2")]
)
def test_the_compilers_release_suits_the_c_library(monkeypatch, glibc, release):
    monkeypatch.setattr(build_host.platform, "libc_ver", lambda: ("glibc", glibc))
    assert build_host.toolkit_requirement().endswith(f"=={release}.*")
