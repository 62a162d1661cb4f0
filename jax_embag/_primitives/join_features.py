"""Joins the bags of several features into one batch of bags in a stack of tables.

The joined bags go sample by sample, so their pooled rows are already side by side. With tables that
start at rows 0 and 10, the features `[[4, 1], []]` and `[[2], [0]]` become
`[[4, 1], [12], [], [10]]`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._ffi.platforms import Call, Work
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BAD_ID, NO_ROW, BagCSR
from jax_embag._primitives.kernel import Kernel, Operand, Operands, Result, batch_to_front

NONE = 2**32 - 1


class Feature(NamedTuple):
    """Where a feature's bags lie in the operands, and its table in the stack.

    `ffi/common/feature_job.h` has the same fields. In the reference, each is an array by feature.
    """

    first_id: Any = 0
    num_ids: Any = 0
    first_offset: Any = 0  # Its offsets count from its first id.
    bag_size: Any = NONE  # the ids in each bag, or NONE if the feature has offsets
    first_row: Any = 0
    height: Any = 0
    padding: Any = NONE


def as_operand(features: Sequence[Feature]) -> Array:
    return jnp.asarray([list(feature) for feature in features], np.uint32)


def rows_in_stack(ids: Array, feature: Feature, nan_on_bad_id: bool) -> Array:
    """Turns ids into rows of the stack. The fields of `feature` broadcast against the ids."""
    first_row, height, padding = (
        x.astype(ids.dtype) for x in (feature.first_row, feature.height, feature.padding)
    )
    rows = jnp.where(ids == padding, NO_ROW, ids + first_row)
    return jnp.where((ids >= 0) & (ids < height), rows, BAD_ID if nan_on_bad_id else NO_ROW)


class _Plan(NamedTuple):
    offsets: Array
    feature: Array  # of each joined id
    source: Array  # the position that each joined id comes from; past the end if it has none
    used: Array  # whether a joined id lies before the closing offset


def _plan(
    num_ids: int,
    offsets: Operand,
    features: Array,
    *,
    samples: int,
    capacity: int,
    shared_offsets: bool,
    **_: bool,
) -> _Plan:
    fields = Feature(*features.astype(np.int32).T[:, None])
    steps = jnp.arange(samples + 1, dtype=np.int32)[:, None]
    bounds = steps * fields.bag_size  # [B + 1, F]
    if offsets is not None:
        bounds = jnp.where(
            fields.bag_size < 0, segments.take(offsets, fields.first_offset + steps), bounds
        )
    if shared_offsets:
        valid = BagCSR(ids=jnp.zeros(num_ids), offsets=offsets, num_rows=0).offsets_are_valid()
    else:
        ordered = jnp.all(bounds[1:] >= bounds[:-1], axis=0, keepdims=True)
        valid = ordered & (bounds[:1] == 0) & (bounds[-1:] <= fields.num_ids)
    lengths = jnp.where(valid, bounds[1:] - bounds[:-1], 1).ravel()
    starts = jnp.where(valid, fields.first_id + bounds[:-1], num_ids).ravel()
    joined = jnp.cumulative_sum(lengths, dtype=np.int32, include_initial=True)
    bags, positions = segments.segment_ids(joined, capacity), jnp.arange(capacity, dtype=np.int32)
    used = positions < joined[-1]
    source = jnp.where(used, segments.take(starts - joined[:-1], bags) + positions, num_ids)
    return _Plan(joined, bags % features.shape[0], source, used)


class _JoinFeatures(Kernel[Arrays]):
    """Gives the joined ids, their offsets, and the joined weights if there are any.

    An id that is padding, or is skipped, becomes `NO_ROW`, and a bad one `BAD_ID`. A feature with
    bad offsets gets one bad id in each bag, so `capacity` must have room for that. With
    `shared_offsets`, the features come from one `KeyedBags`, whose offsets are checked together.
    """

    multiple_results = True
    num_constant_operands = 3

    def result_types(
        self, ids: Array, _: Operand, features: Array, weights: Operand, **params: Any
    ) -> list[Result]:
        per_id = [Result((params["capacity"],), x.dtype) for x in (ids, weights) if x is not None]
        offsets = Result((params["samples"] * features.shape[0] + 1,), np.dtype(np.int32))
        return [per_id[0], offsets, *per_id[1:]]

    def reference(
        self, ids: Array, offsets: Operand, features: Array, weights: Operand, **params: Any
    ) -> Arrays:
        plan = _plan(ids.size, offsets, features, **params)
        fields = Feature(*segments.take(features, plan.feature).T)
        rows = rows_in_stack(segments.take(ids, plan.source), fields, params["nan_on_bad_id"])
        read = plan.source < ids.size
        rows = jnp.where(read, rows, jnp.where(plan.used, BAD_ID, NO_ROW).astype(ids.dtype))
        if weights is None:
            return [rows, plan.offsets]
        moved = jnp.where(
            read, segments.take(weights, plan.source), plan.used.astype(weights.dtype)
        )
        return [rows, plan.offsets, moved]

    def jvp(self, operands: Operands, tangents: Operands, **params: Any) -> PyTree:
        ids, offsets, features, _ = operands
        source = _plan(ids.size, offsets, features, **params).source
        return self(*operands, **params), [None, None, move(source, tangents[3])]

    def native(
        self,
        call: Call,
        ids: Array,
        offsets: Operand,
        features: Array,
        weights: Operand,
        **params: Any,
    ) -> Arrays:
        flags = {name: params[name] for name in ("shared_offsets", "nan_on_bad_id")}
        results = [*call.results, None][:3]  # The joined weights may be absent.
        work = Work(call.results[1].shape[0] + features.shape[0])
        return call(ids, offsets, weights, features, results=results, work=work, **flags)


class _Move(Kernel[Array]):
    """`x[source]`, with zero for a position past the end. No position may occur twice.

    The transpose of an ordinary gather is a `scatter_add`, which `sparse_grad` would take for a
    lookup in the weights.
    """

    has_native = False
    num_constant_operands = 1

    def result_types(self, source: Array, x: Array) -> list[Result]:
        return [Result(source.shape, x.dtype)]

    def reference(self, source: Array, x: Array) -> Array:
        return jnp.where(source < x.size, segments.take(x, source), 0)

    def jvp(self, operands: Operands, tangents: Operands) -> PyTree:
        return self(*operands), self(operands[0], tangents[1])

    def transpose(self, cotangent: Array, source: Array, x: PyTree) -> Arrays:
        nowhere = jnp.full(x.aval.shape, source.size, np.int32)
        positions = jnp.arange(source.size, dtype=np.int32)
        return [self(nowhere.at[source].set(positions, mode="drop"), cotangent)]

    def batch(self, operands: Operands, axes: Operands) -> PyTree:
        source, x = batch_to_front(operands, axes)
        starts = jax.lax.broadcasted_iota(np.int32, source.shape, 0) * x.shape[1]
        source = jnp.where(source < x.shape[1], source + starts, x.size)
        return self(source.ravel(), x.ravel()).reshape(source.shape), 0


join_features = _JoinFeatures("join_features")
move = _Move("move")
