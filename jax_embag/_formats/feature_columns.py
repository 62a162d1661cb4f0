"""Reads one feature's ids and weights, checks them against each other, and cuts long bags."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_embag._base.promotion import canonical, is_integer, is_real
from jax_embag._base.types import DType, HostArray
from jax_embag._formats import list_columns
from jax_embag._formats.list_columns import ListColumn
from jax_embag._formats.raw_ids import RawIds, keys_of, to_keys
from jax_embag._validation import data_frames, known_values, python_objects
from jax_embag._validation.data_frames import Strings
from jax_embag._validation.python_objects import Locate

# A list of lists, an array, or a column of Arrow, pandas or Polars.
Column: TypeAlias = Any


class Truncation(NamedTuple):
    """A bag that is longer than `max_length` keeps that many of its "first" or "last" ids."""

    max_length: int | None
    keep: str

    def apply(self, lengths: HostArray) -> tuple[HostArray, HostArray | None]:
        """Returns the new lengths, and the positions of the ids that stay (None if all do)."""
        if self.max_length is None or int(lengths.max(initial=0)) <= self.max_length:
            return lengths, None
        kept = np.minimum(lengths, self.max_length)
        dropped = lengths - kept
        dropped_before = np.cumsum(dropped) - (dropped if self.keep == "first" else 0)
        return kept, np.arange(kept.sum()) + np.repeat(dropped_before, kept)


class FeatureColumn(NamedTuple):
    """One feature's checked ids and weights, without nulls, and the number of ids in each bag.

    The ids are converted to `id_type` only when they are packed, which saves a copy.
    """

    ids: HostArray
    id_type: DType
    lengths: HostArray
    weights: HostArray | None

    def split(self, parts: int, bags_in_each: int) -> "list[FeatureColumn]":
        """Splits the bags, in order, into `parts` parts. The last ones may have fewer bags."""
        if parts == 1:
            return [self]
        lengths = np.split(self.lengths, np.arange(1, parts) * bags_in_each)
        ends = np.cumsum([part.sum(dtype=np.int64) for part in lengths[:-1]])
        weights = [None] * parts if self.weights is None else np.split(self.weights, ends)
        return [
            FeatureColumn(ids, self.id_type, lengths[i], weights[i])
            for i, ids in enumerate(np.split(self.ids, ends))
        ]


def read_feature(
    column: Column,
    name: str,
    weights: Column | None,
    raw: bool,
    truncation: Truncation,
    *,
    may_be_flat: bool = True,
) -> FeatureColumn:
    """Reads and checks one feature. `may_be_flat` lets a column of scalars be bags of one id."""
    weight_column: ListColumn | None
    if list_columns.is_sparse_matrix(column):
        if weights is not None:
            raise ValueError("weights was given beside a sparse matrix, whose values are weights.")
        ids, weight_column = list_columns.read_sparse_matrix(column, name)
    else:
        column = to_keys(column.words) if raw and isinstance(column, RawIds) else column
        ids = list_columns.read(column, name, np.int64)
        weight_column = (
            None if weights is None else list_columns.read(weights, "weights", np.float64)
        )
    if ids.is_flat and len(ids.values) and not may_be_flat:
        raise ValueError(
            f"{name}{ids.place_of(0)} must be a list with an entry for each id of the bag. For a "
            "single bag, pass [ids]. For one id in each bag, pass [[id] for id in ids]."
        )
    lengths, kept = truncation.apply(ids.present_lengths())

    def locate(position: int) -> str:
        return name + ids.place_of(position if kept is None else kept[position])

    values = ids.values if kept is None else ids.values.take(kept)
    if raw:
        values, dtype = keys_of(values, name, locate), np.dtype(np.uint64)
    else:
        values, dtype = _rows_of(_as_numpy(values), name, locate)
    if weight_column is None:
        return FeatureColumn(values, dtype, lengths, None)
    factors = _weights_of(weight_column, ids, name)
    return FeatureColumn(values, dtype, lengths, factors if kept is None else factors[kept])


def _as_numpy(values: HostArray | Strings) -> HostArray:
    """For values that must be numbers. Of strings it gives only the first, for the error."""
    return data_frames.to_array(values[:1]) if data_frames.is_arrow(values) else values


def _locate_in(column: ListColumn, name: str) -> Locate:
    return lambda position: name + column.place_of(position)


def _rows_of(ids: HostArray, name: str, locate: Locate) -> tuple[HostArray, DType]:
    """The ids as integers, and the type to pack them in: int32 if they all fit, or else int64."""
    demand = f"{name} must hold integers"
    if ids.size == 0:
        ids = np.zeros(0, np.int32)
    elif ids.dtype != object:
        ids = python_objects.whole_numbers(ids, demand, locate)
    elif (numbers := python_objects.numbers_of(ids.tolist(), np.int64)) is not None:
        ids = numbers
    else:
        whole = [python_objects.whole_number(x, demand, locate, i) for i, x in enumerate(ids)]
        ids = python_objects.as_int64(python_objects.array_of(whole), name, locate)
    if known_values.first_to_wrap(ids, np.dtype(np.int32)) is None:
        return ids, np.dtype(np.int32)
    known_values.check_fits(ids, name, canonical(np.int64), locate)
    return ids, np.dtype(np.int64)


def _weights_of(weights: ListColumn, ids: ListColumn, name: str) -> HostArray:
    """Checks the weights against the ids, and returns the weights of the ids that are not null."""
    if len(weights.lengths) != len(ids.lengths):
        raise ValueError(
            f"weights has {len(weights.lengths)} lists, but {name} has {len(ids.lengths)}."
        )
    if (ids.is_flat or weights.is_flat) and not len(ids.values):
        # A column of nothing but nulls may have been read as scalars where lists were meant.
        weights, ids = (ListColumn(x.values[:0], x.lengths[:0]) for x in (weights, ids))
    if (differing := np.flatnonzero(weights.lengths != ids.lengths)).size:
        bag = differing[0]
        raise ValueError(
            f"weights[{bag}] has {weights.lengths[bag]} entries, but {name}[{bag}] has "
            f"{ids.lengths[bag]}. Give one weight for each id."
        )
    values, locate = _as_numpy(weights.values), _locate_in(weights, "weights")
    if values.dtype == object:
        values = python_objects.as_float64(values, "weights", locate)
    elif values.size == 0 and not is_real(values.dtype):
        values = np.zeros(0)
    elif not is_real(values.dtype):
        python_objects.refuse_array("weights must hold floats, integers or bools", values, locate)
    elif is_integer(values.dtype):
        known_values.check_fits(values, "weights", locate=locate)

    # Both masks cover every entry of the lists, but `values` already lacks the null weights.
    wanted = ids.present
    if weights.present is not None:
        missing = ~weights.present if wanted is None else ~weights.present & wanted
        if missing.any():
            where = _locate_in(weights._replace(present=None), "weights")(int(np.argmax(missing)))
            raise ValueError(f"{where} is null, but its id is not. Fill it in, or drop the id.")
        wanted = None if wanted is None else wanted[weights.present]
    kept = values if wanted is None else values[wanted]
    return kept.astype(canonical(kept.dtype), copy=False)
