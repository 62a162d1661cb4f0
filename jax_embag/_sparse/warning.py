"""Tells a table whose gradient came out dense from a parameter that never was a table."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Literal

from jax_embag import _compat
from jax_embag._sparse import lookups
from jax_embag._sparse.analysis import Makeup

# What lies behind these is a layer's weights, even if the layer's output is looked up.
_LAYERS = ("conv_general_dilated", "dot_general")


class DenseGradientWarning(UserWarning):
    """A table's rows are looked up, but its gradient is an array and so costs the whole table."""


def least_ranks(jaxpr: Any, incoming: Sequence[float]) -> list[float]:
    """For each result, the rank from which it would be a table: infinite if no lookup reaches it.

    A vector behind a lookup of a matrix is only that matrix's bias or gain.
    """
    jaxpr, _ = _compat.open_jaxpr(jaxpr)
    ranks = dict(zip(jaxpr.invars, incoming, strict=True))

    def read(atoms: Sequence[Any]) -> list[float]:
        return [math.inf if isinstance(x, Literal) else ranks.get(x, math.inf) for x in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        inner = [_compat.open_jaxpr(x)[0] for x in _compat.inner_jaxprs(eqn)]
        if lookups.indexes_rows(eqn):
            results = [min(2.0, x.aval.ndim) for x in eqn.outvars]
        elif inner and all(_matches(x, eqn) for x in inner):
            each = (least_ranks(x, operands[len(operands) - len(x.invars) :]) for x in inner)
            results = [min(column) for column in zip(*each, strict=True)]
        else:
            passed = [] if eqn.primitive.name in _LAYERS else operands
            results = [min(passed, default=math.inf)] * len(eqn.outvars)
        ranks.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _matches(inner: Any, eqn: Any) -> bool:
    return len(inner.invars) <= len(eqn.invars) and len(inner.outvars) == len(eqn.outvars)


def explain(name: str, makeup: Makeup) -> DenseGradientWarning:
    eqn = next((obstacle for obstacle in makeup.obstacles if obstacle is not None), None)
    culprit = "a constant"
    if eqn is not None:
        culprit = f"`{eqn.primitive.name}`, from {source_info_util.summarize(eqn.source_info)}"
    reason = (
        "it is also used whole" if makeup.looked_up else "it is used whole on the way to a lookup"
    )
    return DenseGradientWarning(
        f"The gradient of {name} is dense, because {reason}: its backward pass has {culprit}. The "
        "gradient is correct, but a step costs the whole table. To keep it sparse, read it only "
        "by lookups of whole rows, and transform the rows afterwards."
    )
