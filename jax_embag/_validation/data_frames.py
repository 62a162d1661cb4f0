"""Reads the columns of Arrow, pandas and Polars, so that no value changes and no null is lost.

`np.asarray` cannot do that. It turns integers beside a null into floats, gives a null in a chunked
dictionary another entry's value, and pads Polars' strings to one length, which drops a closing NUL.
None of the three libraries is a dependency, and Polars is read without pyarrow.
"""

import contextlib
import operator
import sys
from typing import Any

import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.types import HostArray
from jax_embag._validation import python_objects


def _is(value: object, library: str, *classes: str) -> bool:
    """`isinstance` for the named classes of a library, without importing that library."""
    module = sys.modules.get(library)  # If it has not been imported, the value is not from it.
    return module is not None and isinstance(value, operator.attrgetter(*classes)(module))


def _is_arrow(value: object) -> bool:
    return _is(value, "pyarrow", "Array", "ChunkedArray")


def is_pandas(value: object) -> bool:
    return _is(value, "pandas", "Series", "Index", "api.extensions.ExtensionArray")


def is_column(value: object) -> bool:
    return _is_arrow(value) or is_pandas(value) or _is(value, "polars", "Series")


def named_columns(frame: Any) -> list[tuple[str, Any]] | None:
    """The (name, column) pairs of a table, a record batch or a data frame. Otherwise None."""
    if _is(frame, "pyarrow", "Table", "RecordBatch"):
        return list(zip(frame.schema.names, frame.columns, strict=True))
    if _is(frame, "polars", "DataFrame"):
        return [(column.name, column) for column in frame.get_columns()]
    return list(frame.items()) if _is(frame, "pandas", "DataFrame") else None


def split_lists(column: Any) -> tuple[Any, HostArray] | None:
    """Splits a column of lists into a flat column and lengths. Other columns give None.

    `[[4, 1], [], [3]]` gives the column `[4, 1, 3]` and the lengths `[2, 0, 1]`.
    """
    column = _decoded(column)
    if _is_arrow(column):
        return _split_arrow_lists(column)
    if is_pandas(column) or (kind := column.dtype.base_type().__name__) not in ("Array", "List"):
        return None
    lists = column.arr.to_list() if kind == "Array" else column
    lengths = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
    check_limits(num_ids=int(lengths.sum()))
    return lists.filter(lengths > 0).explode(), lengths  # An empty list could explode to a null.


def read(column: Any) -> tuple[HostArray, HostArray | None]:
    """Returns the values that are not null, and a mask of their places (None without nulls).

    `[4, null, 3]` gives `[4, 3]` and `[True, False, True]`. Values that NumPy has no type for come
    as Python objects, and nulls may remain among those.
    """
    column = _decoded(column)
    if _is_arrow(column):
        return _read_arrow(column)
    return _read_pandas(column) if is_pandas(column) else _read_polars(column)


def to_array(column: Any) -> HostArray:
    """The column as an array, with None for each null. Polars' type Array gives further axes."""
    has_axes = _is(column, "polars", "Series") and hasattr(column.dtype, "shape")
    if has_axes and not column.null_count():
        return to_array(column.reshape((-1,))).reshape(len(column), *column.dtype.shape)
    return with_nones(*read(column))


def with_nones(values: HostArray, present: HostArray | None) -> HostArray:
    """Undoes `read`: returns an array of objects with None for each null, if there are any."""
    if present is None:
        return values
    array = np.full(len(present), None)
    array[present] = python_objects.as_objects(values)
    return array


def _decoded(column: Any) -> Any:
    """Unwraps an Arrow column from pandas, and undoes its encodings. Other columns are kept."""
    if is_pandas(column) and hasattr(column.dtype, "pyarrow_dtype"):
        column = getattr(column, "array", column).__arrow_array__()
    if not _is_arrow(column):
        return column
    import pyarrow as pa
    import pyarrow.compute as pc

    check_limits(num_ids=len(column))
    with contextlib.suppress(pa.ArrowNotImplementedError):  # `read` then gives Python objects.
        if isinstance(column.type, pa.BaseExtensionType):
            return _decoded(column.cast(column.type.storage_type))
        if pa.types.is_dictionary(column.type):
            return _decoded(column.cast(column.type.value_type))
        if pa.types.is_run_end_encoded(column.type):
            return _decoded(pc.run_end_decode(column))
    return column


def _split_arrow_lists(column: Any) -> tuple[Any, HostArray] | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not hasattr(column.type, "value_field"):
        return None
    lengths = pc.list_value_length(column)
    lengths = lengths.fill_null(0) if lengths.null_count else lengths  # fill_null always copies.
    if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        check_limits(num_ids=pc.sum(lengths, min_count=0).as_py())  # Views can repeat entries.
    return pc.list_flatten(column), np.asarray(lengths)


def _read_arrow(column: Any) -> tuple[HostArray, HostArray | None]:
    import pyarrow as pa

    kind = column.type
    if kind.num_fields or pa.types.is_dictionary(kind) or pa.types.is_time(kind):
        return python_objects.array_of(column.to_pylist()), None
    if not column.null_count:
        return np.asarray(column), None
    present = np.asarray(column.is_valid())
    if pa.types.is_primitive(kind):
        return np.asarray(column.drop_null()), present
    return np.asarray(column)[present], present  # Arrow cannot drop the nulls of string views.


def _read_pandas(column: Any) -> tuple[HostArray, HostArray | None]:
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind != "f"
    if is_plain or (present := ~np.asarray(column.isna())).all():
        return np.asarray(column), None
    return np.asarray(column[present]), present


def _read_polars(column: Any) -> tuple[HostArray, HostArray | None]:
    present = column.is_not_null().to_numpy() if column.null_count() else None
    values, kind = column.drop_nulls(), column.dtype.base_type().__name__
    if kind.startswith(("Boolean", "Float", "Int", "UInt")) and not kind.endswith("128"):
        return values.to_numpy(), present
    return python_objects.array_of(values.to_list()), present
