"""Checks one feature's column of ids and its column of weights against each other."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_embag._base.promotion import canonical, is_integer, is_real
from jax_embag._base.types import DType, HostArray
from jax_embag._formats import list_columns
from jax_embag._formats.list_columns import ListColumn
from jax_embag._formats.raw_ids import RawIds, keys_of, to_keys
from jax_embag._validation import known_values, python_objects
from jax_embag._validation.python_objects import Locate

# A list of lists, an array, or a column of Arrow, pandas or Polars.
Column: TypeAlias = Any
_IDS = "lists_of_ids"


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
    column: Column, weights: Column | None, raw: bool, *, may_be_flat: bool = True
) -> FeatureColumn:
    """Reads and checks one feature. `may_be_flat` lets a column of scalars be bags of one id."""
    weight_column: ListColumn | None
    if list_columns.is_sparse_matrix(column):
        if weights is not None:
            raise ValueError("weights was given beside a sparse matrix, whose values are weights.")
        ids, weight_column = list_columns.read_sparse_matrix(column, _IDS)
    else:
        column = to_keys(column.words) if raw and isinstance(column, RawIds) else column
        ids = list_columns.read(column, _IDS, np.int64)
        weight_column = (
            None if weights is None else list_columns.read(weights, "weights", np.float64)
        )
    if ids.is_flat and ids.values.size and not may_be_flat:
        raise ValueError(
            f"{_locate_in(ids, _IDS)(0)} must be a list with an entry for each id of the bag. For "
            "a single bag, pass [ids]. For one id in each bag, pass [[id] for id in ids]."
        )
    if raw:
        values, dtype = keys_of(ids.values, _IDS, _locate_in(ids, _IDS)), np.dtype(np.uint64)
    else:
        values, dtype = _rows_of(ids)
    kept_weights = None if weight_column is None else _weights_of(weight_column, ids)
    return FeatureColumn(values, dtype, ids.present_lengths(), kept_weights)


def _locate_in(column: ListColumn, name: str) -> Locate:
    return lambda position: name + column.place_of(position)


def _rows_of(column: ListColumn) -> tuple[HostArray, DType]:
    """The ids as integers, and the type to pack them in: int32 if they all fit, or else int64."""
    ids, locate = column.values, _locate_in(column, _IDS)
    demand = f"{_IDS} must hold integers"
    if ids.size == 0:
        ids = np.zeros(0, np.int32)
    elif ids.dtype != object:
        ids = python_objects.whole_numbers(ids, demand, locate)
    elif (numbers := python_objects.numbers_of(ids.tolist(), np.int64)) is not None:
        ids = numbers
    else:
        whole = [python_objects.whole_number(x, demand, locate, i) for i, x in enumerate(ids)]
        ids = python_objects.as_int64(python_objects.array_of(whole), _IDS, locate)
    if known_values.first_to_wrap(ids, np.dtype(np.int32)) is None:
        return ids, np.dtype(np.int32)
    known_values.check_fits(ids, _IDS, canonical(np.int64), locate)
    return ids, np.dtype(np.int64)


def _weights_of(weights: ListColumn, ids: ListColumn) -> HostArray:
    """Checks the weights against the ids, and returns the weights of the ids that are not null."""
    if len(weights.lengths) != len(ids.lengths):
        raise ValueError(
            f"weights has {len(weights.lengths)} lists, but {_IDS} has {len(ids.lengths)}."
        )
    if (ids.is_flat or weights.is_flat) and not ids.values.size:
        # A column of nothing but nulls may have been read as scalars where lists were meant.
        weights, ids = (ListColumn(x.values[:0], x.lengths[:0]) for x in (weights, ids))
    if (differing := np.flatnonzero(weights.lengths != ids.lengths)).size:
        bag = differing[0]
        raise ValueError(
            f"weights[{bag}] has {weights.lengths[bag]} entries, but {_IDS}[{bag}] has "
            f"{ids.lengths[bag]}. Give one weight for each id."
        )
    values, locate = weights.values, _locate_in(weights, "weights")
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
