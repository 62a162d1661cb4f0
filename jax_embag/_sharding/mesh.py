"""Reads and sets how arrays lie on a mesh's explicit axes. Without such axes, it has no effect."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_embag._base.compat import flatten
from jax_embag._base.types import (
    Array,
    ArrayLike,
    Arrays,
    ArrayType,
    DTypeLike,
    Function,
    PyTree,
    Shape,
    Shaped,
)

# The mesh axes that one axis of an array is sharded over, from major to minor.
Axes = tuple[str, ...]
# Mesh axes for each leading axis of an array; its other axes are replicated. `P("x", None)` is
# `(("x",), ())`.
Spec = tuple[Axes, ...]
# For each operand of a call: the spec of its arrays, or a function that gives each array's spec.
OperandSpecs = Sequence[Spec | Callable[[Array], Spec]]

Tree = TypeVar("Tree")


def type_of(x: Shaped | ArrayLike) -> ArrayType:
    """The abstract type of `x`. For a quantized table, it is the type of the packed bytes."""
    x = getattr(x, "packed", x)
    return x if isinstance(x, jax.core.ShapedArray) else cast(ArrayType, jax.typeof(x))


def explicit_mesh(arrays: Iterable[Shaped | ArrayLike]) -> AbstractMesh | None:
    """The first of the arrays' meshes that has explicit axes."""
    meshes = (cast(AbstractMesh, type_of(x).sharding.mesh) for x in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec_of(x: Shaped | ArrayLike) -> Spec:
    """The array's spec, with an entry for each of its axes."""
    aval = type_of(x)
    entries = (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in entries)


def without(axes: Axes, taken: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in taken)


def num_shards(mesh: AbstractMesh | None, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes) if mesh else 1


def _partition(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def sharding_of(mesh: AbstractMesh, spec: Spec) -> NamedSharding:
    return NamedSharding(mesh, _partition(spec))


def result_type(
    operand: ArrayType, shape: Shape, dtype: DTypeLike, spec: Spec, mesh: AbstractMesh | None = None
) -> ArrayType:
    """A result's type, with `operand`'s varying manual axes and, by default, its mesh."""
    sharding = NamedSharding(mesh or operand.sharding.mesh, _partition(spec))
    changes = {"shape": shape, "dtype": np.dtype(dtype), "weak_type": False, "sharding": sharding}
    return cast(ArrayType, operand.update(**changes))


def reshard(x: Array, mesh: AbstractMesh | None, spec: Spec = ()) -> Array:
    """Moves the array to this spec, unless it has it already. Its cotangent is moved back."""
    if mesh is None or not mesh.explicit_axes:
        return x
    if type_of(x).sharding.mesh == mesh and spec_of(x) == (*spec, *[()] * x.ndim)[: x.ndim]:
        return x
    return cast(Array, jax.sharding.reshard(x, sharding_of(mesh, spec)))


def reshard_like(x: Array, other: Array) -> Array:
    return reshard(x, explicit_mesh([other, x]), spec_of(other))


def replicate(tree: Tree) -> Tree:
    """Gives every device a full copy of each array."""
    return cast(Tree, jax.tree.map(lambda x: reshard(x, explicit_mesh([x])), tree))


def gather_leading(tree: Tree, count: int) -> Tree:
    """Unshards each array's first `count` axes, and leaves its later axes as they are."""

    def gather(x: Array) -> Array:
        return reshard(x, explicit_mesh([x]), ((),) * count + spec_of(x)[count:])

    return cast(Tree, jax.tree.map(gather, tree))


def shard_leading(tree: Tree, axes: Axes) -> Tree:
    """Shards each array's first axis over `axes`, and gathers its other axes."""
    mesh = explicit_mesh(jax.tree.leaves(tree))
    return cast(Tree, jax.tree.map(lambda x: reshard(x, mesh, (axes,)), tree))


def reshape_leading(x: Array, leading: Shape, kept: int = 0) -> Array:
    """Reshapes the axes before the last `kept` to `leading`. Only their first may be sharded."""
    shape, mesh, spec = (*leading, *x.shape[x.ndim - kept :]), explicit_mesh([x]), spec_of(x)
    if mesh is None:
        return x.reshape(shape)
    first = spec[0] if x.ndim > kept else ()
    new = (*[first, *[()] * len(leading)][: len(leading)], *spec[x.ndim - kept :])
    return jax.lax.reshape(x, shape, out_sharding=sharding_of(mesh, new))


def full_for_rows(table: Array, value: ArrayLike, dtype: DTypeLike) -> Array:
    """A vector with `value` for each row of the table, on the devices that hold that row."""
    # A concrete array's sharding also covers automatic axes, which its type leaves out.
    known = not isinstance(table, jax.core.Tracer) and getattr(table, "sharding", None)
    if isinstance(known, NamedSharding):
        sharding = known.update(spec=PartitionSpec(*known.spec[:1]))
        return jnp.full(table.shape[:1], value, dtype, device=sharding)
    numbers = jnp.full(jnp.shape(table)[:1], value, dtype)
    return reshard(numbers, explicit_mesh([table]), spec_of(table)[:1])


def _specs_by_leaf(operands: Sequence[PyTree], specs: OperandSpecs) -> list[Spec]:
    return [
        (spec(leaf) if callable(spec) else spec)[: leaf.ndim]
        for operand, spec in zip(operands, specs, strict=True)
        for leaf in jax.tree.leaves(operand)
    ]


def place(operands: Sequence[PyTree], mesh: AbstractMesh | None, specs: OperandSpecs) -> PyTree:
    """Moves each operand's arrays to that operand's spec."""
    if mesh is None:
        return operands
    leaves, tree = flatten(operands)
    pairs = zip(leaves, _specs_by_leaf(operands, specs), strict=True)
    return tree.unflatten(reshard(leaf, mesh, spec) for leaf, spec in pairs)


def map_shards(
    function: Function,
    mesh: AbstractMesh | None,
    operands: Sequence[PyTree],
    in_specs: OperandSpecs,
    out_specs: Sequence[Spec],
) -> Arrays:
    """Calls `function` on each device's shards of the operands, and gives its result's leaves.

    It is a `shard_map` over the mesh's explicit axes, or over all its axes if none is explicit.
    Without a mesh it is one plain call. Nothing checks that the devices agree on a result whose
    spec says that it is replicated.
    """
    if mesh is None:
        return jax.tree.leaves(function(*operands))
    (leaves, tree), specs = flatten(operands), _specs_by_leaf(operands, in_specs)
    # jax 0.11.2's compiler can crash on an empty operand, so those are made inside the `shard_map`.
    sent = [i for i, x in enumerate(leaves) if 0 not in x.shape]

    def empty_shard(i: int) -> Array:
        sizes = zip(leaves[i].shape, (*specs[i], *[()] * leaves[i].ndim), strict=False)
        return jnp.zeros([size // num_shards(mesh, axes) for size, axes in sizes], leaves[i].dtype)

    def on_device(*shards: Array) -> Arrays:
        received = dict(zip(sent, shards, strict=True))
        local = (received[i] if i in received else empty_shard(i) for i in range(len(leaves)))
        return jax.tree.leaves(function(*tree.unflatten(local)))

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=tuple(_partition(specs[i]) for i in sent),
        out_specs=[*map(_partition, out_specs)],
        axis_names=frozenset(mesh.explicit_axes or mesh.axis_names),
        check_vma=False,
    )(*(reshard(leaves[i], mesh, specs[i]) for i in sent))


def map_parts(function: Function, *args: PyTree) -> PyTree:
    """Maps `function` over the first axis of the arrays. Each device takes the parts that it holds.

    Unlike `vmap`, it calls a kernel once for each part, and does not use the kernel's batch rule.
    """

    def on_device(*parts: PyTree) -> PyTree:
        if len(jax.tree.leaves(parts)[0]) != 1:
            return jax.lax.map(lambda part: function(*part), parts)
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], parts)))

    leaves = jax.tree.leaves(args)
    if not (axes := max(spec_of(x)[0] for x in leaves)):
        return on_device(*args)
    spec = _partition((axes,))
    mapped = jax.shard_map(
        on_device,
        mesh=explicit_mesh(leaves),
        in_specs=spec,
        out_specs=spec,
        axis_names=frozenset(axes),
    )
    return mapped(*shard_leading(args, axes))


def shard_start(axes: Axes, size: int, dtype: DTypeLike) -> Array:
    """Inside a `shard_map`: the first row or column of this device's shard of `size`."""
    if not axes:
        return jnp.zeros((), dtype)
    return jax.lax.axis_index(axes).astype(dtype) * np.asarray(size, dtype)


def vary_together(arrays: Arrays) -> Arrays:
    """Inside `shard_map`, casts the arrays to vary over the same mesh axes.

    The cast's transpose sums over devices, which a replicated table's gradient needs.
    """
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    joint = frozenset().union(*axes)
    return [
        x if varying == joint else jax.lax.pcast(x, tuple(sorted(joint - varying)), to="varying")
        for x, varying in zip(arrays, axes, strict=True)
    ]
