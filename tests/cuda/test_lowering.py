"""Programs that are lowered for CUDA call the handlers that the module exports, as they expect."""

import ctypes.util
import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from jax_embag._backends import platforms, selection
from tests.cuda import emulated
from tests.cuda.programs import PROGRAMS
from tests.support import assert_trees_close

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not emulated.LIBRARY, reason="`make test-emulated` runs these"),
]


@functools.cache
def for_cuda(name):
    """The exported program, and the signature of each FFI call in it."""
    function, operator = PROGRAMS[name]
    calls, ffi_call = [], jax.ffi.ffi_call

    def recording(target, results, **options):
        def call(*operands, **attributes):
            types = [(x.shape, x.dtype) for x in operands]
            calls.append((target, results, options, types, attributes))
            return ffi_call(target, results, **options)(*operands, **attributes)

        return call

    checks = [*je.export_checks(), jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", recording)
        return export(*operator.operands()), calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_for_cuda_gives_the_pure_paths_results(name):
    function, operator = PROGRAMS[name]
    got = for_cuda(name)[0].call(*operator.operands())
    with selection.pure_jax():
        assert_trees_close(got, jax.jit(lambda *args: function(*args))(*operator.operands()))


def test_the_programs_call_every_handler_and_no_other():
    text = "".join(for_cuda(name)[0].mlir_module() for name in PROGRAMS)
    assert set(re.findall(r"custom_call @(jax_embag\w+)", text)) == {
        *selection.SERVED["cuda"].targets
    }
    assert selection.SERVED["cuda"].handlers.keys() == selection.cpu.registrations().keys()


def test_the_module_that_nvcc_built_accepts_each_call_and_reports_the_missing_driver():
    """It checks all its operands and attributes before its first call to CUDA."""
    if not importlib.util.find_spec("jax_embag._cuda") or ctypes.util.find_library("cuda"):
        pytest.skip("needs the CUDA module, and no driver")
    real = emulated.hosted(platforms.of_cuda(importlib.import_module("jax_embag._cuda")))
    for target, handler in real.targets.items():
        jax.ffi.register_ffi_target(f"real_{target}", handler)
    calls = {call[0]: call[1:] for name in PROGRAMS for call in for_cuda(name)[1]}
    assert calls.keys() == real.targets.keys()
    for target, (results, options, types, attributes) in calls.items():
        call = jax.ffi.ffi_call(f"real_{target}", results, **options)
        with pytest.raises(Exception, match=r"jax_embag: CUDA failed to .* driver"):
            jax.block_until_ready(call(*(np.zeros(*x) for x in types), **attributes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"operands": 4}, "the call must have as many operands and results as its kernel"),
        ({"bags": 3}, "the result must have a row per bag"),
        ({"scratch": 8}, "the scratch buffer must be large enough"),
        ({"poison": np.int32(1)}, "poison must be given, with its kernel's type"),
    ],
)
def test_a_handler_refuses_a_call_that_does_not_fit(change, message):
    given = {"operands": 5, "bags": 2, "scratch": 10_000, "poison": True} | change
    results = [jnp.zeros((given["bags"], 4)), jnp.zeros(given["scratch"], np.uint8)]
    absent = jnp.zeros(0)
    operands = jnp.zeros((2, 100), np.int32), absent, jnp.zeros((5, 4)), absent, absent
    attributes = {"has_padding": False, "padding": np.int64(0), "poison": given["poison"]}
    call = jax.ffi.ffi_call("jax_embag_cuda_pool", results)
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(call(*operands[: given["operands"]], **attributes))
