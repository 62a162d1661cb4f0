"""The static options of a lookup, checked once for the functions and the layers."""

import dataclasses

from jax_embag._base.types import DType, DTypeLike
from jax_embag._validation.scalars import choice, flag, float_type, integer, positive

MODES = ("sum", "mean", "sqrtn", "max")


def _padding_row(padding_idx: int, num_rows: int) -> int:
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
    """A lookup's checked options. They hash, so that `jit` can take them as a static argument."""

    mode: str
    padding: int | None  # `padding_idx`, counted from the start of the table
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    nan_on_bad_id: bool  # out_of_range="error": a traced bad id gives NaN, and a known one raises
    out_dtype: DType | None
    forward_mode: bool


def check_options(
    num_rows: int,
    *,
    mode: str = "sum",
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    out_of_range: str = "error",
    out_dtype: DTypeLike | None = None,
    forward_mode: bool = False,
) -> Options:
    options = Options(
        mode=choice(mode, "mode", MODES),
        padding=None if padding_idx is None else _padding_row(padding_idx, num_rows),
        max_norm=None if max_norm is None else positive(max_norm, "max_norm"),
        norm_type=positive(norm_type, "norm_type"),
        scale_grad_by_freq=flag(scale_grad_by_freq, "scale_grad_by_freq"),
        nan_on_bad_id=choice(out_of_range, "out_of_range", ("error", "skip")) == "error",
        out_dtype=None if out_dtype is None else float_type(out_dtype, "out_dtype"),
        forward_mode=flag(forward_mode, "forward_mode"),
    )
    if options.mode == "max" and options.scale_grad_by_freq:
        raise ValueError(
            'scale_grad_by_freq=True does not work with mode="max", where a row\'s gradient does '
            "not grow with its count. Leave it out, or choose another mode."
        )
    return options
