"""Facts about the machine: its name, its limits, and a call's peak memory."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_embag as je
from benchmarks.timing import Effort, race


def _find(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None


def describe() -> dict[str, Any]:
    packages = ("jax", "jaxlib", "torch", "fbgemm-gpu-cpu")
    return {
        "processor": _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "cores": os.cpu_count(),
        "torch threads": torch.get_num_threads(),
        "instruction set": je.backend_info().isa,
        "huge pages": _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }


def limits(effort: Effort) -> dict[str, float]:
    """How fast all cores read 1 GB in order, and how long `jit` takes to do nothing."""
    values = torch.from_numpy(np.ones(2**28, np.float32))  # NumPy asks for huge pages.
    one, tiny = jnp.ones(1), jax.jit(jnp.negative)
    times = race(
        {
            "sum": lambda _: values.sum(),
            "dot": lambda _: torch.dot(*values.chunk(2)),
            "jit": lambda _: tiny(one).block_until_ready(),
        },
        effort,
    )
    return {
        "streaming reads, GB/s": values.nbytes / min(times["sum"], times["dot"]) / 1e6,
        "an empty jit call, ms": times["jit"],
    }


def peak_megabytes(call: Callable[[int], Any]) -> float | None:
    """How far one call raises the process's resident memory, its results included. Linux only."""
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    except (AttributeError, OSError):
        return None
    before = _find("/proc/self/status", r"VmRSS:\s*(\d+)")
    call(0)
    peak = _find("/proc/self/status", r"VmHWM:\s*(\d+)")
    return max(int(peak) - int(before), 0) * 1024 / 1e6 if peak and before else None
