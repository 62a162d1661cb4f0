"""Which type a product has, and which type its sums run in."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import ArrayLike, DType, DTypeLike

FLOAT_TYPES = tuple(np.dtype(t) for t in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64))


def is_float(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_real(dtype: DType) -> bool:
    return is_float(dtype) or is_integer(dtype) or dtype == np.bool_


def is_integer(dtype: DType) -> bool:
    """NumPy counts durations as integers, but they are not ids."""
    return bool(jnp.issubdtype(dtype, jnp.integer)) and not jnp.issubdtype(dtype, np.timedelta64)


def canonical(dtype: DTypeLike) -> DType:
    """The type that JAX stores `dtype` as, which is narrower while x64 is off."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def product_type(a: ArrayLike, b: ArrayLike) -> DType:
    """The type of `a * b`, whatever JAX's promotion mode.

    A float keeps its type against a bool, an integer or a Python scalar. Two floats give the
    wider, and float16 with bfloat16 gives float32.
    """
    # JAX's promotion does this, but has no rule for floats of fewer than 16 bits.
    first, second = (jax.typeof(0 if type(x) is int else x) for x in (a, b))  # an int may be huge
    if all(is_float(x.dtype) and not x.weak_type for x in (first, second)):
        narrow, wide = sorted((first.dtype, second.dtype), key=lambda dtype: dtype.itemsize)
        if narrow.itemsize == 1 and narrow != wide:
            return np.dtype(wide if wide.itemsize > 1 else np.float32)
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.result_type(a, b))


def common_type(dtypes: Iterable[DType]) -> DType:
    """The narrowest type that holds all of these float types."""
    return functools.reduce(lambda a, b: product_type(np.zeros(0, a), np.zeros(0, b)), dtypes)


def accumulation_dtype(*dtypes: DType) -> DType:
    """The type that sums over operands and results of these types run in."""
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)
