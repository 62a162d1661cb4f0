"""The norms and counts that a lookup's scales and divisors come from. None is differentiated."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.norms import norms_across_shards, row_norms
from jax_embag._base.types import Array, Arrays, DType
from jax_embag._ffi.platforms import Call
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._primitives.bag_kernel import BagKernel
from jax_embag._sharding.table_sharding import Role, TableSharding


class _IdNorms(BagKernel[Array]):
    """The p-norm of each valid id's row times `factor`, for `max_norm`."""

    operand_roles, result_roles = (Role.TABLE,), (Role.PER_ID,)

    def reference(
        self, bags: BagCSR, table: Array, *, p: float, factor: float, dtype: DType
    ) -> Array:
        norms = row_norms(segments.take(table, bags.ids).astype(dtype) * factor, p)
        return jnp.where(bags.valid_mask(), norms, 0)

    def combine(
        self, part: Array, bags: BagCSR, sharding: TableSharding, *, p: float, **_: float
    ) -> Array:
        return norms_across_shards(jax.lax.psum(part, sharding.rows), sharding.columns, p)

    def native(
        self, call: Call, bags: BagCSR, table: Array, *, p: float, factor: float, **_: DType
    ) -> Arrays:
        return self.send(call, bags, table, p=np.float64(p), factor=np.float64(factor))


class _IdCounts(BagKernel[Array]):
    """How many valid ids of the batch equal each valid id, for `scale_grad_by_freq`."""

    result_roles, mixes_bags = (Role.PER_ID,), True

    def reference(self, bags: BagCSR) -> Array:
        valid, positions = bags.valid_mask(), jnp.arange(bags.ids.size, dtype=np.int32)
        ordered, order = jax.lax.sort_key_val(bags.ids.ravel(), positions)
        runs = jnp.cumsum(ordered != jnp.concatenate([ordered[:1], ordered[:-1]]), dtype=np.int32)
        run_of_id = jnp.zeros_like(runs).at[order].set(runs)
        counts = jnp.zeros_like(runs).at[run_of_id].add(valid.ravel().astype(np.int32))
        return jnp.where(valid, segments.take(counts, run_of_id).reshape(valid.shape), 0)


class _BagSizes(BagKernel[Array]):
    """How many valid ids each bag has, for `mean` and `sqrtn`."""

    result_roles = (Role.PER_BAG,)

    def reference(self, bags: BagCSR) -> Array:
        return segments.count_by_bag(bags, bags.valid_mask())


id_norms = _IdNorms("id_norms")
id_counts = _IdCounts("id_counts")
bag_sizes = _BagSizes("bag_sizes")
