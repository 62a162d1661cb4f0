"""Lookups of named features: checks their bags on the host, and pools them apart or joined."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jax_embag._base.jit import always_jit
from jax_embag._base.promotion import canonical
from jax_embag._base.types import AnyArray, Array, ArrayInput, HostArray
from jax_embag._formats.bag_csr import kernel_ids
from jax_embag._formats.bags import Bags
from jax_embag._formats.keyed_bags import KeyedBags
from jax_embag._ops import bag_setup, feature_groups
from jax_embag._ops.embedding_bag import BagArrays, check_bags, pool_bags
from jax_embag._ops.feature_groups import FeatureLookup, Place, Source
from jax_embag._primitives.guard import guarded
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_integers, describe
from jax_embag._validation.bag_arguments import in_each_part
from jax_embag._validation.error_context import naming_feature
from jax_embag._validation.options import Options
from jax_embag._validation.scalars import flag

Features: TypeAlias = Mapping[str, ArrayInput | Bags] | KeyedBags
Pooled: TypeAlias = dict[str, Array] | Array

# More than a few separate tables get a warning once their number times the capacity of a
# `KeyedBags` reaches this. Each unit costs a step a few nanoseconds.
_FEW_TABLES, _SLOW_KEYED_WORK = 8, 2**24


class Reader(NamedTuple):
    """The table that a feature is looked up in, and how."""

    place: Place
    options: Options


def feature_names(features: Features, known: Mapping[str, object]) -> Sequence[str]:
    if not isinstance(features, Mapping | KeyedBags):
        raise TypeError(
            "features must be a dict of Bags or ids, or a KeyedBags, but got "
            f"{type(features).__name__}."
        )
    names = features.names if isinstance(features, KeyedBags) else list(features)
    for name in names:
        if name not in known:
            raise ValueError(
                f"No table serves the feature {name!r}; the features are {list(known)}. "
                "Add it to a TableSpec's feature_names, or leave it out."
            )
    return names


def pool_features(
    params: Mapping[str, AnyArray],
    readers: Mapping[str, Reader],
    features: Features,
    *,
    concatenate: bool,
    stacked: bool,
) -> Pooled:
    """`readers` has an entry for each of the features, in their order."""
    concatenate, names = flag(concatenate, "concatenate"), sorted(readers)
    lookups: dict[str, FeatureLookup] = {}
    arrays: dict[str, BagArrays] = {}
    if isinstance(features, KeyedBags):
        keyed, lookups = _check_keyed(params, readers, features)
        if not stacked:
            _warn_if_slow(len(params), keyed.ids.size)
        order = tuple(map({name: i for i, name in enumerate(readers)}.__getitem__, names))
        pooled = _pool_keyed(params, keyed, tuple(lookups.values()), order, concatenate)
    else:
        for name, reader in readers.items():
            with naming_feature(name):
                bags = _as_feature(features[name])
                arrays[name], lookups[name] = _check(params, reader, bags)
        if concatenate:
            _require_one_batch(arrays)
        pool = _pool_joined if stacked else _pool_apart
        pooled = pool(
            params, [arrays[x] for x in names], tuple(lookups[x] for x in names), concatenate
        )
    if not isinstance(pooled, list):
        return pooled
    by_name = dict(zip(names, pooled, strict=True))
    return {name: by_name[name] for name in readers}


def _as_feature(value: ArrayInput | Bags) -> ArrayInput | Bags:
    """Refuses two slips that `embedding_bag` would read as other bags than were meant."""
    if isinstance(value, Bags):
        return value
    if isinstance(value, tuple):
        raise TypeError("got a tuple. For ids with offsets, pass Bags; for ids [B, L], an array.")
    ids = as_integers(value, "indices")
    if ids.ndim < 2:
        raise ValueError(
            f"the ids must be [B, L], but are {describe(ids)}. For one id a sample, pass "
            "ids[:, None]; for bags of different lengths, pass Bags."
        )
    return ids


def _check(
    params: Mapping[str, AnyArray], reader: Reader, bags: ArrayInput | Bags
) -> tuple[BagArrays, FeatureLookup]:
    place, options = reader
    arrays, dtype = check_bags(place.height, params[place.parameter].dtype, options, bags)
    return arrays, FeatureLookup(place, options, dtype)


def _check_keyed(
    params: Mapping[str, AnyArray], readers: Mapping[str, Reader], keyed: KeyedBags
) -> tuple[BagArrays, dict[str, FeatureLookup]]:
    """Checks the batch as a whole, and then each feature's ids against its own table."""
    place, options = next(iter(readers.values()))
    unbounded = dataclasses.replace(options, mode="sum", nan_on_bad_id=False)
    # The weights' type is that of the widest table's sums, in case they are integers.
    types = sorted({x.dtype for x in params.values()}, key=lambda dtype: dtype.itemsize)
    checked = {dtype: check_bags(place.height, dtype, unbounded, keyed.bags) for dtype in types}
    arrays = checked[types[-1]][0]
    samples, extra = divmod(arrays.offsets.shape[-1] - 1, len(readers))
    if extra:
        raise ValueError(
            f"The KeyedBags has {arrays.offsets.shape[-1] - 1} bags"
            f"{' in each part' if arrays.offsets.ndim > 1 else ''}, which its {len(readers)} "
            "features cannot share equally. Give each feature a bag for every sample."
        )

    def check_features(ids: HostArray | None, offsets: HostArray | None) -> None:
        if options.nan_on_bad_id and ids is not None and offsets is not None:
            for i, (name, reader) in enumerate(readers.items()):
                with naming_feature(name):
                    own = ids[offsets[i * samples] : offsets[(i + 1) * samples]]
                    known_values.check_in_table(own, reader.place.height)

    in_each_part(check_features, arrays.ids, arrays.offsets)
    lookups = {}
    for name, (place, options) in readers.items():
        stored = params[place.parameter].dtype
        unweighted = canonical(stored) if options.out_dtype is None else options.out_dtype
        lookups[name] = FeatureLookup(
            place, options, unweighted if options.mode == "max" else checked[stored][1]
        )
    return arrays, lookups


