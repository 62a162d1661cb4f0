"""Finds bad ids and offsets inside a compiled program, and prints one of them on stderr."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from jax_embag._base import compat
from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._ffi.platforms import Call
from jax_embag._formats.id_check import IdCheck
from jax_embag._primitives.example_inputs import Sample
from jax_embag._primitives.host_report import report_from_host
from jax_embag._primitives.kernel import Examples, Kernel, Operand, Operands, Result, batch_to_front
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.automatic_axes import AutomaticLayout

_MAX_AXES = 6  # `ffi/common/id_check.h` holds the same figure.


class _CheckIds(Kernel[Array]):
    """An int32 that is above 0 if any check fails. One call serves all of a model's lookups.

    `for_gradient` chooses the end of the message. On a mesh, `shards` has for each check the number
    of this device's slice of the first axis.
    """

    calls_back = True

    def prepare(self, operands: Operands) -> Operands:
        """Leaves only the first axis sharded, and only where its slices can be checked apart."""
        mesh = meshes.explicit_mesh(jax.tree.leaves(operands))

        def place(check: IdCheck) -> PyTree:
            spec = meshes.spec_of(check.ids)[:1] if _can_split(check) else ()
            return jax.tree.map(lambda x: meshes.reshard(x, mesh, spec), check)

        return super().prepare([*map(place, operands)])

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
        """The kernel answers for the whole batch, and the reference tells its elements apart."""
        checks = batch_to_front(operands, axes)
        each = jax.vmap(functools.partial(self.reference, for_gradient=for_gradient))
        return each(*meshes.replicate(checks)) * self(*checks, for_gradient=for_gradient), 0

    def partition(self, run: Callable[..., Array], *checks: IdCheck, **params: Any) -> Array:
        if (mesh := meshes.explicit_mesh(jax.tree.leaves(checks))) is None:
            return run(*checks, **params)
        axes = [next(iter(meshes.spec_of(check.ids)), ()) for check in checks]
        return _on_shards(functools.partial(run, **params), mesh, checks, axes)

    def partition_automatic(
        self, run: Callable[..., Array], layout: AutomaticLayout, *checks: IdCheck, **params: Any
    ) -> Array:
        axes = [layout.bag_axes(x.ids.shape[0]) if _can_split(x) else () for x in checks]
        return _on_shards(functools.partial(run, **params), layout.mesh, checks, axes)

    def native(
        self, call: Call, *checks: IdCheck, for_gradient: bool, shards: Operand = None, **_: object
    ) -> Arrays:
        operands: list[Array | None] = []
        for check in checks:
            if check.ids.ndim > _MAX_AXES:
                check = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 1 - _MAX_AXES), check)
            operands += [check.ids, check.offsets, jnp.array(check.heights, check.ids.dtype)]
        return call(*operands, shards, for_gradient=for_gradient)

    def examples(self, sample: Sample) -> Examples:
        """A failing check would print, so the only bad id here lies past the closing offset."""
        tail, heights = sample.ids.at[-1].set(-1), (sample.ROWS,) * 5
        checks = [
            IdCheck(tail, sample.batches[0].offsets, heights),
            IdCheck(sample.ids.reshape(-1, 5), None, heights),
        ]
        yield checks, {"for_gradient": True}


check_ids = _CheckIds("check_ids")


def reporting_bad_ids(ids: Array, num_rows: int, is_padding: Array | None = None) -> Array:
    """The same int32 or int64 ids, for a function that writes rows and passes over bad ones."""
    checked = ids if is_padding is None else jnp.where(is_padding, 0, ids)
    is_bad = check_ids(IdCheck(checked, None, (num_rows,)), for_gradient=False)
    # This adds 0, which XLA cannot know, so the check stays in the program without an effect.
    return ids + jnp.minimum(is_bad, 0).astype(ids.dtype)


def _can_split(check: IdCheck) -> bool:
    """Whether the first axis is neither a part's ids nor the tables."""
    needs_last_axis = check.offsets is not None or len(check.heights) > 1
    return check.ids.ndim > needs_last_axis


def _on_shards(
    run: Callable[..., Array],
    mesh: AbstractMesh,
    checks: Sequence[IdCheck],
    axes: Sequence[meshes.Axes],
) -> Array:
    """Each device checks the ids that it has. `axes` shard each check's first axis."""
    leaves, tree = compat.flatten(checks)

    def on_device(*own: Array) -> PyTree:
        shards = jnp.stack([meshes.shard_start(sharded, 1, np.int32) for sharded in axes])
        is_bad = run(*tree.unflatten(own), shards=shards)
        return jax.lax.psum(is_bad, tuple(dict.fromkeys(sum(axes, ()))))

    specs = [
        (sharded,) if sharded else ()
        for check, sharded in zip(checks, axes, strict=True)
        for _ in jax.tree.leaves(check)
    ]
    return meshes.map_shards(on_device, mesh, leaves, specs, [()])[0]
