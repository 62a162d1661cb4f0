"""The gradients of several tables, from the cotangent of their joined rows, as a single call."""

import itertools
from typing import Any

import jax

from jax_embag._backends import native as native_kernels
from jax_embag._backends.matrix import BagMatrix
from jax_embag._primitives import sums
from jax_embag._primitives.shortcut import Shortcut
from jax_embag._types import Arrays

Shapes = tuple[tuple[int, ...], ...]


def bags_of(ids: jax.Array, field: int, num_rows: int, poison: bool, native: bool) -> BagMatrix:
    return BagMatrix(ids=ids[:, field : field + 1], num_rows=num_rows, poison=poison, native=native)


def each(
    ids: jax.Array, cotangent: jax.Array, *, shapes: Shapes, native: bool
) -> list[tuple[BagMatrix, jax.Array]]:
    """Each table's bags, and its columns of the cotangent."""
    ends = itertools.accumulate(width for _, width in shapes)
    return [
        (bags_of(ids, field, num_rows, False, native), cotangent[:, end - width : end])
        for field, ((num_rows, width), end) in enumerate(zip(shapes, ends, strict=True))
    ]


def transpose_each(ids: jax.Array, cotangent: jax.Array, **params: Any) -> Arrays:
    own = each(ids, cotangent, **params)
    return [sums.pool_transpose(*field, None, dtype=cotangent.dtype) for field in own]


def _transpose_types(_: Any, cotangent: Any, *, shapes: Shapes, **__: Any) -> list[tuple[Any, Any]]:
    return [(shape, cotangent.dtype) for shape in shapes]


take_transpose = Shortcut(
    "multi_take_transpose", transpose_each, native_kernels.multi_take_transpose, _transpose_types
)
