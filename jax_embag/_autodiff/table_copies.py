"""Rewrites a program's lookups in a full copy of a table to read the original table instead.

Copies arise in three ways. A loss may call `table.astype(bfloat16)`, and XLA cannot move that past
a custom call. `remat` copies a table that its policy saves. Or the gradient of trained weights
needs the table, so JAX returns the table from the `cond` that looks it up, and a `scan` around that
`cond` stacks one copy for each iteration.

The program is rewritten after it has been differentiated, so its gradient does not change. The
copies are left to dead-code elimination.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_embag._autodiff import converted_reads
from jax_embag._base import jaxprs, traversal
from jax_embag._base.compat import PLACEMENTS, Program, type_of_atom
from jax_embag._base.promotion import FLOAT_TYPES
from jax_embag._base.traversal import Flow, Nested
from jax_embag._base.types import Array, Arrays, PyTree

_VIEWS = (*PLACEMENTS, "broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "stop_gradient")

# A place in the program: the `id` of each equation around it, outermost first, and then that of an
# equation or a variable. One inner program can run in many places, so one `id` is not enough.
_Path = tuple[int, ...]


class _Origin(NamedTuple):
    """How a value derives from another variable, all of whose elements it keeps.

    Attributes:
        source: the variable that it is made from.
        steps: the views and the changes of type that are applied to the source.
        scans: how many scans then stack it, with a copy for each iteration.
        copy: the variable of the last copy on the way, if there is one.
    """

    source: _Path
    steps: tuple[JaxprEqn, ...] = ()
    scans: int = 0
    copy: _Path | None = None

    def is_like(self, other: "_Origin") -> bool:
        ours, theirs = ([(x.primitive, x.params) for x in y.steps] for y in (self, other))
        return (self.source, self.scans, ours) == (other.source, other.scans, theirs)


# The origin of a branch's placeholder for a value that only another branch saves.
_FILLER = _Origin(())


def run_without_copies(program: ClosedJaxpr) -> Arrays:
    """Evaluates a program that has no inputs, with its lookups redirected to the tables."""
    survey = _Survey()
    survey.use_whole(survey.follow(program, [], ()))
    reads = {
        path: useful
        for path, tables in survey.reads.items()
        if (useful := {k: x for k, x in tables.items() if x.copy not in survey.needed_copies})
    }
    if not reads:
        return jaxprs.evaluate(program)
    return [*jaxprs.without_dead_code(lambda: _Rewrite(reads).run((), program, [])[0])]


class _Survey:
    """Follows the origin of each value through a program.

    Attributes:
        reads: for each lookup or barrier that takes a copy, the copy's origin by its position.
        needed_copies: the copies that something other than a lookup reads. They stay in any case.
    """

    def __init__(self) -> None:
        self.reads: dict[_Path, dict[int, _Origin]] = {}
        self.needed_copies: set[_Path | None] = set()

    def follow(
        self, program: Program, inputs: Sequence[_Origin | None], path: _Path
    ) -> list[_Origin | None]:
        """Returns the origin of each result, or None for one that derives from no other value."""
        step = functools.partial(self._step, path)
        return traversal.interpret(program, inputs, step, constant=lambda _: None)

    def use_whole(self, origins: Sequence[_Origin | None]) -> None:
        self.needed_copies.update(x.copy for x in origins if x)

    def _step(
        self, path: _Path, eqn: JaxprEqn, origins: Sequence[_Origin | None]
    ) -> Sequence[_Origin | None]:
        name = eqn.primitive.name
        if name == "device_put" and len(origins) > 1:
            return [self._step(path, _put_of_one(eqn, k), [x])[0] for k, x in enumerate(origins)]
        if name == "empty2" or (name in _VIEWS and origins[0] is _FILLER):
            return [_FILLER]
        sources = [_Origin((*path, id(x))) for x in eqn.invars]
        pairs = zip(origins, sources, strict=True)
        operands = [source if x is None or x is _FILLER else x for x, source in pairs]
        if name == "optimization_barrier":
            self.reads[*path, id(eqn)] = {k: x for k, x in enumerate(operands) if x.copy}
            return operands
        if nested := traversal.nested(eqn):
            return self._enter(nested, operands, path)
        copies = _converts(eqn) or _rounds_nothing(eqn)
        if (copies or _is_view(eqn)) and not (origin := operands[0]).scans:
            copy = (*path, id(eqn.outvars[0])) if copies else origin.copy
            return [origin._replace(steps=(*origin.steps, eqn), copy=copy)]
        tables = [k for k in converted_reads.table_positions(eqn) if not operands[k].scans]
        self.use_whole([x for k, x in enumerate(operands) if k not in tables])
        if copied := {k: operands[k] for k in tables if operands[k].copy}:
            self.reads[*path, id(eqn)] = copied
        return [None] * len(eqn.outvars)

    def _enter(self, nested: Nested, operands: list[_Origin], path: _Path) -> list[_Origin | None]:
        inside = (*path, id(nested.eqn))

        def going_in(origin: _Origin, flow: Flow) -> _Origin | None:
            if flow is Flow.STACKED and origin.scans:
                return origin._replace(scans=origin.scans - 1)
            if flow is Flow.PLAIN:
                return origin
            self.use_whole([origin])
            return None

        def coming_out(k: int, *of_bodies: _Origin | None) -> _Origin | None:
            flow, origins = nested.result_flows[k], [x for x in of_bodies if x is not _FILLER]
            first = origins[0] if origins else None
            if (
                flow in (Flow.CARRIED, Flow.SHARDED)
                or first is None
                or first.source[: len(inside)] == inside
                or not all(x and x.is_like(first) for x in origins)
            ):
                self.use_whole(origins)
                return None
            if flow is Flow.PLAIN:
                return first
            scans = first.scans + (flow is Flow.STACKED)
            return first._replace(scans=scans, copy=(*path, id(nested.eqn.outvars[k])))

        inputs = [*map(going_in, operands, nested.operand_flows)][nested.first_input :]
        results = [self.follow(body, inputs, inside) for body in nested.bodies]
        return [*map(coming_out, range(len(nested.result_flows)), *results)]


class _Rewrite:
    """Runs a program, and has the lookups in `reads` read their tables' sources."""

    def __init__(self, reads: dict[_Path, dict[int, _Origin]]) -> None:
        self._reads = reads
        self._around_reads = {path[:end] for path in reads for end in range(len(path))}
        self._arrays: dict[_Path, Array] = {}

    def run(self, path: _Path, program: Program, inputs: Arrays) -> tuple[Arrays, None]:
        return traversal.interpret(program, inputs, functools.partial(self._step, path)), None

    def _step(self, path: _Path, eqn: JaxprEqn, operands: list[Array]) -> PyTree:
        self._arrays.update(zip([(*path, id(x)) for x in eqn.invars], operands, strict=True))
        here = (*path, id(eqn))
        if here in self._around_reads and (nested := traversal.nested(eqn)):
            return nested.run(operands, functools.partial(self.run, here))[0]
        if here not in self._reads:
            return jaxprs.rebind(eqn, operands)
        if eqn.primitive.name == "optimization_barrier":
            # The copies go around it. In a loop, it would keep them although nothing reads them.
            others = {k: x for k, x in enumerate(operands) if k not in self._reads[here]}
            return [*(dict(enumerate(operands)) | jax.lax.optimization_barrier(others)).values()]
        casts = {}
        for k, origin in self._reads[here].items():
            casts[k] = [x.params["new_dtype"] for x in origin.steps if _converts(x)]
            operands[k] = self._arrays[origin.source]
            for view in filter(_is_view, origin.steps):
                with jaxprs.context_of(view):
                    (operands[k],) = jaxprs.rebind(view, [operands[k]])
        return converted_reads.look_up(eqn, operands, casts)


