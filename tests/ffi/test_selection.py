"""Which code runs: what a program calls, on which platform, and under which settings."""

import dataclasses
import functools
import re
import shutil
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from jax_embag._base import compat
from jax_embag._ffi import selection
from tests import kernels
from tests.support import (
    FLOATS,
    T,
    assert_equal,
    compiled,
    kernels_called,
    needs_kernels,
    output_of,
    run_python,
    temporary_bytes,
    x64_for,
)

pytestmark = needs_kernels
IDS = np.array([[0, 1], [2, 2]], np.int32)


def trained(**options):
    def loss(table, weights, ids):
        return (je.embedding_bag(table, ids, per_sample_weights=weights, **options) ** 2).sum()

    return jax.value_and_grad(loss, (0, 1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("options", "weighted"),
    [
        ({"mode": "sum"}, True),
        ({"mode": "sqrtn"}, True),
        ({"mode": "mean"}, False),
        ({"mode": "max", "max_norm": 1.0}, False),
        ({"mode": "sum", "scale_grad_by_freq": True}, False),
    ],
)
@pytest.mark.inspects
def test_the_kernels_leave_xla_no_row_to_gather_or_scatter(dtype, options, weighted):
    """The pure-JAX path gives the same values, so only the program shows a fall back to it."""
    with x64_for(dtype):
        operands = jnp.asarray(T, dtype), jnp.ones(IDS.shape, dtype) if weighted else None, IDS
        text = compiled(trained(**options), *operands).as_text()
    assert 'custom_call_target="jax_embag_' in text
    assert not re.search(r" (gather|scatter|while)\(", text)


def test_the_pure_path_calls_no_kernel():
    with kernels.using("jax"):
        assert kernels_called(trained(), T, None, IDS) == []


def test_only_the_gradients_that_are_asked_for_are_computed():
    """No value shows the cost of a gradient that is thrown away, so this counts calls."""

    def loss(table, weights):
        return je.embedding_bag(table, IDS, mode="sum", per_sample_weights=weights).sum()

    calls = [len(kernels_called(jax.grad(loss, x), T, T[:2])) for x in (0, 1, (0, 1))]
    assert calls == [1, 1, 2]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.inspects
def test_temporary_memory_follows_the_ids_not_the_rows(mode, dtype):
    def measure(rows, width, bag_size):
        shape = jax.ShapeDtypeStruct
        weights = None if mode == "max" else shape((8, bag_size), "float32")
        step = trained(mode=mode, max_norm=1.0, scale_grad_by_freq=mode != "max")
        return temporary_bytes(
            step, shape((rows, width), dtype), weights, shape((8, bag_size), "int32")
        )

    base = measure(1000, 16, 10_000)
    assert base < 100 * 80_000
    # A few [bags, width] arrays. On CUDA, up to three partial rows for every 64 ids, in two calls.
    partial_rows = 4 * (80_000 // 64 + 1) if kernels.ON_CUDA else 0
    assert measure(1_000_000, 1024, 10_000) < base + (8 * 4 + partial_rows) * 1024 * 4


def test_a_lookup_leaves_no_effect_to_slow_dispatch():
    assert not jax.make_jaxpr(trained())(T, None, IDS).effects


def lower_for(platform):
    return jax.jit(trained()).trace(T, None, IDS).lower(lowering_platforms=(platform,)).as_text()


def test_a_gpu_that_cannot_run_the_kernels_gets_pure_jax_and_the_cause(monkeypatch):
    """The host has no such GPU, so stand-ins replace the devices and the CUDA module's probe."""
    faults = ["", "no kernel image"]
    gpus = [types.SimpleNamespace(local_hardware_id=i, device_kind=f"GPU {i}") for i in range(2)]
    platform = dataclasses.replace(selection.SERVED["cpu"], probe_device=faults.__getitem__)
    monkeypatch.setitem(selection.SERVED, "cuda", platform)
    selection._warn_of_missing_gpu_kernels.cache_clear()

    monkeypatch.setattr(compat, "cuda_devices_in_use", lambda: gpus[:1])
    jax.clear_caches()
    assert "custom_call" in lower_for("cuda")
    assert je.backend_info().platforms["cuda"] == "native"

    monkeypatch.setattr(compat, "cuda_devices_in_use", lambda: gpus)
    jax.clear_caches()
    with pytest.warns(UserWarning, match="cannot run on the GPU 1: no kernel image") as caught:
        text = lower_for("cuda") + lower_for("cuda")
    jax.clear_caches()
    assert len(caught) == 1
    assert "custom_call" not in text
    assert je.backend_info().platforms["cuda"] == "jax"


def test_asking_what_runs_does_not_start_jax():
    code = """
import jax, jax_embag as je
je.backend_info()
jax.config.update("jax_num_cpu_devices", 3)  # This raises once JAX has started.
print(len(jax.devices("cpu")))
"""
    assert output_of("-c", code) == "3\n"


INFO = "import jax_embag as je; info = je.backend_info(); print(info.platforms['cpu'], info.isa)"


def test_the_fastest_instruction_set_is_the_default():
    assert output_of("-c", INFO).split() == ["native", je.backend_info().available_isas[-1]]


def test_forcing_an_instruction_set():
    assert output_of("-c", INFO, JAX_EMBAG_ISA="generic").split() == ["native", "generic"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("JAX_EMBAG_ISA", "sse", "must be one of generic, avx2"),
        ("JAX_EMBAG_BACKEND", "cuda", "must be one of native, jax"),
        ("JAX_EMBAG_HUGE_PAGES", "no", "must be one of 0, 1"),
        (
            "JAX_EMBAG_ISA",
            "avx2" if "neon" in je.backend_info().available_isas else "neon",
            "this processor can only run generic",
        ),
    ],
)
def test_bad_settings(name, value, message):
    assert f"{name} is '{value}', but {message}" in run_python("-c", INFO, **{name: value}).stderr


def run_with_a_broken_extension(name, folder, *arguments, **settings):
    """Runs Python on a copy of the package in `folder`, whose extension `name` is no library."""
    source, skipped = Path(je.__file__).parent, shutil.ignore_patterns("*.so")
    copy = shutil.copytree(source, folder / "jax_embag", ignore=skipped, dirs_exist_ok=True)
    if name != "_cpu":
        shutil.copy(sys.modules["jax_embag._cpu"].__file__, copy)
    (copy / f"{name}.so").write_text("not a library")
    # Without `site`, an editable install cannot redirect the import.
    return run_python("-S", *arguments, cwd=folder, PYTHONPATH=":".join(sys.path), **settings)


def test_a_broken_extension_is_an_error_unless_pure_jax_is_forced(tmp_path):
    run = functools.partial(run_with_a_broken_extension, "_cpu", tmp_path, "-c", INFO)
    assert "could not load its CPU kernels: " + str(tmp_path) in run().stderr
    assert run(JAX_EMBAG_BACKEND="jax").stdout.split() == ["jax", "None"]


# It prints which path a platform takes, and whether each of two programs for it calls a kernel.
LOWER_TWICE = """
import sys, warnings, jax, jax_embag as je
platform = sys.argv[1]
print(je.backend_info().platforms[platform])
warnings.simplefilter("always", UserWarning)
for rows in 1, 2:
    traced = jax.jit(je.embedding).trace(jax.numpy.ones((rows, 1)), [0])
    print("custom_call" in traced.lower(lowering_platforms=(platform,)).as_text())
"""


@pytest.mark.parametrize(
    ("platform", "backend", "warnings"),
    [("cuda", "native", 1), ("rocm", "native", 1), ("tpu", "native", 0), ("cuda", "jax", 0)],
)
def test_a_platform_without_kernels_gets_pure_jax_and_a_gpu_one_warning(
    platform, backend, warnings
):
    without_cuda = "import sys; sys.modules['jax_embag._cuda'] = None"
    result = run_python("-c", without_cuda + LOWER_TWICE, platform, JAX_EMBAG_BACKEND=backend)
    assert result.stdout.split() == ["jax", "False", "False"], result.stderr
    assert result.stderr.count("no kernels for this GPU") == warnings


def test_a_broken_cuda_extension_is_named_in_the_warning(tmp_path):
    result = run_with_a_broken_extension("_cuda", tmp_path, "-c", LOWER_TWICE, "cuda")
    assert result.stdout.split() == ["jax", "False", "False"], result.stderr
    assert f"They were built, but did not load: {tmp_path}" in result.stderr


def test_flax_is_imported_only_when_a_layer_is_used():
    pytest.importorskip("flax")
    code = "import sys, jax_embag as je; print('flax' in sys.modules, je.nnx.Embedding.__name__)"
    assert output_of("-c", code).split() == ["False", "Embedding"]


def test_without_jit(path):
    with jax.disable_jit():
        _, (gradient, _) = trained(mode="sum")(T, None, IDS)
        joined = je.multi_embedding([T.astype(float), T], IDS)
        weighted = je.embedding_bag(T, [0, 1], mode="sum", per_sample_weights=[0.5, 2.0])
    assert joined.dtype == weighted.dtype == np.float32
    assert_equal(joined[0], [1, 10, 2, 20])
    assert_equal(weighted, [4.5, 45])
    assert_equal(gradient[:, 0], [6, 6, 24, 0, 0])
