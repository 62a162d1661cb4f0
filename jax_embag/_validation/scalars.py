"""Checks of the arguments that are static Python values."""

import operator
from typing import Any, TypeVar

import numpy as np

from jax_embag._base.promotion import FLOAT_TYPES, canonical
from jax_embag._base.types import Array, DType, DTypeLike, Scalar
from jax_embag._validation.arrays import is_traced

Number = TypeVar("Number", bound=Scalar)


def _wrong_type(name: str, wanted: str, value: object) -> TypeError:
    if is_traced(value):
        return TypeError(
            f"{name} must be {wanted}, but got a traced value. Close over it, or list it in jit's "
            "static_argnames."
        )
    return TypeError(f"{name} must be {wanted}, but got {value!r}.")


def _scalar_kind(value: Any) -> str | None:
    """The `dtype.kind` of a scalar, such as "i" or "f". It is None for a tracer or an array."""
    if is_traced(value) or isinstance(value, list | tuple) or np.ndim(value) != 0:
        return None
    return np.asarray(value).dtype.kind


def as_python_scalar(value: object) -> object:
    """Turns a known scalar array into a Python scalar, which hashes. Other values are kept."""
    if isinstance(value, np.generic | np.ndarray | Array) and _scalar_kind(value):
        return value.item()
    return value


def integer(value: int, name: str, least: int | None = None, most: int | None = None) -> int:
    if _scalar_kind(value) not in ("i", "u"):
        raise _wrong_type(name, "an integer", value)
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    if most is not None and value > most:
        raise ValueError(f"{name} is {value}, but at most {most} is supported.")
    return operator.index(value)


def positive(value: float, name: str) -> float:
    if _scalar_kind(value) not in ("i", "u", "f"):
        raise _wrong_type(name, "a number", value)
    if not value > 0:
        raise ValueError(f"{name} must be above 0, but got {value}.")
    return float(value)


def hyperparameter(value: Number, name: str) -> Number | float:
    """Checks a number >= 0. JAX arrays, which `optax.inject_hyperparams` gives, go unchecked."""
    if isinstance(value, Array):
        return value
    if _scalar_kind(value) not in ("i", "u", "f"):
        raise _wrong_type(name, "a number", value)
    if not float(value) >= 0:
        raise ValueError(f"{name} must be at least 0, but got {value}.")
    return float(value)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _wrong_type(name, "True or False", value)
    return bool(value)


def choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}."
        )
    return value


def float_type(value: DTypeLike, name: str) -> DType:
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = np.dtype(object)
    if value is None or dtype not in FLOAT_TYPES:
        raise _wrong_type(name, "float32, bfloat16, float16 or float64", value)
    return canonical(dtype)
