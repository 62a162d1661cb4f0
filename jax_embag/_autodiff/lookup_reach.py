"""Tells tables from other parameters, so that only a table's dense gradient gets a warning."""

import enum
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal

from jax_embag._autodiff import transposed_lookups
from jax_embag._base.compat import type_of_atom
from jax_embag._base.types import Shaped

# A parameter that is unused, or read by single elements, counts as a table from this height on.
_TALL = 100_000


class Reach(enum.IntEnum):
    """Whether a lookup's gradient flows into a value of the backward pass."""

    NONE = 0
    LOOKUP = 1
    SELECTED = 2  # through a selection, which is what `vmap` makes of a `cond`


def is_tall(table: Shaped) -> bool:
    return any(isinstance(height, int) and height >= _TALL for height in table.shape[:1])


def _indexes_rows(eqn: JaxprEqn) -> bool:
    """Whether `eqn` transposes a read by ids: of rows, of parts of rows, or in stacked tables."""
    name = eqn.primitive.name
    if name == "scatter-add":
        numbers, table = eqn.params["dimension_numbers"], type_of_atom(eqn.outvars[0])
        along_rows = numbers.scatter_dims_to_operand_dims == (0,)
        return bool(numbers.update_window_dims) or along_rows or is_tall(table)
    if name == "dynamic_update_slice":
        base, update, *starts = eqn.invars
        sizes = zip(starts[:1], type_of_atom(base).shape, type_of_atom(update).shape, strict=False)
        return any(not isinstance(start, Literal) and part != full for start, full, part in sizes)
    lookup = transposed_lookups.recognise(eqn)
    return lookup is not None and not lookup.fixed


def reach_of_results(eqn: JaxprEqn, operands: Sequence[Reach]) -> Reach:
    """The reach of an equation's results.

    A matrix product or a `reduce_sum` gives a dense layer's gradient, so the reach ends there. The
    exception is a sum after a `select_n`, which is the gradient of a table under `vmap` of `cond`.
    """
    name, reach = eqn.primitive.name, max(operands, default=Reach.NONE)
    if _indexes_rows(eqn):
        return Reach.LOOKUP
    if (
        name == "reduce_sum"
        and type_of_atom(eqn.invars[0]).size != type_of_atom(eqn.outvars[0]).size
    ):
        is_table = reach is Reach.SELECTED and type_of_atom(eqn.outvars[0]).ndim >= 2
        return Reach.LOOKUP if is_table else Reach.NONE
    if name in ("conv_general_dilated", "dot_general"):
        return Reach.NONE
    return Reach.SELECTED if reach and name == "select_n" else reach
