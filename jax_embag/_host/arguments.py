"""Checks what `HostTables` is given."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_embag._base import compat
from jax_embag._base.limits import MAX_IDS
from jax_embag._base.promotion import canonical
from jax_embag._base.types import Array, HostArray, PyTree
from jax_embag._validation.arrays import as_floats, describe, is_traced
from jax_embag._validation.scalars import integer


def checked_tables(params: Any) -> dict[str, HostArray]:
    if not (isinstance(params, Mapping) and params and all(isinstance(x, str) for x in params)):
        raise TypeError(f"params must be a dict of tables by name, but got {params!r:.80}.")
    for name, table in params.items():
        where = f"params[{name!r}]"
        if not isinstance(table, np.ndarray):
            raise TypeError(
                f"{where} is updated in place, so it must be a NumPy or memory-mapped array, but "
                f"got {type(table).__name__}. Convert it with np.array."
            )
        if canonical(as_floats(table, where).dtype) != table.dtype:
            raise TypeError(
                f"{where} is {describe(table)}, which JAX would round to float32. Convert it with "
                "astype, or turn on jax_enable_x64."
            )
        if not (table.ndim and len(table) and table.flags.c_contiguous):
            raise ValueError(
                f"{where} must have rows that lie one after another, but is {describe(table)} with "
                f"the strides {table.strides}. Copy it with np.ascontiguousarray."
            )
    for (first, x), (second, y) in itertools.combinations(params.items(), 2):
        if np.may_share_memory(x, y):
            raise ValueError(
                f"The tables {first!r} and {second!r} share memory, so one's step would undo the "
                "other's. Pass the table once, and its ids as a dict by feature."
            )
    return dict(params)


def checked_limits(max_rows: Any, heights: Mapping[str, int]) -> dict[str, int]:
    """`max_rows` for each table. None needs more than its height."""
    given = max_rows if isinstance(max_rows, Mapping) else dict.fromkeys(heights, max_rows)
    if given.keys() != heights.keys():
        raise ValueError(f"max_rows must name the tables {list(heights)}, but has {list(given)}.")
    return {
        name: min(integer(given[name], "max_rows", least=1, most=MAX_IDS - 1), height)
        for name, height in heights.items()
    }


def require_writable(tables: Mapping[str, HostArray]) -> None:
    if read_only := [name for name, table in tables.items() if not table.flags.writeable]:
        raise ValueError(
            f'The tables {read_only} are read-only. Map a file with the mode "r+", or copy an '
            "array with np.array."
        )


def checked_results(
    results: PyTree, tree: compat.TreeDef, types: Sequence[tuple[str, jax.ShapeDtypeStruct]]
) -> list[Array]:
    """The leaves of a step's `(params, state)`, which must have this structure and these types."""
    arrays, given = compat.flatten(results)
    if given != tree:
        raise ValueError(
            f"put needs the params and the state in the form that stream gave, {tree}, but got "
            f"{given}. Keep dense parameters and their optimizer's state apart from those."
        )
    for array, (name, wanted) in zip(arrays, types, strict=True):
        if is_traced(array) or (isinstance(array, Array) and array.is_deleted()):
            raise ValueError(f"{name} is traced or has been donated. Put what the step returned.")
        if (np.shape(array), getattr(array, "dtype", None)) != (wanted.shape, wanted.dtype):
            got = describe(array) if hasattr(array, "dtype") else type(array).__name__
            raise ValueError(f"{name} must stay {describe(wanted)}, but put got {got}.")
    return arrays
