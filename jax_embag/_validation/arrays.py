"""Turns arguments into arrays, and checks their types and ranks.

NumPy arrays stay on the host and keep their type. That lets `known_values.py` check 64-bit integers
before JAX wraps them to 32 bits.
"""

import array as typed_arrays
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import FLOAT_TYPES, is_integer, is_real
from jax_embag._base.types import AnyArray, HostArray, Shape, Shaped
from jax_embag._validation import data_frames, python_objects


def describe(x: Shaped) -> str:
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


def is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def as_array(value: object, name: str) -> AnyArray:
    """Returns a JAX or NumPy array. `name` is the argument's name, for error messages."""
    if isinstance(value, np.ma.MaskedArray):
        if np.ma.is_masked(value):
            raise ValueError(
                f"{name} has masked elements, whose values would be read. Leave them out; "
                "pack_bags and pack_features leave out a masked id themselves."
            )
        return np.asarray(value)
    if isinstance(value, jax.Ref):
        raise TypeError(f"{name} is a jax.Ref, but must be an array. Read it first, with ref[...].")
    if isinstance(value, jax.Array | np.ndarray):
        return value
    if hasattr(value, "__jax_array__"):
        return jnp.asarray(value)
    if data_frames.is_column(value):
        return data_frames.to_array(value)
    if hasattr(value, "detach"):
        return _from_torch(value)
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise _not_rectangular(name) from error
    if array.dtype == object and array.ndim == 0 and type(value) is not int:
        hint = " Pass its weight." if hasattr(value, "weight") else ""
        if hasattr(value, "offsets"):
            hint = " Bags stand only for a lookup's indices; if swapped, the table comes first."
        raise TypeError(f"{name} must be an array or a list, but got {type(value).__name__}.{hint}")
    return array


def _not_rectangular(name: str) -> ValueError:
    return ValueError(
        f"{name} is not rectangular: its lists differ in length. For bags of different lengths, "
        "use pack_bags."
    )


def _from_torch(tensor: Any) -> HostArray:
    tensor = tensor.detach().cpu()
    # A copy, because JAX may share a host array's memory and PyTorch updates in place.
    if str(tensor.dtype) == "torch.bfloat16":  # which NumPy cannot read
        return np.asarray(tensor.float()).astype(jnp.bfloat16)
    return np.asarray(tensor).copy()


