"""Loads the extensions, reads the environment, and says which kernels serve which platform."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import os
import warnings
from typing import TYPE_CHECKING

import jax

from jax_embag._base import compat
from jax_embag._ffi import platforms
from jax_embag._ffi.platforms import Platform

_ISAS = ("generic", "avx2", "avx512", "neon")


def _setting(name: str, choices: tuple[str, ...]) -> str | None:
    value = os.environ.get(name) or None
    if value is not None and value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(choices)}, or unset.")
    return value


_PURE_ONLY = _setting("JAX_EMBAG_BACKEND", ("native", "jax")) == "jax"

if TYPE_CHECKING:
    from jax_embag import _cpu

    cpu = _cpu
elif not _PURE_ONLY:
    try:
        cpu = importlib.import_module("jax_embag._cpu")
    except ImportError as error:
        raise ImportError(
            f"jax_embag could not load its CPU kernels: {error}. Build them by running "
            "`pip install .` in the project's folder. Or set JAX_EMBAG_BACKEND=jax for the much "
            "slower pure-JAX path."
        ) from error


def _configure_cpu() -> None:
    isa = _setting("JAX_EMBAG_ISA", _ISAS)
    if isa is not None:
        if isa not in cpu.available_isas():
            raise RuntimeError(
                f"JAX_EMBAG_ISA is {isa!r}, but this processor can only run "
                f"{', '.join(cpu.available_isas())}. Unset it to get the fastest of those."
            )
        cpu.select_isa(isa)
    cpu.enable_huge_pages(_setting("JAX_EMBAG_HUGE_PAGES", ("0", "1")) != "0")


def _load_cuda() -> str:
    """Loads the CUDA kernels. Returns "", or why they are missing: a CPU program must go on."""
    if importlib.util.find_spec("jax_embag._cuda") is None:
        return "To build them, install it again from source, with JAX_EMBAG_CUDA=ON."
    try:
        module = importlib.import_module("jax_embag._cuda")
    except ImportError as error:
        return f"They were built, but did not load: {error}."
    serve("cuda", platforms.of_cuda(module))
    return ""


def serve(name: str, platform: Platform) -> None:
    """Sends the programs that are lowered for the platform `name` to these kernels."""
    SERVED[name] = platform
    for target, handler in platform.targets.items():
        # For a GPU, JAX keeps the handler until the plugin is loaded, which may be never.
        jax.ffi.register_ffi_target(target, handler, {"cuda": "CUDA"}.get(name, name))


SERVED: dict[str, Platform] = {}
_cuda_trouble = "JAX_EMBAG_BACKEND is jax."
if not _PURE_ONLY:
    _configure_cpu()
    serve("cpu", platforms.of_cpu(cpu))
    _cuda_trouble = _load_cuda()

# This context is part of `jit`'s cache key, so the native and pure-JAX paths never share a program.
_use_native = jax.make_user_context(not _PURE_ONLY)


def pure_jax() -> contextlib.AbstractContextManager[None]:
    """Programs that run in this context take the pure-JAX path, so that the two can be compared."""
    context: contextlib.AbstractContextManager[None] = _use_native(False)
    return context


def why_pure(name: str) -> str:
    """Why the GPU platform `name` takes the pure-JAX path. It is "" if it does not, or is no GPU.

    A process that lowers a program for CUDA, but has no CUDA device, gets the native kernels.
    """
    if name != "cuda":
        return "There are none for ROCm." if name == "rocm" else ""
    if name not in SERVED:
        return _cuda_trouble
    for device in compat.cuda_devices_in_use():
        if fault := SERVED[name].probe_device(device.local_hardware_id):
            return (
                f"They were built, but cannot run on the {device.device_kind}: {fault}. Update the "
                "driver, or build them on this machine with an nvcc no newer than the driver."
            )
    return ""


def kernels_for(name: str | None) -> Platform | None:
    """The native kernels of the platform that a program is being lowered for, if it has any."""
    if not _use_native.value:
        return None
    if name and (reason := why_pure(name)):
        _warn_of_missing_gpu_kernels(reason)
        return None
    return SERVED.get(name or "")


@functools.cache
def _warn_of_missing_gpu_kernels(reason: str) -> None:
    warnings.warn(
        "jax_embag has no kernels for this GPU, so lookups on it take the slower pure-JAX path. "
        f"{reason} Set JAX_EMBAG_BACKEND=jax to choose that path and silence this warning.",
        stacklevel=1,
    )


@dataclasses.dataclass(frozen=True)
class BackendInfo:
    """What `backend_info` returns. Print it for a summary.

    Attributes:
        platforms: for "cpu", "cuda", "rocm" and "tpu", either "native" or "jax".
        isa: the instruction set that the CPU kernels use, or None on the pure-JAX path.
        available_isas: the instruction sets that this processor can run, slowest first.
    """

    platforms: dict[str, str]
    isa: str | None
    available_isas: tuple[str, ...]

    def __str__(self) -> str:
        lines = {
            platform: "native kernels" if kernels == "native" else "pure JAX"
            for platform, kernels in self.platforms.items()
        }
        if self.isa is not None:
            lines["cpu"] += f", {self.isa} (available: {', '.join(self.available_isas)})"
        return "\n".join(f"{platform}: {line}" for platform, line in lines.items())


def backend_info() -> BackendInfo:
    """Says which kernels serve each platform, and which instruction set was chosen.

    It does not start JAX. Once JAX has started, it also checks that the GPUs can run the kernels.

    Examples:
        >>> import jax_embag as je
        >>> je.backend_info().platforms["tpu"]
        'jax'
    """
    pure = dict.fromkeys(("cpu", "cuda", "rocm", "tpu"), "jax")
    if not _use_native.value:
        return BackendInfo(pure, None, ())
    native = {name: "native" for name in SERVED if not why_pure(name)}
    return BackendInfo(pure | native, cpu.active_isa(), tuple(cpu.available_isas()))


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs to accept the native kernels.

    The exported program runs in any process that has imported the same release of jax_embag.

    Examples:
        >>> import jax
        >>> import jax_embag as je
        >>> export = jax.export.export(jax.jit(je.embedding), disabled_checks=je.export_checks())
        >>> shapes = jax.ShapeDtypeStruct((9, 4), "float32"), jax.ShapeDtypeStruct((2,), "int32")
        >>> export(*shapes).out_avals[0].shape
        (2, 4)
    """
    targets = [target for platform in SERVED.values() for target in platform.targets]
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
