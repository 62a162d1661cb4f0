"""Reads ids and weights that are Python objects, in lists or in NumPy arrays of objects.

For error messages, the functions here take a `demand` such as "indices must hold integers", and a
`Locate` that names the element at fault.
"""

import decimal
import functools
import operator
import struct
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.promotion import is_float, is_integer
from jax_embag._base.types import HostArray

# Turns a position in the flattened values into text for a message, such as "indices[0, 2]".
Locate: TypeAlias = Callable[[int], str]


def locate_in(name: str, shape: tuple[int, ...]) -> Locate:
    return lambda i: f"{name}[{', '.join(map(str, np.unravel_index(i, shape)))}]" if shape else name


def is_null(value: Any) -> bool:
    """Whether it is one of the markers that Python, NumPy and pandas have for a missing value."""
    if isinstance(value, float | np.generic):
        return bool(value != value)
    if value is None or value is np.ma.masked:
        return True
    if isinstance(value, decimal.Decimal):
        return value.is_nan()
    return type(value).__name__ in ("NAType", "NaTType")


def is_list(value: object) -> bool:
    """Whether it holds several ids, as a list, an array or a column does, and a string does not."""
    is_single = isinstance(value, str | bytes | bytearray | np.generic | Mapping)
    return hasattr(value, "__len__") and not is_single and getattr(value, "ndim", 1) != 0


def any_is_list(values: Sequence[object] | HostArray) -> bool:
    if len(values) and is_list(values[0]):
        return True
    is_plain = set(map(type, values)) <= {bytes, float, int, str, type(None)}
    return not is_plain and any(map(is_list, values))


def array_of(values: Sequence[object]) -> HostArray:
    """A vector of objects. Unlike `np.array`, it never looks inside a value that is a list."""
    return np.fromiter(values, object, len(values))


def as_objects(values: HostArray) -> HostArray:
    """Converts to objects. Narrow floats and times stay NumPy scalars, to keep their type known."""
    if values.dtype.kind in "biuOSTU" or values.dtype == np.float64:
        return values.astype(object)
    return np.fromiter(values.flat, object, values.size).reshape(values.shape)


def of_one_type(parts: Sequence[HostArray]) -> Sequence[HostArray]:
    """Returns the arrays, as objects if NumPy could not otherwise join them exactly.

    NumPy would join signed and unsigned integers as floats, and integers and strings as strings.
    """
    dtypes = set(map(operator.attrgetter("dtype"), parts))
    kinds = {x.kind if x.kind in "iuSU" else x for x in dtypes}
    return parts if len(kinds) == 1 else [*map(as_objects, parts)]


def numbers_of(values: Sequence[Any], dtype: type[np.generic]) -> HostArray | None:
    """The values as a vector of `dtype`, or None if any of them is not a number of that type.

    It uses `struct`, because NumPy's conversion would truncate floats and parse strings.
    """
    if values and type(values[0]) is bool and dtype is not np.float64:
        return None
    try:
        packed = struct.Struct(f"{len(values)}{np.dtype(dtype).char}").pack(*values)
    except (OverflowError, TypeError, struct.error):
        return None
    return np.frombuffer(packed, dtype)


def integer_of(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def as_int64(objects: HostArray, name: str, locate: Locate) -> HostArray:
    values = objects.ravel().tolist()
    if (numbers := numbers_of(values, np.int64)) is not None:
        return numbers.reshape(objects.shape)
    # Look at nulls first: a null is often the reason why the integers beside it became floats.
    for i, value in sorted(enumerate(values), key=lambda pair: not is_null(pair[1])):
        if (number := integer_of(value)) is None:
            refuse(f"{name} must hold integers", locate(i), value)
        if not -(2**63) <= number < 2**63:
            break
    raise ValueError(
        f"{name} holds an integer that does not fit in int64: {locate(i)} is {number}.{RAW_HINT}"
    )


def as_float64(objects: HostArray, name: str, locate: Locate) -> HostArray:
    values = objects.ravel().tolist()
    if (numbers := numbers_of(values, np.float64)) is None:
        i = next(i for i, x in enumerate(values) if numbers_of([x], np.float64) is None)
        refuse(f"{name} must hold floats, integers or bools", locate(i), values[i])
    return numbers.reshape(objects.shape)


def whole_number(value: Any, demand: str, locate: Locate, position: int) -> int:
    """Returns the value as an int of up to 64 bits, signed or not. It accepts 7.0, but not 7.5."""
    if (number := integer_of(value)) is None:
        limit = _exact_below(value.__class__)
        if is_null(value) or not (limit or isinstance(value, decimal.Decimal)):
            refuse(demand, locate(position), value)
        if limit and not abs(value) < limit:
            raise ValueError(
                f"{locate(position)} is {value}, but from {limit} on, a float of its type stands "
                "for several integers. Read the column again as integers: a cast cannot bring the "
                "digits back. A null turns pandas' integers into floats, unless it reads them with "
                "dtype_backend='pyarrow'."
            )
        # A decimal is converted only after the check of its range: it could have a billion digits.
        number = int(value) if limit else value
    if not -(2**63) <= number < 2**64:
        raise ValueError(
            f"{locate(position)} is {value}, which does not fit in 64 bits. Pass the whole column "
            "as strings, with raw_ids or raw=True."
        )
    if value != int(number):
        refuse(demand, locate(position), value)
    return int(number)


def whole_numbers(values: HostArray, demand: str, locate: Locate) -> HostArray:
    """Like `whole_number`, for each element of an array whose dtype is not object."""
    if is_integer(values.dtype):
        return values
    if not (limit := _exact_below(values.dtype.type)):
        refuse_array(demand, values, locate)
    if not (exact := (np.abs(values) < limit) & (values == np.trunc(values))).all():
        position = int(np.argmin(exact))
        whole_number(values.flat[position], demand, locate, position)  # It raises, and says why.
    return values.astype(np.int64)


@functools.cache
def _exact_below(kind: type) -> int:
    """The first integer that this type of float cannot tell from the next; 0 for other types."""
    if not (issubclass(kind, np.generic) and is_float(np.dtype(kind))):
        return 2**53 if issubclass(kind, float) else 0
    return 1 << min(int(jnp.finfo(kind).nmant) + 1, 63)


RAW_HINT = " Keys that are not rows need raw_ids, or raw=True, and then hash_ids or a Vocabulary."


def refuse(demand: str, where: str, value: object) -> NoReturn:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{where} is traced, but this runs on the host. Call it outside jit.")
    if is_null(value):
        raise TypeError(
            f"{demand}, but {where} is null. Drop the entries that have nulls. pack_bags and "
            "pack_features drop a null id themselves."
        )
    hint = ""
    if isinstance(value, str | bytes | uuid.UUID) and demand.endswith("integers"):
        hint = RAW_HINT
    elif isinstance(value, Mapping | tuple):
        hint = " If the column holds structs or maps, pass the field that is meant."
    elif is_list(value):
        hint = " For a list of ids in each bag, use pack_bags, which takes no deeper lists."
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":  # A time's item is an int.
        value = value.item()
    raise TypeError(f"{demand}, but {where} is {value!r:.200}.{hint}")


def refuse_array(demand: str, values: HostArray, locate: Locate) -> NoReturn:
    """`refuse` for a whole array. It names a NaN if there is one: that often explains floats."""
    position = int(np.argmax(values != values))
    refuse(demand, locate(position), values.flat[position])
