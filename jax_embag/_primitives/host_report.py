"""Prints a bad id or offset for the pure-JAX path, as `ffi/common/id_check.cc` does for kernels."""

import collections
import functools
import sys
import time

import jax
import numpy as np

from jax_embag._base.types import Array, PyTree
from jax_embag._formats.id_check import Fault

_LINES_A_SECOND = 3
# The last lines, and when each was printed.
_printed: collections.deque[tuple[str, float]] = collections.deque(maxlen=_LINES_A_SECOND)


def report_from_host(faults: list[dict[str, Fault]], starts: Array, *, for_gradient: bool) -> Array:
    """Prints the first fault, and returns 1. `starts` says where each lookup's shard begins.

    It uses `pure_callback`, because the effect of a `debug.callback` would slow every dispatch.
    """

    def call(*args: PyTree) -> PyTree:
        function = functools.partial(_print_first, for_gradient)
        return jax.pure_callback(function, jax.ShapeDtypeStruct((), np.int32), *args)

    # Inside a `shard_map`, JAX allows a callback only if all the mesh's axes are manual.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and (free_axes := set(mesh.axis_names) - set(mesh.manual_axes)):
        call = jax.shard_map(
            call, in_specs=jax.P(), out_specs=jax.P(), axis_names=free_axes, check_vma=False
        )
    one: Array = call(faults, starts)
    return one


def _print_first(for_gradient: bool, faults: list[dict[str, Fault]], starts: Array) -> np.int32:
    faults, starts = jax.device_get((faults, starts))
    i, name, fault = next(
        (i, name, by_name[name])
        for i, by_name in enumerate(faults)
        for name in ("offsets", "indices")
        if name in by_name and by_name[name].found
    )
    position = fault.position.tolist()
    if position:
        position[0] += int(starts[i])
    bound = f"the table has {fault.high + 1} rows"
    if name == "offsets":
        bound = f"must be from {fault.low} to {fault.high}"
    outcome = "The value is NaN, and the gradient is zero." if for_gradient else "It is left out."
    line = f"jax_embag: {name}{position or ''} is {fault.value}, but {bound}. {outcome}"
    recent = [text for text, when in list(_printed) if time.monotonic() - when < 1]
    if len(recent) < _LINES_A_SECOND and line not in recent:
        _printed.append((line, time.monotonic()))
        print(line, file=sys.stderr, flush=True)
    return np.int32(1)
