"""Applies a vocabulary to some *spans* of a batch, each a pair `[start, stop)` of positions.

A `KeyedBags` holds the keys of many tables, and where a feature's keys lie is known only at run
time. These kernels cost only the spans, so a batch of many tables is read once. Their references,
which GPUs run, read the whole batch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, Arrays, Function
from jax_embag._ffi.platforms import Call
from jax_embag._formats import segments
from jax_embag._primitives.insert_keys import Insertion, VocabularyArrays, insert_keys
from jax_embag._primitives.kernel import Kernel, Result
from jax_embag._primitives.key_index import find_keys
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout


class _FindInSpans(Kernel[Array]):
    """Overwrites `rows [P, N]` for each key of `raw [P, N, 2]` that lies in a span and has a row.

    Each of the P parts has its `spans [P, S, 2]`.
    """

    cpu_only = True

    def result_types(self, *operands: Array) -> list[Result]:
        return [Result.like(operands[-1])]

    def reference(self, keys: Array, index: Array, raw: Array, spans: Array, rows: Array) -> Array:
        positions = jnp.arange(rows.shape[1], dtype=np.int32)[None, None]
        inside = ((positions >= spans[..., :1]) & (positions < spans[..., 1:])).any(1)
        found = find_keys.reference(keys, index, raw)
        return jnp.where(inside & (found >= 0), found, rows)

    def partition(self, run: Function, layout: Layout, *operands: Array) -> Array:
        """Each device looks its parts up in a copy of the vocabulary."""
        spec = meshes.spec_of(operands[-1])[:1]
        return meshes.map_shards(run, layout.mesh, operands, [(), (), *[spec] * 3], [spec])[0]

    def native(self, call: Call, *operands: Array) -> Arrays:
        return call._replace(squeezed=frozenset())(*operands, in_place=[4])


class _InsertSpans(Insertion):
    """Inserts the keys of `raw [N, 2]` that lie in `spans [S, 2]`, in the order of the spans.

    It adds `first_row` to each row that it gives out, and appends it to the `length` rows at the
    front of `listed`. It returns the state, `listed` and `length`.
    """

    def result_types(self, *operands: Any, **_: Any) -> list[Result]:
        return [*map(Result.like, jax.tree.leaves(operands[2:]))]

    def reference(
        self, raw: Array, spans: Array, state: VocabularyArrays, *lists: Array, **params: Any
    ) -> Arrays:
        (listed, length), first_row = lists, params.pop("first_row")
        starts, stops = spans.T
        bounds = jnp.cumulative_sum(stops - starts, dtype=np.int32, include_initial=True)
        shifts = segments.take(starts - bounds[:-1], segments.segment_ids(bounds, raw.shape[0]))
        keys = segments.take(raw, jnp.arange(raw.shape[0], dtype=np.int32) + shifts)
        *arrays, _, new_rows = insert_keys.reference(keys, bounds[-1], state, **params)
        is_new = new_rows >= 0
        places = jnp.where(is_new, length + jnp.cumsum(is_new, dtype=np.int32) - 1, listed.size)
        listed = listed.at[places].set(new_rows + first_row, mode="drop")
        return [*arrays, listed, length + is_new.sum(dtype=np.int32)]

    def native(self, call: Call, *operands: Any, **params: Any) -> Arrays:
        params["first_row"] = np.int32(params["first_row"])
        return super().native(call, *operands, **params)


find_in_spans = _FindInSpans("find_in_spans")
insert_spans = _InsertSpans("insert_spans")
