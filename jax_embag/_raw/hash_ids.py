"""`hash_ids`: the hashing trick, for keys and for crosses of keys."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base import hashing
from jax_embag._base.hashing import Words
from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.types import Array, ArrayInput
from jax_embag._formats.bags import Bags
from jax_embag._formats.keyed_bags import KeyedBags, bags_per_feature
from jax_embag._formats.raw_ids import RawIds, from_integers, from_keys
from jax_embag._raw import key_batches
from jax_embag._raw.key_batches import Batch, Raw
from jax_embag._validation.arrays import as_integers
from jax_embag._validation.scalars import integer

MAX_HASHED_ROWS = 2**31 - 1


def hash_ids(
    raw: Raw | ArrayInput | tuple[RawIds | ArrayInput, ...],
    num_rows: int | Mapping[str, int],
    *,
    seed: int = 0,
) -> Any:
    """Hashes raw ids to rows. Different keys may share a row; a `Vocabulary` prevents that.

    With `mix` for the output function of SplitMix64, and arithmetic modulo 2⁶⁴:

        state = mix(seed + 0x9E3779B97F4A7C15)
        state = mix(state ^ key)        for each key of a tuple, in order
        row = ⌊state · num_rows / 2⁶⁴⌋

    This rule never changes, and gives the same rows on every platform.

    Args:
        raw: `RawIds`, or `Bags` or `KeyedBags` of them. An array of integers, which may be
            traced, counts as its `raw_ids`. While x64 is off, `jit` cuts its arguments to 32 bits,
            so pass larger keys in as `RawIds`. A tuple of arrays or `RawIds` is broadcast, and each
            combination is hashed, as for n-grams.
        num_rows: the table's height, below 2³¹. For `KeyedBags` it may be a dict by feature.
        seed: picks another, unrelated hash.

    Returns:
        int32 ids in `[0, num_rows)`, in the form of `raw`: an array, `Bags` or `KeyedBags`.

    Examples:
        >>> import jax_embag as je
        >>> users, films = je.raw_ids(["ada", "bo"]), je.raw_ids([2**40, 7, 8])
        >>> je.hash_ids(users, 1000).shape, je.hash_ids((users[:, None], films), 1000).shape
        ((2,), (2, 3))
    """
    seed = integer(seed, "seed") % 2**64
    heights = _heights(num_rows, raw)
    if not isinstance(raw, tuple):
        keys = _as_raw(raw, "raw")
        return key_batches.with_rows(
            keys, hash_to_rows([key_batches.check(keys)], heights, (seed,))
        )
    if not raw or any(isinstance(x, Bags | KeyedBags) for x in raw):
        raise TypeError(
            "A tuple must hold one or more arrays or RawIds, and no bags, to be crossed."
        )
    batches = [key_batches.check(_as_raw(x, f"raw[{i}]"), f"raw[{i}]") for i, x in enumerate(raw)]
    shapes = [x.words.shape[:-1] for x in batches]
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError as error:
        raise ValueError(
            f"The raw ids have the shapes {shapes}, which do not broadcast."
        ) from error
    check_limits(num_ids=math.prod(shape), context=", one for each combination")
    return hash_to_rows(batches, heights, (seed,))


def _as_raw(value: object, name: str) -> Raw:
    return value if isinstance(value, Raw) else from_integers(as_integers(value, name))


def _heights(num_rows: Any, raw: object) -> tuple[int, ...]:
    """Checks `num_rows`, and returns one height, or one for each feature of a `KeyedBags`."""
    named = {"num_rows": num_rows}
    if isinstance(num_rows, Mapping) and isinstance(raw, KeyedBags):
        if missing := [name for name in raw.names if name not in num_rows]:
            raise ValueError(f"num_rows lacks the features {missing}.")
        bags_per_feature(raw)
        named = {f"num_rows[{name!r}]": num_rows[name] for name in raw.names}
    return tuple(
        integer(height, name, least=1, most=MAX_HASHED_ROWS) for name, height in named.items()
    )


@always_jit(1, 2)
def hash_to_rows(batches: list[Batch], heights: tuple[int, ...], seeds: tuple[int, ...]) -> Array:
    """Hashes a cross of batches. `heights` and `seeds` have one entry, or one for each feature."""
    starts = from_keys(np.array([(x + hashing.GOLDEN) % 2**64 for x in seeds], np.uint64))
    state = Words(*map(batches[0].by_feature, hashing.mix(Words.of(starts.words))))
    for batch in batches:
        with jax.numpy_rank_promotion("allow"):
            state = hashing.mix(state.xor(Words.of(batch.words)))
    limits = batches[0].by_feature(np.array(heights, np.uint32))
    return hashing.below(state, limits).astype(np.int32)
