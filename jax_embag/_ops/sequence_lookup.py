"""The lookup of a feature that is not pooled: each place of each bag becomes a bag of one id."""

import math

import jax
import jax.numpy as jnp

from jax_embag._base.limits import check_limits
from jax_embag._base.types import Array, PyTree
from jax_embag._formats import segments, sequences
from jax_embag._formats.bag_csr import BAD_ID, NO_ROW
from jax_embag._ops.embedding_bag import BagArrays
from jax_embag._primitives.join_features import Feature, as_operand, move, rows_in_stack
from jax_embag._sharding import mesh as meshes


def single_rows(
    arrays: BagArrays, bags: slice, length: int, feature: Feature, nan_on_bad_id: bool
) -> BagArrays:
    """Returns rows of the stack, `[B * length, 1]`, and their weights.

    Of ragged bags it takes the slice `bags` in each part. Those are cut to `length`, or filled up
    with `NO_ROW`.
    """

    def in_stack(ids: Array) -> Array:
        return rows_in_stack(ids, Feature(*as_operand([feature])[0]), nan_on_bad_id)

    def of_part(offsets: Array, are_valid: Array, ids: Array, weights: Array | None) -> PyTree:
        chosen = offsets[bags.start : bags.stop + 1]
        source = sequences.padded_positions(chosen, length, "first", ids.size).ravel()
        rows = jnp.where(source < ids.size, in_stack(segments.take(ids, source)), NO_ROW)
        return jnp.where(are_valid, rows, BAD_ID), None if weights is None else move(
            source, weights
        )

    ids, offsets, weights = arrays
    if offsets is None:
        rows = in_stack(ids)
    else:
        num_bags = math.prod(offsets.shape[:-1]) * (bags.stop - bags.start)
        check_limits(num_ids=num_bags * length, context=", max_length for each bag")
        rows, weights = sequences.by_part(of_part, offsets, ids, weights)
    singles = BagArrays(rows, None, weights)
    flat: BagArrays = jax.tree.map(lambda x: meshes.reshape_leading(x, (x.size, 1)), singles)
    return flat
