"""Pools features in stacks of tables. The features that one kernel call can serve form a group.

A table that is stored by itself is a stack of one table.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import accumulation_dtype, common_type
from jax_embag._base.types import Array, DType, Shape
from jax_embag._formats.bag_csr import NO_ROW, BagCSR, kernel_ids
from jax_embag._ops import bag_setup, sequence_lookup
from jax_embag._ops.embedding_bag import BagArrays, pool_by_mode
from jax_embag._primitives.join_columns import fits_kernels, join_columns
from jax_embag._primitives.join_features import (
    NONE,
    Feature,
    as_operand,
    join_features,
    rows_in_stack,
)
from jax_embag._primitives.pool import pool, pool_with_vjp
from jax_embag._primitives.pool_columns import Sum, pool_columns
from jax_embag._sharding import mesh as meshes
from jax_embag._validation.options import Options


class FeatureLookup(NamedTuple):
    """The static part of one feature's lookup: its table's rows in the stack, and how to pool."""

    first_row: int
    height: int
    options: Options
    dtype: DType  # of the result
    length: int | None = None  # of each sequence, if the feature is not pooled

    def as_feature(self) -> Feature:
        padding = NONE if self.options.padding is None else self.options.padding
        return Feature(first_row=self.first_row, height=self.height, padding=padding)


class Source(NamedTuple):
    """What one feature reads.

    Attributes:
        arrays: its bags, with int32 offsets. The ids may be sharded only by bags, or by parts.
        samples: the shape of its batch of bags.
        first_bag: if `arrays` holds all the features of a `KeyedBags`, where this one's bags start.
    """

    stack: Array
    arrays: BagArrays
    samples: Shape
    first_bag: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PendingSum:
    """A weighted sum that is left to `concatenate`, which can pool it straight into its columns."""

    bags: BagCSR
    weights: Array | None
    samples: Shape = jax.tree.static()
    dtype: DType = jax.tree.static()
    forward_mode: bool = jax.tree.static()

    def pooled(self, stack: Array, num_features: int) -> Array:
        kernel = pool if self.forward_mode else pool_with_vjp
        rows = kernel(self.bags, stack, self.weights, dtype=self.dtype)
        return rows.reshape(*self.samples, num_features * stack.shape[1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Group:
    """The pooled rows of some features, side by side, and the positions of those features."""

    rows: Array | PendingSum
    members: tuple[int, ...] = jax.tree.static()


def pool_groups(
    lookups: Sequence[FeatureLookup], sources: Sequence[Source], side_by_side: bool
) -> list[Group]:
    """Pools each group in one call. Without `side_by_side`, each feature is returned separately."""
    groups = []
    for members in _grouped(lookups, sources):
        stack, _, samples, _ = sources[members[0]]
        if lookups[members[0]].length is not None:
            rows = _sequences(lookups[members[0]], sources[members[0]], side_by_side)
            groups.append(Group(rows, (*members,)))
            continue
        joined = _join_group([lookups[i] for i in members], [sources[i] for i in members])
        groups += pool_group(*joined, stack, samples, members, side_by_side)
    return groups


def pool_group(
    bags: BagCSR,
    weights: Array | None,
    lookup: FeatureLookup,
    stack: Array,
    samples: Shape,
    members: Sequence[int],
    side_by_side: bool,
) -> list[Group]:
    """Pools the features' joined bags, with the options and the type of `lookup`."""
    options, dtype = lookup.options, lookup.dtype
    is_sum = options.mode != "max" and options.max_norm is None
    mesh = meshes.explicit_mesh(jax.tree.leaves([bags, weights, stack]))
    if side_by_side and is_sum and not mesh and not bags.in_parts:
        wide = bags.accumulation_dtype(dtype, stack, weights)
        bags, weights = bag_setup.as_weighted_sum(bags, weights, options.mode, wide)
        if options.scale_grad_by_freq:
            bags = bags.replace(gradient_scales=bag_setup.inverse_counts(bags, wide))
        return [Group(PendingSum(bags, weights, samples, dtype, options.forward_mode), (*members,))]
    pooled = pool_by_mode(bags, stack, weights, dtype, options)
    if len(members) == 1:
        return [Group(meshes.reshape_leading(pooled, samples, 1), (*members,))]
    pooled = meshes.reshape_leading(pooled, (*samples, len(members)), 1)
    if not side_by_side:
        return [*map(Group, jnp.unstack(pooled, axis=-2), [(i,) for i in members])]
    return [Group(_side_by_side(pooled), (*members,))]


