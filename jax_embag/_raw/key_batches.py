"""Takes the keys out of `RawIds`, `Bags` or `KeyedBags`, and puts rows back in their place."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.types import AnyArray, Array
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._formats.bags import Bags
from jax_embag._formats.keyed_bags import KeyedBags
from jax_embag._formats.raw_ids import RawIds
from jax_embag._ops import bag_setup
from jax_embag._validation import bag_arguments, known_values
from jax_embag._validation.arrays import as_integers, describe

Raw: TypeAlias = RawIds | Bags | KeyedBags


class Batch(NamedTuple):
    """Keys as uint32 `[..., 2]`, and their bags' offsets. Keys past a closing offset are unused."""

    words: AnyArray
    offsets: AnyArray | None = None

    def used(self) -> Array:
        """Marks the keys that belong to a bag. If the offsets are bad, no key is marked."""
        ids = jnp.zeros_like(jnp.asarray(self.words)[..., 0], np.int32)
        if self.offsets is None:
            return ids == 0
        ids, offsets = bag_setup.as_kernels_take(ids, jnp.asarray(self.offsets))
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
    if not isinstance(bags, Bags):
        return Batch(keys.words)
    offsets = as_integers(bags.offsets, "offsets")
    bag_arguments.check_shapes(jax.ShapeDtypeStruct(keys.shape, np.uint64), offsets, True)
    bag_arguments.in_each_part(lambda x: known_values.check_offsets(x, keys.shape[-1]), offsets)
    return Batch(keys.words, offsets)


def with_rows(raw: Raw, rows: Array) -> Any:
    """Returns `raw` with its keys replaced by these rows: an array, `Bags` or `KeyedBags`."""
    if isinstance(raw, KeyedBags):
        return KeyedBags(raw.names, with_rows(raw.bags, rows))
    return Bags(rows, raw.offsets, raw.weights) if isinstance(raw, Bags) else rows
