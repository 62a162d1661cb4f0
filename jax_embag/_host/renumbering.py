"""Finds the distinct rows that a batch names, and gives its ids the rows of a working table."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_embag._base import compat
from jax_embag._base.types import HostArray, PyTree
from jax_embag._formats.bags import Bags, checked_offsets
from jax_embag._formats.keyed_bags import KeyedBags
from jax_embag._validation.arrays import as_integers
from jax_embag._validation.error_context import naming
from jax_embag._validation.python_objects import locate_in


class Renumbered(NamedTuple):
    """A batch. Row i of a working table is row `rows[name][i]` of the whole, in rising order."""

    ids: dict[str, PyTree]
    rows: dict[str, HostArray]


def renumber(ids: PyTree, heights: Mapping[str, int], max_rows: Mapping[str, int]) -> Renumbered:
    if not isinstance(ids, Mapping) or ids.keys() != heights.keys():
        got = f"the names {list(ids)}" if isinstance(ids, Mapping) else type(ids).__name__
        raise ValueError(
            f"A batch's ids must be a dict by table, of {list(heights)}, but got {got}. The step "
            "gets only the rows that are named, so give [] for a table that it does not read."
        )
    batch = Renumbered({}, {})
    for name, features in ids.items():
        with naming(f"the table {name!r}"):
            batch.ids[name], batch.rows[name] = _of_table(features, heights[name])
            if len(batch.rows[name]) > max_rows[name]:
                raise ValueError(
                    f"the batch has {len(batch.rows[name])} distinct ids, but max_rows is "
                    f"{max_rows[name]}. Raise it, or make the batch smaller."
                )
    return batch


def positions_in(rows: HostArray, earlier: HostArray, length: int) -> HostArray:
    """For each of a working table's `length` rows: where it lay in an earlier one, or else -1."""
    positions = np.full(length, -1, np.int32)
    if len(earlier):
        found = np.searchsorted(earlier[:-1], rows)
        positions[: len(rows)] = np.where(earlier[found] == rows, found, -1)
    return positions


def _of_table(features: Any, height: int) -> tuple[PyTree, HostArray]:
    """Renumbers one table's ids, which may be a dict by feature."""
    given, tree = compat.flatten(features, lambda x: not isinstance(x, dict | KeyedBags))
    arrays = [_used_ids(x, height) for x in given]
    rows, numbers = _unique(np.concatenate([[-1], *(x.ravel() for x in arrays)]))
    parts = np.split(numbers - 1, np.cumsum([1, *(x.size for x in arrays)]))[1:]
    new = (part.reshape(x.shape) for part, x in zip(parts, arrays, strict=False))
    return tree.unflatten(map(_with_ids, given, new)), rows[1:]


def _unique(ids: HostArray) -> tuple[HostArray, HostArray]:
    """`np.unique` with its inverse, in half the time: it sorts each id and its place as one key."""
    bits = len(ids).bit_length()
    keys = np.sort(ids << bits | np.arange(len(ids)))
    rising, numbers = keys >> bits, np.empty(len(ids), np.int32)
    is_first = np.concatenate([[True], rising[1:] != rising[:-1]])
    numbers[keys & (2**bits - 1)] = is_first.cumsum(dtype=np.int32) - 1
    return rising.compress(is_first), numbers


def _used_ids(feature: Any, height: int) -> HostArray:
    """The ids as int64, with -1 for padding and for the ids past the closing offset."""
    is_bags = isinstance(feature, Bags)
    ids = np.asarray(as_integers(feature.indices if is_bags else feature, "indices"))
    is_used = ids >= 0
    if is_bags:
        is_used &= np.arange(ids.shape[-1]) < np.asarray(checked_offsets(feature))[..., -1:]
    if (past := np.flatnonzero(is_used & (ids >= height))).size:
        where = locate_in("indices", ids.shape)(past[0])
        raise IndexError(
            f"{where} is {ids.flat[past[0]]}, but the table has {height} rows. To pad, use -1."
        )
    return np.where(is_used, ids.astype(np.int64), -1)


def _with_ids(feature: Any, ids: HostArray) -> PyTree:
    return dataclasses.replace(feature, indices=ids) if isinstance(feature, Bags) else ids