def _side_by_side(rows: Array) -> Array:
    """Merges the last two axes."""
    rows = meshes.reshard(rows, meshes.explicit_mesh([rows]), meshes.spec_of(rows)[:-2])
    return rows.reshape(*rows.shape[:-2], math.prod(rows.shape[-2:]))


def _sequences(lookup: FeatureLookup, source: Source, side_by_side: bool) -> Array:
    """The rows of an unpooled feature: `[B, L, D]`, or with `side_by_side` `[B, L * D]`."""
    stack, arrays, samples, first_bag = source
    assert lookup.length is not None
    (arrays,), first = _alike([arrays], stack, lookup.dtype), first_bag or 0
    bags = slice(first, first + math.prod(samples) // (_num_parts(arrays) or 1))
    ids, _, weights = sequence_lookup.single_rows(
        arrays, bags, lookup.length, lookup.as_feature(), lookup.options.nan_on_bad_id
    )
    singles = BagCSR(ids=ids, num_rows=stack.shape[0], padding=NO_ROW, nan_on_bad_id=True)
    rows = pool_by_mode(singles, stack, weights, lookup.dtype, lookup.options)
    rows = meshes.reshape_leading(rows, (*samples, lookup.length), 1)
    return _side_by_side(rows) if side_by_side else rows


def _grouped(lookups: Sequence[FeatureLookup], sources: Sequence[Source]) -> Iterable[list[int]]:
    """The positions of the features that read the same stack in the same way."""
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    latest: dict[Hashable, tuple[int, int]] = {}  # by kind: its last group's number and total rows
    for i, (lookup, (stack, arrays, samples, _)) in enumerate(zip(lookups, sources, strict=True)):
        options = dataclasses.replace(lookup.options, padding=None)
        parts = _num_parts(arrays), meshes.spec_of(arrays.ids)[0]
        weights = None if arrays.weights is None else accumulation_dtype(arrays.weights.dtype)
        alone = None if lookup.length is None else i  # A feature that is not pooled joins no other.
        kind = id(stack), options, lookup.dtype, samples, parts, weights, alone
        # For `scale_grad_by_freq`, `_join_group` gives each feature a separate range of ids. A new
        # group starts once those ranges no longer fit the ids' type.
        number, rows = latest.get(kind, (0, 0))
        if options.scale_grad_by_freq and rows + lookup.height > max(2**31 - 1, stack.shape[0]):
            number, rows = number + 1, 0
        latest[kind] = number, rows + lookup.height
        groups[kind, number].append(i)
    return groups.values()


def _join_group(
    lookups: list[FeatureLookup], sources: list[Source]
) -> tuple[BagCSR, Array | None, FeatureLookup]:
    """Returns the features' bags as one batch, its weights, and how it remains to be pooled."""
    options, dtype = lookups[0].options, lookups[0].dtype
    stack, _, _, first_bag = sources[0]
    arrays = _alike(
        [x.arrays for x in (sources if first_bag is None else sources[:1])], stack, dtype
    )
    features = [lookup.as_feature() for lookup in lookups]
    bags, weights = _join(arrays, sources, features, options, stack.shape[0])
    if options.scale_grad_by_freq and len({x.first_row for x in lookups}) < len(lookups):
        # Ids are counted within a feature, so count as if no two features shared a table.
        *starts, end = itertools.accumulate((x.height for x in features), initial=0)
        unshared = [x._replace(first_row=row) for x, row in zip(features, starts, strict=True)]
        counted, _ = _join(arrays, sources, unshared, options, end)
        wide = bags.accumulation_dtype(dtype, stack, weights)
        bags = bags.replace(gradient_scales=bag_setup.inverse_counts(counted, wide))
        options = dataclasses.replace(options, scale_grad_by_freq=False)
    return bags, weights, lookups[0]._replace(options=options)


def _join(
    arrays: list[BagArrays],
    sources: list[Source],
    features: list[Feature],
    options: Options,
    num_rows: int,
) -> tuple[BagCSR, Array | None]:
    """The features' bags as one batch, and its weights."""
    if all(x.offsets is None and x.ids.shape == arrays[0].ids.shape for x in arrays):
        joined = _join_fixed(arrays, features, options)
    else:
        firsts, parts = [source.first_bag for source in sources], _num_parts(arrays[0])
        in_a_part = math.prod(sources[0].samples) // (parts or 1)
        join = functools.partial(_join_ragged, features, options, in_a_part, firsts)
        if parts is None:
            joined = join(arrays)
        else:
            joined = meshes.map_parts(join, [_in_parts(x, parts) for x in arrays])
            check_limits(num_ids=joined.ids.size, num_bags=joined.samples[0], context=" in a stack")
    bags = BagCSR(
        ids=joined.ids,
        offsets=joined.offsets,
        offsets_checked=True,
        num_rows=num_rows,
        padding=NO_ROW,
        nan_on_bad_id=True,  # Ids that are to be skipped have become padding.
    )
    return bags, joined.weights


def _num_parts(arrays: BagArrays) -> int | None:
    """The number of parts in the batch, or None. Ids without offsets have one for each shard."""
    if arrays.offsets is not None:
        return len(arrays.ids) if arrays.ids.ndim > 1 else None
    mesh, axes = meshes.explicit_mesh([arrays.ids]), meshes.spec_of(arrays.ids)[0]
    return meshes.num_shards(mesh, axes) if mesh and axes else None


def _in_parts(arrays: BagArrays, parts: int) -> BagArrays:
    if arrays.offsets is not None:
        return arrays
    leading = parts, math.prod(arrays.samples) // parts
    split: BagArrays = jax.tree.map(lambda x: meshes.reshape_leading(x, leading, 1), arrays)
    return split


def _alike(arrays: list[BagArrays], stack: Array, dtype: DType) -> list[BagArrays]:
    """Gives the ids one type, and the weights one type, and puts them all on one mesh."""
    ids = [kernel_ids(x.ids, stack.shape[0]) for x in arrays]
    id_type = max((x.dtype for x in ids), key=lambda x: x.itemsize)
    mesh = meshes.explicit_mesh([stack, *jax.tree.leaves(arrays)])

    def convert(ids: Array, offsets: Array | None, weights: Array | None) -> BagArrays:
        spec = meshes.spec_of(ids)
        if weights is not None:
            wide = accumulation_dtype(dtype, stack.dtype, weights.dtype)
            weights = meshes.reshard(weights, mesh, spec).astype(wide)
        offsets = None if offsets is None else meshes.reshard(offsets, mesh, spec)
        return BagArrays(meshes.reshard(ids, mesh, spec).astype(id_type), offsets, weights)

    return [convert(x_ids, *x[1:]) for x_ids, x in zip(ids, arrays, strict=True)]


def _join_fixed(arrays: list[BagArrays], features: list[Feature], options: Options) -> BagArrays:
    """Joins bags that all have one size. That needs no kernel, and keeps their sharding."""
    num_bags = math.prod(arrays[0].ids.shape[:-1]) * len(arrays)
    check_limits(num_ids=arrays[0].ids.size * len(arrays), num_bags=num_bags, context=" in a stack")
    ids, _, weights = jax.tree.map(lambda *xs: jnp.stack(xs, axis=-2), *arrays)
    fields = Feature(*as_operand(features).T.reshape(-1, *[1] * (ids.ndim - 2), len(arrays), 1))
    joined = BagArrays(rows_in_stack(ids, fields, options.nan_on_bad_id), None, weights)
    flat: BagArrays = jax.tree.map(lambda x: meshes.reshape_leading(x, (num_bags,), 1), joined)
    return flat


def _join_ragged(
    features: list[Feature],
    options: Options,
    samples: int,
    firsts: list[int | None],
    arrays: list[BagArrays],
) -> BagArrays:
    if keyed := firsts[0] is not None:
        size = arrays[0].ids.size
        pairs = zip(features, firsts, strict=True)
        features = [x._replace(num_ids=size, first_offset=first) for x, first in pairs]
        capacity = jax.core.max_dim(size, samples * len(features))
    else:
        features = _laid_end_to_end(arrays, features)
        capacity = sum(jax.core.max_dim(x.ids.size, samples) for x in arrays)
    check_limits(num_ids=capacity, num_bags=(samples + 1) * len(features), context=" in a stack")

    columns = ([x.ravel() for x in column if x is not None] for column in zip(*arrays, strict=True))
    ids, offsets, weights = (jnp.concatenate(column) if column else None for column in columns)
    params = {"shared_offsets": keyed, "nan_on_bad_id": options.nan_on_bad_id}
    joined = join_features(
        ids, offsets, as_operand(features), weights, samples=samples, capacity=capacity, **params
    )
    return BagArrays(*[*joined, None][:3])


def _laid_end_to_end(arrays: list[BagArrays], features: list[Feature]) -> list[Feature]:
    placed, first_id, first_offset = [], 0, 0
    for (ids, offsets, _), feature in zip(arrays, features, strict=True):
        span = {"first_id": first_id, "num_ids": ids.size, "first_offset": first_offset}
        placed.append(feature._replace(bag_size=ids.shape[-1] if offsets is None else NONE, **span))
        first_id += ids.size
        first_offset += 0 if offsets is None else offsets.size
    return placed


@always_jit()
def concatenate(groups: Sequence[Group], stacks: Sequence[Array]) -> Array:
    """Concatenates the features' rows along the last axis, in the order of their positions.

    `stacks` has each group's stack. A group cannot hold it, since `jit` would return a copy.
    """
    widths = [
        stack.shape[1] if isinstance(x.rows, PendingSum) else x.rows.shape[-1] // len(x.members)
        for x, stack in zip(groups, stacks, strict=True)
    ]
    group_of = {member: i for i, group in enumerate(groups) for member in group.members}
    # Features that are neighbours in both their group and the result are one block.
    runs = itertools.groupby(group_of[member] for member in sorted(group_of))
    blocks = tuple((i, widths[i] * len([*run])) for i, run in runs)

    sums = [group.rows for group in groups if isinstance(group.rows, PendingSum)]
    if len(sums) == len(groups) > 1 and len({x.dtype for x in sums}) == 1 and 0 not in widths:
        first = sums[0]
        if fits_kernels(shape := (*first.samples, sum(width for _, width in blocks))):
            operands = (
                Sum(x.bags, stack, x.weights) for x, stack in zip(sums, stacks, strict=True)
            )
            params = {"blocks": blocks, "dtype": first.dtype, "forward_mode": first.forward_mode}
            return pool_columns(*operands, **params).reshape(shape)

    parts = [
        x.rows.pooled(stack, len(x.members)) if isinstance(x.rows, PendingSum) else x.rows
        for x, stack in zip(groups, stacks, strict=True)
    ]
    dtype, mesh = common_type({x.dtype for x in parts}), meshes.explicit_mesh(parts)
    spec, samples = max(meshes.spec_of(x)[:-1] for x in parts), parts[0].shape[:-1]
    parts = [meshes.reshard(x, mesh, spec).astype(dtype) for x in parts]
    if mesh or len(parts) == 1 or not all(isinstance(width, int) for width in widths):
        return join_columns.reference(*parts, blocks=blocks)
    rows = join_columns(*(x.reshape(math.prod(samples), x.shape[-1]) for x in parts), blocks=blocks)
    return rows.reshape(*samples, rows.shape[1])
