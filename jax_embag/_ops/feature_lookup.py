"""The lookup of named features in many tables: checks their bags on the host, then pools them."""

import collections
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from jax_embag._base.jit import always_jit
from jax_embag._base.promotion import canonical
from jax_embag._base.types import AnyArray, Array, ArrayInput, DType, HostArray
from jax_embag._formats.bag_csr import kernel_ids
from jax_embag._formats.bags import Bags
from jax_embag._formats.keyed_bags import KeyedBags, bags_per_feature
from jax_embag._ops import bag_setup, feature_groups
from jax_embag._ops.embedding_bag import BagArrays, as_bag_csr, check_bags
from jax_embag._ops.feature_groups import FeatureLookup, Group, Source
from jax_embag._primitives.guard import guarded
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_integers, describe
from jax_embag._validation.bag_arguments import in_each_part
from jax_embag._validation.error_context import naming_feature
from jax_embag._validation.options import Options, check_options
from jax_embag._validation.scalars import flag

Features: TypeAlias = Mapping[str, ArrayInput | Bags] | KeyedBags
Pooled: TypeAlias = dict[str, Array] | Array

# A `KeyedBags` in more than a few separate tables gets a warning once `tables * capacity` reaches
# `_SLOW_KEYED_WORK`. Each unit of that product costs a step a few nanoseconds.
_FEW_TABLES, _SLOW_KEYED_WORK = 8, 2**24


class Place(NamedTuple):
    """Where a table lies: `height` rows of a parameter, from `first_row` on."""

    parameter: str
    first_row: int
    height: int


class FeatureTable(NamedTuple):
    """The table that serves a feature.

    Attributes:
        mode: None if the feature is not pooled. Ragged bags then need `max_length`.
        skips_height: whether an id that equals the table's height is padding. It stands for a key
            without a row.
    """

    place: Place
    mode: str | None
    max_length: int | None
    skips_height: bool


class _Reader(NamedTuple):
    place: Place
    options: Options
    table: FeatureTable

    def lookup(self, dtype: DType, ids: AnyArray | None = None) -> FeatureLookup:
        """The feature's lookup. `ids` are its `[B, L]`, or None for ragged bags."""
        length = self.table.max_length if ids is None else ids.shape[-1]
        if self.table.mode is None and length is None:
            raise ValueError(
                "its table is not pooled, so ragged bags need a length to be padded to. Give the "
                "TableSpec a max_length, or pass ids [B, L]."
            )
        length = None if self.table.mode else length
        return FeatureLookup(*self.place[1:], self.options, dtype, length)


def look_up_features(
    params: Mapping[str, AnyArray],
    tables: Mapping[str, FeatureTable],
    features: Features,
    *,
    concatenate: bool,
    stacked: bool,
    **options: Any,
) -> Pooled:
    """Pools each feature. `tables` has an entry for each, in the order of the features."""
    concatenate, readers = flag(concatenate, "concatenate"), {}
    for name, table in tables.items():
        place = table.place
        with naming_feature(name):
            checked = check_options(place.height, mode=table.mode or "sum", **options)
        if table.skips_height:
            # That id becomes the padding of a table with one more row, which no lookup reads.
            checked = dataclasses.replace(checked, padding=place.height)
            place = place._replace(height=place.height + 1)
        readers[name] = _Reader(place, checked, table)
    pool = _pool_keyed if isinstance(features, KeyedBags) else _pool_dict
    groups = pool(params, readers, cast(Any, features), concatenate, stacked)
    if concatenate:
        stacks = [params[readers[name].place.parameter] for name in sorted(readers)]
        return feature_groups.concatenate(groups, [stacks[x.members[0]] for x in groups])
    by_position = {group.members[0]: cast(Array, group.rows) for group in groups}
    positions = {name: i for i, name in enumerate(sorted(readers))}
    return {name: by_position[positions[name]] for name in readers}


def feature_names(features: Features, known: Mapping[str, object] | None) -> Sequence[str]:
    """The names in the batch. Each must be among `known`, if that is given."""
    if not isinstance(features, Mapping | KeyedBags):
        raise TypeError(
            "features must be a dict of Bags or ids, or a KeyedBags, but got "
            f"{type(features).__name__}."
        )
    names = features.names if isinstance(features, KeyedBags) else list(features)
    for name in names:
        if known is not None and name not in known:
            raise ValueError(
                f"No table serves the feature {name!r}; the features are {list(known)}. "
                "Add it to a TableSpec's feature_names, or leave it out."
            )
    return names


def _as_feature(value: ArrayInput | Bags) -> ArrayInput | Bags:
    """Refuses a tuple and 1-D ids, which `embedding_bag` would not read as they were meant."""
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


def _pool_dict(
    params: Mapping[str, AnyArray],
    readers: Mapping[str, _Reader],
    features: Mapping[str, ArrayInput | Bags],
    concatenate: bool,
    stacked: bool,
) -> list[Group]:
    """Makes one jitted call for each stack, or for each feature if the tables are separate.

    Outside `jit`, a feature whose shape changes then recompiles only the call that it is in.
    """
    arrays, lookups = {}, {}
    for name, reader in readers.items():
        (parameter, _, height), options, _ = reader
        with naming_feature(name):
            bags = _as_feature(features[name])
            arrays[name], dtype = check_bags(height, params[parameter].dtype, options, bags)
            lookups[name] = reader.lookup(
                dtype, None if isinstance(bags, Bags) else arrays[name].ids
            )
    if concatenate:
        _require_one_batch(arrays)

    names, calls, groups = sorted(readers), collections.defaultdict(list), []
    for i, name in enumerate(names):
        calls[readers[name].place.parameter, None if stacked else name].append(i)
    for (parameter, _), positions in calls.items():
        inputs = [arrays[names[i]] for i in positions], tuple(lookups[names[i]] for i in positions)
        for group in _pool_in_stack(params[parameter], *inputs, concatenate):
            groups.append(Group(group.rows, tuple(positions[i] for i in group.members)))
    return groups


