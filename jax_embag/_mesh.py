"""How arrays lie on a mesh's explicit axes. Without such axes, nothing here has any effect."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

# The mesh axes that one axis of an array is split over, the slowest first.
Axes = tuple[str, ...]
# Those of its first axes. It is whole along the rest.
Spec = tuple[Axes, ...]


def _type(x: Any) -> Any:
    return x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)


def explicit_mesh(arrays: Sequence[Any]) -> Any:
    """The mesh of the first array, or type, that lies on one with explicit axes; or None."""
    meshes = (_type(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec_of(x: Any) -> Spec:
    """With an entry for every axis."""
    aval = _type(x)
    entries = (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in entries)


def without(axes: Axes, *taken: Axes) -> Axes:
    return tuple(axis for axis in axes if not any(axis in other for other in taken))


def count(mesh: Any, axes: Axes) -> int:
    """How many shards these axes make."""
    return math.prod(mesh.shape[axis] for axis in axes)


def _partition(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def sharding(mesh: Any, spec: Spec) -> NamedSharding:
    return NamedSharding(mesh, _partition(spec))


def placed(x: Any, mesh: Any, spec: Spec = ()) -> Any:
    """The same value, moved if it lies otherwise. Its cotangent is moved back."""
    if mesh is None or x is None:
        return x
    if _type(x).sharding.mesh == mesh and spec_of(x) == (*spec, *[()] * x.ndim)[: x.ndim]:
        return x
    return jax.sharding.reshard(x, sharding(mesh, spec))


def like(x: Any, other: Any) -> Any:
    return placed(x, explicit_mesh([other, *jax.tree.leaves(x)]), spec_of(other))


def regrouped(x: jax.Array, leading: tuple[Any, ...], kept: int = 0) -> jax.Array:
    """Reshapes all but the last `kept` axes to `leading`. Of those, only the first may be split."""
    shape, mesh, spec = (*leading, *x.shape[x.ndim - kept :]), explicit_mesh([x]), spec_of(x)
    if mesh is None:
        return x.reshape(shape)
    first = spec[0] if x.ndim > kept else ()
    new = (*[first, *[()] * len(leading)][: len(leading)], *spec[x.ndim - kept :])
    return jax.lax.reshape(x, shape, out_sharding=sharding(mesh, new))


def whole(tree: Any) -> Any:
    """Gives every device all of each array."""
    return jax.tree.map(lambda x: placed(x, explicit_mesh([x])), tree)


def full_for_rows(table: Any, value: Any, dtype: Any) -> jax.Array:
    """A number for each row, on the devices that hold that row."""
    known = not isinstance(table, jax.core.Tracer) and getattr(table, "sharding", None)
    if isinstance(known, NamedSharding):  # It also tells of the axes that are not explicit.
        own = known.update(spec=PartitionSpec(*known.spec[:1]))
        return jnp.full(table.shape[:1], value, dtype, device=own)
    numbers = jnp.full(jnp.shape(table)[:1], value, dtype)
    result: jax.Array = placed(numbers, explicit_mesh([table]), spec_of(table)[:1])
    return result


def on_each_shard(
    function: Callable[..., Sequence[jax.Array]],
    mesh: Any,
    arrays: Sequence[jax.Array],
    in_specs: Sequence[Spec],
    out_specs: Sequence[Spec],
) -> Sequence[jax.Array]:
    """Nothing checks that the devices agree on a result where its spec says that they do."""
    # jax 0.11.2's compiler can crash on an empty operand, so each device makes its own.
    sent = [i for i, x in enumerate(arrays) if 0 not in x.shape]

    def empty(x: jax.Array, spec: Spec) -> jax.Array:
        axes = zip(x.shape, (*spec, *[()] * x.ndim), strict=False)
        return jax.numpy.zeros([size // count(mesh, own) for size, own in axes], x.dtype)

    def on_shard(*shards: jax.Array) -> tuple[jax.Array, ...]:
        given, pairs = dict(zip(sent, shards, strict=True)), zip(arrays, in_specs, strict=True)
        return tuple(
            function(*(given[i] if i in given else empty(*x) for i, x in enumerate(pairs)))
        )

    results: Sequence[jax.Array] = jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=tuple(_partition(in_specs[i]) for i in sent),
        out_specs=tuple(map(_partition, out_specs)),
        axis_names=frozenset(mesh.explicit_axes),
        check_vma=False,
    )(*(placed(arrays[i], mesh, in_specs[i]) for i in sent))
    return results


def first_of_shard(axes: Axes, size: int, dtype: Any) -> Any:
    """Inside `on_each_shard`: where this device's `size` rows or columns start."""
    return (
        jax.lax.axis_index(axes).astype(dtype) * np.asarray(size, dtype)
        if axes
        else np.zeros((), dtype)
    )
