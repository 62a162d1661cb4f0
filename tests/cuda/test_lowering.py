"""Programs that are lowered for CUDA call the handlers that the module exports, as they expect."""

import dataclasses
import functools
import importlib
import re

import jax
import pytest

import jax_embag as je
from jax_embag._ffi import platforms, selection
from tests import kernels
from tests.cuda import emulated
from tests.primitives.operators import PROGRAMS
from tests.primitives.recording import recording
from tests.support import assert_trees_close, no_driver

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not emulated.LIBRARY, reason="`make test-emulated` runs these"),
]


@functools.cache
def for_cuda(name):
    """The exported program, and the signature of each FFI call in it."""
    function, operator = PROGRAMS[name]
    checks = [*je.export_checks(), jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
    with recording() as calls:
        return export(*operator.operands()), calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_for_cuda_gives_the_pure_paths_results(name):
    function, operator = PROGRAMS[name]
    got = for_cuda(name)[0].call(*operator.operands())
    with kernels.using("jax"):
        assert_trees_close(got, jax.jit(lambda *args: function(*args))(*operator.operands()))


def test_the_programs_call_every_handler_and_no_other():
    text = "".join(for_cuda(name)[0].mlir_module() for name in PROGRAMS)
    assert set(re.findall(r"custom_call @(jax_embag\w+)", text)) == {
        *selection.SERVED["cuda"].targets
    }
    shared_with_the_cpu = selection.cpu.registrations().keys() - kernels.CPU_ONLY
    assert selection.SERVED["cuda"].handlers.keys() == shared_with_the_cpu


@no_driver
def test_the_module_that_nvcc_built_accepts_each_call_and_reports_the_missing_driver():
    """It checks all its operands and attributes before its first call to CUDA."""
    pytest.importorskip("jax_embag._cuda")
    real = emulated.hosted(platforms.of_cuda(importlib.import_module("jax_embag._cuda")))
    for target, handler in real.targets.items():
        jax.ffi.register_ffi_target(f"real_{target}", handler)
    calls = {call.target: call for name in PROGRAMS for call in for_cuda(name)[1]}
    assert calls.keys() == real.targets.keys()
    for target, call in calls.items():
        with pytest.raises(
            jax.errors.JaxRuntimeError, match=r"jax_embag: CUDA failed to .* driver"
        ):
            dataclasses.replace(call, target=f"real_{target}").run()


def test_the_probe_names_a_gpu_that_has_no_code():
    probe = selection.SERVED["cpu"].probe_device
    versions = "the kernels were built with CUDA 13.0, and the driver supports 13.2"
    assert (probe(1), probe(0)) == (f"no kernel image is available ({versions})", "")
