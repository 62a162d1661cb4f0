"""Lookups in several tables of one type as a single call, and their `custom_vjp` gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_embag import _mesh
from jax_embag._backends import native as native_kernels
from jax_embag._ops import gradients
from jax_embag._primitives import folding
from jax_embag._primitives.fields import Shapes, bags_of, take_transpose
from jax_embag._primitives.rules import jvp_of_perturbed
from jax_embag._primitives.shortcut import Shortcut
from jax_embag._types import Arrays, DType


def _take_each(
    ids: jax.Array, *tables: jax.Array, dtype: DType, poison: bool, forward_mode: bool, native: bool
) -> Arrays:
    pool = gradients.pool(forward_mode)
    rows = [
        pool(bags_of(ids, field, table.shape[0], poison, native), table, None, dtype=dtype)
        for field, table in enumerate(tables)
    ]
    mesh, bags = _mesh.explicit_mesh(rows), _mesh.spec_of(ids)[:1]
    return [jnp.concatenate([_mesh.placed(x, mesh, bags) for x in rows], axis=1)]


def _take_types(ids: Any, *tables: Any, dtype: DType, **_: Any) -> list[tuple[Any, DType]]:
    return [((ids.shape[0], sum(table.shape[1] for table in tables)), dtype)]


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


_take = _Take("multi_take", _take_each, native_kernels.multi_take, _take_types)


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
