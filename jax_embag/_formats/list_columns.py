"""Reads a column of bags, in any form that `pack_bags` takes, as flat values and lengths."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import is_float
from jax_embag._base.types import HostArray
from jax_embag._validation import data_frames, known_values, python_objects
from jax_embag._validation.arrays import as_exact_array, check_size, outer_shape
from jax_embag._validation.data_frames import Strings

Number = type[np.generic]


class ListColumn(NamedTuple):
    """The lists `[[4, None], [], [3]]` are the values `[4, 3]` and the lengths `[2, 0, 1]`.

    Attributes:
        values: the entries that are not null. They may share the user's memory, and may be objects.
            The strings of a frame's column stay in Arrow.
        lengths: each list's length, counting its null entries. A null list has the length 0.
        present: marks the entries that are not null, here `[True, False, True]`. It is None if
            no entry is null.
        is_flat: whether the column held scalars, each of which counts as a list of one.
    """

    values: HostArray | Strings
    lengths: HostArray
    present: HostArray | None = None
    is_flat: bool = False

    def place_of(self, position: int) -> str:
        """Where `values[position]` was in the user's column, such as "[2][0]"."""
        entry = position if self.present is None else np.flatnonzero(self.present)[position]
        ends = np.cumsum(self.lengths)
        bag = np.searchsorted(ends, entry, side="right")
        return f"[{bag}]" if self.is_flat else f"[{bag}][{entry - ends[bag] + self.lengths[bag]}]"

    def present_lengths(self) -> HostArray:
        if self.present is None:
            return self.lengths
        before = np.concatenate([[0], np.cumsum(self.present)])
        return np.asarray(np.diff(before[np.cumsum(self.lengths)], prepend=0))


def check_sizes(columns: Iterable[Any]) -> None:
    """Refuses columns whose shapes alone are past the limits, before any is read."""
    bags = ids = 0
    for column in columns:
        shape = () if _is_nested_tensor(column) else outer_shape(column)
        bags += shape[0] if shape else 0
        if len(shape) == 2:
            ids += int(column.nnz) if is_sparse_matrix(column) else shape[0] * shape[1]
    check_limits(num_ids=ids, num_bags=bags)


def read(column: Any, name: str, number: Number) -> ListColumn:
    """Reads a column. Python numbers become `number` if all fit, and arrays keep their type."""
    check_sizes([column])
    # A NaN id is always a null. A NaN weight is one only in pandas, which stores nulls as NaN.
    nan_is_null = number is np.int64 or data_frames.is_pandas(column)
    return _without_nulls(_with_nulls(column, name, number), nan_is_null)


def is_sparse_matrix(column: object) -> bool:
    return hasattr(column, "tocsr")


def read_sparse_matrix(matrix: Any, name: str) -> tuple[ListColumn, ListColumn]:
    """Reads a SciPy matrix as ids (its column numbers) and weights (its values), a bag per row.

    Repeated entries are added up, and zeros are left out.
    """
    if matrix.ndim != 2:
        raise ValueError(f"{name} must have a row for each bag, but has the shape {matrix.shape}.")
    csr = matrix.tocsr()
    if not (csr.has_canonical_format and csr.data.all()):
        csr = csr.copy()
        csr.sum_duplicates()
        csr.eliminate_zeros()
    lengths = np.diff(csr.indptr)
    return ListColumn(csr.indices[: csr.nnz], lengths), ListColumn(csr.data[: csr.nnz], lengths)


def _with_nulls(column: Any, name: str, number: Number) -> ListColumn:
    """Flattens any kind of column. The values may still hold nulls, or be a masked array."""
    if _is_nested_tensor(column):
        return _of_nested_tensor(column, name, number)
    if data_frames.is_column(column):
        column = data_frames.to_arrow(column)
    if data_frames.is_arrow(column):
        return _of_arrow(column, name, number)
    if len(shape := outer_shape(column)) == 2:
        return ListColumn(_on_host(column, name).ravel(), np.full(shape[0], shape[1]))
    if len(shape) == 1 and hasattr(column, "__array__"):
        values = _on_host(column, name)
        return _of_lists(list(values), name, number) if values.dtype == object else _flat(values)
    if not isinstance(column, Iterable) or isinstance(column, Mapping | str | bytes):
        raise TypeError(f"{name} must hold a list for each bag, but got {type(column).__name__}.")
    return _of_lists(column if type(column) is list else list(column), name, number)


def _flat(values: HostArray | Strings, present: HostArray | None = None) -> ListColumn:
    lengths = np.ones(len(values if present is None else present), np.int32)
    return ListColumn(values, lengths, present, is_flat=True)


