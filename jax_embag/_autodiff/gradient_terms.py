"""Finds which results of a backward pass are sums of looked-up rows, and nothing else.

It follows each result back through additions, conversions, calls, `scan`, `cond`, `shard_map` and
`psum`. Any equation that it does not know makes that result dense, so a new pattern costs speed and
never correctness.
"""

import collections
import dataclasses
import functools

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jax_embag._autodiff import transposed_lookups
from jax_embag._base import compat
from jax_embag._base.compat import Atom
from jax_embag._base.promotion import FLOAT_TYPES
from jax_embag._base.types import ArrayType

# Primitives whose result is the sum of their operands, if the height and size stay the same.
_ROW_PRESERVING = (
    *("add", "add_any", "convert_element_type", "copy", "pvary", "reshard"),
    *("broadcast_in_dim", "reduce_sum", "reshape", "squeeze"),
)
SUMS_OVER_DEVICES = ("psum", "psum_invariant")

# One result of one equation, as their two positions.
Site = tuple[int, int]


@dataclasses.dataclass
class GradientTerms:
    """The terms that add up to one value of the backward pass, with how often each is added.

    Attributes:
        sites: the terms that are sparse: lookups, and the equations that contain one.
        inputs: the terms that are inputs of the program, by position.
        looked_up: whether a site is a lookup by ids.
        exchanges: whether a site is a sum over devices.
        obstacles: the equations of the terms that are dense, or None for a constant.
    """

    sites: collections.Counter[Site] = dataclasses.field(default_factory=collections.Counter)
    inputs: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    looked_up: bool = False
    exchanges: bool = False
    obstacles: list[JaxprEqn | None] = dataclasses.field(default_factory=list)

    @property
    def is_zero(self) -> bool:
        return not (self.sites or self.inputs or self.obstacles)


class Program:
    """A jaxpr and its constants.

    `result(k)` gives the terms of result k, and `operand(i, k)` those of equation i's operand k.
    `inner(i)` gives the programs that equation i runs. All three are cached.
    """

    def __init__(self, jaxpr: Jaxpr | ClosedJaxpr) -> None:
        self.jaxpr, self.consts = compat.open_jaxpr(jaxpr)
        self._inputs = {var: i for i, var in enumerate(self.jaxpr.invars)}
        self._producers = {
            var: (i, k)
            for i, eqn in enumerate(self.jaxpr.eqns)
            for k, var in enumerate(eqn.outvars)
        }
        self.inner = functools.cache(self._inner)
        self.result = functools.cache(lambda k: self._terms_of(self.jaxpr.outvars[k]))
        self.operand = functools.cache(lambda i, k: self._terms_of(self.jaxpr.eqns[i].invars[k]))

    def _inner(self, equation: int) -> list["Program"]:
        return [Program(jaxpr) for jaxpr in compat.inner_jaxprs(self.jaxpr.eqns[equation])]

    def _terms_of(self, atom: Atom) -> GradientTerms:
        terms = GradientTerms()
        waiting: collections.Counter[Site] = collections.Counter()

        def add(term: Atom, times: int) -> None:
            if isinstance(term, Literal):
                terms.obstacles += [] if transposed_lookups.is_zero(term) else [None]
            elif term in self._inputs:
                terms.inputs[self._inputs[term]] += times
            elif term in self._producers:
                waiting[self._producers[term]] += times
            else:
                terms.obstacles.append(None)

        add(atom, 1)
        while waiting:  # The last equation goes first, since all its uses have then been counted.
            site = max(waiting)
            times = waiting.pop(site)
            for term in self._visit(site, times, terms):
                add(term, times)
        return terms

    def _visit(self, site: Site, times: int, terms: GradientTerms) -> list[Atom]:
        """Records one equation's own term, and gives the operands that the equation adds to it."""
        eqn = self.jaxpr.eqns[site[0]]
        name, result = eqn.primitive.name, compat.type_of_atom(eqn.outvars[site[1]])
        if name == "broadcast_in_dim" and transposed_lookups.is_zero(eqn.invars[0]):
            return []
        transposes = name == "reshape" and eqn.params["dimensions"] is not None
        if (
            name in _ROW_PRESERVING
            and not transposes
            and all(_same_rows(compat.type_of_atom(x), result) for x in eqn.invars)
        ):
            return list(eqn.invars)

        lookup = transposed_lookups.recognise(eqn)
        overwrites = lookup and lookup.needs_zero_base
        if lookup and (not overwrites or self.operand(site[0], 0).is_zero):
            terms.sites[site] += times
            terms.looked_up |= not lookup.fixed
            return [] if lookup.base is None else [lookup.base]

        inner = self._inner_terms(site)
        if inner is None:
            terms.obstacles.append(eqn)
            return []
        if any(part.sites for part in inner):
            terms.sites[site] += times
        terms.exchanges |= name in SUMS_OVER_DEVICES
        for part in inner:
            terms.looked_up |= part.looked_up
            terms.exchanges |= part.exchanges
            terms.obstacles += [obstacle or eqn for obstacle in part.obstacles]
        operands = eqn.invars[1:] if name == "cond" else eqn.invars
        return [operands[i] for i in inner[0].inputs.elements()]

    def _inner_terms(self, site: Site) -> list[GradientTerms] | None:
        """The terms of each inner program's result, or None if they cannot be kept sparse."""
        eqn, k = self.jaxpr.eqns[site[0]], site[1]
        name = eqn.primitive.name
        if name in SUMS_OVER_DEVICES or name == "shard_map":
            return self._terms_across_devices(site)
        if name not in ("cond", "scan", *compat.CALLS) or eqn.params.get("branches_platforms"):
            return None
        inner = [program.result(k) for program in self.inner(site[0])]
        # Devices that took different branches would wait for each other in different exchanges.
        differs = name == "cond" and compat.type_of_atom(eqn.invars[0]).manual_axis_type.varying
        if differs and any(part.exchanges for part in inner):
            return None
        if name == "scan":  # Only a carry that is added to, and otherwise left alone, is a sum.
            num_consts, num_carry = compat.scan_layout(eqn)
            return inner if k < num_carry and inner[0].inputs == {num_consts + k: 1} else None
        return inner if all(part.inputs == inner[0].inputs for part in inner) else None

    def _terms_across_devices(self, site: Site) -> list[GradientTerms] | None:
        """A sum over devices stays sparse if it holds whole rows, and no input of the program."""
        eqn, k = self.jaxpr.eqns[site[0]], site[1]
        if eqn.primitive.name == "shard_map":
            part = self.inner(site[0])[0].result(k)
            plain = not any(tuple(eqn.params["out_specs"][k])[1:])
        else:
            part = self.operand(*site)
            of_mesh = set(eqn.params["axes"]) <= set(
                compat.type_of_atom(eqn.invars[k]).sharding.mesh.manual_axes
            )
            plain = of_mesh and not eqn.params.get("axis_index_groups")
        return [part] if plain and not part.inputs else None


def _same_rows(a: ArrayType, b: ArrayType) -> bool:
    floats = a.dtype in FLOAT_TYPES and b.dtype in FLOAT_TYPES
    return floats and a.ndim > 0 and a.shape[:1] == b.shape[:1] and a.size == b.size
