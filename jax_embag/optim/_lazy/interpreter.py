"""Traces a function at its tables' true shapes, and then runs that program on the touched rows."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_embag._base import compat, jaxprs, traversal
from jax_embag._base.compat import Program
from jax_embag._base.traversal import Flow, Nested
from jax_embag._base.types import Array, Arrays, Function, PyTree
from jax_embag.optim._lazy import axis_rules, elementwise_rules, flattened
from jax_embag.optim._lazy.flattened import Joined
from jax_embag.optim._lazy.row_values import (
    Axis,
    Known,
    Mixed,
    MixesRows,
    Rest,
    Rows,
    Value,
    Whole,
    is_zero,
)

Values = Sequence[Value]


def call(function: Function, *arguments: PyTree) -> PyTree:
    """Calls a function on pytrees in which some leaves are `Rows`. Each result is a `Value`."""
    leaves, tree = compat.flatten(arguments)
    rows = [x for x in leaves if isinstance(x, Rows)]

    def of_tables(*tables: Array) -> PyTree:
        full = iter(tables)
        return function(*tree.unflatten(next(full) if isinstance(x, Rows) else x for x in leaves))

    program, types = jax.make_jaxpr(of_tables, return_shape=True)(*(x.full_type for x in rows))
    return compat.flatten(types)[1].unflatten(_run(program, rows))


def _on_values(function: Function, *values: Value) -> Value:
    if mixed := [x for x in values if isinstance(x, Mixed)]:
        return Mixed(mixed[0].primitive, mixed[0].source)
    types = [x.full_type if isinstance(x, Rows) else jax.typeof(_whole(x)) for x in values]
    return _run(jax.make_jaxpr(function)(*types), values)[0]


def _run(program: Program, inputs: Values) -> Values:
    return traversal.interpret(program, inputs, _step, Whole.of)


def _step(eqn: JaxprEqn, operands: Values) -> Values:
    name = eqn.primitive.name
    wholes = [x for x in operands if isinstance(x, Whole)]
    has_rows = len(wholes) < len(operands)
    if name == "jit" or (has_rows and compat.is_call(eqn)):
        results = _run(compat.inner_jaxprs(eqn.params)[0], operands)
        return [
            dataclasses.replace(x, source=_at(eqn, name).source)
            if isinstance(x, Mixed) and not x.source
            else x
            for x in results
        ]
    if has_rows and name == "optimization_barrier":
        return [*map(_behind_barrier, operands)]
    try:
        nested = traversal.nested(eqn)
        is_loop = isinstance(nested, traversal.Scan | traversal.While)
        # Even without rows, a branch may give zeros of a table's shape.
        if nested and (isinstance(nested, traversal.Cond) or (is_loop and has_rows)):
            return _enter(nested, operands)
        if any(isinstance(x, Joined) for x in operands) and (
            found := flattened.rule(eqn, operands, _on_values)
        ):
            return found
        if has_rows and name == "concatenate" and compat.type_of_atom(eqn.outvars[0]).ndim == 1:
            sizes = [compat.type_of_atom(x).size for x in eqn.invars]
            return [Joined(name, _at(eqn, name).source, operands, sizes)]
        if mixed := [x for x in operands if isinstance(x, Mixed)]:
            return [Mixed(mixed[0].primitive, mixed[0].source)] * len(eqn.outvars)
        return _apply(eqn, [x for x in operands if not isinstance(x, Mixed)], wholes)
    except MixesRows as error:
        return [next(iter(error.args), _at(eqn, name))] * len(eqn.outvars)


def _behind_barrier(value: Value) -> Value:
    """Keeps the barrier of stochastic rounding, without which XLA would drop the rounding."""
    if not isinstance(value, Rows):
        return value
    return dataclasses.replace(value, short=jax.lax.optimization_barrier(value.short))


def _at(eqn: JaxprEqn, primitive: str) -> Mixed:
    return Mixed(primitive, source_info_util.summarize(eqn.source_info))


def _apply(eqn: JaxprEqn, operands: Sequence[Known], wholes: Sequence[Whole]) -> Values:
    if elementwise_rules.applies(eqn):
        return [elementwise_rules.rule(eqn, operands)]
    axis = next((x.axis for x in operands if isinstance(x, Rows)), None)
    if axis is None:
        return axis_rules.on_whole_arrays(eqn, wholes)
    if not eqn.outvars:  # A debugging call sees the touched rows.
        jaxprs.rebind(eqn, [x.short if isinstance(x, Rows) else x.array for x in operands])
        return []
    if eqn.primitive.name not in axis_rules.RULES:
        raise MixesRows
    return axis_rules.RULES[eqn.primitive.name](eqn, operands, axis)


class _Kind(NamedTuple):
    """What all branches, or all iterations of a loop, must agree on about a value they pass on."""

    axis: Axis | None
    zero: Rest = None

    @classmethod
    def of(cls, value: Value) -> "_Kind":
        if isinstance(value, Mixed):
            raise MixesRows(Mixed(value.primitive, value.source))
        axis = value.axis if isinstance(value, Rows) else None
        return cls(axis, value.rest if is_zero(value.rest) else None)

    def join(self, other: "_Kind") -> "_Kind":
        if self.axis and other.axis and self.axis != other.axis:
            raise MixesRows
        return _Kind(self.axis or other.axis, None if other.zero is None else self.zero)

    def pack(self, value: Value) -> Array:
        """The array that stands for the value in a loop's carry, or among a branch's results."""
        if self.axis is None:
            return _whole(value)
        assert not isinstance(value, Mixed)
        return value.take(self.axis)

    def unpack(self, array: Array) -> Known:
        if self.axis:
            return Rows(array, self.axis, self.zero)
        return Whole.of(array) if self.zero is None else Whole(array, self.zero)


def _unpack(kinds: Sequence[_Kind], items: Sequence[Value | Array]) -> Values:
    """Turns the arrays among the items into values. The first ones have these kinds."""
    remaining = itertools.chain(kinds, itertools.repeat(_Kind(None)))
    return [x if isinstance(x, Value) else next(remaining).unpack(x) for x in items]


def _whole(value: Value) -> Array:
    if _Kind.of(value).axis:
        raise MixesRows
    return cast(Whole, value).array


def _enter(nested: Nested, operands: Values) -> Values:
    """Runs a loop or a `cond`. Rows may be carried or chosen, but not scanned over or stacked."""

    def packed_operands(kinds: Sequence[_Kind]) -> list[PyTree]:
        remaining = itertools.chain(kinds, itertools.repeat(_Kind(None)))
        pairs = zip(operands, nested.operand_flows, strict=True)
        return [x if flow is Flow.PLAIN else next(remaining).pack(x) for x, flow in pairs]

    def kinds_after(body: Program, kinds: Sequence[_Kind]) -> list[_Kind]:
        found: list[_Kind] = []

        def one_turn() -> None:
            pairs = zip(packed_operands(kinds), nested.operand_flows, strict=True)
            inputs = [x[0] if flow is Flow.STACKED else x for x, flow in pairs]
            found.extend(map(_Kind.of, _run(body, _unpack(kinds, inputs[nested.first_input :]))))

        jax.eval_shape(one_turn)
        return found

    # Widen the kinds until they fit the carry of every iteration, or the results of every branch.
    pairs = zip(operands, nested.operand_flows, strict=True)
    carried = [_Kind(_Kind.of(x).axis) for x, flow in pairs if flow is Flow.CARRIED]
    while True:
        of_bodies = [kinds_after(body, carried) for body in nested.bodies]
        if (wider := [*map(_Kind.join, carried, of_bodies[0])]) == carried:
            break
        carried = wider
    kinds = carried
    if isinstance(nested, traversal.Cond):
        kinds = [functools.reduce(_Kind.join, column) for column in zip(*of_bodies, strict=True)]

    def run_body(program: Program, inputs: Sequence[PyTree]) -> tuple[Arrays, None]:
        results = _run(program, _unpack(carried, inputs))
        is_predicate = all(program is not body for body in nested.bodies)
        count = 0 if is_predicate else len(kinds)
        return [*map(_Kind.pack, kinds, results[:count]), *map(_whole, results[count:])], None

    return _unpack(kinds, nested.run(packed_operands(carried), run_body)[0])