def _of_arrow(column: Any, name: str, number: Number) -> ListColumn:
    if (lists := data_frames.split_lists(column)) is not None:
        values, present = data_frames.read(lists[0])
        return ListColumn(values, lists[1], present)
    values, present = data_frames.read(column)
    # Arrow cannot decode every encoding of lists, and then gives Python's lists.
    if (
        not data_frames.is_arrow(values)
        and values.dtype == object
        and python_objects.any_is_list(values)
    ):
        return _of_lists(values.tolist(), name, number)
    return _flat(values, present)


def _is_nested_tensor(column: object) -> bool:
    return getattr(column, "is_nested", False) is True


def _of_nested_tensor(tensor: Any, name: str, number: Number) -> ListColumn:
    if str(tensor.layout) != "torch.jagged" or tensor.dim() != 2 or tensor.lengths() is not None:
        return _of_lists(tensor.unbind(), name, number)
    offsets = _on_host(tensor.offsets(), name)
    return ListColumn(_on_host(tensor.values(), name)[offsets[0] : offsets[-1]], np.diff(offsets))


def _of_lists(bags: Sequence[Any], name: str, number: Number) -> ListColumn:
    kinds = set(map(type, bags))
    plain_arrays = kinds == {np.ndarray} and set(map(operator.attrgetter("ndim"), bags)) == {1}
    if not (plain_arrays or kinds <= {list, tuple, range}):
        if not python_objects.any_is_list(bags):
            return _flat(_of_python(bags, number))
        bags = [_as_bag(bag, f"{name}[{i}]") for i, bag in enumerate(bags)]
        kinds = set(map(type, bags))
    try:
        lengths = np.fromiter(map(len, bags), np.int64, len(bags))
    except OverflowError:  # A range can be longer than len() can say.
        lengths = np.array([outer_shape(bag)[0] for bag in bags], np.float64)
    check_limits(num_ids=int(lengths.sum(dtype=np.float64)))
    if kinds <= {list, tuple, range}:
        values = _of_python(functools.reduce(operator.iconcat, bags, []), number)
    else:
        parts = list(itertools.compress(bags, lengths)) or bags
        values = _joined([x if hasattr(x, "dtype") else _of_python(x, number) for x in parts])
    return ListColumn(values, lengths)


def _as_bag(bag: Any, name: str) -> Sequence[Any] | HostArray:
    if type(bag) in (list, tuple, range):
        return bag  # type: ignore[no-any-return]
    if python_objects.is_null(bag):
        return ()
    values = _on_host(bag, name)
    if values.ndim != 1:
        raise ValueError(
            f"{name} must be a list with an entry for each id of the bag, but has the shape "
            f"{values.shape}."
        )
    return values


def _on_host(value: Any, name: str) -> HostArray:
    """The value as a NumPy array. A masked array keeps its mask, and a traced value raises."""
    if isinstance(value, np.ma.MaskedArray):
        return value
    if not isinstance(value, np.ndarray):
        check_size(value)
        value = as_exact_array(value, name, keep_objects=True)
    if (array := known_values.on_host(value)) is None:
        raise TypeError(
            f"{name} is traced, but pack_bags runs on the host. Call it outside jit, or use "
            "Bags.from_lengths."
        )
    return array


def _of_python(values: Sequence[Any], number: Number) -> HostArray:
    numbers = python_objects.numbers_of(values, number)
    return python_objects.array_of(values) if numbers is None else numbers


def _joined(parts: Sequence[HostArray]) -> HostArray:
    """Concatenates the bags' arrays, which are either all empty or all not empty."""
    if not parts[0].size:  # Prefer a type that the user chose to the default of an empty list.
        return next((x for x in parts if x.dtype not in (np.float64, np.int64)), parts[0])
    has_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, parts)))
    concatenate = np.ma.concatenate if has_masks else np.concatenate
    joined: HostArray = concatenate(python_objects.of_one_type(parts))
    return joined


def _without_nulls(column: ListColumn, nan_is_null: bool) -> ListColumn:
    if data_frames.is_arrow(column.values):
        return column
    nulls, values = np.asarray(np.ma.getmask(column.values)), np.asarray(column.values)
    if values.dtype.kind in "OT" and not set(map(type, values)) <= {bytes, int, str}:
        nulls = nulls | np.fromiter(map(python_objects.is_null, values), bool, len(values))
    elif nan_is_null and is_float(values.dtype):
        nulls = nulls | np.isnan(values)
    if not nulls.any():
        return column._replace(values=values)
    present = kept = ~nulls
    if column.present is not None:
        present = column.present.copy()
        present[column.present] = kept
    return column._replace(values=values[kept], present=present)
