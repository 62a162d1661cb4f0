"""Tells tables from other parameters, and explains why a table's gradient came out dense."""

import enum
from collections.abc import Sequence

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jax_embag._autodiff import transposed_lookups
from jax_embag._autodiff.gradient_terms import GradientTerms
from jax_embag._base import compat
from jax_embag._base.compat import Atom, type_of_atom
from jax_embag._base.types import Shaped
from jax_embag._sparse.advice import DenseGradientWarning

# A parameter that is not read, or is read element by element, is a table from this many rows on.
_TALL = 100_000


class Reach(enum.IntEnum):
    """Whether a lookup's gradient flows into a value of the backward pass."""

    NONE = 0
    LOOKUP = 1
    SELECTED = 2  # through a selection, which is what `vmap` makes of a `cond`


def reaches(jaxpr: Jaxpr | ClosedJaxpr, incoming: Sequence[Reach]) -> list[Reach]:
    """For each result of the program, whether a lookup's gradient flows into it."""
    jaxpr, _ = compat.open_jaxpr(jaxpr)
    known = dict(zip(jaxpr.invars, incoming, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Reach]:
        return [Reach.NONE if isinstance(x, Literal) else known.get(x, Reach.NONE) for x in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        inner = [compat.open_jaxpr(x)[0] for x in compat.inner_jaxprs(eqn)]
        if inner and all(_matches(x, eqn) for x in inner):
            each = (reaches(x, operands[len(operands) - len(x.invars) :]) for x in inner)
            results = [max(column) for column in zip(*each, strict=True)]
        else:
            results = [_passed_on(eqn, max(operands, default=Reach.NONE))] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def is_tall(table: Shaped) -> bool:
    return any(isinstance(height, int) and height >= _TALL for height in table.shape[:1])


def _indexes_rows(eqn: JaxprEqn) -> bool:
    """Whether it transposes a read by ids: of rows, of parts of them, or in a stack of tables."""
    name = eqn.primitive.name
    if name == "scatter-add":
        numbers, table = eqn.params["dimension_numbers"], type_of_atom(eqn.outvars[0])
        along_rows = numbers.scatter_dims_to_operand_dims == (0,)
        return bool(numbers.update_window_dims) or along_rows or is_tall(table)
    if name == "dynamic_update_slice":
        base, update, *starts = eqn.invars
        sizes = zip(starts[:1], type_of_atom(base).shape, type_of_atom(update).shape, strict=False)
        return any(not isinstance(start, Literal) and own != whole for start, whole, own in sizes)
    lookup = transposed_lookups.recognise(eqn)
    return lookup is not None and not lookup.fixed


def _passed_on(eqn: JaxprEqn, reach: Reach) -> Reach:
    """The reach of an equation's results.

    A product or a `reduce_sum` gives a dense layer's gradient, so the search ends there. A sum
    after a selection is the exception: it comes from a table under `vmap` of `cond`.
    """
    name = eqn.primitive.name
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


def _matches(inner: Jaxpr, eqn: JaxprEqn) -> bool:
    return len(inner.invars) <= len(eqn.invars) and len(inner.outvars) == len(eqn.outvars)


def explain(name: str, terms: GradientTerms) -> DenseGradientWarning:
    if terms.is_zero:
        return DenseGradientWarning(
            f"The gradient of {name} is a dense array of zeros, because the result does not depend "
            "on it. A step costs the whole table, and momentum and decay move all its rows. Keep "
            "frozen and unused tables out of what is differentiated, or pass sparse=True for it."
        )
    return DenseGradientWarning(
        f"The gradient of {name} is dense, because {why_dense(terms, True)}. The gradient is "
        "correct, but a step costs the whole table. To keep it sparse, read it only by lookups of "
        "whole rows, and transform the rows afterwards. To accept it, pass sparse=False for it."
    )


def why_dense(terms: GradientTerms, reaches_lookup: bool) -> str:
    eqn = next((obstacle for obstacle in terms.obstacles if obstacle is not None), None)
    culprit = "a constant"
    if eqn is not None:
        culprit = f"`{eqn.primitive.name}`, from {source_info_util.summarize(eqn.source_info)}"
    use = "used whole on the way to a lookup" if reaches_lookup else "used whole"
    return f"it is {'also used whole' if terms.looked_up else use}: its backward pass has {culprit}"
