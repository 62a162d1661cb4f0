"""Takes the keys out of `RawIds`, `Bags` or `KeyedBags`, and puts rows back in their place."""

import math
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.types import AnyArray, Array
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._formats.bags import Bags, checked_offsets
from jax_embag._formats.keyed_bags import KeyedBags
from jax_embag._formats.raw_ids import RawIds
from jax_embag._ops import bag_setup
from jax_embag._validation.arrays import describe

Raw: TypeAlias = RawIds | Bags | KeyedBags


class Batch(NamedTuple):
    """Keys as uint32 `[..., 2]`, and their bags' offsets. Keys past a closing offset are unused."""

    words: AnyArray
    offsets: AnyArray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.words.shape[:-1])

    def by_feature(self, values: AnyArray) -> Array:
        """Gives each key of a `KeyedBags` its feature's value. One value serves any batch."""
        if len(values) == 1:
            return jnp.asarray(values[0])
        ids, offsets = self._ids_and_offsets()
        features = segments.feature_ids(offsets, ids.shape[-1], len(values))
        return segments.take(jnp.asarray(values), features)

    def spans(self, num_features: int) -> Array:
        """`[P, F, 2]`: where each feature starts and stops in each part. Bad offsets give 0."""
        if self.offsets is None:
            return jnp.array([[[0, self.size]]], np.int32)
        ids, offsets = self._ids_and_offsets()
        are_valid = BagCSR(ids=ids, offsets=offsets, num_rows=1).offsets_are_valid()
        bags = (offsets.shape[-1] - 1) // num_features
        edges = jnp.take(offsets, jnp.arange(num_features + 1) * bags, axis=-1, mode="clip")
        edges = jnp.atleast_2d(jnp.where(are_valid[..., None], edges, 0))
        return jnp.stack([edges[:, :-1], edges[:, 1:]], -1)

    def _ids_and_offsets(self) -> tuple[Array, Any]:
        """Zeros in the shape of the keys, and the offsets, both as the kernels take them."""
        ids = jnp.zeros_like(jnp.asarray(self.words)[..., 0], np.int32)
        return bag_setup.as_kernels_take(ids, jnp.asarray(self.offsets))

    def used(self) -> Array:
        """Marks the keys that belong to a bag. If the offsets are bad, no key is marked."""
        if self.offsets is None:
            return jnp.ones_like(jnp.asarray(self.words)[..., 0], bool)
        ids, offsets = self._ids_and_offsets()
        return BagCSR(ids=ids, offsets=offsets, num_rows=1).valid_mask()


def check(raw: Raw, name: str = "raw") -> Batch:
    bags = raw.bags if isinstance(raw, KeyedBags) else raw
    keys = bags.indices if isinstance(bags, Bags) else bags
    if not isinstance(keys, RawIds):
        got = "Bags of rows" if isinstance(bags, Bags) else type(raw).__name__
        raise TypeError(
            f"{name} must be raw ids, but got {got}. Make them outside jit, with raw_ids, or with "
            "raw=True in pack_bags or pack_features."
        )
    if keys.words.dtype != np.uint32 or keys.words.shape[-1:] != (2,):
        raise TypeError(
            f"{name} must hold uint32[..., 2], but holds {describe(keys.words)}. Make it with "
            "raw_ids, and do not convert or reshape its leaf."
        )
    check_limits(num_ids=keys.size)
    return Batch(keys.words, checked_offsets(bags) if isinstance(bags, Bags) else None)


def with_rows(raw: Raw, rows: Array) -> Any:
    """Returns `raw` with its keys replaced by these rows: an array, `Bags` or `KeyedBags`."""
    if isinstance(raw, KeyedBags):
        return KeyedBags(raw.names, with_rows(raw.bags, rows))
    return Bags(rows, raw.offsets, raw.weights) if isinstance(raw, Bags) else rows