@always_jit(2, 3)
def _pool_in_stack(
    stack: Array, arrays: list[BagArrays], lookups: Sequence[FeatureLookup], concatenate: bool
) -> list[Group]:
    first_row, height, options, _, length = lookups[0]
    # Here there is nothing to join or to renumber.
    if len(lookups) == 1 and (first_row, height, length) == (0, stack.shape[0], None):
        alone = *as_bag_csr(arrays[0], height, options), lookups[0], stack, arrays[0].samples
        return feature_groups.pool_group(*alone, [0], concatenate)
    sources = []
    for bags, (_, height, options, *_) in zip(arrays, lookups, strict=True):
        ids, offsets = bag_setup.as_kernels_take(bags.ids, bags.offsets)
        ids = bag_setup.make_bags(ids, offsets, height, options).ids
        sources.append(Source(stack, BagArrays(ids, offsets, bags.weights), bags.samples))
    return feature_groups.pool_groups(lookups, sources, concatenate)


def _require_one_batch(arrays: Mapping[str, BagArrays]) -> None:
    by_shape = {bags.samples: name for name, bags in arrays.items()}
    if len(by_shape) != 1:
        got = " and ".join(f"{name!r} has {shape}" for shape, name in by_shape.items())
        raise ValueError(
            "concatenate=True needs features with the same shape of bags, but "
            f"{got or 'there are none'}."
        )


def _pool_keyed(
    params: Mapping[str, AnyArray],
    readers: Mapping[str, _Reader],
    keyed: KeyedBags,
    concatenate: bool,
    stacked: bool,
) -> list[Group]:
    """Checks the batch as a whole, and then each feature's ids against that feature's table."""
    params = {place.parameter: params[place.parameter] for place, *_ in readers.values()}
    place, options, _ = next(iter(readers.values()))
    unbounded = dataclasses.replace(options, mode="sum", nan_on_bad_id=False)
    # Integer weights are converted to the type in which the widest table is summed.
    types = sorted({x.dtype for x in params.values()}, key=lambda dtype: dtype.itemsize)
    checked = {dtype: check_bags(place.height, dtype, unbounded, keyed.bags) for dtype in types}
    arrays = checked[types[-1]][0]
    samples = bags_per_feature(keyed)

    def check_features(ids: HostArray | None, offsets: HostArray | None) -> None:
        if options.nan_on_bad_id and ids is not None and offsets is not None:
            for i, (name, reader) in enumerate(readers.items()):
                with naming_feature(name):
                    of_feature = ids[offsets[i * samples] : offsets[(i + 1) * samples]]
                    known_values.check_in_table(of_feature, reader.place.height)

    in_each_part(check_features, arrays.ids, arrays.offsets)
    if not stacked:
        _warn_if_slow(len(params), arrays.ids.size)
    lookups = []
    for name, reader in readers.items():
        parameter, options = reader.place.parameter, reader.options
        stored = params[parameter].dtype
        unweighted = canonical(stored) if options.out_dtype is None else options.out_dtype
        dtype = unweighted if options.mode == "max" else checked[stored][1]
        with naming_feature(name):
            lookups.append((name, parameter, reader.lookup(dtype)))
    return _pool_all_stacks(params, arrays, tuple(lookups), concatenate)


@always_jit(2, 3)
def _pool_all_stacks(
    params: Mapping[str, Array],
    arrays: BagArrays,
    features: Sequence[tuple[str, str, FeatureLookup]],
    concatenate: bool,
) -> list[Group]:
    """Pools a `KeyedBags`. `features` has each name, parameter and lookup, in the bags' order."""
    ids, offsets = bag_setup.as_kernels_take(arrays.ids, arrays.offsets)
    heights = tuple(lookup.height for *_, lookup in features)
    ids = kernel_ids(ids, max(heights))
    ids = guarded(ids, offsets, heights if features[0][2].options.nan_on_bad_id else ())
    samples = arrays.samples[0] // len(features)
    in_a_part = (arrays.offsets.shape[-1] - 1) // len(features)
    lookups, sources = [], []
    for i, (_, parameter, lookup) in sorted(enumerate(features), key=lambda item: item[1][0]):
        bags = BagArrays(ids, offsets, None if lookup.options.mode == "max" else arrays.weights)
        lookups.append(lookup)
        sources.append(Source(params[parameter], bags, (samples,), i * in_a_part))
    return feature_groups.pool_groups(lookups, sources, concatenate)


def _warn_if_slow(tables: int, capacity: int) -> None:
    if isinstance(capacity, int) and tables > _FEW_TABLES and tables * capacity >= _SLOW_KEYED_WORK:
        warnings.warn(
            f"Each of the {tables} separate tables needs room for all {capacity} ids of the "
            "KeyedBags, which is slow. Make the layer with stacked=True, or pass a dict of Bags.",
            stacklevel=6,
        )
