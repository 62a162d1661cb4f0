"""Compares every kernel with its pure-JAX reference, on the operands of `workload.py`'s calls.

The references run on the CPU, so that a fault in the tested device's compiler cannot affect them.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_embag._base import jaxprs, traversal
from jax_embag._base.promotion import accumulation_dtype, is_float
from jax_embag._base.types import Array, Arrays, DType, PyTree
from jax_embag._ffi import selection
from jax_embag._primitives.kernel import KERNELS
from jax_embag._selfcheck import workload
from jax_embag._validation.arrays import describe

# Optimizing the references would take most of the check's time, and folding the workload's
# constants makes XLA print warnings on a slow machine. Excess precision would let a reference see a
# 16-bit operand before it is rounded, which a kernel never does.
_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": "constant_folding",
    "xla_allow_excess_precision": False,
}
_quick_jit = functools.partial(jax.jit, compiler_options=_OPTIONS)

_ELEMENTS_SHOWN = 3
# A width of 83 ends in a partial vector on every instruction set. A GPU has separate kernels for
# rows that it can read 16 bytes at a time, so GPUs are also checked at 88.
_WIDTHS = (83, 88)


def _difference(got: Array, want: Array) -> str:
    """Describes the elements that differ, or returns "" if none does.

    Floats may differ by one rounding to the result's type, plus the error of summing in another
    order.
    """
    got_type, want_type = describe(got), describe(want)
    if got_type != want_type:
        return f"it is {got_type}, and not {want_type}"
    actual, expected = np.asarray(got), np.asarray(want)
    wrong = actual != expected
    if is_float(want.dtype):
        rounding = float(jnp.finfo(want.dtype).eps)
        noise = 200 * float(jnp.finfo(accumulation_dtype(want.dtype)).eps)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        wrong = ~np.isclose(actual, expected, rtol=rounding, atol=noise * largest)
    shown = [
        f"{place} is {actual[*place]} and not {expected[*place]}"
        for place in np.argwhere(wrong)[:_ELEMENTS_SHOWN].tolist()
    ]
    return f"{wrong.sum()} elements of {got_type} differ: {', '.join(shown)}" if shown else ""


def _handlers() -> list[str]:
    return sorted({kernel.handler for kernel in KERNELS if kernel.has_native})


def _calls(dtype: DType, width: int) -> list[tuple[JaxprEqn, tuple[Arrays, Arrays]]]:
    """Each distinct kernel call in the workload, with its operands and its reference's results."""
    native = {kernel.primitive for kernel in KERNELS if kernel.has_native}
    equations, arrays = {}, {}

    def step(eqn: JaxprEqn, operands: Arrays) -> Arrays:
        if isinstance(call := traversal.nested(eqn), traversal.Call):
            return traversal.interpret(call.bodies[0], operands, step)
        results = jaxprs.rebind(eqn, operands)
        key = eqn.primitive, *eqn.params.items(), *(x.aval for x in eqn.invars)
        if eqn.primitive in native and key not in equations:
            equations[key], arrays[key] = eqn, (operands, results)
        return results

    @_quick_jit
    def record() -> list[tuple[Arrays, Arrays]]:
        traversal.interpret(jax.make_jaxpr(lambda: workload.run(dtype, width))(), [], step)
        return list(arrays.values())

    with selection.pure_jax(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        recorded = record()
    return list(zip(equations.values(), recorded, strict=True))


def _faults(handler: str, calls: PyTree, device: jax.Device) -> Iterator[str]:
    primitives = [kernel.primitive for kernel in KERNELS if kernel.handler == handler]
    calls = [(eqn, *arrays) for eqn, arrays in calls if eqn.primitive in primitives]
    equations, operands, want = zip(*calls, strict=True)
    run = _quick_jit(lambda operands: [*map(jaxprs.rebind, equations, operands)])
    try:
        got = jax.block_until_ready(run(jax.device_put(operands, device)))
    except jax.errors.JaxRuntimeError as error:
        yield f"ERROR in {handler} ({error})"
        return
    for example, both in enumerate(zip(got, want, strict=True)):
        for result, difference in enumerate(map(_difference, *both)):
            if difference:
                yield f"MISMATCH in {handler}, example {example}, result {result}: {difference}"


def _check(dtype: DType, width: int, device: jax.Device) -> bool:
    """Returns whether all kernels pass. It prints faults as it goes, in case a GPU then crashes."""
    passed = True
    with jax.enable_x64(dtype == np.float64):
        calls = _calls(dtype, width)
        for fault in (x for handler in _handlers() for x in _faults(handler, calls, device)):
            print(f"{device} {dtype}, width {width}: {fault}", flush=True)
            passed = False
    return passed


def main(dtypes: Sequence[DType], widths: Sequence[int] = ()) -> int:
    """Prints the back ends and a line for each device and type. Returns the exit status."""
    devices = _devices()  # This starts JAX, after which `backend_info` probes the GPUs.
    info = selection.backend_info()
    print(info, flush=True)
    status = 0
    for device in devices:
        passed = f"{len(_handlers())} checks ok"
        if info.platforms.get(platform := _platform_of(device)) != "native":
            reason = selection.why_pure(platform)
            print(f"{device}: pure JAX, so there are no kernels to check. {reason}".rstrip())
            if device.platform != "gpu":
                continue
            passed = "the pure-JAX path agrees with the CPU's"
        for dtype in dtypes:
            chosen = widths or _WIDTHS[: 2 if device.platform == "gpu" else 1]
            if all([_check(dtype, width, device) for width in chosen]):  # noqa: C419
                print(f"{device} {dtype}: {passed}", flush=True)
            else:
                status = 1
    return status


def _platform_of(device: jax.Device) -> str:
    """The platform's name. It tells CUDA from ROCm, which both report "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def _devices() -> list[jax.Device]:
    """The devices to check: the default back end's, and the CPU's if JAX_PLATFORMS allows it."""
    chosen = jax.config.values["jax_platforms"]
    if chosen and "cpu" not in chosen.split(","):
        jax.config.update("jax_platforms", f"{chosen},cpu")  # The references need the CPU.
        # Ask for the back end by name, which raises if it is missing. Now that the CPU is allowed,
        # JAX would otherwise fall back to it in silence.
        return list(jax.local_devices(backend=chosen.split(",")[0]))
    return list(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")]))
