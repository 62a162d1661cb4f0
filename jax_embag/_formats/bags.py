"""Ragged batches of ids."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import canonical, is_integer
from jax_embag._base.types import AnyArray, Array, ArrayInput, HostArray, PyTree
from jax_embag._formats import sequences
from jax_embag._formats.bag_csr import saturated_int32
from jax_embag._formats.export_registry import exportable
from jax_embag._formats.raw_ids import RawIds
from jax_embag._validation import bag_arguments, known_values
from jax_embag._validation.arrays import (
    as_integers,
    as_reals,
    check_size,
    outer_shape,
    require_vector,
)
from jax_embag._validation.scalars import choice, integer

_FIELDS = ("indices", "offsets", "weights")


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Bags:
    """Bags of different lengths, as a pytree: bag b holds `indices[offsets[b]:offsets[b + 1]]`.

    Ids past the closing offset are never read, so batches padded to one length share a compiled
    program. The lookup checks the fields. The constructor turns lists and other libraries' arrays
    into NumPy's, and refuses 64-bit integers that `jit` would wrap.

    A batch for several devices comes in X parts of equally many bags. Every field then has a
    leading axis of X, and each part has its own offsets. Lookups take it as the whole batch.

    Attributes:
        indices: `[N]` ids, or `RawIds` for `hash_ids` and a `Vocabulary`.
        offsets: `[B + 1]`; each bag's start, then the closing offset.
        weights: `[N]` per-sample weights, or None.

    Examples:
        >>> import jax_embag as je
        >>> bags = je.Bags([0, 1, 1], offsets=[0, 1, 3])
        >>> je.embedding_bag([[1.0], [10.0]], bags, mode="sum").tolist()
        [[1.0], [20.0]]
    """

    indices: Any
    offsets: AnyArray
    weights: AnyArray | None

    def __init__(
        self, indices: ArrayInput | RawIds, offsets: ArrayInput, weights: ArrayInput | None = None
    ) -> None:
        if shape := outer_shape(offsets):
            check_limits(num_bags=math.prod(shape[:-1]) * (shape[-1] - 1))
        check_size(indices)
        check_size(weights)
        ids: Any = as_integers(indices, "indices") if _needs_conversion(indices) else indices
        starts: Any = as_integers(offsets, "offsets") if _needs_conversion(offsets) else offsets
        factors: Any = as_reals(weights, "weights") if _needs_conversion(weights) else weights
        if _would_wrap(starts):
            known_values.check_fits(starts, "offsets")
        if _would_wrap(ids):  # Ids past the closing offset may wrap, since they are never read.
            known = known_values.on_host(starts) if isinstance(starts, np.ndarray | Array) else None
            closed = known is not None and known.ndim == ids.ndim == 1 and known.size
            known_values.check_fits(ids[: starts[-1]] if closed else ids, "indices")
        if _would_wrap(factors):
            factors = factors.astype(np.float64)
        vars(self).update(indices=ids, offsets=starts, weights=factors)

    @classmethod
    def from_lengths(
        cls, indices: ArrayInput | RawIds, lengths: ArrayInput, weights: ArrayInput | None = None
    ) -> "Bags":
        """Bags that hold `lengths[b]` consecutive ids each.

        Args:
            indices: `[N]` ids. Those that are left over are never read.
            lengths: `[B]`; they may be traced.
            weights: `[N]` per-sample weights, or None.

        Examples:
            >>> import jax_embag as je
            >>> je.Bags.from_lengths([4, 1, 3], [2, 0, 1]).offsets
            array([0, 2, 2, 3], dtype=int32)
        """
        ids = indices if isinstance(indices, RawIds) else as_integers(indices, "indices")
        require_vector(ids, "indices")
        counts = require_vector(as_integers(lengths, "lengths"), "lengths")
        check_limits(num_ids=ids.size, num_bags=counts.size)
        host_counts = known_values.on_host(counts)
        if host_counts is None:
            # A length that is out of range stays so in int32, and the lookup then sees bad offsets.
            narrow = saturated_int32(jnp.asarray(counts), ids.size)
            return cls(
                ids, jnp.cumulative_sum(narrow, dtype=np.int32, include_initial=True), weights
            )
        return cls(ids, _offsets_of(host_counts, ids.size), weights)

    def positions(self) -> Array:
        """Each id's place in its bag, as int32 `[N]`. The ids past the closing offset get 0.

        Bad offsets raise if they are known, and give -1 if they are traced.

        Examples:
            >>> import jax_embag as je
            >>> print(je.pack_bags([[4, 1], [], [3]], capacity=4).positions())
            [0 1 0 0]
        """
        return sequences.positions(checked_offsets(self), stored_ids(self))

    def to_padded(self, length: int, *, keep: str = "first") -> tuple[Any, Array]:
        """The bags as ids `[B, length]`, padded with zeros, and a mask that marks the real ids.

        Zero is a row and a key like any other, so apply the mask to what is looked up. A collection
        pads by itself, so give it the bags and not these ids.

        Bad offsets raise if they are known, and give ids of -1 if they are traced.

        Args:
            length: the number of ids in each row.
            keep: whether a longer bag keeps its "first" or its "last" ids.

        Examples:
            >>> import jax_embag as je
            >>> ids, mask = je.pack_bags([[4, 1, 7], [3]]).to_padded(2, keep="last")
            >>> ids.tolist(), mask.tolist()
            ([[1, 7], [3, 0]], [[True, True], [True, False]])
        """
        length, keep = integer(length, "length", least=0), choice(keep, "keep", sequences.KEEP)
        offsets = checked_offsets(self)
        check_limits(num_ids=math.prod(offsets.shape[:-1]) * (offsets.shape[-1] - 1) * length)
        ids, mask = sequences.to_padded(offsets, stored_ids(self), length, keep)
        return RawIds(ids) if isinstance(self.indices, RawIds) else ids, mask

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], tuple[()]]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _FIELDS], ()

    @classmethod
    def tree_unflatten(cls, _: tuple[()], children: Iterable[PyTree]) -> "Bags":
        bags = object.__new__(cls)
        vars(bags).update(zip(_FIELDS, children, strict=True))
        return bags


def stored_ids(bags: Bags) -> AnyArray:
    """The array of the bags' ids, or of the words of their raw ids."""
    ids = bags.indices
    return ids.words if isinstance(ids, RawIds) else as_integers(ids, "indices")


