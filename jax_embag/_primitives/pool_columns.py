"""Pools several batches of bags straight into their columns of one matrix."""

from typing import Any, NamedTuple

import numpy as np

from jax_embag._base.types import Array, Arrays, DType, PyTree
from jax_embag._ffi.platforms import Call
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._primitives.bag_kernel import native_ids
from jax_embag._primitives.join_columns import Blocks, feature_starts, join_columns
from jax_embag._primitives.kernel import Kernel, Operand, Operands, Result
from jax_embag._primitives.pool import pool, pool_with_vjp


class Sum(NamedTuple):
    """The operands of a `pool`. With F features, bag `s * F + f` is feature f's for sample s."""

    bags: BagCSR
    table: Array
    weights: Operand


class _PoolColumns(Kernel[Array]):
    """`join_columns` of the sums' pooled rows, without those arrays in between."""

    cpu_only = True
    native_on_automatic_mesh = False

    def result_types(self, *sums: Sum, blocks: Blocks, dtype: DType, **_: bool) -> list[Result]:
        features = len(feature_starts(blocks, 0, sums[0].table.shape[1]))
        return [Result((sums[0].bags.num_bags // features, sum(x for _, x in blocks)), dtype)]

    def reference(self, *sums: Sum, blocks: Blocks, dtype: DType, forward_mode: bool) -> Array:
        kernel = pool if forward_mode else pool_with_vjp
        samples = self.result_types(*sums, blocks=blocks, dtype=dtype)[0].shape[0]
        parts = [kernel(*x, dtype=dtype).reshape(samples, -1) for x in sums]
        return join_columns(*parts, blocks=blocks)

    def jvp(self, primals: Operands, tangents: Operands, **params: Any) -> PyTree:
        """The tangent is the reference's, so the backward pass is that of the separate sums."""
        # As in a `custom_vjp`'s forward pass, the result itself allows derivatives of every kind.
        result = self(*primals, **params | {"forward_mode": True})
        return result, super().jvp(primals, tangents, **params)[1]

    def native(self, call: Call, *sums: Sum, blocks: Blocks, dtype: DType, **_: bool) -> Arrays:
        operands: list[Operand] = []
        records: list[int] = []
        starts: list[int] = []
        for part, (bags, table, weights) in enumerate(sums):
            wide = bags.accumulation_dtype(dtype, table, weights)
            operands += [native_ids(call.platform, bags), bags.offsets]
            operands += [getattr(table, "packed", table), bags.scaled_weights(weights, wide)]
            operands += [None if bags.divisors is None else bags.divisors.astype(wide)]
            own = feature_starts(blocks, part, table.shape[1])
            starts += own
            # `MakePoolColumnsJob` names these fields.
            records += [len(own), table.shape[1], getattr(table, "bits", 0)]
            records += [bags.padding is not None, bags.padding or 0, bags.nan_on_bad_id]
        return call(*operands, parts=np.array(records, np.int64), starts=np.array(starts, np.int64))


pool_columns = _PoolColumns("pool_columns")
