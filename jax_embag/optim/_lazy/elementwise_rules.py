"""The rule for elementwise primitives, which also works out each result's untouched rows."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_embag._base import jaxprs
from jax_embag._base.compat import type_of_atom
from jax_embag._base.types import Array, Function
from jax_embag._sharding import mesh as meshes
from jax_embag.optim._lazy.row_values import Axis, Known, Rest, Rows, Whole, is_zero

_COPIES = {"copy", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient"}
# These give zero if all their operands are zero.
_KEEP_ZEROS = {
    *("abs", "add", "add_any", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "complex", "conj"),
    *("erf", "erf_inv", "expm1", "floor", "imag", "log1p", "neg", "real", "reduce_precision"),
    *("round", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh"),
}
_BOUNDS: dict[str, Function] = {
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: x.clip(low, high),
}
PRIMITIVES = {
    *_COPIES,
    *_KEEP_ZEROS,
    *_BOUNDS,
    *("acos", "acosh", "atan2", "cos", "cosh", "digamma", "erfc", "exp", "exp2", "lgamma", "log"),
    *("div", "integer_pow", "logistic", "mul", "nextafter", "pow", "rem", "rsqrt"),
    *("eq", "ge", "gt", "is_finite", "le", "lt", "ne", "select_n"),
    *("and", "clz", "not", "or", "population_count", "xor"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("bitcast_convert_type", "convert_element_type", "device_put"),
}


def applies(eqn: JaxprEqn) -> bool:
    """Whether the equation is elementwise, with operands that are scalars or of the full rank."""
    if eqn.primitive.name not in PRIMITIVES or len(eqn.outvars) != 1:
        return False
    return all(type_of_atom(x).ndim in (0, type_of_atom(eqn.outvars[0]).ndim) for x in eqn.invars)


def on_rows(eqn: JaxprEqn, operands: Sequence[Known], axis: Axis) -> Array:
    """Computes the touched rows of the result."""
    size = type_of_atom(eqn.outvars[0]).shape[axis.position]

    def part(operand: Known, shape: Sequence[int]) -> Array:
        has_rows = shape and shape[axis.position] == size
        if isinstance(operand, Whole) and not has_rows:
            return operand.array
        # `Rows` that would be broadcast along this axis raise `MixesRows`, as no position is -1.
        return operand.take(axis if has_rows else axis._replace(position=-1))

    parts = [
        part(x, type_of_atom(atom).shape) for x, atom in zip(operands, eqn.invars, strict=True)
    ]
    if eqn.primitive.name == "pvary":  # Gathered rows may already vary over these mesh axes.
        return meshes.vary_together([*parts, jax.lax.axis_index(eqn.params["axes"])])[0]
    return jaxprs.rebind(eqn, meshes.vary_together(parts))[0]


def rule(eqn: JaxprEqn, operands: Sequence[Known]) -> Known:
    axis = next((x.axis for x in operands if isinstance(x, Rows)), None)
    rests = [x.rest for x in operands]
    if axis is not None:
        return Rows(on_rows(eqn, operands, axis), axis, _rest(eqn, rests))
    (array,) = jaxprs.rebind(eqn, [x.array for x in operands if isinstance(x, Whole)])
    if type_of_atom(eqn.outvars[0]).ndim == 0:
        known = _known_rest(eqn, rests)
        return Whole(array, array if known is None else known)
    return Whole(array, _rest(eqn, rests), lambda axis: on_rows(eqn, operands, axis))


def _rest(eqn: JaxprEqn, rests: Sequence[Rest]) -> Rest:
    """Returns the result's `rest`, computed from the operands' if it is not known while tracing."""
    if (known := _known_rest(eqn, rests)) is not None or any(x is None for x in rests):
        return known
    if eqn.primitive.name in (*_COPIES, "device_put"):
        return rests[0]
    shardings = {name: None for name in ("sharding", "out_sharding") if name in eqn.params}
    return jaxprs.rebind(eqn, meshes.vary_together(rests), **shardings)[0]


def _known_rest(eqn: JaxprEqn, rests: Sequence[Rest]) -> Rest:
    """Returns the result's `rest` if it is known while tracing, or else None.

    Zero times anything counts as zero, and so does zero divided by anything.
    """
    name, dtype = eqn.primitive.name, type_of_atom(eqn.outvars[0]).dtype
    if not isinstance(dtype, np.dtype):
        return None
    if all(isinstance(x, np.generic) for x in rests):
        if name in (*_COPIES, "convert_element_type") and np.isreal(rests[0]):
            with np.errstate(all="ignore"):
                return rests[0].real.astype(dtype)
        if name in _BOUNDS:
            return _BOUNDS[name](*rests)
    zeros = [is_zero(x) for x in rests]
    exponent: Rest = eqn.params.get("y", rests[-1])
    raised = name in ("integer_pow", "pow") and isinstance(exponent, int | np.generic)
    is_zero_too = (
        (name in _KEEP_ZEROS and all(zeros))
        or (name in ("and", "mul") and any(zeros))
        or (zeros[0] and (name == "div" or (raised and exponent > 0)))
        or (name == "select_n" and all(zeros[1:]))
    )
    return np.zeros((), dtype)[()] if is_zero_too else None