def checked_offsets(bags: Bags) -> AnyArray:
    """Returns the offsets, after checking their shape, and their values if those are known."""
    offsets, shape = as_integers(bags.offsets, "offsets"), bags.indices.shape
    bag_arguments.check_shapes(jax.ShapeDtypeStruct(shape, np.uint64), offsets, True)
    bag_arguments.in_each_part(lambda x: known_values.check_offsets(x, shape[-1]), offsets)
    return offsets


def _needs_conversion(value: object) -> bool:
    """Whether a field is a list, an array of objects, a masked array or another library's array.

    Anything else is kept as it is, because a `Bags` may also hold `vmap` axes or shardings.
    """
    if type(value) in (list, tuple, range) or isinstance(value, np.ma.MaskedArray):
        return True
    if isinstance(value, np.ndarray):
        return bool(value.dtype == object)
    is_kept = isinstance(value, jax.Array | np.generic | RawIds) or hasattr(value, "__jax_array__")
    return hasattr(type(value), "__array__") and not is_kept


def _would_wrap(value: object) -> bool:
    if not (isinstance(value, np.ndarray) and is_integer(value.dtype)):
        return False
    return known_values.first_to_wrap(value, canonical(value.dtype)) is not None


def _offsets_of(lengths: HostArray, num_ids: int) -> HostArray:
    if (negative := np.flatnonzero(lengths < 0)).size:
        i = negative[0]
        raise ValueError(f"lengths[{i}] is {lengths[i]}, but a length cannot be negative.")
    ends = np.cumsum(lengths, dtype=np.float64)  # Floats cannot wrap, and are exact to 2**53.
    if isinstance(num_ids, int) and (past := np.flatnonzero(ends > num_ids)).size:
        i = past[0]
        raise ValueError(
            f"lengths add up to {ends[i]:.0f} at lengths[{i}], but there are only {num_ids} ids."
        )
    return np.concatenate([[0], ends]).astype(np.int32)
