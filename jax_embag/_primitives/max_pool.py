"""Column-wise maxima of rows. Once the argmax is known, their derivative is a linear gather."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, Arrays, DType, PyTree
from jax_embag._ffi.platforms import Call
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._primitives.bag_kernel import BagKernel, local_bags
from jax_embag._primitives.kernel import Operands
from jax_embag._sharding.table_sharding import Role, TableSharding

_NO_POSITION = np.iinfo(np.int32).max


class _ArgmaxPool(BagKernel[Arrays]):
    """Each bag's maxima and their argmax, which is -1 for an empty bag.

    The first of tied positions wins, and so does the first NaN.
    """

    operand_roles, result_roles = (Role.TABLE,), (Role.POOLED, Role.ARGMAX)
    multiple_results = True

    def reference(self, bags: BagCSR, table: Array, *, dtype: DType) -> Arrays:
        valid = bags.valid_mask()[..., None]
        rows = segments.take(table, bags.ids).astype(bags.accumulation_dtype(dtype, table))
        rows = segments.weigh(bags, rows)
        # Whether a maximum keeps a NaN is up to the platform, so NaNs are tracked apart.
        is_nan = valid & jnp.isnan(rows)
        best = segments.max_by_bag(bags, jnp.where(valid & ~is_nan, rows, -jnp.inf), -jnp.inf)
        best = jnp.where(segments.count_by_bag(bags, is_nan) > 0, jnp.nan, best)
        wins = is_nan | (valid & (rows == segments.spread(bags, best)))
        positions = jnp.where(wins, segments.position_in_bag(bags)[..., None], _NO_POSITION)
        return _finish(bags, best, segments.min_by_bag(bags, positions, _NO_POSITION), dtype)

    def jvp(self, operands: Operands, tangents: Operands, *, dtype: DType) -> PyTree:
        maxima, argmax = self(*operands, dtype=dtype)
        return [maxima, argmax], gather_argmax(operands[0], tangents[1], argmax, dtype=dtype)

    def combine(self, part: Arrays, bags: BagCSR, sharding: TableSharding) -> Arrays:
        local, positions = part
        has_ids, is_nan = positions >= 0, (positions >= 0) & jnp.isnan(local)
        best = jax.lax.pmax(jnp.where(has_ids & ~is_nan, local, -jnp.inf), sharding.rows)
        any_nan = jax.lax.pmax(is_nan.astype(np.int32), sharding.rows) > 0
        wins = jnp.where(any_nan, is_nan, has_ids & (local == best))
        argmax = jax.lax.pmin(jnp.where(wins, positions, _NO_POSITION), sharding.rows)
        return _finish(bags, jnp.where(any_nan, jnp.nan, best), argmax, local.dtype)

    def native(self, call: Call, bags: BagCSR, table: Array, *, dtype: DType) -> Arrays:
        scales = bags.scaled_weights(None, bags.accumulation_dtype(dtype, table))
        return self.send(call, bags, table, scales)


class _MaxPool(BagKernel[Array]):
    """The maxima alone, for a lookup that is not differentiated."""

    operand_roles, result_roles = (Role.TABLE,), (Role.POOLED,)

    def reference(self, bags: BagCSR, table: Array, *, dtype: DType) -> Array:
        return argmax_pool.reference(bags, table, dtype=dtype)[0]

    def jvp(self, operands: Operands, tangents: Operands, *, dtype: DType) -> PyTree:
        (maxima, _), tangent = argmax_pool.jvp(operands, tangents, dtype=dtype)
        return maxima, tangent

    def combine(self, part: Array, bags: BagCSR, sharding: TableSharding) -> Array:
        """Takes the maximum over the shards, ignoring the zeros of those without a bag's ids."""
        sizes = segments.count_by_bag(bags, local_bags(sharding, bags).valid_mask())
        has_ids = sizes[:, None] > 0
        best = jax.lax.pmax(jnp.where(has_ids & ~jnp.isnan(part), part, -jnp.inf), sharding.rows)
        # 2 if a shard has a NaN, 1 if one has a number, and 0 for an empty bag.
        kind = jax.lax.pmax(jnp.where(jnp.isnan(part), 2, has_ids).astype(np.int32), sharding.rows)
        best = jnp.where(kind == 2, jnp.nan, jnp.where(kind == 0, 0, best))
        return segments.nan_for_bad_input(bags, best)

    def native(self, call: Call, bags: BagCSR, table: Array, *, dtype: DType) -> Arrays:
        scales = bags.scaled_weights(None, bags.accumulation_dtype(dtype, table))
        return self.send(call, bags, table, scales, results=[*call.results, None])


