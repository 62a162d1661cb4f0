"""Finds which results of a backward pass are sums of looked-up rows, and nothing else.

It follows each result back through additions, conversions, calls, `scan`, `cond`, `shard_map` and
`psum`. Any equation that it does not know makes that result dense, so a new pattern costs speed and
never correctness.
"""

import collections
import dataclasses
import functools
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jax_embag import _compat
from jax_embag._promotion import FLOAT_TYPES
from jax_embag._sparse import lookups

# Each is the sum of its operands, row for row and in order, if the height and size stay the same.
_PASSING = (
    *("add", "add_any", "convert_element_type", "copy", "pvary", "reshard"),
    *("broadcast_in_dim", "reshape", "squeeze"),
)
SUMS_OVER_DEVICES = ("psum", "psum_invariant")


@dataclasses.dataclass
class Makeup:
    """The terms that one value is the sum of, each with the number of times that it is added.

    Attributes:
        sites: the results, as (equation, result) numbers, that bring entries.
        inputs: the program's inputs.
        looked_up: whether a site is a lookup by ids.
        exchanges: whether a site is a sum over devices.
        obstacles: the equations that bring anything else, or None for a constant.
    """

    sites: collections.Counter[tuple[int, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    inputs: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    looked_up: bool = False
    exchanges: bool = False
    obstacles: list[JaxprEqn | None] = dataclasses.field(default_factory=list)

    @property
    def is_zero(self) -> bool:
        return not (self.sites or self.inputs or self.obstacles)


class Program:
    """A jaxpr with its constants, and what is known of its results."""

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr, self.consts = _compat.open_jaxpr(jaxpr)
        self._inputs = {var: i for i, var in enumerate(self.jaxpr.invars)}
        self._makers = {
            var: (i, k)
            for i, eqn in enumerate(self.jaxpr.eqns)
            for k, var in enumerate(eqn.outvars)
        }
        self.inner = functools.cache(self._inner)
        self.result = functools.cache(lambda k: self._makeup(self.jaxpr.outvars[k]))
        self.operand = functools.cache(lambda i, k: self._makeup(self.jaxpr.eqns[i].invars[k]))

    def _inner(self, equation: int) -> list["Program"]:
        return [Program(jaxpr) for jaxpr in _compat.inner_jaxprs(self.jaxpr.eqns[equation])]

    def _makeup(self, atom: Any) -> Makeup:
        makeup = Makeup()
        waiting: collections.Counter[tuple[int, int]] = collections.Counter()

        def add(term: Any, times: int) -> None:
            if isinstance(term, Literal):
                makeup.obstacles += [] if lookups.is_zero(term) else [None]
            elif term in self._inputs:
                makeup.inputs[self._inputs[term]] += times
            elif term in self._makers:
                waiting[self._makers[term]] += times
            else:
                makeup.obstacles.append(None)

        add(atom, 1)
        while waiting:  # The latest goes first, when all its uses have been counted.
            place = max(waiting)
            times = waiting.pop(place)
            for term in self._terms(place, times, makeup):
                add(term, times)
        return makeup

    def _terms(self, place: tuple[int, int], times: int, makeup: Makeup) -> list[Any]:
        """Notes what one result itself brings, and gives the operands that are added into it."""
        eqn = self.jaxpr.eqns[place[0]]
        name, result = eqn.primitive.name, eqn.outvars[place[1]].aval
        if name == "broadcast_in_dim" and lookups.is_zero(eqn.invars[0]):
            return []
        transposes = name == "reshape" and eqn.params["dimensions"] is not None
        if (
            name in _PASSING
            and not transposes
            and all(_same_rows(x.aval, result) for x in eqn.invars)
        ):
            return list(eqn.invars)

        lookup = lookups.recognise(eqn)
        if lookup and not (lookup.needs_zero_base and not self._makeup(lookup.base).is_zero):
            makeup.sites[place] += times
            makeup.looked_up |= not lookup.fixed
            return [] if lookup.base is None else [lookup.base]

        inner = self._inner_makeups(place)
        if inner is None:
            makeup.obstacles.append(eqn)
            return []
        if any(part.sites for part in inner):
            makeup.sites[place] += times
        makeup.exchanges |= name in SUMS_OVER_DEVICES
        for part in inner:
            makeup.looked_up |= part.looked_up
            makeup.exchanges |= part.exchanges
            makeup.obstacles += [obstacle or eqn for obstacle in part.obstacles]
        operands = eqn.invars[1:] if name == "cond" else eqn.invars
        return [operands[i] for i in inner[0].inputs.elements()]

    def _inner_makeups(self, place: tuple[int, int]) -> list[Makeup] | None:
        """For a result that is its inner programs' entries plus some operands, their makeups."""
        eqn, k = self.jaxpr.eqns[place[0]], place[1]
        name = eqn.primitive.name
        if name in SUMS_OVER_DEVICES or name == "shard_map":
            return self._makeup_across_devices(place)
        if name not in ("cond", "scan", *_compat.CALLS) or eqn.params.get("branches_platforms"):
            return None
        inner = [program.result(k) for program in self.inner(place[0])]
        # Devices that took different branches would wait for each other in different exchanges.
        differs = name == "cond" and eqn.invars[0].aval.manual_axis_type.varying
        if differs and any(part.exchanges for part in inner):
            return None
        if name == "scan":  # Only a carry that is added to, and otherwise left alone, is a sum.
            num_consts, num_carry = _compat.scan_layout(eqn)
            return inner if k < num_carry and inner[0].inputs == {num_consts + k: 1} else None
        return inner if all(part.inputs == inner[0].inputs for part in inner) else None

    def _makeup_across_devices(self, place: tuple[int, int]) -> list[Makeup] | None:
        """Devices can exchange entries, but not what comes in from outside, nor parts of rows."""
        eqn, k = self.jaxpr.eqns[place[0]], place[1]
        if eqn.primitive.name == "shard_map":
            part = self.inner(place[0])[0].result(k)
            plain = not any(tuple(eqn.params["out_specs"][k])[1:])
        else:
            part = self.operand(*place)
            of_mesh = set(eqn.params["axes"]) <= set(eqn.invars[k].aval.sharding.mesh.manual_axes)
            plain = of_mesh and not eqn.params.get("axis_index_groups")
        return [part] if plain and not part.inputs else None


def _same_rows(a: Any, b: Any) -> bool:
    floats = a.dtype in FLOAT_TYPES and b.dtype in FLOAT_TYPES
    return floats and a.ndim > 0 and a.shape[:1] == b.shape[:1] and a.size == b.size
