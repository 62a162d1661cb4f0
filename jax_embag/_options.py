"""The static options of a lookup, checked once for the functions and the layers."""

import dataclasses
import operator
from typing import Any

import jax
import numpy as np

from jax_embag._arrays import is_traced
from jax_embag._promotion import FLOAT_TYPES, canonical
from jax_embag._types import DType

MODES = ("sum", "mean", "sqrtn", "max")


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


def _padding_row(padding_idx: Any, num_rows: int) -> int:
    row = integer(padding_idx, "padding_idx")
    if not isinstance(num_rows, int):
        if row < 0:
            raise ValueError(
                f"padding_idx is {row}, but a table of symbolic height has no known end."
            )
    elif not -num_rows <= row < num_rows:
        raise ValueError(
            f"padding_idx is {row}, but the table has {num_rows} rows. To pad with an id outside "
            'the table, pass out_of_range="skip" instead.'
        )
    return row + num_rows if row < 0 else row


@dataclasses.dataclass(frozen=True)
class Options:
    """Checked and hashable. `padding` is never negative, and `poison` is out_of_range="error"."""

    mode: str
    padding: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    poison: bool
    out_dtype: DType | None
    forward_mode: bool


def check_options(
    num_rows: int,
    *,
    mode: Any = "sum",
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: Any = False,
    out_of_range: Any = "error",
    out_dtype: Any = None,
    forward_mode: Any = False,
) -> Options:
    options = Options(
        mode=choice(mode, "mode", MODES),
        padding=None if padding_idx is None else _padding_row(padding_idx, num_rows),
        max_norm=None if max_norm is None else positive(max_norm, "max_norm"),
        norm_type=positive(norm_type, "norm_type"),
        scale_grad_by_freq=flag(scale_grad_by_freq, "scale_grad_by_freq"),
        poison=choice(out_of_range, "out_of_range", ("error", "skip")) == "error",
        out_dtype=None if out_dtype is None else float_type(out_dtype, "out_dtype"),
        forward_mode=flag(forward_mode, "forward_mode"),
    )
    if options.mode == "max" and options.scale_grad_by_freq:
        raise ValueError(
            'scale_grad_by_freq=True does not work with mode="max", where a row\'s gradient does '
            "not grow with its count. Leave it out, or choose another mode."
        )
    return options
