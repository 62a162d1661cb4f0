"""Compares every kernel with its pure-JAX reference, on the inputs from its `examples`.

The references run on the CPU, so that a fault in the tested device's compiler cannot affect them.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.promotion import accumulation_dtype, is_float
from jax_embag._base.types import Array, Arrays, DType, PyTree
from jax_embag._ffi import selection
from jax_embag._primitives.example_inputs import Sample
from jax_embag._primitives.kernel import KERNELS, Kernel
from jax_embag._validation.arrays import describe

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
        wrong = ~np.isclose(actual, expected, rtol=rounding, atol=noise * np.abs(expected).max())
    shown = [
        f"{place} is {actual[*place]} and not {expected[*place]}"
        for place in np.argwhere(wrong)[:_ELEMENTS_SHOWN].tolist()
    ]
    return f"{wrong.sum()} elements of {got_type} differ: {', '.join(shown)}" if shown else ""


def _faults(kernel: Kernel[PyTree], sample: Sample, device: jax.Device) -> Iterator[str]:
    examples, params = zip(*kernel.examples(sample), strict=True)

    # Without this option, compiling the references would take most of the check's time.
    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def run(examples: PyTree) -> list[Arrays]:
        return [jax.tree.leaves(kernel(*x, **p)) for x, p in zip(examples, params, strict=True)]

    try:
        got = jax.block_until_ready(run(jax.device_put(examples, device)))
    except jax.errors.JaxRuntimeError as error:
        yield f"ERROR in {kernel.name} ({error})"
        return
    with selection.pure_jax():
        want = run(jax.device_put(examples, jax.local_devices(backend="cpu")[0]))
    for example, both in enumerate(zip(got, want, strict=True)):
        for result, difference in enumerate(map(_difference, *both)):
            if difference:
                yield f"MISMATCH in {kernel.name}, example {example}, result {result}: {difference}"


def _check(dtype: DType, widths: Sequence[int], device: jax.Device) -> bool:
    """Returns whether all kernels pass. It prints faults as it goes, in case a GPU then crashes."""
    passed = True
    with jax.enable_x64(dtype == np.float64):
        for sample in (Sample(dtype, width) for width in widths):
            for fault in (x for k in KERNELS if k.has_native for x in _faults(k, sample, device)):
                print(f"{device} {dtype}, width {sample.width}: {fault}", flush=True)
                passed = False
    return passed


def main(dtypes: Sequence[DType], widths: Sequence[int] = ()) -> int:
    """Prints the back ends and a line for each device and type. Returns the exit status."""
    devices = _devices()  # This starts JAX, after which `backend_info` probes the GPUs.
    info = selection.backend_info()
    print(info, flush=True)
    status = 0
    for device in devices:
        passed = f"{sum(kernel.has_native for kernel in KERNELS)} checks ok"
        if info.platforms.get(platform := _platform_of(device)) != "native":
            reason = selection.why_pure(platform)
            print(f"{device}: pure JAX, so there are no kernels to check. {reason}".rstrip())
            if device.platform != "gpu":
                continue
            passed = "the pure-JAX path agrees with the CPU's"
        for dtype in dtypes:
            if _check(dtype, widths or _WIDTHS[: 2 if device.platform == "gpu" else 1], device):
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
