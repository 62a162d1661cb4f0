"""The static options of a lookup, checked once for the functions and the layers."""

import dataclasses
from typing import Any

from jax_embag._scalars import choice, flag, float_type, integer, positive
from jax_embag._types import DType

MODES = ("sum", "mean", "sqrtn", "max")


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
