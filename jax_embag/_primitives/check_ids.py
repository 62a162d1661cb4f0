"""Finds bad ids and offsets inside a compiled program, and prints one of them on stderr."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, Arrays, Function, PyTree
from jax_embag._ffi.platforms import Call
from jax_embag._formats.id_check import IdCheck
from jax_embag._primitives.host_report import report_from_host
from jax_embag._primitives.kernel import Kernel, Operand, Operands, Result, batch_to_front
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout

_MAX_AXES = 6  # `ffi/common/id_check.h` holds the same figure.


class _CheckIds(Kernel[Array]):
    """An int32 that is above 0 if any check fails. One call serves all of a model's lookups.

    `for_gradient` chooses how the message ends. On a mesh, `shards[i]` says which slice of check
    i's first axis this device holds, so that the message can give the position in the full array.
    """

    calls_back = True

    def prepare(self, operands: Operands) -> Operands:
        """Unshards all axes but the first, and that too unless its slices can be checked apart."""
        layout = Layout.of(operands)
        specs = [(_first_axes(layout, check),) for check in operands]
        return super().prepare(meshes.place(operands, layout.mesh, specs))

    def result_types(self, *_: IdCheck, **__: object) -> list[Result]:
        return [Result((), np.dtype(np.int32))]

    def reference(
        self,
        *checks: IdCheck,
        for_gradient: bool,
        shards: Operand = None,
        may_call_back: bool = False,
    ) -> Array:
        found = [fault.found for check in checks for fault in check.faults().values()]
        is_bad = functools.reduce(jnp.logical_or, found, jnp.array(False)).astype(np.int32)
        if not may_call_back:
            return is_bad

        def report() -> Array:
            faults = [check.faults() for check in checks]
            lengths = [next(iter(check.ids.shape), 0) for check in checks]
            starts = jnp.array(lengths, np.int32) * (0 if shards is None else shards)
            return report_from_host(faults, starts, for_gradient=for_gradient)

        result: Array = jax.lax.cond(is_bad != 0, report, lambda: np.int32(0))
        return result

    def batch(self, operands: Operands, axes: Operands, *, for_gradient: bool) -> PyTree:
        """The kernel reports for the batch as a whole. The reference finds which elements fail."""
        checks = batch_to_front(operands, axes)
        each = jax.vmap(functools.partial(self.reference, for_gradient=for_gradient))
        return each(*meshes.replicate(checks)) * self(*checks, for_gradient=for_gradient), 0

    def partition(self, run: Function, layout: Layout, *checks: IdCheck, **params: Any) -> Array:
        """Each device checks the ids that it holds."""
        axes = [_first_axes(layout, check) for check in checks]

        def on_device(*local: IdCheck) -> PyTree:
            if not any(axes):
                return run(*local, **params)
            shards = jnp.stack([meshes.shard_start(x, 1, np.int32) for x in axes])
            is_bad = run(*local, shards=shards, **params)
            return jax.lax.psum(is_bad, tuple(dict.fromkeys(sum(axes, ()))))

        return meshes.map_shards(on_device, layout.mesh, checks, [(x,) for x in axes], [()])[0]

    def native(
        self, call: Call, *checks: IdCheck, for_gradient: bool, shards: Operand = None, **_: object
    ) -> Arrays:
        operands: list[Array | None] = []
        for check in checks:
            if check.ids.ndim > _MAX_AXES:
                check = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 1 - _MAX_AXES), check)
            operands += [check.ids, check.offsets, jnp.array(check.heights, check.ids.dtype)]
        return call(*operands, shards, for_gradient=for_gradient)


check_ids = _CheckIds("check_ids")


def reporting_bad_ids(ids: Array, num_rows: int, is_padding: Array | None = None) -> Array:
    """Returns the int32 or int64 ids unchanged, and prints a bad one. It is for writes of rows."""
    checked = ids if is_padding is None else jnp.where(is_padding, 0, ids)
    is_bad = check_ids(IdCheck(checked, None, (num_rows,)), for_gradient=False)
    # This adds 0, which XLA cannot know, so the check stays in the program without an effect.
    return ids + jnp.minimum(is_bad, 0).astype(ids.dtype)


def _first_axes(layout: Layout, check: IdCheck) -> meshes.Axes:
    """The mesh axes that shard a check's first axis. A part or a sample is never split."""
    needs_last_axis = check.offsets is not None or len(check.heights) > 1
    if check.ids.ndim <= needs_last_axis:
        return ()
    return layout.bag_axes(check.ids.shape[0], meshes.spec_of(check.ids)[0])
