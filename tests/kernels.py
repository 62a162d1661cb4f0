"""The variants of the native kernels that this run of the tests can choose between."""

import contextlib

import jax

import jax_embag as je
from jax_embag._backends import selection
from tests.cuda import emulated

ON_GPU = jax.default_backend() == "gpu"
ON_CUDA = ON_GPU or bool(emulated.LIBRARY)

if emulated.LIBRARY:
    VARIANTS = tuple(emulated.SCHEDULES)
else:
    VARIANTS = ("cuda",) if ON_GPU else je.backend_info().available_isas


@contextlib.contextmanager
def using(variant):
    """One of `VARIANTS`, or "jax" for the pure path. Results must be awaited inside."""
    with contextlib.ExitStack() as stack:
        if variant == "jax":
            stack.enter_context(selection.pure_jax())
        elif emulated.LIBRARY:
            stack.callback(emulated.select, VARIANTS[0])
            emulated.select(variant)
        elif not ON_GPU:
            stack.callback(selection.cpu.select_isa, selection.cpu.active_isa())
            selection.cpu.select_isa(variant)
        yield variant
