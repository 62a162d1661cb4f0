"""Flax's partitioning annotations, which box a table: in a pytree for Linen, and not for NNX."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jax_embag._layers.specs import Shape


def map_boxed(function: Callable[[Any], Any], value: Any) -> Any:
    if hasattr(value, "raw_value"):
        value.raw_value = function(value.raw_value)
        return value
    return jax.tree.map(function, value)


def _spec_on(mesh: Any, box: Any) -> PartitionSpec | None:
    """None if the box names no axes, or logical ones, which only Flax can resolve."""
    names = getattr(box, "names", None) or getattr(box, "metadata", {}).get("out_sharding")
    if not isinstance(names, tuple | PartitionSpec):
        return None
    axes = jax.tree.leaves(tuple(names))
    return PartitionSpec(*names) if axes and set(axes) <= set(mesh.axis_names) else None


def drawn_in_place(initialize: Callable[..., Any]) -> Callable[..., Any]:
    """Under `jax.set_mesh`, each device draws only its own part of an annotated table.

    Flax would draw the whole table on every device, and shard it afterwards.
    """

    def sharded(key: jax.Array, shape: Shape, dtype: Any) -> Any:
        mesh, boxes = jax.sharding.get_abstract_mesh(), []

        def unboxed(key: jax.Array) -> Any:
            boxes.append(box := initialize(key, shape, dtype))
            return jax.tree.leaves(getattr(box, "raw_value", box))[0]

        if not mesh.empty:
            with contextlib.suppress(jax.errors.JAXTypeError):  # It needs its key's value.
                jax.eval_shape(unboxed, key)
        if not boxes or (spec := _spec_on(mesh, boxes[0])) is None:
            return initialize(key, shape, dtype)
        if mesh.explicit_axes:
            table = jax.jit(jax.sharding.auto_axes(unboxed, out_sharding=spec))(key)
        else:
            table = jax.jit(unboxed, out_shardings=spec)(key)
        return map_boxed(lambda _: table, boxes[0])

    return sharded
