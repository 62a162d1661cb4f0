"""The CMake option JAX_EMBAG_CUDA."""

import ctypes.util
import os
import shutil
import subprocess
import sys

import cmake
import nanobind
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver is Linux's")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmake")
    (folder / "driver.cc").write_text('extern "C" int cuInit(unsigned) { return 100; }')
    subprocess.run(["c++", "-shared", "driver.cc", "-o", "libcuda.so.1"], cwd=folder, check=True)

    def run(option, *settings, driver=False, nvcc="nvcc"):
        environment = {k: v for k, v in os.environ.items() if k != "CUDAARCHS"} | {"CUDACXX": nvcc}
        result = subprocess.run(
            [
                *(f"{cmake.CMAKE_BIN_DIR}/cmake", "-S", ROOT, "-B", folder / nvcc, *settings),
                *(
                    f"-DPython_EXECUTABLE={sys.executable}",
                    f"-Dnanobind_DIR={nanobind.cmake_dir()}",
                ),
                f"-DJAX_EMBAG_CUDA={option}",
            ],
            env=environment | ({"LD_LIBRARY_PATH": str(folder)} if driver else {}),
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


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")
def test_auto_builds_nothing_without_a_driver(configure):
    status, output = configure("AUTO", nvcc="missing")
    assert (status, "no NVIDIA driver, so no CUDA kernels" in output) == (0, True), output


@needs_nvcc
def test_auto_builds_for_the_given_architectures_beside_a_driver(configure):
    status, output = configure("AUTO", "-DCMAKE_CUDA_ARCHITECTURES=86", driver=True)
    assert (status, "CUDA kernels for 86" in output) == (0, True), output
