import importlib.metadata
import os

# Compiling thousands of tiny programs is most of the suite's time, and these flags halve it.
# They do not affect the kernels. Tests that inspect a compiled program get XLA's usual fusions, and
# those that start a process run without any flag. Later releases do not know the last one.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10."),
)

import jax
import numpy as np
import pytest

import jax_embag as je
from jax_embag._backends import selection

ISAS = je.backend_info().available_isas


def _using(name):
    if name == "jax":
        with selection.pure_jax():
            yield name
        return
    before = selection.cpu.active_isa()
    selection.cpu.select_isa(name)
    yield name
    selection.cpu.select_isa(before)


@pytest.fixture(params=[*ISAS, "jax"])
def backend(request):
    """Each instruction set that this machine has, and the pure-JAX path."""
    yield from _using(request.param)


@pytest.fixture(params=ISAS)
def isa(request):
    yield from _using(request.param)


@pytest.fixture(params=[*ISAS[-1:], "jax"])
def path(request):
    """Native and pure, for behaviour that does not depend on the instruction set."""
    yield from _using(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
