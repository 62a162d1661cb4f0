"""What the host offers a build of the CUDA kernels. The build back end and CMake both ask here.

CMake runs `python build_host.py gpus` and `python build_host.py nvcc`.
"""

import ctypes
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR, from cuda.h.
_MAJOR, _MINOR = 75, 76
_OLDEST_NVCC = 12


def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def visible_gpus(driver: ctypes.CDLL) -> list[int]:
    """The visible GPUs' distinct compute capabilities, as in [80, 90]."""

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    def capability(ordinal: int) -> int:
        device = ask("cuDeviceGet", ordinal)
        major, minor = (ask("cuDeviceGetAttribute", part, device) for part in (_MAJOR, _MINOR))
        return 10 * major + minor

    count = ask("cuDeviceGetCount") if driver.cuInit(0) == 0 else 0
    return sorted({capability(ordinal) for ordinal in range(count)})


def system_nvcc() -> str | None:
    """The first nvcc that is new enough, on the PATH or in the toolkit's folder."""
    homes = [*filter(None, map(os.environ.get, ("CUDA_PATH", "CUDA_HOME")))] or ["/usr/local/cuda"]
    for folder in (*os.get_exec_path(), *(f"{home}/bin" for home in homes)):
        if nvcc := shutil.which("nvcc", path=folder):
            banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
            if (release := re.search(r"release (\d+)", banner)) and int(release[1]) >= _OLDEST_NVCC:
                return nvcc
    return None


def toolkit_requirement() -> str:
    """NVIDIA's compiler as a Python requirement.

    The compiler's packages do not pin each other, and a mix of releases fails, so this asks for the
    package that pins them all. Release 13.0 suits every driver that JAX's plugin for CUDA 13 does.
    But its headers clash with glibc 2.42 and later, which 13.2 is the first to allow for.
    """
    library, version = platform.libc_ver()
    clashes = library == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 42]
    return f"cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]=={'13.2' if clashes else '13.0'}.*"


def packaged_nvcc() -> str | None:
    """The nvcc that `toolkit_requirement` installs. JAX installs an nvcc too, but without CUB."""
    try:
        importlib.metadata.distribution("nvidia-cuda-cccl")
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((str(Path(file.locate()).resolve()) for file in files if file.name == "nvcc"), None)


if __name__ == "__main__":
    if sys.argv[1] == "nvcc":
        print(system_nvcc() or packaged_nvcc() or "")
    elif driver := load_driver():
        print(*visible_gpus(driver), sep=";")
    else:
        sys.exit("There is no NVIDIA driver.")
