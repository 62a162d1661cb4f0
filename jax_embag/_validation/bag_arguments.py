"""Checks of a lookup's ids, offsets and weights."""

import math
from collections.abc import Callable

import jax

from jax_embag._base.limits import check_limits
from jax_embag._base.types import AnyArray, ArrayInput, HostArray
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_reals, check_size, describe
from jax_embag._validation.error_context import naming
from jax_embag._validation.options import Options


def check_ids(
    ids: AnyArray, num_rows: int, options: Options, used: slice | None = slice(None)
) -> None:
    """Checks that there are not too many ids, and checks their values if those are known.

    `used` selects the ids that belong to a bag. It is None if the closing offset is traced: any id
    may then be unused, so none is checked against the table.
    """
    check_limits(num_ids=ids.size)
    values = known_values.on_host(ids)
    if values is None:
        return
    if used is not None:
        values = values[used] if values.ndim else values
        if options.nan_on_bad_id:
            known_values.check_in_table(values, num_rows)
    known_values.check_fits(values, "indices")


def check_shapes(
    ids: AnyArray | jax.ShapeDtypeStruct, offsets: AnyArray | None, closed: bool
) -> None:
    """Checks the ranks and sizes. `closed` says whether the offsets end with a closing offset."""
    if offsets is None:
        if ids.ndim == 0:
            raise ValueError(
                "indices is a scalar, but its last axis must run over a bag's ids. For one bag of "
                "one id, pass [id]."
            )
        num_bags = math.prod(ids.shape[:-1])
    else:
        if offsets.ndim != 1 and not (offsets.ndim == ids.ndim == 2 and len(offsets) == len(ids)):
            raise ValueError(
                f"The Bags has indices of {describe(ids)} and offsets of {describe(offsets)}, but "
                "each must have one axis, or two with the same number of parts along the first."
            )
        if ids.ndim != offsets.ndim:
            raise ValueError(
                f"indices must have one axis when there are offsets, but got {describe(ids)}. "
                "Flatten it, or leave out offsets to pool over its last axis."
            )
        if closed and offsets.shape[-1] == 0:
            raise ValueError(
                "offsets is empty, but in a Bags or with include_last_offset it needs a closing "
                "offset. For no bags, pass [0]."
            )
        num_bags = math.prod(offsets.shape[:-1]) * (offsets.shape[-1] - closed)
    check_limits(num_ids=ids.size, num_bags=num_bags)


def as_weights(value: ArrayInput, name: str, ids: AnyArray, options: Options) -> AnyArray:
    if options.mode == "max":
        raise ValueError(
            f'{name} was given, but mode="max" takes no per_sample_weights. Leave them out, or '
            'use "sum", "mean" or "sqrtn".'
        )
    check_size(value)
    weights = as_reals(value, name)
    if weights.shape != ids.shape:
        raise ValueError(
            f"{name} has shape {weights.shape}, but indices has shape {ids.shape}. Give one "
            "weight for each id."
        )
    return weights


def check_values(
    ids: AnyArray, offsets: AnyArray | None, closed: bool, num_rows: int, options: Options
) -> None:
    """Checks the values of the offsets and of the ids inside bags, unless they are traced."""
    if offsets is None:
        check_ids(ids, num_rows, options)
        return

    def check(known_ids: HostArray | None, known_offsets: HostArray | None) -> None:
        used = None if closed else slice(0 if offsets.size == 0 else None)
        if known_offsets is not None:
            known_values.check_offsets(known_offsets, ids.shape[-1])
            used = slice(int(known_offsets[-1])) if closed else used
        if known_ids is not None:
            check_ids(known_ids, num_rows, options, used)

    in_each_part(check, ids, offsets)


def in_each_part(check: Callable[..., None], *arrays: AnyArray) -> None:
    """Calls `check` on the arrays' values, or on each row of them if the batch is in parts.

    `check` gets None for an array whose values are not known, and is not called if none are.
    """
    values = [*map(known_values.on_host, arrays)]
    if all(x is None for x in values):
        return
    if arrays[0].ndim == 1:
        check(*values)
    else:
        for i in range(len(arrays[0])):
            with naming(f"part {i}"):
                check(*(None if x is None else x[i] for x in values))
