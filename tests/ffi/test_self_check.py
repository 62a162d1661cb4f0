"""`python -m jax_embag` compares every kernel with its reference, and names one that differs."""

import functools
import re
import runpy
import sys

import jax
import numpy as np
import pytest

from jax_embag._selfcheck import compare
from tests.kernels import ON_GPU, targets
from tests.primitives.recording import recording
from tests.support import needs_kernels, output_of, run_python

pytestmark = needs_kernels


@pytest.fixture
def self_check(monkeypatch):
    """Runs the command in this process, on one of its eight devices, and returns its status."""
    default, cpu = jax.local_devices()[:1], jax.local_devices(backend="cpu")[:1]
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpu if backend else default)

    def run(*arguments):
        monkeypatch.delitem(sys.modules, "jax_embag.__main__", raising=False)  # doctest imports it.
        monkeypatch.setattr(sys, "argv", ["jax_embag", *arguments])
        with pytest.raises(SystemExit) as ending:
            runpy.run_module("jax_embag.__main__", run_name="__main__")
        return ending.value.code

    return run


def test_the_command_reports_on_each_device():
    output = output_of("-m", "jax_embag", "--type", "float32")
    assert "cpu: native kernels" in output
    reports = re.findall(r"float32: \d+ checks ok", output)
    assert len(reports) == 1 + ON_GPU * jax.local_device_count()


@pytest.mark.parametrize(
    ("dtype", "width"),
    [pytest.param("bfloat16", 88, marks=pytest.mark.kernels), ("float16", 83), ("float64", 83)],
)
def test_it_passes_and_calls_every_handler(self_check, dtype, width):
    with recording() as calls:
        assert self_check("--type", dtype, "--width", str(width)) == 0
    assert {call.target for call in calls} >= targets()


# Each takes a kernel's FFI call and that call's arguments.
FAULTS = {
    "pool": lambda call, *args, **kwargs: [call(*args, **kwargs)[0] * 1.1],
    "row_dot": lambda call, *args, **kwargs: [call(*args, **kwargs)[0].at[5].set(np.nan)],
    "pool_transpose": lambda call, *args, **_: call(*args),
}


def test_it_names_the_wrong_kernels_and_no_other(self_check, monkeypatch, capsys):
    ffi_call = jax.ffi.ffi_call

    def faulty_ffi_call(target, *args, **kwargs):
        call = ffi_call(target, *args, **kwargs)
        fault = FAULTS.get(re.sub("jax_embag_(cuda_)?", "", target))
        return functools.partial(fault, call) if fault else call

    monkeypatch.setattr(jax.ffi, "ffi_call", faulty_ffi_call)
    assert self_check("--type", "bfloat16", "--width", "88") == 1
    output = capsys.readouterr().out
    assert set(re.findall(r"(?:MISMATCH|ERROR) in (\w+)", output)) == FAULTS.keys()
    assert re.search(r"MISMATCH in row_dot, .* 1 elements of .* \[5(, 0)?\] is nan", output), output
    assert "ERROR in pool_transpose (INVALID_ARGUMENT" in output


def test_a_sum_that_overflows_does_not_hide_a_wrong_element_beside_it():
    """The command could not show this, since a faulty kernel fails its other examples too."""
    want = np.array([np.inf, 100], np.float16)
    assert compare._difference(want, want) == ""
    assert "[1] is 101.0 and not 100.0" in compare._difference(want + 1, want)


def test_it_starts_the_cpu_for_its_references():
    """A second CPU back end stands in for a GPU. The output could not tell the two apart."""
    code = """
from jax._src import xla_bridge
xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
from jax_embag._selfcheck import compare
import jax
print(compare._devices() == jax.devices("other"), jax.devices("cpu") == jax.devices("other"))
"""
    assert output_of("-c", code, JAX_PLATFORMS="other").split() == ["True", "False"]


@pytest.mark.skipif(ON_GPU, reason="this system has a GPU")
def test_it_does_not_take_the_cpu_for_a_missing_gpu():
    result = run_python("-m", "jax_embag", JAX_PLATFORMS="cuda")
    assert (result.returncode, result.stdout) == (1, "")
    assert "cuda" in result.stderr.splitlines()[-1]
