"""Inputs and comparisons that several test files use."""

import ctypes.util
import os
import re
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests import oracle
from tests.cuda import offline
from tests.pages import ROOT

MODES = ("sum", "mean", "sqrtn", "max")
FLOATS = ("float32", "bfloat16", "float16", "float64")
T = np.array([[1, 10], [2, 20], [3, 30], [4, 40], [5, 50]], np.float32)

needs_kernels = pytest.mark.skipif(
    je.backend_info().isa is None, reason="the pure-JAX path is forced"
)
no_driver = pytest.mark.skipif(
    bool(ctypes.util.find_library("cuda")), reason="this system has NVIDIA's driver"
)


def x64_for(*dtypes):
    return jax.enable_x64(any(jnp.dtype(dtype).itemsize == 8 for dtype in dtypes))


def assert_equal(got, want):
    np.testing.assert_array_equal(*(np.asarray(x, np.float64) for x in (got, want)), strict=True)


def assert_close(got, want, additions=64):
    """Allows one rounding to `got`'s type, and half a unit for each addition in a sum's chain."""
    want = np.asarray(want, np.float64)
    assert got.shape == want.shape
    if jnp.issubdtype(got.dtype, jnp.integer):
        return assert_equal(got, want)
    sums = "float64" if got.dtype == np.float64 else "float32"
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    atol = additions / 2 * float(jnp.finfo(sums).eps) * scale
    rtol = float(jnp.finfo(got.dtype).eps) / 2
    np.testing.assert_allclose(np.asarray(got, np.float64), want, rtol=rtol, atol=atol)


def assert_rounded_once(got, want):
    assert_equal(got, want.astype(got.dtype))


def assert_trees_close(got, want):
    jax.tree.map(assert_close, got, want)


def assert_prints(capfd, line, function, *args):
    """It tries again, since a GPU reports late, and only a few lines a second are printed."""
    for _ in range(100):
        jax.block_until_ready(function(*args))
        if f"jax_embag: {line}\n" in (printed := capfd.readouterr().err):
            return
        time.sleep(0.1)
    pytest.fail(f"{line!r} was never printed. The last call printed {printed!r}.")


def small_integers(rng, shape, dtype="float32"):
    """Values whose sums are exact in any order, and in every float type's accumulator."""
    return rng.integers(-8, 9, shape).astype(jnp.dtype(dtype))


def rounded_to(x, dtype):
    """On a GPU, XLA would drop a bare cast to 16 bits whose result is widened again."""
    return jax.lax.optimization_barrier(x.astype(dtype))


def ragged_offsets(rng, num_bags, used):
    return np.concatenate([[0], np.sort(rng.integers(0, used + 1, num_bags - 1)), [used]])


@jax.jit(static_argnums=(5, 6))
def _traced_bag(table, ids, offsets, cotangent, weights, options, _native):
    def pool(table, weights):
        return je.embedding_bag(
            table,
            ids,
            offsets,
            per_sample_weights=weights,
            include_last_offset=True,
            **dict(options),
        )

    out, pull_back = jax.vjp(pool, table, weights)
    return out, *pull_back(rounded_to(cotangent, out.dtype)), pool(table, weights)


def bag_and_gradients(table, ids, offsets, cotangent, weights=None, **options):
    """Runs under jit, with everything traced. `offsets` has a closing offset, or is None."""
    key = tuple(options.items()), je.backend_info().isa is not None
    *results, undifferentiated = _traced_bag(table, ids, offsets, cotangent, weights, *key)
    assert_equal(undifferentiated, results[0])
    return results


def check_against_oracle(
    table, ids, offsets, cotangent, weights=None, compare=assert_close, **options
):
    out, table_gradient, weight_gradient = bag_and_gradients(
        table, ids, offsets, cotangent, weights, **options
    )
    for name in ("out_dtype", "forward_mode"):
        options.pop(name, None)
    if offsets is None:
        offsets = np.arange(len(ids) + 1) * ids.shape[1]
    want = oracle.embedding_bag(
        table, ids, offsets, cotangent.astype(out.dtype), weights, **options
    )

    pairs = [(out, want[0]), (table_gradient, want[1])]
    assert table_gradient.dtype == table.dtype
    if weights is not None:
        assert weight_gradient.dtype == weights.dtype
        pairs.append((weight_gradient, want[2].reshape(ids.shape)))
    for got, expected in pairs:
        compare(got, expected)
    return out


def compiled(function, *args, **jit_options):
    if offline.ENABLED:
        return offline.compiled(function, *args, **jit_options)
    flag = "xla_cpu_use_fusion_emitters"
    options = {flag: True} if flag in os.environ["XLA_FLAGS"] else None
    return jax.jit(function, **jit_options).lower(*args).compile(options)


def kernels_called(function, *args):
    """The names of the kernels in the compiled program. Use it for a cost that no value shows."""
    text = compiled(function, *args).as_text()
    return sorted(re.findall(r'custom_call_target="jax_embag_(?:cuda_)?(\w+)"', text))


def temporary_bytes(function, *args, **jit_options):
    return compiled(function, *args, **jit_options).memory_analysis().temp_size_in_bytes


def run_python(*arguments, cwd=ROOT, **environment):
    """Starts Python as a user would: without our settings, XLA's flags or the compilation cache."""
    dropped = "JAX_EMBAG_", "XLA_", "JAX_COMPILATION_CACHE_"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    inherited["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return subprocess.run(
        [sys.executable, *arguments],
        env=inherited | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )


def output_of(*arguments, **environment):
    result = run_python(*arguments, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
