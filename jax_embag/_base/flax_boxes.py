"""Handles the boxes in which Flax's `with_partitioning` wraps a table and its mesh axes.

Linen's boxes are pytrees. NNX's boxes are not, and hold the table as `raw_value`.
"""

import contextlib
from collections.abc import Callable

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_embag._base.types import Array, DType, Function, PyTree, Shape


def map_boxed(function: Callable[[Array], Array], value: PyTree) -> PyTree:
    """Applies the function to the table, and keeps its box if it has one."""
    if hasattr(value, "raw_value"):
        value.raw_value = function(value.raw_value)
        return value
    return jax.tree.map(function, value)


def unboxed(value: PyTree) -> Array:
    table: Array = jax.tree.leaves(getattr(value, "raw_value", value))[0]
    return table


def _spec_on(mesh: AbstractMesh, box: object) -> PartitionSpec | None:
    """The box's sharding, or None if it names no axes, or logical ones that only Flax resolves."""
    names = getattr(box, "names", None) or getattr(box, "metadata", {}).get("out_sharding")
    if not isinstance(names, tuple | PartitionSpec):
        return None
    axes = jax.tree.leaves(tuple(names))
    return PartitionSpec(*names) if axes and set(axes) <= set(mesh.axis_names) else None


def sharded_initializer(initialize: Function) -> Function:
    """Wraps an initializer so that, under `jax.set_mesh`, each device draws only its shard.

    Flax would draw the whole table on every device, and shard it afterwards.
    """

    def sharded(key: Array, shape: Shape, dtype: DType) -> PyTree:
        mesh, boxes = jax.sharding.get_abstract_mesh(), []

        def draw(key: Array) -> Array:
            boxes.append(box := initialize(key, shape, dtype))
            return unboxed(box)

        # Trace the initializer once to see its box. One that cannot be traced runs unsharded.
        if not mesh.empty:
            with contextlib.suppress(jax.errors.JAXTypeError):
                jax.eval_shape(draw, key)
        if not boxes or (spec := _spec_on(mesh, boxes[0])) is None:
            return initialize(key, shape, dtype)
        if mesh.explicit_axes:
            table = jax.jit(jax.sharding.auto_axes(draw, out_sharding=spec))(key)
        else:
            table = jax.jit(draw, out_shardings=spec)(key)
        return map_boxed(lambda _: table, boxes[0])

    return sharded
