"""`multiply`, in plain JAX so that XLA fuses it with its neighbours."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.promotion import (
    accumulation_dtype,
    canonical,
    is_float,
    is_integer,
    product_type,
)
from jax_embag._base.types import AnyArray, ArrayInput, DType
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_reals


def multiply(a: ArrayInput, b: ArrayInput) -> jax.Array:
    """`a * b` for operands of mixed precision, broadcast as in NumPy.

    A float keeps its type against a bool, an integer or a Python scalar. Two floats give the wider,
    and float16 with bfloat16 gives float32. Where the result is a float, the product and each
    gradient's sum over broadcast axes run in at least float32 and are rounded once. JAX's strict
    dtype and rank promotion do not apply to it.

    Args:
        a: floats, integers or bools.
        b: the same, of a shape that broadcasts with `a`'s.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> count, rate = jnp.int32(70000), jnp.float16(0.001)
        >>> float(je.multiply(count, rate)), float(count * rate)
        (70.0, inf)
    """
    first, second = _operand(a, "a"), _operand(b, "b")
    try:
        jnp.broadcast_shapes(np.shape(first), np.shape(second))
    except ValueError:
        raise ValueError(
            f"a has shape {np.shape(first)} and b has shape {np.shape(second)}, which do not "
            "broadcast. Counted from the end, their axes must be equal or 1."
        ) from None
    dtype = product_type(first, second)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        product = jnp.multiply(_widened(first, "a", dtype), _widened(second, "b", dtype))
    return product if product.dtype == dtype else product.astype(dtype)


def _operand(value: ArrayInput, name: str) -> AnyArray | float:
    return cast(float, value) if type(value) in (bool, int, float) else as_reals(value, name)


def _widened(x: AnyArray | float, name: str, result: DType) -> AnyArray | float:
    """Converts an operand to the type that the product is computed in. Python scalars stay weak."""
    if not is_float(result):
        if isinstance(x, np.ndarray) and is_integer(x.dtype):
            known_values.check_fits(x, name)
        return x
    wide = accumulation_dtype(result)
    if isinstance(x, int | float):
        return float(x)
    if isinstance(x, np.ndarray):  # Convert on the host, or JAX would wrap 64-bit integers.
        return x.astype(canonical(wide)) if is_integer(x.dtype) or x.dtype.itemsize < 4 else x
    return x if result == wide and x.dtype.itemsize > 1 else x.astype(wide)