def _warn_if_slow(tables: int, capacity: int) -> None:
    if isinstance(capacity, int) and tables > _FEW_TABLES and tables * capacity >= _SLOW_KEYED_WORK:
        warnings.warn(
            f"Each of the {tables} separate tables needs room for all {capacity} ids of the "
            "KeyedBags, which is slow. Make the layer with stacked=True, or pass a dict of Bags.",
            stacklevel=4,
        )


def _require_one_batch(arrays: Mapping[str, BagArrays]) -> None:
    by_shape = {own.samples: name for name, own in arrays.items()}
    if len(by_shape) != 1:
        got = " and ".join(f"{name!r} has {shape}" for shape, name in by_shape.items())
        raise ValueError(
            "concatenate=True needs features with the same shape of bags, but "
            f"{got or 'there are none'}."
        )


def _pool_apart(
    params: Mapping[str, AnyArray],
    arrays: list[BagArrays],
    lookups: Sequence[FeatureLookup],
    concatenate: bool,
) -> list[Array] | Array:
    """Outside `jit`, each feature has its own program, so one's new shape compiles only that."""
    rows = [
        pool_bags(params[place.parameter], *own, True, dtype, options)
        for own, (place, options, dtype) in zip(arrays, lookups, strict=True)
    ]
    return _concatenated(rows) if concatenate else rows


@always_jit()
def _concatenated(rows: list[Array]) -> Array:
    return feature_groups.concatenate(rows, tuple(enumerate(x.shape[-1] for x in rows)))


@always_jit(2, 3)
def _pool_joined(
    params: Mapping[str, Array],
    arrays: list[BagArrays],
    lookups: Sequence[FeatureLookup],
    concatenate: bool,
) -> list[Array] | Array:
    sources = []
    for own, (place, options, _) in zip(arrays, lookups, strict=True):
        ids, offsets = bag_setup.as_kernels_take(own.ids, own.offsets)
        bags = bag_setup.make_bags(ids, offsets, place.height, options)
        sources.append(Source(BagArrays(bags.ids, offsets, own.weights), own.samples))
    groups = feature_groups.pool_groups(params, lookups, sources)
    return feature_groups.side_by_side(groups) if concatenate else feature_groups.apart(groups)


@always_jit(2, 3, 4)
def _pool_keyed(
    params: Mapping[str, Array],
    arrays: BagArrays,
    lookups: Sequence[FeatureLookup],
    order: Sequence[int],
    concatenate: bool,
) -> list[Array] | Array:
    """`lookups` are in the order of the bags, and the results in `order`."""
    ids, offsets = bag_setup.as_kernels_take(arrays.ids, arrays.offsets)
    heights = tuple(lookup.place.height for lookup in lookups)
    ids = kernel_ids(ids, max(heights))
    ids = guarded(ids, offsets, heights if lookups[0].options.nan_on_bad_id else ())
    samples = arrays.samples[0] // len(lookups)
    in_a_part = (arrays.offsets.shape[-1] - 1) // len(lookups)
    sources = []
    for i in order:
        weights = None if lookups[i].options.mode == "max" else arrays.weights
        sources.append(Source(BagArrays(ids, offsets, weights), (samples,), i * in_a_part))
    groups = feature_groups.pool_groups(params, [lookups[i] for i in order], sources)
    return feature_groups.side_by_side(groups) if concatenate else feature_groups.apart(groups)