class _AtArgmax(BagKernel[Array]):
    """The derivative rules of the gather and the scatter, which are each other's transposes."""

    def jvp(self, operands: Operands, tangents: Operands, *, dtype: DType) -> PyTree:
        bags, _, argmax = operands
        return self(*operands, dtype=dtype), self(bags, tangents[1], argmax, dtype=dtype)

    def transpose(
        self, cotangent: Array, bags: BagCSR, unknown: PyTree, argmax: Array, **_: object
    ) -> Arrays:
        if self is scatter_argmax:
            return [gather_argmax(bags, cotangent, argmax, dtype=unknown.aval.dtype)]
        bags = bags.with_sharding_of(unknown.aval)
        return [scatter_argmax(bags, cotangent, argmax, dtype=unknown.aval.dtype)]


class _GatherArgmax(_AtArgmax):
    """The table's elements at the argmax. Only forward mode and second derivatives need it.

    It has no native kernel, since it is a single gather of `[B, D]`.
    """

    operand_roles, result_roles = (Role.TABLE, Role.ARGMAX), (Role.POOLED,)
    has_native = False

    def reference(self, bags: BagCSR, table: Array, argmax: Array, *, dtype: DType) -> Array:
        if table.shape[0] == 0:
            return jnp.zeros(argmax.shape, dtype)
        rows = segments.take(bags.ids.ravel(), bags.bag_starts()[:, None] + argmax)
        gathered = jnp.take_along_axis(table, rows, axis=0, mode="clip")
        return jnp.where((argmax < 0) | (rows < 0), 0, gathered).astype(dtype)


class _ScatterArgmax(_AtArgmax):
    """The table's dense gradient: each element of the cotangent goes to the id at its argmax."""

    operand_roles, result_roles = (Role.POOLED, Role.ARGMAX), (Role.TABLE,)
    mixes_bags = True

    def reference(self, bags: BagCSR, cotangent: Array, argmax: Array, *, dtype: DType) -> Array:
        won = segments.spread(bags, argmax) == segments.position_in_bag(bags)[..., None]
        rows = segments.spread(bags, cotangent.astype(bags.accumulation_dtype(dtype, cotangent)))
        return segments.sum_by_row(bags, jnp.where(won, rows, 0), bags.valid_mask()).astype(dtype)


def _forward(bags: BagCSR, table: Array, *, dtype: DType) -> tuple[Array, Operands]:
    maxima, argmax = argmax_pool(bags, table, dtype=dtype)
    return maxima, (bags, table, argmax)


def _backward(saved: Operands, cotangent: Array) -> Arrays:
    bags, table, argmax = saved
    return [scatter_argmax(bags.with_sharding_of(table), cotangent, argmax, dtype=table.dtype)]


argmax_pool = _ArgmaxPool("argmax_pool", handler="max_pool")
max_pool = _MaxPool("max_pool")
gather_argmax = _GatherArgmax("gather_argmax")
scatter_argmax = _ScatterArgmax("scatter_argmax")
max_pool_with_vjp = max_pool.with_custom_vjp(_backward, _forward)


def _finish(bags: BagCSR, maxima: Array, argmax: Array, dtype: DType) -> Arrays:
    """Gives empty bags zeros and an argmax of -1, and bad input NaN."""
    empty = argmax == _NO_POSITION
    maxima = segments.nan_for_bad_input(bags, jnp.where(empty, 0, maxima))
    return [maxima.astype(dtype), jnp.where(empty, -1, argmax)]
