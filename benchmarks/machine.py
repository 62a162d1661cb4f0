"""Facts about the machine: its name, its limits, and a call's peak memory."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_embag as je
from benchmarks.timing import Call, Effort, find_in_file, race

_LIBC = ctypes.CDLL(None)
_PR_SET_THP_DISABLE = 41  # from linux/prctl.h


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def has_fbgemm() -> bool:
    """Only its CPU build is used. Without it, its column and its ratios are left out."""
    return not on_gpu() and importlib.util.find_spec("fbgemm_gpu") is not None


def baseline_flaw() -> str | None:
    """Why a comparison with plain JAX would flatter us here.

    On a GPU these releases add floats in a compare-and-swap loop, and not with the atomic add. With
    repeated ids, that makes a table's gradient hundreds of times slower.
    """
    version = importlib.metadata.version("jaxlib")
    if on_gpu() and (0, 10, 2) <= tuple(map(int, re.findall(r"\d+", version)[:3])) <= (0, 11, 0):
        return f"jaxlib {version} has a slow scatter-add on GPUs, so use 0.11.1 or later"
    return None


def choose_device() -> None:
    """PyTorch follows JAX. On a GPU, both must be at their best there."""
    if not on_gpu():
        return
    if je.backend_info().platforms["cuda"] != "native" or not torch.cuda.is_available():
        raise SystemExit(
            "JAX uses a GPU, but jax_embag or PyTorch has no CUDA kernels. Run `make bench-gpu`, "
            "or set JAX_PLATFORMS=cpu."
        )
    torch.set_default_device("cuda")


def awaited(call: Call) -> Call:
    """A PyTorch call that returns only once the device has done its work."""

    def wait(batch: int) -> Any:
        result = call(batch)
        torch.cuda.synchronize()
        return result

    return wait if on_gpu() else call


def _huge_page_setting() -> str | None:
    return find_in_file("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]")


def huge_pages_need_advice() -> bool:
    """Whether PyTorch, which by default gives no such advice, would have only small pages."""
    return not on_gpu() and _huge_page_setting() == "madvise"


@contextlib.contextmanager
def without_huge_pages() -> Iterator[None]:
    """Memory that is first touched inside gets small pages, whatever has been advised."""
    _prctl(_PR_SET_THP_DISABLE, 1)
    try:
        yield
    finally:
        _prctl(_PR_SET_THP_DISABLE, 0)


def _prctl(option: int, value: int) -> None:
    if _LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(f"prctl refused option {option}")


def describe() -> dict[str, Any]:
    packages = ["jax", "jaxlib", "torch", *(["fbgemm-gpu-cpu"] if has_fbgemm() else [])]
    return {
        "device": jax.devices()[0].device_kind,
        "processor": find_in_file("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "cores": os.cpu_count(),
        "torch threads": torch.get_num_threads(),
        "instruction set": je.backend_info().isa,
        "huge pages": _huge_page_setting(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }


def limits(effort: Effort) -> dict[str, float]:
    """How fast 1 GB is read in order or copied, and how long `jit` takes to do nothing."""
    values = torch.as_tensor(np.ones(2**28, np.float32))  # NumPy asks for huge pages.
    first, second = values.chunk(2)
    one, tiny = jnp.ones(1), jax.jit(jnp.negative)
    times = race(
        {
            "sum": awaited(lambda _: values.sum()),
            "dot": awaited(lambda _: torch.dot(first, second)),
            "copy": awaited(lambda _: first.copy_(second)),
            "jit": lambda _: tiny(one).block_until_ready(),
        },
        effort,
    )
    return {
        "streaming reads, GB/s": values.nbytes / min(times["sum"], times["dot"]) / 1e6,
        "copies, GB/s read and written": values.nbytes / times["copy"] / 1e6,
        "an empty jit call, ms": times["jit"],
    }


def peak_megabytes(call: Call) -> float | None:
    """How far one call raises the process's resident memory, its results included. Linux only.

    On a GPU, it is the rise in what PyTorch has allocated.
    """
    if on_gpu():
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        call(0)
        return (torch.cuda.max_memory_allocated() - allocated) / 1e6
    try:
        _LIBC.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    except (AttributeError, OSError):
        return None
    before = find_in_file("/proc/self/status", r"VmRSS:\s*(\d+)")
    call(0)
    peak = find_in_file("/proc/self/status", r"VmHWM:\s*(\d+)")
    return max(int(peak) - int(before), 0) * 1024 / 1e6 if peak and before else None
