"""One extension module's kernels, and the one place that calls them through the XLA FFI."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, Arrays, Shape, Shaped


class Work(NamedTuple):
    """The sizes that decide how much scratch memory a call needs. Any of them may be symbolic."""

    ids: int = 0
    row_bytes: int = 0  # the size of one row of sums
    longest: int | None = None  # the most terms in one sum, if the shapes tell


_NO_WORK = Work()
_EMPTY = np.zeros(0, np.float32)
_ABSENT = jax.ShapeDtypeStruct(_EMPTY.shape, _EMPTY.dtype)


@dataclasses.dataclass(frozen=True)
class Platform:
    """The kernels of the CPU or of CUDA.

    Attributes:
        prefix: comes before a kernel's name in the name of its custom call.
        handlers: the FFI handlers, by the kernel's name.
        scratch_bytes: the scratch memory that the named kernel needs for this work, or None.
        prefers_int32: whether the kernels are faster for int32 ids than for int64.
        probe_device: says why the device with this ordinal cannot run the kernels, or "" if it can.
    """

    prefix: str
    handlers: dict[str, object]
    scratch_bytes: Callable[[str, Work], int | None]
    prefers_int32: bool
    probe_device: Callable[[int], str] = lambda _: ""

    @property
    def targets(self) -> dict[str, object]:
        return {self.prefix + kernel: handler for kernel, handler in self.handlers.items()}


class Call(NamedTuple):
    """An FFI call that lacks only its operands. `ffi/common/operands.h` checks what is sent.

    Attributes:
        squeezed: the shapes from which `pmap` has removed a leading axis of 1. An operand of such
            a shape that changes in place gets the axis back for the call, because XLA would copy a
            donated array to reshape it.
    """

    platform: Platform
    handler: str
    results: Sequence[Shaped]
    squeezed: frozenset[Shape] = frozenset()

    def __call__(
        self,
        *operands: Array | None,
        work: Work = _NO_WORK,
        in_place: Sequence[int] = (),
        results: Sequence[Shaped | None] | None = None,
        **attributes: object,
    ) -> Arrays:
        """Emits the call. An operand of None is sent as an empty array.

        `in_place` lists the positions of the operands that the kernel changes, which become the
        first results. `results` overrides `self.results`. For a None in it, the handler gets an
        empty buffer, and nothing is returned.
        """
        results = self.results if results is None else results
        types = [_ABSENT if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
        # Scratch is a result that nothing reads, so XLA allocates it and counts it as temporary.
        if (size := self.platform.scratch_bytes(self.handler, work)) is not None:
            types.append(jax.ShapeDtypeStruct((size,), np.uint8))
        arrays = [_EMPTY if x is None else x for x in operands]
        aliases = {operand: result for result, operand in enumerate(in_place)}
        lifted = {i: k for i, k in aliases.items() if arrays[i].shape in self.squeezed}
        for operand, result in lifted.items():
            arrays[operand] = arrays[operand][None]
            types[result] = types[result].update(shape=arrays[operand].shape)
        call = jax.ffi.ffi_call(
            self.platform.prefix + self.handler, types, input_output_aliases=aliases
        )
        given = [
            x[0] if k in lifted.values() else x for k, x in enumerate(call(*arrays, **attributes))
        ]
        return list(itertools.compress(given, (x is not None for x in results)))


def height_operand(num_rows: int) -> Array:
    """Carries a table's height in an empty array's shape, since an attribute cannot be symbolic."""
    return jnp.zeros((0, num_rows), np.float32)


def of_cpu(module: ModuleType) -> Platform:
    def scratch_bytes(kernel: str, work: Work) -> int | None:
        per_id = module.SCRATCH_BYTES_PER_ID.get(kernel)
        return None if per_id is None else (work.ids + 1) * per_id

    return Platform("jax_embag_", module.registrations(), scratch_bytes, prefers_int32=True)


def of_cuda(module: ModuleType) -> Platform:
    def scratch_bytes(kernel: str, work: Work) -> int:
        """`ffi/cuda/scratch.h` explains this formula."""
        fixed, per_id, partial_rows = module.SCRATCH_NEEDS[kernel]
        all_short = isinstance(work.longest, int) and work.longest <= module.PIECE
        slots = 0 if all_short else work.ids // module.PIECE + 1
        per_slot = module.BYTES_PER_SLOT + partial_rows * work.row_bytes
        size: int = fixed + work.ids * per_id + slots * per_slot
        return size

    probe = functools.cache(module.probe_device)
    return Platform("jax_embag_cuda_", module.registrations(), scratch_bytes, False, probe)
