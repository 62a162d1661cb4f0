"""Lookups in several tables of one type as a single call, and their `custom_vjp` gradient."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_embag import _mesh
from jax_embag._backends import native as native_kernels
from jax_embag._backends.matrix import BagMatrix
from jax_embag._backends.platforms import Platform
from jax_embag._ops import gradients
from jax_embag._primitives import folding, sums
from jax_embag._primitives.rules import jvp_of_perturbed
from jax_embag._primitives.shortcut import Shortcut
from jax_embag._types import Arrays, DType

Shapes = tuple[tuple[int, ...], ...]


def _field(ids: jax.Array, field: int, num_rows: int, poison: bool, native: bool) -> BagMatrix:
    return BagMatrix(ids=ids[:, field : field + 1], num_rows=num_rows, poison=poison, native=native)


def _take_each(
    ids: jax.Array, *tables: jax.Array, dtype: DType, poison: bool, forward_mode: bool, native: bool
) -> Arrays:
    pool = gradients.pool(forward_mode)
    rows = [
        pool(_field(ids, field, table.shape[0], poison, native), table, None, dtype=dtype)
        for field, table in enumerate(tables)
    ]
    mesh, bags = _mesh.explicit_mesh(rows), _mesh.spec_of(ids)[:1]
    return [jnp.concatenate([_mesh.placed(x, mesh, bags) for x in rows], axis=1)]


def _take_all(on: Platform, ids: jax.Array, *tables: jax.Array, poison: bool, **_: Any) -> Arrays:
    return [native_kernels.multi_take(on, ids, tables, poison=poison)]


def _take_types(ids: Any, *tables: Any, dtype: DType, **_: Any) -> list[tuple[Any, DType]]:
    return [((ids.shape[0], sum(table.shape[1] for table in tables)), dtype)]


def each(
    ids: jax.Array, cotangent: jax.Array, *, shapes: Shapes, native: bool
) -> list[tuple[BagMatrix, jax.Array]]:
    """Each table's bags, and its columns of the cotangent."""
    ends = itertools.accumulate(width for _, width in shapes)
    return [
        (_field(ids, field, num_rows, False, native), cotangent[:, end - width : end])
        for field, ((num_rows, width), end) in enumerate(zip(shapes, ends, strict=True))
    ]


def transpose_each(ids: jax.Array, cotangent: jax.Array, **params: Any) -> Arrays:
    own = each(ids, cotangent, **params)
    return [sums.pool_transpose(*field, None, dtype=cotangent.dtype) for field in own]


def _transpose_types(_: Any, cotangent: Any, *, shapes: Shapes, **__: Any) -> list[tuple[Any, Any]]:
    return [(shape, cotangent.dtype) for shape in shapes]


class _Take(Shortcut):
    """Stays one call when only the ids are batched, or when every table is differentiated."""

    def jvp(self, arrays: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
        if params["forward_mode"] or any(type(tangent) is ad.Zero for tangent in tangents[1:]):
            return super().jvp(arrays, tangents, **params)
        shapes = tuple(table.shape for table in arrays[1:])
        function = functools.partial(_take_with_vjp, tuple(params.items()), shapes)
        return jvp_of_perturbed(function, arrays, [None, *tangents[1:]])

    def batch(self, arrays: Arrays, axes: Sequence[Any], **params: Any) -> Any:
        if any(axis is not None for axis in axes[1:]):
            return super().batch(arrays, axes, **params)
        ids = jnp.moveaxis(arrays[0], axes[0], 0)
        (joined,) = self(folding.merge(ids), *arrays[1:], **params)
        return [joined.reshape(*ids.shape[:2], joined.shape[1])], [0]


_take = _Take("multi_take", _take_each, _take_all, _take_types)
take_transpose = Shortcut(
    "multi_take_transpose", transpose_each, native_kernels.multi_take_transpose, _transpose_types
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _take_with_vjp(params: Any, shapes: Shapes, ids: jax.Array, *tables: jax.Array) -> Any:
    return _take(ids, *tables, **dict(params))


def _take_forward(params: Any, _: Shapes, ids: jax.Array, *tables: jax.Array) -> Any:
    # forward_mode lets jax.hessian differentiate this pass.
    return _take(ids, *tables, **dict(params, forward_mode=True)), ids


def _take_backward(params: Any, shapes: Shapes, ids: jax.Array, cotangents: Arrays) -> Any:
    return None, *take_transpose(ids, *cotangents, shapes=shapes, native=dict(params)["native"])


_take_with_vjp.defvjp(_take_forward, _take_backward)


def take_fields(ids: jax.Array, tables: Arrays, *, dtype: DType, **params: bool) -> jax.Array:
    """The rows that `ids [B, F]` name, side by side. `params` are those of `_take_each`."""
    one_call = all(table.dtype == dtype for table in tables) and not _mesh.explicit_mesh(
        [ids, *tables]
    )
    return (_take if one_call else _take_each)(ids, *tables, dtype=dtype, **params)[0]
