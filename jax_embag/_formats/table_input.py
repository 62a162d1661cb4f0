"""Checks a table that is only read, which may be an array or a `QuantizedTable`."""

import warnings
from typing import Any, TypeAlias

import jax
import numpy as np

from jax_embag._base.promotion import canonical
from jax_embag._base.types import ArrayInput
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._validation.arrays import as_table

TableInput: TypeAlias = ArrayInput | QuantizedTable

# XLA's CPU back end reads a host array in place if it is aligned to this many bytes.
ALIGNMENT = 64
# Copying a table of this size takes far longer than a lookup, which is worth a warning.
_LARGE_BYTES = 64 << 20


def as_any_table(value: object, name: str = "table") -> Any:
    """Returns a checked array or `QuantizedTable`. Both have `shape` and `dtype`."""
    return value.checked(name) if isinstance(value, QuantizedTable) else as_table(value, name)


def as_looked_up(value: object, name: str = "table") -> Any:
    """`as_any_table`, with a warning if the lookup will have to copy it."""
    table = as_any_table(value, name)
    (array,) = jax.tree.leaves(table)
    if isinstance(array, np.ndarray) and array.nbytes >= _LARGE_BYTES:
        is_ready = array.flags.c_contiguous and array.dtype == canonical(array.dtype)
        is_aligned = array.ctypes.data % ALIGNMENT == 0 and not hasattr(value, "detach")
        if not (is_ready and is_aligned and jax.default_backend() == "cpu"):
            warnings.warn(
                f"{name} is a host array of {array.nbytes >> 20} MB that JAX cannot read in place, "
                "so every call copies it. Call jax.device_put on it once, and pass the result.",
                stacklevel=3,
            )
    return table
