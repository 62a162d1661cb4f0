"""Checks of ids and offsets whose values are known. Traced ones are left to the kernels."""

from collections.abc import Sequence

import numpy as np

from jax_embag._base.promotion import canonical
from jax_embag._base.types import AnyArray, DType, HostArray
from jax_embag._validation.arrays import is_traced
from jax_embag._validation.python_objects import RAW_HINT, Locate, locate_in


def on_host(x: AnyArray) -> HostArray | None:
    """The values as a NumPy array, or None if they are traced or partly in another process."""
    if is_traced(x) or not getattr(x, "is_fully_addressable", True):
        return None
    # JAX cannot put an empty array together from its shards.
    return np.asarray(x) if x.size else np.zeros(x.shape, x.dtype)


def id_out_of_range(where: str, value: object, num_rows: object) -> str:
    """The message for a bad id, here and under `checkify`."""
    return (
        f"{where} is {value}, but the table has {num_rows} rows. Ids start at 0; to treat such "
        'ids as padding, pass out_of_range="skip".'
    )


def _first_outside(values: HostArray, low: int, high: int) -> int | None:
    """The flat position of the first value outside [low, high], or None if there is none."""
    if values.size == 0 or (int(values.min()) >= low and int(values.max()) <= high):
        return None
    return int(np.argmax((values < low) | (values > high)))


def check_offsets(offsets: HostArray, num_ids: int) -> None:
    if offsets.size and offsets[0] != 0:
        raise ValueError(f"offsets[0] is {offsets[0]}, but the first bag must start at 0.")
    drops = np.flatnonzero(offsets[1:] < offsets[:-1])
    if drops.size:
        i = drops[0]
        raise ValueError(
            f"offsets[{i + 1}] is {offsets[i + 1]}, less than offsets[{i}], which is {offsets[i]}. "
            "Offsets must not decrease; if these are lengths, use Bags.from_lengths."
        )
    if not isinstance(num_ids, int):  # A symbolic size cannot be compared.
        check_fits(offsets, "offsets")
    elif (past := _first_outside(offsets, 0, num_ids)) is not None:
        raise ValueError(f"offsets[{past}] is {offsets[past]}, but there are only {num_ids} ids.")


def check_in_table(ids: HostArray, num_rows: int, hint: str = "") -> None:
    if isinstance(num_rows, int) and (bad := _first_outside(ids, 0, num_rows - 1)) is not None:
        where = locate_in("indices", ids.shape)(bad)
        raise IndexError(id_out_of_range(where, ids.flat[bad], num_rows) + hint)


def check_in_table_or_at_end(ids: HostArray, num_rows: int) -> None:
    """Like `check_in_table`, but also accepts the id `num_rows`, which stands for padding."""
    if (bad := _first_outside(ids, 0, num_rows)) is not None:
        where = locate_in("indices", ids.shape)(bad)
        raise IndexError(
            f"{where} is {ids.flat[bad]}, but the table has {num_rows} rows. Ids start at 0; to "
            f"pad, use the id {num_rows}."
        )


def check_in_tables(ids: HostArray, heights: Sequence[int]) -> None:
    """Checks each id against its table's height. The last axis of `ids` runs over the tables."""
    if not all(isinstance(height, int) for height in heights):
        return
    if (bad := np.flatnonzero((ids < 0) | (ids >= np.array(heights)))).size:
        where = locate_in("indices", ids.shape)(bad[0])
        raise IndexError(id_out_of_range(where, ids.flat[bad[0]], heights[bad[0] % len(heights)]))


def first_to_wrap(values: HostArray, stored: DType) -> int | None:
    """The flat position of the first integer that the type `stored` cannot hold, or None."""
    limits = np.iinfo(stored)
    # Usually no value is negative. Then one OR over the values shows whether they all fit.
    if np.can_cast(values.dtype, stored) or 0 <= np.bitwise_or.reduce(values, None) <= limits.max:
        return None
    return _first_outside(values, limits.min, limits.max)


def check_fits(
    values: HostArray, name: str, stored: DType | None = None, locate: Locate | None = None
) -> None:
    """Refuses integers that would wrap in `stored`, by default the type that JAX gives them."""
    stored = canonical(values.dtype) if stored is None else stored
    if (position := first_to_wrap(values, stored)) is not None:
        where = (locate or locate_in(name, values.shape))(position)
        x64 = ', or turn on 64-bit types with jax.config.update("jax_enable_x64", True)'
        raise ValueError(
            f"{where} is {values.item(position)}, which would wrap in {stored}. Map it to a "
            f"smaller number{x64 if stored.itemsize < 8 else ''}."
            + (RAW_HINT if name in ("indices", "lists_of_ids", "column") else "")
        )
