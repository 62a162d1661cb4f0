"""Checks of the arguments that are static Python values."""

import operator
from typing import Any

import jax
import numpy as np

from jax_embag._arrays import is_traced
from jax_embag._promotion import FLOAT_TYPES, canonical
from jax_embag._types import DType


def _wrong_type(name: str, wanted: str, value: Any) -> TypeError:
    if is_traced(value):
        return TypeError(
            f"{name} must be {wanted}, but got a traced value. Close over it, or list it in jit's "
            "static_argnames."
        )
    return TypeError(f"{name} must be {wanted}, but got {value!r}.")


def _scalar_kind(value: Any) -> str | None:
    """NumPy's letter for the kind of a known scalar."""
    if is_traced(value) or isinstance(value, list | tuple) or np.ndim(value) != 0:
        return None
    return np.asarray(value).dtype.kind


def plain(value: Any) -> Any:
    """A known scalar array as a Python scalar, which hashes and stays static. Others unchanged."""
    is_array = isinstance(value, np.generic | np.ndarray | jax.Array)
    return value.item() if is_array and _scalar_kind(value) else value


def integer(value: Any, name: str, least: int | None = None) -> int:
    if _scalar_kind(value) not in ("i", "u"):
        raise _wrong_type(name, "an integer", value)
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    return operator.index(value)


def positive(value: Any, name: str) -> float:
    if _scalar_kind(value) not in ("i", "u", "f"):
        raise _wrong_type(name, "a number", value)
    if not value > 0:
        raise ValueError(f"{name} must be above 0, but got {value}.")
    return float(value)


def hyperparameter(value: Any, name: str) -> Any:
    """A number that is not negative, or a JAX array, as `optax.inject_hyperparams` passes."""
    if isinstance(value, jax.Array):
        return value
    if _scalar_kind(value) not in ("i", "u", "f"):
        raise _wrong_type(name, "a number", value)
    if not value >= 0:
        raise ValueError(f"{name} must be at least 0, but got {value}.")
    return float(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _wrong_type(name, "True or False", value)
    return bool(value)


def choice(value: Any, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}."
        )
    return value


def float_type(value: Any, name: str) -> DType:
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = np.dtype(object)
    if value is None or dtype not in FLOAT_TYPES:
        raise _wrong_type(name, "float32, bfloat16, float16 or float64", value)
    return canonical(dtype)
