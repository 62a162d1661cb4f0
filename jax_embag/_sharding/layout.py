"""Tells a kernel how its operands are sharded, on any kind of mesh.

On explicit mesh axes, an array's type holds its sharding. On automatic axes it does not, so a table
is assumed to be sharded like the program's inputs of the same shape. Results never depend on that
guess: if it is wrong, XLA moves the data.
"""

import dataclasses
import math
import threading
import warnings
from collections.abc import Sequence
from typing import Any, Self, cast

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_embag._base import compat
from jax_embag._base.compat import ProgramInput
from jax_embag._base.types import ArrayType, PyTree, Shape
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import TableSharding

# An array of up to this many elements is cheap to replicate on every device.
_SMALL = 2**16


class UnknownShardingError(Exception):
    """The program's inputs do not tell how an operand is sharded."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh that a kernel's call is split over.

    Attributes:
        mesh: None on one device, and inside a `shard_map` over all the mesh's axes.
        inputs: on a mesh with automatic axes, the program's inputs, from which sharding is guessed.
    """

    mesh: AbstractMesh | None
    inputs: Sequence[ProgramInput] | None = None

    @classmethod
    def of(cls, operands: PyTree) -> Self:
        """The layout that the operands' types give."""
        return cls(meshes.explicit_mesh(jax.tree.leaves(operands)))

    @classmethod
    def guess(cls, context: mlir.LoweringRuleContext) -> Self:
        """Infers the layout from the program's inputs, for a program that XLA partitions."""
        inputs = compat.program_inputs(context)
        typed = [x.sharding.mesh for x in cast(Sequence[ArrayType], context.avals_in)]
        known = [jax.sharding.get_abstract_mesh(), *typed, *(x.mesh for x in inputs)]
        mesh = next((x for x in known if x is not None and not x.empty), None)
        if mesh is None or _manual_axes(context) or not mesh.are_all_axes_auto:
            raise UnknownShardingError("the mesh is not known, or only some axes are automatic")
        return cls(cast(AbstractMesh, mesh), inputs)

    @property
    def is_guessed(self) -> bool:
        return self.inputs is not None

    def table(self, shape: Shape, typed: TableSharding | None) -> TableSharding:
        """The sharding of a table or of its optimizer state. `typed` is what its type says."""
        if self.inputs is None:
            return dataclasses.replace(typed or TableSharding(None), mesh=self.mesh)
        specs = {self._spec(x) for x in self.inputs if x.shape == shape and not x.holds_ids}
        if len(specs) == 1 and (spec := specs.pop()) is not None:
            if len(shape) <= 2 or not any(spec[1:]):
                return TableSharding(self.mesh, *spec[:2])
        elif isinstance(size := math.prod(shape), int) and size <= _SMALL:
            return TableSharding(self.mesh)
        raise UnknownShardingError(
            f"the arguments of the jitted function do not tell how a table of {shape} is split"
        )

    def bag_axes(self, length: int, typed: meshes.Axes) -> meshes.Axes:
        """The mesh axes that shard `length` bags or parts. `typed` is what the ids' type says."""
        if self.inputs is None:
            return typed
        specs = [self._spec(x) for x in self.inputs if x.holds_ids]
        axes = next((spec[0] for spec in specs if spec and spec[0]), ())
        fits = isinstance(length, int) and length % meshes.num_shards(self.mesh, axes) == 0
        return axes if fits else ()

    def _spec(self, x: ProgramInput) -> meshes.Spec | None:
        assert self.mesh is not None
        return x.spec if x.mesh is None or x.mesh.shape == self.mesh.shape else None


_warned = threading.Event()


def warn_of_automatic_mesh(reason: str) -> None:
    if _warned.is_set():
        return
    warnings.warn(
        f"On this mesh, jax_embag takes the slower pure-JAX path, because {reason}. Make the mesh "
        "with jax.make_mesh(shape, names, axis_types=(jax.sharding.AxisType.Explicit,) * "
        "len(names)), or pass the table to the jitted function as an argument.",
        stacklevel=1,
    )
    _warned.set()


def is_partitioned_by_xla(context: mlir.LoweringRuleContext) -> bool:
    """Whether XLA, and not the program, will choose how to shard what a lowering rule emits."""
    axes: Any = context.module_context.axis_context
    devices = axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", 1)
    known = _manual_axes(context)
    explicit = meshes.explicit_mesh(cast(Sequence[ArrayType], context.avals_in))
    mesh = axes.mesh if known else explicit
    if mesh is None:
        return bool(devices > 1) and not jax.sharding.get_abstract_mesh().are_all_axes_explicit
    known |= set(explicit.explicit_axes if explicit else ())
    return any(size > 1 for name, size in mesh.shape.items() if name not in known)


def squeezed_shapes(context: mlir.LoweringRuleContext) -> frozenset[Shape]:
    """The shapes of the inputs that `pmap` hands to each device without their leading axis of 1."""
    if not (manual := _manual_axes(context)):
        return frozenset()
    mesh = cast(Any, context.module_context.axis_context).mesh
    devices = meshes.num_shards(mesh, tuple(manual))
    inputs = {x.shape for x in compat.program_inputs(context)}
    shapes = {shape[1:] for shape in inputs if shape[:1] == (devices,)}
    return frozenset(shapes - inputs)


def _manual_axes(context: mlir.LoweringRuleContext) -> set[str]:
    return set(getattr(context.module_context.axis_context, "manual_axes", ()))
