"""Follows leaves that have been ravelled and joined into one vector, as `optax.flatten` does."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_embag._base import jaxprs
from jax_embag._base.types import Array, PyTree
from jax_embag.optim._lazy import axis_rules, elementwise_rules
from jax_embag.optim._lazy.row_values import Mixed, Value, Whole


@dataclasses.dataclass(frozen=True, eq=False)
class Joined(Mixed):
    """A concatenated vector, kept as its pieces. An equation with no rule here sees a `Mixed`."""

    pieces: Sequence[Value]
    sizes: Sequence[int]


def rule(
    eqn: JaxprEqn, operands: Sequence[Value], call: Callable[..., PyTree]
) -> Sequence[Value] | None:
    """Applies an equation to each piece of a `Joined`, or returns None if that is not possible.

    `call(function, *values)` runs a function of arrays in the interpreter.
    """
    first = next(x for x in operands if isinstance(x, Joined))
    if eqn.primitive.name == "split":
        return first.pieces if list(eqn.params["sizes"]) == first.sizes else None

    def on_piece(*arrays: Array) -> Array:
        return jaxprs.rebind(eqn, arrays)[0]

    if eqn.primitive.name in axis_rules.REDUCTIONS and eqn.params["axes"]:
        totals = [call(on_piece, piece) for piece in first.pieces]
        if mixed := [x for x in totals if isinstance(x, Mixed)]:
            return mixed[:1]
        return [Whole.of(on_piece(jnp.stack([x.array for x in totals])))]

    def fits(x: Value) -> bool:
        if isinstance(x, Joined):
            return x.sizes == first.sizes
        return isinstance(x, Whole) and x.rest is not None

    def piece(x: PyTree, i: int) -> PyTree:
        if isinstance(x, Joined):
            return x.pieces[i]
        return Whole(jnp.full(first.sizes[i], x.rest), x.rest) if jnp.ndim(x.array) else x

    if not (elementwise_rules.applies(eqn) and all(map(fits, operands))):
        return None
    pieces = [call(on_piece, *(piece(x, i) for x in operands)) for i in range(len(first.sizes))]
    return [dataclasses.replace(first, pieces=pieces)]
