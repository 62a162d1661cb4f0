"""Joins blocks of columns from several matrices into one, and splits them again.

XLA's CPU compiler makes a separate loop for each slice, which with a hundred tables takes seconds
to compile and as long as the lookups to run. Its GPU compiler fuses them well.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_embag._base import trace_edits
from jax_embag._base.types import Array, Arrays, PyTree, Shape
from jax_embag._ffi.platforms import Call
from jax_embag._primitives.bag_batching import merge_leading
from jax_embag._primitives.kernel import Kernel, Operands, Output, Result, batch_to_front

# For each block of the joined matrix: the part that it takes its next columns from, and how many.
Blocks = tuple[tuple[int, int], ...]


def _widths_by_part(blocks: Blocks) -> list[list[int]]:
    widths: list[list[int]] = [[] for _ in range(1 + max(part for part, _ in blocks))]
    for part, width in blocks:
        widths[part].append(width)
    return widths


def fits_kernels(shape: Shape) -> bool:
    """Whether kernels can address features inside a matrix. They number its elements in 31 bits."""
    return all(isinstance(size, int) for size in shape) and 0 < math.prod(shape) < 2**31 - 1


def feature_starts(blocks: Blocks, part: int, width: int) -> tuple[int, ...]:
    """The joined matrix's column at which each feature of a part starts. Each is `width` wide."""
    ends = itertools.accumulate(size for _, size in blocks)
    own = ((end - size, end) for (of, size), end in zip(blocks, ends, strict=True) if of == part)
    return tuple(start for span in own for start in range(*span, width))


def find_columns(rows: Array) -> tuple[Array, tuple[int, ...]]:
    """Finds the matrix that holds `rows`, so that a kernel can read them there without a copy.

    If `jit` has recorded them as features that were split from a joined matrix, it returns that
    matrix and their `feature_starts`. Otherwise it returns `rows` as the one feature of itself.
    """
    made = trace_edits.producer(rows)
    while made and made.primitive is jax.lax.reshape_p and made.params["dimensions"] is None:
        made = trace_edits.producer(made.operands[0])
    if made and made.primitive is split_columns.primitive and fits_kernels(made.operands[0].shape):
        blocks, width = made.params["blocks"], rows.shape[1]
        if width and not any(size % width for size in _widths_by_part(blocks)[made.position]):
            return made.operands[0], feature_starts(blocks, made.position, width)
    return rows, (0,)


class _Columns(Kernel[Output]):
    """The rules that the two kernels share. Each is the other's transpose."""

    cpu_only = True
    native_on_automatic_mesh = False

    def jvp(self, operands: Operands, tangents: Operands, *, blocks: Blocks) -> PyTree:
        pairs = zip(operands, tangents, strict=True)
        dots = [jnp.zeros_like(x) if dot is None else dot for x, dot in pairs]
        return self(*operands, blocks=blocks), self(*dots, blocks=blocks)

    def batch(self, operands: Operands, axes: Operands, *, blocks: Blocks) -> PyTree:
        batched = batch_to_front(operands, axes)
        output = self(*map(merge_leading, batched), blocks=blocks)
        return jax.tree.map(lambda x: x.reshape(*batched[0].shape[:2], x.shape[1]), output), 0

    def native(self, call: Call, *operands: Array, blocks: Blocks) -> Arrays:
        return call(*operands, blocks=np.array(blocks, np.int64).ravel())


class _JoinColumns(_Columns[Array]):
    def result_types(self, *parts: Array, blocks: Blocks) -> list[Result]:
        return [Result((parts[0].shape[0], sum(width for _, width in blocks)), parts[0].dtype)]

    def reference(self, *parts: Array, blocks: Blocks) -> Array:
        pairs = zip(parts, _widths_by_part(blocks), strict=True)
        pieces = [iter(jax.lax.split(x, widths, axis=x.ndim - 1)) for x, widths in pairs]
        return jax.lax.concatenate([next(pieces[part]) for part, _ in blocks], parts[0].ndim - 1)

    def transpose(self, cotangent: Array, *parts: PyTree, blocks: Blocks) -> Arrays:
        pairs = zip(parts, split_columns(cotangent, blocks=blocks), strict=True)
        return [piece for part, piece in pairs if ad.is_undefined_primal(part)]


class _SplitColumns(_Columns[Arrays]):
    multiple_results = True

    def result_types(self, joined: Array, *, blocks: Blocks) -> list[Result]:
        return [Result((joined.shape[0], sum(x)), joined.dtype) for x in _widths_by_part(blocks)]

    def reference(self, joined: Array, *, blocks: Blocks) -> Arrays:
        pieces: list[list[Array]] = [[] for _ in _widths_by_part(blocks)]
        split = jax.lax.split(joined, [width for _, width in blocks], axis=1)
        for (part, _), piece in zip(blocks, split, strict=True):
            pieces[part].append(piece)
        return [jax.lax.concatenate(of_part, 1) for of_part in pieces]

    def transpose(self, cotangents: Arrays, _: PyTree, *, blocks: Blocks) -> Arrays:
        return [join_columns(*cotangents, blocks=blocks)]


join_columns = _JoinColumns("join_columns")
split_columns = _SplitColumns("split_columns")
