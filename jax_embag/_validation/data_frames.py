"""Reads the columns of Arrow, pandas and Polars, so that no value changes and no null is lost.

`np.asarray` cannot do that. It turns integers beside a null into floats, gives a null in a chunked
dictionary another entry's value, and pads Polars' strings to one length, which drops a closing NUL.
So each column is read through Arrow. pyarrow is imported only once a column is met.
"""

import contextlib
import operator
import sys
from typing import Any, TypeAlias

import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.types import HostArray
from jax_embag._validation import python_objects

# An Arrow array of strings or bytes, without nulls. It may be chunked, and may be a dictionary.
Strings: TypeAlias = Any


def _is(value: object, library: str, *classes: str) -> bool:
    """`isinstance` for the named classes of a library, without importing that library."""
    module = sys.modules.get(library)  # If it has not been imported, the value is not from it.
    return module is not None and isinstance(value, operator.attrgetter(*classes)(module))


def is_arrow(value: object) -> bool:
    return _is(value, "pyarrow", "Array", "ChunkedArray")


def is_pandas(value: object) -> bool:
    return _is(value, "pandas", "Series", "Index", "api.extensions.ExtensionArray")


def is_column(value: object) -> bool:
    return is_arrow(value) or is_pandas(value) or _is(value, "polars", "Series")


def named_columns(frame: Any) -> list[tuple[str, Any]] | None:
    """The (name, column) pairs of a table, a record batch or a data frame. Otherwise None."""
    if _is(frame, "pyarrow", "Table", "RecordBatch"):
        return list(zip(frame.schema.names, frame.columns, strict=True))
    if _is(frame, "polars", "DataFrame"):
        return [(column.name, column) for column in frame.get_columns()]
    return list(frame.items()) if _is(frame, "pandas", "DataFrame") else None


def to_arrow(column: Any) -> Any:
    """Returns a column in Arrow, or as a NumPy array of objects if Arrow has no type for it.

    Python objects are never given to Arrow. From pandas it would guess one type for all of them,
    and from Polars it would get their addresses.
    """
    import pyarrow as pa

    check_limits(num_ids=len(column))
    if is_arrow(column):
        return _decoded(column)
    with contextlib.suppress(pa.ArrowException, UnicodeEncodeError):
        if not is_pandas(column):
            if not column.dtype.is_object():
                return _decoded(column.to_arrow())
        elif getattr(column.dtype, "categories", column).dtype != object:
            return _decoded(pa.array(column, from_pandas=True))
    if is_pandas(column):
        return python_objects.as_objects(np.asarray(column))
    return python_objects.array_of(column.to_list())


def _decoded(column: Any) -> Any:
    """Undoes an Arrow column's encodings, except that a dictionary of strings stays one."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = column.type
    # Arrow cannot select from views of strings.
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    with contextlib.suppress(pa.ArrowNotImplementedError):  # `read` then gives Python objects.
        if isinstance(kind, pa.BaseExtensionType):
            return _decoded(column.cast(kind.storage_type))
        if pa.types.is_run_end_encoded(kind):
            return _decoded(pc.run_end_decode(column))
        if kind in views:
            return column.cast(views[kind])
        if pa.types.is_dictionary(kind) and kind.value_type in views:
            return _decoded(column.cast(pa.dictionary(kind.index_type, views[kind.value_type])))
        if pa.types.is_dictionary(kind) and not _holds_strings(column):
            return _decoded(column.cast(kind.value_type))
    return column


def _holds_strings(column: Any) -> bool:
    import pyarrow as pa

    kind = column.type
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
        if any(chunk.dictionary.null_count for chunk in getattr(column, "chunks", [column])):
            return False  # The column's own count of nulls misses these.
    plain = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    return kind in plain or pa.types.is_fixed_size_binary(kind)


def split_lists(column: Any) -> tuple[Any, HostArray] | None:
    """Splits an Arrow column of lists into a flat column and lengths. Other columns give None.

    `[[4, 1], [], [3]]` gives the column `[4, 1, 3]` and the lengths `[2, 0, 1]`.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if not hasattr(column.type, "value_field"):
        return None
    lengths = pc.list_value_length(column)
    lengths = lengths.fill_null(0) if lengths.null_count else lengths  # fill_null always copies.
    if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        check_limits(num_ids=pc.sum(lengths, min_count=0).as_py())  # Views can repeat entries.
    return to_arrow(pc.list_flatten(column)), np.asarray(lengths)


def read(column: Any) -> tuple[HostArray | Strings, HostArray | None]:
    """Returns an Arrow column's values that are not null, and their mask (None without nulls).

    `[4, null, 3]` gives `[4, 3]` and `[True, False, True]`. Strings stay in Arrow. Other values
    that NumPy has no type for come as Python objects, and nulls may remain among those.
    """
    import pyarrow as pa

    kind, is_text = column.type, _holds_strings(column)
    if not is_text and (kind.num_fields or pa.types.is_dictionary(kind) or pa.types.is_time(kind)):
        return python_objects.array_of(column.to_pylist()), None
    present = np.asarray(column.is_valid()) if column.null_count else None
    values = column if present is None else column.drop_null()
    return values if is_text else np.asarray(values), present


def to_array(column: Any) -> HostArray:
    """The column as an array, with None for each null. Lists of a fixed size give further axes."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not is_arrow(column := to_arrow(column)):
        return np.asarray(column)
    if pa.types.is_fixed_size_list(column.type) and not column.null_count:
        flat = to_array(pc.list_flatten(column))
        return flat.reshape(len(column), column.type.list_size, *flat.shape[1:])
    values, present = read(column)
    if not isinstance(values, np.ndarray):
        values = python_objects.array_of(values.to_pylist())
    if present is None:
        return values
    array = np.full(len(present), None)
    array[present] = python_objects.as_objects(values)
    return array
