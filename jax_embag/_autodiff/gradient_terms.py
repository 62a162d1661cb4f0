"""Finds which results of a backward pass are sums of looked-up rows, and nothing else.

It follows such sums through additions, conversions, placements, calls, `scan`, `cond`, `shard_map`
and `psum`. Any other equation makes its result dense, so a new pattern costs speed and never
correctness.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jax_embag._autodiff import transposed_lookups
from jax_embag._autodiff.lookup_reach import Reach, reach_of_results
from jax_embag._base import compat, traversal
from jax_embag._base.compat import Program, type_of_atom
from jax_embag._base.promotion import FLOAT_TYPES
from jax_embag._base.traversal import Flow, Nested
from jax_embag._base.types import PyTree

# Primitives whose results are their operands, one for one, at most in another place.
_IDENTITIES = (*compat.PLACEMENTS, "optimization_barrier")
# Primitives whose result is the sum of their operands, if the height and size stay the same.
_ROW_PRESERVING = (
    *("add", "add_any", "convert_element_type", "copy", "pvary"),
    *("broadcast_in_dim", "reduce_sum", "reshape", "squeeze"),
)
SUMS_OVER_DEVICES = ("psum", "psum_invariant")


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A result that holds sparse entries: from a lookup's transpose, or an equation around one.

    Attributes:
        position: its position among the equation's results.
        inner: the terms of that result in each body of the equation, or of a `psum`'s operand.
        order: increases through the program. Entries are added in this order.
    """

    eqn: JaxprEqn
    position: int
    inner: Sequence["Terms"] = ()
    order: int = dataclasses.field(default_factory=itertools.count().__next__)


@dataclasses.dataclass
class Terms:
    """The terms that add up to one value of the backward pass.

    Attributes:
        sites: the sparse terms, each with the number of times that it is added.
        inputs: the same for terms that are inputs of the program, which go by their positions.
        is_dense: whether there is any other term.
        culprit: an equation that gives a dense term, or None if all dense terms are constants.
        looked_up: whether a site is a lookup by ids, and not a read of a fixed row.
        exchanges: whether a site is a sum over devices.
        reach: whether a lookup's gradient flows into the value in any way. Only warnings need it.
    """

    sites: collections.Counter[Site] = dataclasses.field(default_factory=collections.Counter)
    inputs: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    is_dense: bool = False
    culprit: JaxprEqn | None = None
    looked_up: bool = False
    exchanges: bool = False
    reach: Reach = Reach.NONE

    @property
    def is_zero(self) -> bool:
        return not (self.sites or self.inputs or self.is_dense)

    def times(self, count: int) -> "Terms":
        sites = collections.Counter({site: n * count for site, n in self.sites.items()})
        inputs = collections.Counter({i: n * count for i, n in self.inputs.items()})
        return dataclasses.replace(self, sites=sites, inputs=inputs)


def terms_of(program: Program, reaches: Sequence[Reach]) -> list[Terms]:
    """Returns the `Terms` of each of the program's results. `reaches` has each input's `Reach`."""
    inputs = [Terms(inputs=collections.Counter([i]), reach=x) for i, x in enumerate(reaches)]
    return traversal.interpret(program, inputs, _step, _of_constant)


def _of_constant(value: PyTree) -> Terms:
    return Terms(is_dense=not transposed_lookups.is_zero(value))


def _added(parts: Sequence[Terms]) -> Terms:
    total = Terms()
    for part in parts:
        total.sites.update(part.sites)
        total.inputs.update(part.inputs)
        total.is_dense |= part.is_dense
        total.culprit = part.culprit or total.culprit
        total.looked_up |= part.looked_up
        total.exchanges |= part.exchanges
    return total


