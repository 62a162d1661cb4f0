"""The variants of the native kernels that this run of the tests can choose between.

A user chooses one for a process, with a setting. The tests switch within a process, which takes
the private names that this file imports.
"""

import contextlib
import dataclasses

import jax

import jax_embag as je
from jax_embag._ffi import selection
from jax_embag._primitives.kernel import KERNELS
from tests.cuda import emulated, offline

ON_GPU = jax.default_backend() == "gpu"
ON_CUDA = ON_GPU or bool(emulated.LIBRARY) or offline.ENABLED
CPU_ONLY = {kernel.handler for kernel in KERNELS if kernel.cpu_only}

if emulated.LIBRARY:
    VARIANTS = ("descending, misaligned", "shuffled")
else:
    VARIANTS = ("cuda",) if ON_GPU else je.backend_info().available_isas

# What a CUDA call that sorts reserves, however small it is.
FIXED_SCRATCH = 32_768 if ON_CUDA else 0


@contextlib.contextmanager
def using(variant):
    """One of `VARIANTS`, or "jax" for the pure path. Results must be awaited inside."""
    with contextlib.ExitStack() as stack:
        if variant == "jax":
            stack.enter_context(selection.pure_jax())
        elif emulated.LIBRARY:
            stack.callback(emulated.select, "ascending")
            emulated.select(variant)
        elif not ON_GPU:
            stack.callback(selection.cpu.select_isa, selection.cpu.active_isa())
            selection.cpu.select_isa(variant)
        yield variant


def targets():
    """The names of the custom calls that the default platform's kernels answer to."""
    return {*selection.SERVED["cuda" if ON_GPU else "cpu"].targets}


def keep_64_bit_ids(monkeypatch):
    """Stops the narrowing of int64 ids, which only tables of more than 2³¹ rows escape."""
    for name, platform in selection.SERVED.items():
        wide = dataclasses.replace(platform, prefers_int32=False)
        monkeypatch.setitem(selection.SERVED, name, wide)
