"""Packs columns of lists into `Bags` and `KeyedBags` of one shape, on the host."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jax_embag._base.limits import MAX_IDS, check_limits
from jax_embag._base.promotion import canonical, common_type, is_float, is_integer
from jax_embag._base.types import DType, HostArray
from jax_embag._formats import list_columns
from jax_embag._formats.bags import Bags
from jax_embag._formats.feature_columns import Column, FeatureColumn, Truncation, read_feature
from jax_embag._formats.keyed_bags import KeyedBags, checked_names
from jax_embag._formats.raw_ids import from_keys
from jax_embag._formats.sequences import KEEP
from jax_embag._validation import data_frames
from jax_embag._validation.error_context import naming_feature
from jax_embag._validation.scalars import choice, flag, integer

# An Arrow table or record batch, or a pandas or Polars frame.
Frame: TypeAlias = Any


def pack_bags(
    lists_of_ids: Column,
    weights: Column | None = None,
    *,
    capacity: int | None = None,
    num_bags: int | None = None,
    raw: bool = False,
    max_length: int | None = None,
    keep: str = "first",
    shards: int | None = None,
) -> Bags:
    """Packs lists of ids into `Bags` of NumPy arrays, on the host.

    A null list is an empty bag. An id that is null, NaN or masked is left out, with its weight.
    Floats and decimals that are whole numbers count as integers.

    Args:
        lists_of_ids: one list or array of ids for each bag, or a column of them: Arrow lists, a
            pandas or Polars Series of lists, an array `[B, L]` that may be masked, a nested PyTorch
            tensor, or a SciPy sparse matrix, whose values other than 0 are then the weights. An
            Arrow, pandas or Polars column of scalars gives bags of one id.
        weights: one weight for each id, in any of those forms but the last. Arrays keep their
            type, and lists give floats.
        capacity: the length to pad the ids and weights to, with zeros. By default it is the first
            of 16, 24, 32, 48, 64, 96, ... that fits, so that few shapes need compiling.
        num_bags: the number of bags to pad to, with empty ones.
        raw: takes the keys that `raw_ids` does, and gives `Bags` of `RawIds`.
        max_length: the most ids that a bag keeps. Null ids do not count.
        keep: whether a longer bag keeps its "first" or its "last" ids. They stay in their order.
        shards: packs the bags, in their order, as this many equal parts along a new first axis,
            which `jax.device_put` can split. `capacity` is then that of a part, and `num_bags` the
            total, which `shards` must divide.

    Raises:
        ValueError: if there are more ids than `capacity` or more bags than `num_bags`, or if an id
            that is not raw does not fit in JAX's integers.

    Examples:
        >>> import jax_embag as je
        >>> bags = je.pack_bags([[4, 1], [], [3]], capacity=5)
        >>> bags.indices, bags.offsets
        (array([4, 1, 3, 0, 0], dtype=int32), array([0, 2, 2, 3], dtype=int32))
    """
    _check_sizes([lists_of_ids], capacity, num_bags, shards)
    # A plain list `[1, 2]` could mean one bag or two. Only a frame's column surely means two.
    may_be_flat = data_frames.is_column(lists_of_ids)
    options = flag(raw, "raw"), _truncation(max_length, keep)
    feature = read_feature(lists_of_ids, "lists_of_ids", weights, *options, may_be_flat=may_be_flat)
    return _packed([feature], capacity, num_bags, raw, shards)


def pack_features(
    columns: Mapping[str, Column] | Frame,
    weights: Mapping[str, Column | None] | Frame | None = None,
    *,
    capacity: int | None = None,
    num_bags: int | None = None,
    raw: bool = False,
    max_length: int | Mapping[str, int | None] | None = None,
    keep: str = "first",
    shards: int | None = None,
) -> KeyedBags:
    """Packs several features into `KeyedBags` of NumPy arrays, on the host.

    Args:
        columns: a dict of columns that `pack_bags` takes, an Arrow table or record batch, or a
            pandas or Polars frame. The features keep this order. A column of scalars gives bags of
            one id, and a null in it an empty bag.
        weights: the same for the features that have weights. The others then get ones. Weights of
            several types get a type that holds them all.
        capacity: the length to pad all the features' ids to, together, as in `pack_bags`.
        num_bags: the number of samples to pad each feature to, with empty bags.
        raw: as in `pack_bags`.
        max_length: as in `pack_bags`, or a dict for the features that are to be cut.
        keep: as in `pack_bags`.
        shards: as in `pack_bags`. Each part holds every feature, for its share of the samples.

    Examples:
        >>> import jax_embag as je
        >>> keyed = je.pack_features({"seen": [[7, 9], []], "genre": [[], [2]]}, capacity=4)
        >>> keyed.bags.indices, keyed.bags.offsets
        (array([7, 9, 2, 0], dtype=int32), array([0, 2, 2, 2, 3], dtype=int32))
    """
    columns = _by_feature(columns, "columns")
    raw = flag(raw, "raw")
    weights = {} if weights is None else _by_feature(weights, "weights")
    names = checked_names(list(columns))
    _check_sizes(list(columns.values()), capacity, num_bags, shards)
    limits = max_length if isinstance(max_length, Mapping) else dict.fromkeys(names, max_length)
    for argument, given in ("weights", weights), ("max_length", limits):
        if unknown := [name for name in given if name not in columns]:
            raise ValueError(
                f"{argument} has the features {unknown}, but columns has only {list(names)}."
            )

    features: list[FeatureColumn] = []
    for name in names:
        with naming_feature(name):
            options = raw, _truncation(limits.get(name), keep)
            features.append(read_feature(columns[name], "column", weights.get(name), *options))
        count, first = len(features[-1].lengths), len(features[0].lengths)
        if count != first:
            raise ValueError(
                f"The feature {name!r} has {count} bags, but {names[0]!r} has {first}. Give each a "
                "list for every sample, even an empty one."
            )
    return KeyedBags(names, _packed(features, capacity, num_bags, raw, shards))


def _by_feature(columns: object, name: str) -> Mapping[str, Column]:
    if isinstance(columns, Mapping):
        return columns
    if (named := data_frames.named_columns(columns)) is None:
        raise TypeError(
            f"{name} must be a dict by feature, or a frame of Arrow, pandas or Polars, but got "
            f"{type(columns).__name__}."
        )
    checked_names([feature for feature, _ in named])  # A frame may have a name twice.
    return dict(named)


def _truncation(max_length: int | None, keep: str) -> Truncation:
    limit = None if max_length is None else integer(max_length, "max_length", least=1)
    return Truncation(limit, choice(keep, "keep", KEEP))


def _check_sizes(
    columns: Sequence[Column], capacity: int | None, num_bags: int | None, shards: int | None
) -> None:
    """Refuses options and column shapes that are past the limits, before any value is read."""
    parts = 1 if shards is None else integer(shards, "shards", least=1)
    samples = 0 if num_bags is None else integer(num_bags, "num_bags")
    check_limits(num_bags=max(samples, parts) * len(columns))
    room = _next_capacity(0) if capacity is None else integer(capacity, "capacity")
    check_limits(num_ids=room * parts, context=" with its padding")
    list_columns.check_sizes(columns)


def _packed(
    features: Sequence[FeatureColumn],
    capacity: int | None,
    num_bags: int | None,
    raw: bool,
    shards: int | None,
) -> Bags:
    """Lays the features' bags end to end within each part, and pads the bags and the ids."""
    given = len(features[0].lengths)
    num_parts = 1 if shards is None else int(shards)
    num_bags = _room(num_bags, "num_bags", f"There are {given} bags", given, given)
    if num_bags % num_parts:
        raise ValueError(
            f"{num_parts} shards cannot share {num_bags} bags equally. Pad them with empty bags, "
            f"by passing num_bags={num_bags + -num_bags % num_parts}."
        )
    parts = list(zip(*(x.split(num_parts, num_bags // num_parts) for x in features), strict=True))
    most = max(sum(len(x.ids) for x in part) for part in parts)
    check_limits(num_ids=most)
    fact = f"The bags{'' if shards is None else ' of the fullest part'} hold {most} ids"
    capacity = _room(capacity, "capacity", fact, most, _next_capacity(most))
    check_limits(num_ids=capacity * num_parts, num_bags=num_bags * len(features))

    offsets = _offsets([[x.lengths for x in part] for part in parts], num_bags // num_parts)
    id_type = np.result_type(*(x.id_type for x in features))
    ids = _joined([[x.ids for x in part] for part in parts], capacity, id_type)
    weights = None
    if (dtype := _weight_type(features)) is not None:
        pieces = [[_weights_or_ones(x, dtype) for x in part] for part in parts]
        weights = _joined(pieces, capacity, dtype)
    if shards is None:
        ids, offsets, weights = ids[0], offsets[0], None if weights is None else weights[0]
    return Bags(from_keys(ids) if raw else ids, offsets, weights)


def _room(chosen: int | None, name: str, fact: str, needed: int, default: int) -> int:
    room = default if chosen is None else integer(chosen, name)
    if room < needed:
        raise ValueError(f"{fact}, but {name} is {room}. Raise it, or leave it out.")
    return room


def _next_capacity(total: int) -> int:
    """The first of 16, 24, 32, 48, 64, 96, ... that is at least `total`, but at most MAX_IDS."""
    power = 1 << max(total - 1, 15).bit_length()
    return min(power * 3 // 4 if 16 < total <= power * 3 // 4 else power, MAX_IDS)


def _offsets(parts: Sequence[Sequence[HostArray]], bags_in_each: int) -> HostArray:
    """Offsets `[P, F * bags_in_each + 1]`, from the bags' lengths `parts[p][f]`.

    A feature with fewer than `bags_in_each` bags is padded with empty bags.
    """
    offsets = np.empty((len(parts), bags_in_each * len(parts[0]) + 1), np.int32)
    offsets[:, 0] = 0
    for row, features in zip(offsets, parts, strict=True):
        for i, lengths in enumerate(features):
            # This feature's offsets. The first is the previous feature's last, so it is set.
            window = row[i * bags_in_each :][: bags_in_each + 1]
            ends = np.cumsum(lengths, dtype=np.int32, out=window[1 : len(lengths) + 1])
            if window[0]:
                ends += window[0]
            window[len(lengths) + 1 :] = window[len(lengths)]
    return offsets


def _joined(parts: Sequence[Sequence[HostArray]], capacity: int, dtype: DType) -> HostArray:
    """`[P, capacity]` in `dtype`: each part's arrays end to end, and then zeros."""
    padded = np.empty((len(parts), capacity), dtype)
    for row, pieces in zip(padded, parts, strict=True):
        used = sum(map(len, pieces))
        np.concatenate(pieces, out=row[:used], casting="unsafe")
        row[used:] = 0
    return padded


def _weight_type(features: Sequence[FeatureColumn]) -> DType | None:
    """A type that holds every feature's weights, or None if no feature has weights."""
    given = [x.weights for x in features if x.weights is not None]
    if not given:
        return None
    # A feature without ids in this batch has weights of the default type, which must not count.
    typed = [x for x in given if x.size] or given
    dtypes: set[DType] = {x.dtype for x in typed if x.dtype != bool} or {np.dtype(bool)}
    if len(dtypes) == 1:
        return dtypes.pop()
    # JAX's promotion would round an integer to a 16-bit float, or wrap uint32 into int32.
    if not any(map(is_float, dtypes)) and canonical(wide := np.result_type(*dtypes)) == wide:
        return wide
    return common_type(canonical(np.promote_types(x, "f4")) if is_integer(x) else x for x in dtypes)


def _weights_or_ones(feature: FeatureColumn, dtype: DType) -> HostArray:
    return np.ones(len(feature.ids), dtype) if feature.weights is None else feature.weights