def _put_of_one(eqn: JaxprEqn, k: int) -> JaxprEqn:
    """The `device_put` of operand k alone. Each of its parameters has an entry for each operand."""
    params = {name: entries[k : k + 1] for name, entries in eqn.params.items()}
    single: JaxprEqn = eqn.replace(invars=[eqn.invars[k]], outvars=[eqn.outvars[k]], params=params)
    return single


def _rounds_nothing(eqn: JaxprEqn) -> bool:
    """Whether it rounds an array to its own type, as `remat` does with what it saves."""
    if eqn.primitive.name != "reduce_precision":
        return False
    bits = jnp.finfo(type_of_atom(eqn.invars[0]).dtype)
    return (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) == (bits.nexp, bits.nmant)


def _is_view(eqn: JaxprEqn) -> bool:
    """Whether the result holds the elements of the one operand, each once."""
    if eqn.primitive.name not in (*_VIEWS, "convert_element_type") or len(eqn.invars) != 1:
        return False
    before, after = type_of_atom(eqn.invars[0]), type_of_atom(eqn.outvars[0])
    return (before.size, before.dtype) == (after.size, after.dtype)


def _converts(eqn: JaxprEqn) -> bool:
    """Whether it turns an array of one float type into another."""
    if eqn.primitive.name != "convert_element_type" or _is_view(eqn):
        return False
    before, after = type_of_atom(eqn.invars[0]), type_of_atom(eqn.outvars[0])
    floats = before.dtype in FLOAT_TYPES and after.dtype in FLOAT_TYPES
    return floats and before.sharding == after.sharding and after.ndim > 0
