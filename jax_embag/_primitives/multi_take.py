"""One kernel looks up an id in each of several tables, and another computes their gradients."""

import functools
import itertools
import operator

import jax
import jax.numpy as jnp

from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import Array, Arrays, DType, Function, PyTree, Shape
from jax_embag._ffi.platforms import Call, Work
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._primitives.bag_batching import merge_leading
from jax_embag._primitives.kernel import Kernel, Operands, Result
from jax_embag._primitives.pool import pool, pool_transpose, pool_with_vjp
from jax_embag._sharding import mesh as meshes

Shapes = tuple[Shape, ...]


class _MultiTake(Kernel[Array]):
    """The rows that `ids [B, F]` name in F tables, side by side."""

    native_on_automatic_mesh = False

    def __call__(self, ids: Array, *tables: Array, dtype: DType, nan_on_bad_id: bool) -> Array:
        """Uses the kernel for unsharded tables of the result's type, or else a `pool` for each."""
        arrays = jax.tree.leaves(tables)
        fits = all(x.dtype == dtype for x in arrays) and not meshes.explicit_mesh([ids, *arrays])
        call = super().__call__ if fits else self.reference
        return call(ids, *tables, dtype=dtype, nan_on_bad_id=nan_on_bad_id)

    def result_types(self, ids: Array, *tables: Array, dtype: DType, **_: bool) -> list[Result]:
        return [Result((ids.shape[0], sum(table.shape[1] for table in tables)), dtype)]

    def reference(self, ids: Array, *tables: Array, dtype: DType, nan_on_bad_id: bool) -> Array:
        kernel, rows = pool if self is multi_take else pool_with_vjp, []
        for field, table in enumerate(tables):
            bags = _field_bags(ids, field, table.shape[0]).replace(nan_on_bad_id=nan_on_bad_id)
            rows.append(kernel(bags, table, None, dtype=dtype))
        mesh, spec = meshes.explicit_mesh(rows), meshes.spec_of(ids)[:1]
        return jnp.concatenate([meshes.reshard(x, mesh, spec) for x in rows], axis=1)

    def uses_custom_vjp(self, tangents: Operands) -> bool:
        """False if any table is frozen, since the fused transpose would compute its gradient."""
        return all(tangent is not None for tangent in tangents[1:])

    def batch(self, operands: Operands, axes: Operands, **params: PyTree) -> PyTree:
        """The lookup stays a single call only if no table is batched."""
        if any(axis is not None for axis in axes[1:]):
            return super().batch(operands, axes, **params)
        ids = jnp.moveaxis(operands[0], axes[0], 0)
        joined = self(merge_leading(ids), *operands[1:], **params)
        return joined.reshape(*ids.shape[:2], joined.shape[1]), 0

    def native(self, call: Call, *operands: Array, nan_on_bad_id: bool, **_: DType) -> Arrays:
        return call(*operands, nan_on_bad_id=nan_on_bad_id)


class _MultiTakeTranspose(Kernel[Arrays]):
    """The dense gradients of tables of these `shapes`, from the cotangent of their joined rows."""

    multiple_results = True
    native_on_automatic_mesh = False

    def result_types(self, ids: Array, cotangent: Array, *, shapes: Shapes) -> list[Result]:
        return [Result(shape, cotangent.dtype) for shape in shapes]

    def reference(self, ids: Array, cotangent: Array, *, shapes: Shapes) -> Arrays:
        fields = split_fields(ids, cotangent, shapes)
        return [pool_transpose(*field, None, dtype=cotangent.dtype) for field in fields]

    def native(self, call: Call, ids: Array, cotangent: Array, *, shapes: Shapes) -> Arrays:
        widest = functools.reduce(jax.core.max_dim, (width for _, width in shapes))
        row_bytes = widest * accumulation_dtype(cotangent.dtype).itemsize
        return call(ids, cotangent, work=Work(len(shapes) * (ids.shape[0] + 1), row_bytes))


def _forward(ids: Array, *tables: Array, **params: PyTree) -> tuple[Array, Function]:
    """Saves the backward pass as a pytree that holds the ids, and no table."""
    transpose = functools.partial(multi_take_transpose, shapes=tuple(x.shape for x in tables))
    return multi_take(ids, *tables, **params), jax.tree_util.Partial(transpose, ids)


multi_take = _MultiTake("multi_take")
multi_take_transpose = _MultiTakeTranspose("multi_take_transpose")
multi_take_with_vjp = multi_take.with_custom_vjp(operator.call, _forward)


def split_fields(ids: Array, cotangent: Array, shapes: Shapes) -> list[tuple[BagCSR, Array]]:
    """Each table's bags, and its columns of the cotangent."""
    ends = itertools.accumulate(width for _, width in shapes)
    return [
        (_field_bags(ids, field, num_rows), cotangent[:, end - width : end])
        for field, ((num_rows, width), end) in enumerate(zip(shapes, ends, strict=True))
    ]


def _field_bags(ids: Array, field: int, num_rows: int) -> BagCSR:
    return BagCSR(ids=ids[:, field : field + 1], num_rows=num_rows)