def _step(eqn: JaxprEqn, operands: list[Terms]) -> list[Terms]:
    positions = range(len(eqn.outvars))
    if nested := traversal.nested(eqn):
        inputs = operands[nested.first_input :]
        of_bodies = [terms_of(body, [x.reach for x in inputs]) for body in nested.bodies]
        by_result = [[terms[k] for terms in of_bodies] for k in positions]
        results = [_of_nested(nested, k, by_result[k], inputs) for k in positions]
        reaches = [max(x.reach for x in inner) for inner in by_result]
    else:
        results = [_of_primitive(eqn, k, operands) for k in positions]
        reaches = _reaches(eqn, [x.reach for x in operands])
    return [
        dataclasses.replace(terms or Terms(is_dense=True, culprit=eqn), reach=reach)
        for terms, reach in zip(results, reaches, strict=True)
    ]


def _reaches(eqn: JaxprEqn, operands: list[Reach]) -> list[Reach]:
    if eqn.primitive.name in _IDENTITIES:
        return operands
    # A call with a custom derivative is always dense, but its body tells what reaches it.
    body = traversal.body_of_opaque_call(eqn)
    if body is not None and len(results := terms_of(body, operands)) == len(eqn.outvars):
        return [terms.reach for terms in results]
    return [reach_of_results(eqn, operands)] * len(eqn.outvars)


def _of_primitive(eqn: JaxprEqn, k: int, operands: list[Terms]) -> Terms | None:
    """The terms of result k, or None if it is dense."""
    name = eqn.primitive.name
    if name in _IDENTITIES:
        return operands[k]
    if (name == "broadcast_in_dim" and operands[0].is_zero) or _preserves_rows(eqn):
        return _added(operands)
    if name in SUMS_OVER_DEVICES:
        manual = type_of_atom(eqn.invars[k]).sharding.mesh.manual_axes
        over_mesh = set(eqn.params["axes"]) <= set(manual)  # and not over an axis of `vmap`
        if not over_mesh or eqn.params.get("axis_index_groups") or operands[k].inputs:
            return None
        return dataclasses.replace(_around(eqn, k, [operands[k]]), exchanges=True)
    lookup = transposed_lookups.recognise(eqn)
    if lookup is None or (lookup.needs_zero_base and not operands[0].is_zero):
        return None
    rows = Terms(collections.Counter([Site(eqn, k)]), looked_up=not lookup.fixed)
    return _added([operands[0], rows]) if lookup.has_base else rows


def _of_nested(nested: Nested, k: int, inner: list[Terms], inputs: list[Terms]) -> Terms | None:
    """The terms of result k, from its terms in each body, or None if it is dense."""
    eqn, flow, passed_on = nested.eqn, nested.result_flows[k], inner[0].inputs
    if flow is Flow.CHOSEN:
        # Devices that took different branches would wait for each other in different exchanges.
        varies = type_of_atom(eqn.invars[0]).manual_axis_type.varying
        fits = all(x.inputs == passed_on and not (varies and x.exchanges) for x in inner)
    elif flow is Flow.SHARDED:
        fits = not passed_on and not any(tuple(eqn.params["out_specs"][k])[1:])
    elif flow is Flow.CARRIED and isinstance(nested, traversal.Scan):
        fits = passed_on == {nested.num_consts + k: 1}  # The carry is only added to.
    else:
        fits = flow is Flow.PLAIN
    if not fits:
        return None
    return _added([*(inputs[i].times(n) for i, n in passed_on.items()), _around(eqn, k, inner)])


def _around(eqn: JaxprEqn, k: int, inner: list[Terms]) -> Terms:
    """Wraps the inner terms in one site of `eqn`. The caller accounts for their `inputs`."""
    total = _added(inner)
    total.sites = collections.Counter([Site(eqn, k, inner)] if total.sites else [])
    total.inputs.clear()
    total.culprit = total.culprit or (eqn if total.is_dense else None)
    return total


def _preserves_rows(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in _ROW_PRESERVING:
        return False
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return False
    types = [*map(type_of_atom, [*eqn.outvars, *eqn.invars])]
    sizes = {(x.shape[:1], x.size) for x in types}
    return len(sizes) == 1 and all(x.dtype in FLOAT_TYPES and x.ndim > 0 for x in types)
