"""Weighted sums of rows, and their derivatives of every order.

With A the bags' sparse matrix, `pool`, `pool_transpose` and `row_dot` are the partial derivatives
of `sum(cotangent * (A(weights) @ table))`. The transposes of each are therefore the other two.
"""

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_embag._base.types import Array, Arrays, DType, PyTree
from jax_embag._ffi.platforms import Call
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._primitives.bag_kernel import BagKernel
from jax_embag._primitives.kernel import Operand, Operands, Result
from jax_embag._sharding.table_sharding import Role, TableSharding


class _Bilinear(BagKernel[Array]):
    """The rules that the three kernels share. Each kernel is linear in both its operands."""

    def jvp(self, operands: Operands, tangents: Operands, *, dtype: DType) -> PyTree:
        bags, *arrays = operands
        perturbed = {i: dot for i, dot in enumerate(tangents[1:]) if jax.tree.leaves(dot)}
        # With two terms, both stay wide until they are added, so that the sum is rounded once.
        term_type = dtype if len(perturbed) == 1 else bags.accumulation_dtype(dtype, *arrays)
        terms = []
        for i, dot in perturbed.items():
            scaled = bags.with_gradient_scales() if self.operand_roles[i] is Role.TABLE else bags
            terms.append(self(scaled, *arrays[:i], dot, *arrays[i + 1 :], dtype=term_type))
        return self(*operands, dtype=dtype), sum(terms[1:], terms[0]).astype(dtype)

    def transpose(self, cotangent: Array, bags: BagCSR, *operands: PyTree, dtype: DType) -> Arrays:
        roles = self.operand_roles + self.result_roles
        known = dict(zip(roles, [*operands, cotangent], strict=True))
        ((role, unknown),) = ((r, x.aval) for r, x in known.items() if ad.is_undefined_primal(x))
        kernel = {Role.POOLED: pool, Role.TABLE: pool_transpose, Role.PER_ID: row_dot}[role]
        bags = bags.with_sharding_of(unknown) if role is Role.TABLE else bags
        return [kernel(bags, *(known[role] for role in kernel.operand_roles), dtype=unknown.dtype)]

    def native(self, call: Call, bags: BagCSR, *operands: Operand, dtype: DType) -> Arrays:
        rows, weights = operands
        wide = bags.accumulation_dtype(dtype, rows, weights)
        weights = bags.scaled_weights(weights, wide)
        return self.send(call, bags, rows, weights, _cast(bags.divisors, wide))


class _Pool(_Bilinear):
    """`A @ table`: each bag's weighted sum of rows."""

    operand_roles, result_roles = (Role.TABLE, Role.PER_ID), (Role.POOLED,)
    scatters = True

    def reference(self, bags: BagCSR, table: Array, weights: Operand, *, dtype: DType) -> Array:
        rows = segments.take(table, bags.ids).astype(bags.accumulation_dtype(dtype, table, weights))
        rows = jnp.where(_has_entry(bags)[..., None], segments.weigh(bags, rows, weights), 0)
        pooled = _divided(bags, segments.sum_by_bag(bags, rows))
        return segments.nan_for_bad_input(bags, pooled).astype(dtype)

    def combine(self, part: Array, bags: BagCSR, sharding: TableSharding) -> Array:
        return super().combine(segments.nan_for_bad_input(bags, part), bags, sharding)


class _PoolTranspose(_Bilinear):
    """`A.T @ cotangent`: the table's dense gradient."""

    operand_roles, result_roles = (Role.POOLED, Role.PER_ID), (Role.TABLE,)
    mixes_bags = True

    def reference(self, bags: BagCSR, cotangent: Array, weights: Operand, *, dtype: DType) -> Array:
        cotangent = cotangent.astype(bags.accumulation_dtype(dtype, cotangent, weights))
        rows = segments.weigh(bags, segments.spread(bags, _divided(bags, cotangent)), weights)
        return segments.sum_by_row(bags, rows, _has_entry(bags)).astype(dtype)


class _RowDot(_Bilinear):
    """The dot of each id's row with its bag's vector: a score, or a weight's gradient."""

    operand_roles, result_roles = (Role.TABLE, Role.POOLED), (Role.PER_ID,)

    def reference(self, bags: BagCSR, table: Array, cotangent: Array, *, dtype: DType) -> Array:
        wide = bags.accumulation_dtype(dtype, table, cotangent)
        rows = segments.weigh(bags, segments.take(table, bags.ids).astype(wide))
        dots = (rows * segments.spread(bags, _divided(bags, cotangent.astype(wide)))).sum(axis=-1)
        return jnp.where(_has_entry(bags), dots, 0).astype(dtype)

    def native(self, call: Call, bags: BagCSR, *operands: Operand, dtype: DType) -> Arrays:
        table, cotangent = operands
        wide = bags.accumulation_dtype(dtype, table, cotangent)
        call = call._replace(results=[Result(bags.ids.shape, wide)])
        (dots,) = self.send(call, bags, table, _cast(cotangent, wide), _cast(bags.divisors, wide))
        return [(dots if bags.scales is None else dots * bags.scales.astype(wide)).astype(dtype)]


def _table_gradient(bags: BagCSR, table: Array, per_bag: Array, per_id: Operand) -> Operand:
    if isinstance(table, QuantizedTable):
        return None
    transposed = bags.with_gradient_scales().with_sharding_of(table)
    return pool_transpose(transposed, per_bag, per_id, dtype=table.dtype)


def _pool_backward(saved: Operands, cotangent: Array) -> tuple[Operand, Operand]:
    bags, table, weights = saved
    table_gradient = _table_gradient(bags, table, cotangent, weights)
    if weights is None:
        return table_gradient, None
    return table_gradient, row_dot(bags, table, cotangent, dtype=weights.dtype)


def _row_dot_backward(saved: Operands, cotangent: Array) -> tuple[Operand, Array]:
    bags, table, vectors = saved
    table_gradient = _table_gradient(bags, table, vectors, cotangent)
    return table_gradient, pool(bags, table, cotangent, dtype=vectors.dtype)


pool = _Pool("pool")
pool_transpose = _PoolTranspose("pool_transpose")
row_dot = _RowDot("row_dot")
pool_with_vjp = pool.with_custom_vjp(_pool_backward)
row_dot_with_vjp = row_dot.with_custom_vjp(_row_dot_backward)


def _has_entry(bags: BagCSR) -> Array:
    if bags.divisors is None:
        return bags.valid_mask()
    return bags.valid_mask() & segments.spread(bags, bags.divisors != 0)


def _divided(bags: BagCSR, pooled: Array) -> Array:
    if bags.divisors is None:
        return pooled
    return pooled / jnp.where(bags.divisors == 0, 1, bags.divisors).astype(pooled.dtype)[:, None]


def _cast(x: Operand, dtype: DType) -> Operand:
    return None if x is None else x.astype(dtype)
