"""Runs a kernel on each shard of a table, and combines the results.

All this happens when a primitive is lowered. Differentiation, `vmap` and the search for row-sparse
gradients see one primitive on whole arrays, and so need no rules for collectives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _mesh
from jax_embag._backends import pure
from jax_embag._backends.matrix import NO_ROW, BagMatrix
from jax_embag._mesh import Axes, Spec
from jax_embag._norms import row_norms
from jax_embag._primitives.roles import Role
from jax_embag._types import DType


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes that a lookup's bags, and its table's rows and columns, are split over."""

    mesh: Any
    bags: Axes
    rows: Axes
    columns: Axes

    @classmethod
    def of(cls, mesh: Any, matrix: BagMatrix, table: Any) -> "Layout":
        """Ragged bags have no axis that their ids and their results share, and stay whole."""
        bags = _mesh.spec_of(matrix.ids)[0] if matrix.offsets is None else ()
        return cls(mesh, bags, *(matrix.table_spec if table is None else _mesh.spec_of(table)))

    def spec(self, role: Role) -> Spec:
        if role is Role.TABLE:
            return self.rows, self.columns
        if role in (Role.PER_ID, Role.PER_BAG):
            return (self.bags,)
        return self.bags, _mesh.without(self.columns, self.bags)

    def specs(
        self, matrix: BagMatrix, roles: Sequence[Role], operands: Sequence[Any]
    ) -> list[Spec]:
        """Those of the leaves of `(matrix, *operands)`."""
        given = [self.spec(role) for role, x in zip(roles, operands, strict=True) if x is not None]
        return [(self.bags,)] * len(jax.tree.leaves(matrix)) + given

    def for_kernels(self, needs_all_bags: bool) -> "Layout":
        """Devices that share out a table must all see the same ids."""
        bags = () if needs_all_bags else _mesh.without(self.bags, self.rows, self.columns)
        return dataclasses.replace(self, bags=bags)

    def own_part(self, matrix: BagMatrix) -> BagMatrix:
        """The matrix for this device's rows. Other ids are padding, and no bag is poisoned."""
        height = matrix.num_rows // _mesh.count(self.mesh, self.rows)
        ids = matrix.ids - _mesh.first_of_shard(self.rows, height, matrix.ids.dtype)
        ids = jnp.where(matrix.counting() & (ids >= 0) & (ids < height), ids, NO_ROW)
        return matrix.replace(ids=ids, num_rows=height, padding=NO_ROW, poison=False)


# The rules below take a layout, a kernel for one device, and that kernel's arguments.
Rule = Callable[..., Any]


def alone(layout: Layout, kernel: Any, matrix: BagMatrix, *operands: Any, **params: Any) -> Any:
    """For a kernel that needs nothing from other shards."""
    return kernel(layout.own_part(matrix) if layout.rows else matrix, *operands, **params)


def sum_of_picks(
    layout: Layout, kernel: Any, matrix: BagMatrix, table: Any, winners: Any, *, dtype: DType
) -> Any:
    picks = alone(layout, kernel, matrix, table, winners, dtype=matrix.sum_type(dtype, table))
    return jax.lax.psum(picks, layout.rows).astype(dtype)


def sum_of_bags(
    layout: Layout, kernel: Any, matrix: BagMatrix, *operands: Any, dtype: DType
) -> Any:
    """The divisors are the whole bags', and the sum is rounded once."""
    if not layout.rows:
        return kernel(matrix, *operands, dtype=dtype)
    part = kernel(layout.own_part(matrix), *operands, dtype=matrix.sum_type(dtype, *operands))
    return pure.poisoned(matrix, jax.lax.psum(part, layout.rows)).astype(dtype)


def sum_of_dots(
    layout: Layout, kernel: Any, matrix: BagMatrix, *operands: Any, dtype: DType
) -> Any:
    part = alone(layout, kernel, matrix, *operands, dtype=matrix.sum_type(dtype, *operands))
    return jax.lax.psum(part, layout.rows + layout.columns).astype(dtype)


def norm_of_norms(layout: Layout, kernel: Any, *args: Any, p: float, dtype: DType) -> Any:
    norms = jax.lax.psum(alone(layout, kernel, *args, p=p, dtype=dtype), layout.rows)
    return norm_over_shards(norms, layout.columns, p)


def norm_over_shards(norms: jax.Array, axes: Axes, p: float) -> jax.Array:
    """The norms of whole rows, from those of their parts."""
    return row_norms(jax.lax.all_gather(norms, axes, axis=norms.ndim), p) if axes else norms


def maximum(layout: Layout, kernel: Any, matrix: BagMatrix, table: Any, *, dtype: DType) -> Any:
    """A shard in which no id of a bag counts must not offer its zeros."""
    if not layout.rows:
        return kernel(matrix, table, dtype=dtype)
    part = layout.own_part(matrix)
    own = kernel(part, table, dtype=matrix.sum_type(dtype, table))
    offers = (pure.bag_sizes(part) > 0)[:, None]
    best = jax.lax.pmax(jnp.where(offers & ~jnp.isnan(own), own, -jnp.inf), layout.rows)
    # 2 if a shard has a NaN, 1 if one has a number, and 0 for an empty bag.
    kind = jax.lax.pmax(jnp.where(jnp.isnan(own), 2, offers).astype(np.int32), layout.rows)
    best = jnp.where(kind == 2, jnp.nan, jnp.where(kind == 0, 0, best))
    return pure.poisoned(matrix, best).astype(dtype)


def first_maximum(
    layout: Layout, kernel: Any, matrix: BagMatrix, table: Any, *, dtype: DType
) -> Sequence[jax.Array]:
    """Of the shards that tie, or that offer a NaN, the one with the earliest position wins."""
    if not layout.rows:
        results: Sequence[jax.Array] = kernel(matrix, table, dtype=dtype)
        return results
    own, ranks = kernel(layout.own_part(matrix), table, dtype=matrix.sum_type(dtype, table))
    offers, is_nan = ranks >= 0, (ranks >= 0) & jnp.isnan(own)
    best = jax.lax.pmax(jnp.where(offers & ~is_nan, own, -jnp.inf), layout.rows)
    has_nan = jax.lax.pmax(is_nan.astype(np.int32), layout.rows) > 0
    wins = jnp.where(has_nan, is_nan, offers & (own == best))
    winners = jax.lax.pmin(jnp.where(wins, ranks, pure.NO_RANK), layout.rows)
    empty = winners == pure.NO_RANK
    best = jnp.where(has_nan, jnp.nan, jnp.where(empty, 0, best))
    return pure.poisoned(matrix, best).astype(dtype), jnp.where(empty, -1, winners)
