import gc
import importlib.metadata
import os
import tempfile

# Compiling thousands of tiny programs is most of the suite's time, and these flags halve it.
# They do not affect the kernels. Tests that inspect a compiled program get XLA's usual fusions, and
# those that start a process run without any flag. Later releases do not know the last one.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10."),
)
# Several processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Where the Makefile names a compilation cache, it must take the tiny programs too.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("KERAS_HOME", os.path.join(tempfile.gettempdir(), "jax_embag_keras"))
# On a GPU, float32 products would otherwise round their operands to fewer bits.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 8)  # for meshes, and before anything asks for a device
# Writing pytest's deep stack into each operation, and searching JAX's caches for garbage, took 5%
# and 8% of the time of tests whose programs were cached.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000)

from tests import kernels, ledger  # noqa: E402
from tests.cuda import emulated  # noqa: E402

# The same examples on every run. `--hypothesis-profile long` draws many more, and new ones.
# Shrinking a failure would compile programs for many minutes.
_base = hypothesis.settings(
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=[*hypothesis.HealthCheck],
)
hypothesis.settings.register_profile("long", _base, max_examples=400, derandomize=False)
hypothesis.settings.register_profile("quick", _base, max_examples=24, derandomize=True)
hypothesis.settings.load_profile("quick")

PURE = [] if emulated.LIBRARY else [pytest.param("jax", marks=pytest.mark.pure)]


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run the tests that need 20 GB")
    ledger.add_options(parser)


def pytest_configure(config):
    config.pluginmanager.register(ledger.Ledger(config))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("large") and not config.getoption("large"):
            item.add_marker(pytest.mark.skip(reason="needs --large"))
        if {"backend", "isa"} & set(item.fixturenames):
            item.add_marker("kernels")
        if kernels.ON_CUDA and item.get_closest_marker("cpu_kernels"):
            item.add_marker(pytest.mark.skip(reason="is about the CPU's kernels"))


@pytest.fixture(params=[*kernels.VARIANTS, *PURE])
def backend(request):
    """Each variant of the native kernels, and the pure-JAX path."""
    with kernels.using(request.param):
        yield request.param


@pytest.fixture(params=kernels.VARIANTS)
def isa(request):
    with kernels.using(request.param):
        yield request.param


@pytest.fixture(params=[*kernels.VARIANTS[-1:], *PURE])
def path(request):
    """Native and pure, for behaviour that does not depend on the variant."""
    with kernels.using(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
