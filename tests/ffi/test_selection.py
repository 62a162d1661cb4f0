"""Which code runs: the compiled programs, the environment's settings, and the self-check."""

import dataclasses
import functools
import shutil
import site
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from jax_embag import _selfcheck
from jax_embag._base import compat
from jax_embag._ffi import selection
from jax_embag._ffi.platforms import Call
from jax_embag._primitives.pool import row_dot
from tests.kernels import ON_CUDA, ON_GPU
from tests.primitives.recording import recording
from tests.support import (
    FLOATS,
    T,
    assert_equal,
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
    ("options", "weighted", "kernels"),
    [
        ({"mode": "sum"}, True, {"pool", "pool_transpose", "row_dot"}),
        ({"mode": "sqrtn"}, True, {"pool", "pool_transpose", "row_dot"}),
        ({"mode": "mean"}, False, {"bag_sizes", "pool", "pool_transpose"}),
        ({"mode": "max", "max_norm": 1.0}, False, {"id_norms", "max_pool", "scatter_argmax"}),
        (
            {"mode": "sum", "scale_grad_by_freq": True},
            False,
            {"id_counts", "pool", "pool_transpose"},
        ),
    ],
)
@pytest.mark.inspects
def test_the_compiled_program_calls_the_kernels(dtype, options, weighted, kernels):
    with x64_for(dtype):
        operands = jnp.asarray(T, dtype), jnp.ones(IDS.shape, dtype) if weighted else None, IDS
        assert set(kernels_called(trained(**options), *operands)) == kernels


def test_the_pure_path_calls_none():
    with selection.pure_jax():
        assert kernels_called(trained(), T, None, IDS) == []


