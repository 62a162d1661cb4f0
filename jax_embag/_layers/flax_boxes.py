"""Tables inside Flax's partitioning boxes. Linen's boxes are pytrees, and NNX's are not."""

import contextlib
from collections.abc import Callable

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_embag._base.types import Array, DType, Function, PyTree
from jax_embag._layers.specs import Shape


def map_boxed(function: Callable[[Array], Array], value: PyTree) -> PyTree:
    if hasattr(value, "raw_value"):
        value.raw_value = function(value.raw_value)
        return value
    return jax.tree.map(function, value)


def unboxed(value: PyTree) -> Array:
    table: Array = jax.tree.leaves(getattr(value, "raw_value", value))[0]
    return table


def _spec_on(mesh: AbstractMesh, box: object) -> PartitionSpec | None:
    """None if the box names no axes, or logical ones, which only Flax can resolve."""
    names = getattr(box, "names", None) or getattr(box, "metadata", {}).get("out_sharding")
    if not isinstance(names, tuple | PartitionSpec):
        return None
    axes = jax.tree.leaves(tuple(names))
    return PartitionSpec(*names) if axes and set(axes) <= set(mesh.axis_names) else None


def sharded_initializer(initialize: Function) -> Function:
    """Under `jax.set_mesh`, each device draws only its own part of an annotated table.

    Flax would draw the whole table on every device, and shard it afterwards.
    """

    def sharded(key: Array, shape: Shape, dtype: DType) -> PyTree:
        mesh, boxes = jax.sharding.get_abstract_mesh(), []

        def draw(key: Array) -> Array:
            boxes.append(box := initialize(key, shape, dtype))
            return unboxed(box)

        if not mesh.empty:  # An initializer that needs a concrete key runs unsharded.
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