def outer_shape(value: Any) -> Shape:
    """The shape, as far as it shows without reading the values. A nested list gives `(len,)`."""
    if isinstance(value, range):  # Its len() may overflow.
        return (max(0, -((value.start - value.stop) // value.step)),)
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return shape
    return (len(value),) if _is_sequence(value) or data_frames.is_column(value) else ()


def check_size(value: object) -> None:
    """Refuses too many ids, or weights, before they are converted."""
    check_limits(num_ids=math.prod(outer_shape(value)))


def _is_sequence(value: object) -> bool:
    """Whether it is a sequence of Python objects, such as a list, and no string or buffer."""
    is_typed = isinstance(value, str | bytes | bytearray | memoryview | typed_arrays.array)
    return isinstance(value, Sequence) and not is_typed


def as_exact_array(value: Any, name: str, *, keep_objects: bool = False) -> AnyArray:
    """Like `as_array`, but never changes a value or loses a null. It reads ids and weights.

    Columns of different types, or a column with a null, give an array of Python objects. With
    `keep_objects`, so does a list of scalars: NumPy would read `[7, "a"]` as two strings.
    """
    if isinstance(value, jax.Array | np.ndarray):
        return as_array(value, name)
    if _is_sequence(value):
        return _from_lists(value, name, keep_objects)
    if columns := data_frames.named_columns(value):
        arrays = [data_frames.to_array(column) for _, column in columns]
        return np.stack(python_objects.of_one_type(arrays), axis=1)
    return as_array(value, name)


def _from_lists(lists: Sequence[Any], name: str, keep_objects: bool) -> AnyArray:
    """Reads nested lists a level at a time, and checks the size before it flattens each level."""
    check_size(lists)
    items, shape = list(lists), [len(lists)]
    while (kinds := set(map(type, items))) and kinds <= {list, tuple}:
        if len(set(map(len, items))) > 1 or len(shape) > 32:  # A list can contain itself.
            raise _not_rectangular(name)
        shape.append(len(items[0]))
        check_limits(num_ids=math.prod(shape))
        items = functools.reduce(operator.iconcat, items, [])
    if not python_objects.any_is_list(items):
        if keep_objects:
            return python_objects.array_of(items).reshape(shape)
        return as_array(lists, name)
    if not all(map(python_objects.is_list, items)):
        raise _not_rectangular(name)
    check_limits(num_ids=sum(math.prod(outer_shape(x)) for x in items))
    parts = [as_exact_array(x, name, keep_objects=keep_objects) for x in items]
    if len({x.shape for x in parts}) > 1:
        raise _not_rectangular(name)
    shape += parts[0].shape
    if any(map(is_traced, parts)):
        return jnp.asarray(parts).reshape(shape)
    return np.array(python_objects.of_one_type([*map(np.asarray, parts)])).reshape(shape)


def as_integers(value: object, name: str) -> AnyArray:
    if isinstance(value, jax.Array | np.ndarray) and is_integer(value.dtype):
        return as_array(value, name)
    check_size(value)
    array = as_exact_array(value, name)
    if is_integer(array.dtype):
        return array
    if isinstance(array, np.ndarray):
        if array.size == 0:  # NumPy reads an empty list as floats.
            return array.astype(np.int32)
        locate = python_objects.locate_in(name, array.shape)
        # NumPy reads a list as floats if it holds both a negative number and one past int64.
        if _is_sequence(value):
            array = np.asarray(as_exact_array(value, name, keep_objects=True))
        if array.dtype == object:
            return python_objects.as_int64(array, name, locate)
        if array.dtype.kind in "STU" or (array != array).any():
            python_objects.refuse_array(f"{name} must hold integers", array, locate)
    raise TypeError(
        f"{name} must hold integers, but got {describe(array)}. Pass an integer array or list."
    )


def as_reals(value: object, name: str) -> AnyArray:
    array = as_exact_array(value, name)
    if array.dtype == object:
        locate = python_objects.locate_in(name, array.shape)
        return python_objects.as_float64(np.asarray(array), name, locate)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold floats, integers or bools, but got {describe(array)}.")
    return array


def as_floats(value: object, name: str, hint: str = "") -> AnyArray:
    array = as_array(value, name)
    if array.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, but got {describe(array)}. "
            f"Convert it with astype.{hint if is_integer(array.dtype) else ''}"
        )
    return array


def as_tables(value: object, name: str, convert: Callable[[object, str], Any]) -> list[Any]:
    """Checks a list of tables, and returns `convert(table, its name)` for each."""
    is_single = isinstance(value, Mapping | str) or hasattr(value, "shape")
    if is_single or not isinstance(value, Iterable):
        raise TypeError(
            f"{name} must be a list or tuple of tables, but got {type(value).__name__}. For one "
            "table, pass [table]; the tables come before the ids."
        )
    tables = [convert(table, f"{name}[{i}]") for i, table in enumerate(value)]
    if not tables:
        raise ValueError(f"{name} is empty, but needs at least one table.")
    return tables


def as_table(value: object, name: str = "table") -> AnyArray:
    swapped = " If these are the ids, the arguments are swapped: the table comes first."
    swapped += " If they are quantized bytes, use QuantizedTable.from_packed."
    table = as_floats(value, name, swapped)
    if table.ndim != 2:
        raise ValueError(
            f"{name} must have two axes, [rows, width], but got {describe(table)}. Reshape it; "
            "for an array of several tables, use jax.vmap."
        )
    check_limits(num_rows=table.shape[0], width=table.shape[1])
    return table


def require_vector(array: Any, name: str) -> Any:
    if array.ndim != 1:
        got = describe(array) if hasattr(array, "dtype") else f"the shape {array.shape}"
        raise ValueError(f"{name} must have one axis, but got {got}. Flatten it.")
    return array