def test_only_the_gradients_that_are_asked_for_are_computed():
    def loss(table, weights):
        return je.embedding_bag(table, IDS, mode="sum", per_sample_weights=weights).sum()

    assert kernels_called(jax.grad(loss, 0), T, T[:2]) == ["pool_transpose"]
    assert kernels_called(jax.grad(loss, 1), T, T[:2]) == ["row_dot"]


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
    partial_rows = 4 * (80_000 // 64 + 1) if ON_CUDA else 0
    assert measure(1_000_000, 1024, 10_000) < base + (8 * 4 + partial_rows) * 1024 * 4


def test_a_lookup_leaves_no_effect_to_slow_dispatch():
    assert not jax.make_jaxpr(trained())(T, None, IDS).effects


def lower_for(platform):
    return jax.jit(trained()).trace(T, None, IDS).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_without_kernels_gets_pure_jax_and_one_warning(platform, monkeypatch):
    monkeypatch.delitem(selection.SERVED, "cuda", raising=False)
    monkeypatch.setattr(selection, "_cuda_trouble", "They were not built.")
    selection._warn_of_missing_gpu_kernels.cache_clear()
    jax.clear_caches()
    with pytest.warns(UserWarning, match="no kernels for this GPU") as caught:
        text = lower_for(platform) + lower_for(platform)
    jax.clear_caches()
    assert len(caught) == 1
    assert "custom_call" not in text


def test_a_gpu_that_cannot_run_the_kernels_gets_pure_jax_and_the_cause(monkeypatch):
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


def test_a_tpu_and_a_forced_pure_path_get_no_warning():
    selection._warn_of_missing_gpu_kernels.cache_clear()
    with warnings.catch_warnings(action="error"):
        assert "custom_call" not in lower_for("tpu")
        with selection.pure_jax():
            assert "custom_call" not in lower_for("cuda")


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


def copy_without_extensions(folder):
    skipped = shutil.ignore_patterns("*.so")
    shutil.copytree(Path(je.__file__).parent, folder / "jax_embag", ignore=skipped)


def test_a_broken_extension_is_an_error_unless_pure_jax_is_forced(tmp_path):
    copy_without_extensions(tmp_path)
    (tmp_path / "jax_embag" / "_cpu.so").write_text("not a library")
    # Without `site`, an editable install cannot redirect the import.
    run = functools.partial(
        run_python, "-S", "-c", INFO, cwd=tmp_path, PYTHONPATH=":".join(site.getsitepackages())
    )
    assert "could not load its CPU kernels: " + str(tmp_path) in run().stderr
    assert run(JAX_EMBAG_BACKEND="jax").stdout.split() == ["jax", "None"]


LOWER_FOR_CUDA = """
import jax, jax_embag as je
print(je.backend_info().platforms["cuda"])
traced = jax.jit(je.embedding).trace(jax.numpy.ones((1, 1)), [0])
traced.lower(lowering_platforms=("cuda",))
"""


def test_a_broken_cuda_extension_is_named_in_the_warning(tmp_path):
    copy_without_extensions(tmp_path)
    shutil.copy(selection.cpu.__file__, tmp_path / "jax_embag")
    (tmp_path / "jax_embag" / "_cuda.so").write_text("not a library")
    packages = ":".join(site.getsitepackages())
    result = run_python("-S", "-c", LOWER_FOR_CUDA, cwd=tmp_path, PYTHONPATH=packages)
    assert (result.returncode, result.stdout) == (0, "jax\n")
    assert f"They were built, but did not load: {tmp_path}" in result.stderr


def test_flax_is_imported_only_when_a_layer_is_used():
    code = "import sys, jax_embag as je; print('flax' in sys.modules, je.nnx.Embedding.__name__)"
    assert output_of("-c", code).split() == ["False", "Embedding"]


def test_the_self_checks_command():
    output = output_of("-m", "jax_embag", "--type", "float32")
    assert "cpu: native kernels" in output
    assert output.count("float32: 34 checks ok") == 1 + ON_GPU * jax.local_device_count()


@pytest.mark.parametrize(
    ("dtype", "width"),
    [pytest.param("bfloat16", 88, marks=pytest.mark.kernels), ("float16", 83), ("float64", 83)],
)
def test_the_self_check_passes_and_calls_every_handler(monkeypatch, dtype, width):
    monkeypatch.setattr(_selfcheck, "_devices", lambda: jax.local_devices()[:1])
    with recording() as calls:
        assert _selfcheck.main([jnp.dtype(dtype)], [width]) == 0
    assert {call.target for call in calls} == {
        *selection.SERVED["cuda" if ON_GPU else "cpu"].targets
    }


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda call, *args, **kwargs: [call(*args, **kwargs)[0] * 1.01], "MISMATCH in row_dot"),
        (
            lambda call, *args, **kwargs: [call(*args, **kwargs)[0].at[5].set(np.nan)],
            "row_dot, example 2, result 0: 1 elements of float32[3000, 1] differ: [5, 0] is nan",
        ),
        (lambda call, *args, **_: call(*args), "ERROR in row_dot (INVALID_ARGUMENT"),
    ],
)
def test_the_self_check_names_a_wrong_kernel(monkeypatch, capsys, fault, verdict):
    call = Call.__call__
    monkeypatch.setattr(Call, "__call__", lambda *args, **kwargs: fault(call, *args, **kwargs))
    monkeypatch.setattr(_selfcheck, "KERNELS", [row_dot])
    assert _selfcheck.main([np.dtype("float32")]) == 1
    assert verdict in capsys.readouterr().out


def test_the_self_check_starts_the_cpu_for_its_references():
    """A second back end that is really the CPU's stands in for a GPU."""
    code = """
from jax._src import xla_bridge
xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
from jax_embag import _selfcheck
import jax
print(_selfcheck._devices() == jax.devices("other"), jax.devices("cpu") == jax.devices("other"))
"""
    assert output_of("-c", code, JAX_PLATFORMS="other").split() == ["True", "False"]


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
def test_the_self_check_does_not_take_the_cpu_for_a_missing_gpu():
    result = run_python("-m", "jax_embag", JAX_PLATFORMS="cuda")
    assert (result.returncode, result.stdout) == (1, "")
    assert "cuda" in result.stderr.splitlines()[-1]


def test_without_jit(path):
    with jax.disable_jit():
        _, (gradient, _) = trained(mode="sum")(T, None, IDS)
        joined = je.multi_embedding([T.astype(float), T], IDS)
        weighted = je.embedding_bag(T, [0, 1], mode="sum", per_sample_weights=[0.5, 2.0])
    assert joined.dtype == weighted.dtype == np.float32
    assert_equal(joined[0], [1, 10, 2, 20])
    assert_equal(weighted, [4.5, 45])
    assert_equal(gradient[:, 0], [6, 6, 24, 0, 0])
