"""Traces a function at its tables' true shapes, and then runs that program on the touched rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_embag._base import compat, jaxprs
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
        given = iter(tables)
        return function(*tree.unflatten(next(given) if isinstance(x, Rows) else x for x in leaves))

    program, types = jax.make_jaxpr(of_tables, return_shape=True)(*(x.full_type for x in rows))
    return compat.flatten(types)[1].unflatten(_run(program, rows))


def _on_values(function: Function, *values: Value) -> Value:
    if mixed := [x for x in values if isinstance(x, Mixed)]:
        return Mixed(mixed[0].primitive, mixed[0].source)
    types = [x.full_type if isinstance(x, Rows) else jax.typeof(_whole(x)) for x in values]
    return _run(jax.make_jaxpr(function)(*types), values)[0]


def _run(program: Jaxpr | ClosedJaxpr, inputs: Values) -> Values:
    return jaxprs.interpret(program, inputs, _step, Whole.of)


def _step(eqn: JaxprEqn, operands: Values) -> Values:
    name = eqn.primitive.name
    wholes = [x for x in operands if isinstance(x, Whole)]
    has_rows = len(wholes) < len(operands)
    if name == "jit" or (
        has_rows and name in (*compat.CALLS, "custom_jvp_call", "custom_vjp_call")
    ):
        results = _run(compat.inner_jaxprs(eqn)[0], operands)
        return [
            dataclasses.replace(x, source=_at(eqn, name).source)
            if isinstance(x, Mixed) and not x.source
            else x
            for x in results
        ]
    if has_rows and name == "optimization_barrier":
        return [*map(_behind_barrier, operands)]
    try:
        # Even without rows, a branch may give zeros of a table's shape.
        if (
            name in _CONTROL_FLOW
            and (has_rows or name == "cond")
            and not eqn.params.get("branches_platforms")
        ):
            return _CONTROL_FLOW[name](eqn, operands)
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
    """Stochastic rounding needs its barrier, or XLA would skip a rounding that is widened again."""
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
    """What branches, and the rounds of a loop, must agree on about a value that they pass on."""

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
        assert not isinstance(value, Mixed)
        if self.axis:
            return value.take(self.axis)
        assert isinstance(value, Whole)
        return value.array

    def unpack(self, array: Array) -> Known:
        if self.axis:
            return Rows(array, self.axis, self.zero)
        return Whole.of(array) if self.zero is None else Whole(array, self.zero)


def _kinds_of(compute: Callable[[], Values]) -> list[_Kind]:
    kinds: list[_Kind] = []
    jax.eval_shape(lambda: kinds.extend(map(_Kind.of, compute())))
    return kinds


def _pack(kinds: Sequence[_Kind], values: Values) -> Arrays:
    return [kind.pack(value) for kind, value in zip(kinds, values, strict=True)]


def _unpack(kinds: Sequence[_Kind], arrays: Arrays) -> Values:
    return [kind.unpack(array) for kind, array in zip(kinds, arrays, strict=True)]


def _whole(value: Value) -> Array:
    if _Kind.of(value).axis:
        raise MixesRows
    return _Kind(None).pack(value)


def _cond(eqn: JaxprEqn, operands: Values) -> Values:
    branches = [functools.partial(_run, x, operands[1:]) for x in eqn.params["branches"]]
    columns = zip(*map(_kinds_of, branches), strict=True)
    kinds = [functools.reduce(_Kind.join, column) for column in columns]
    packed = [lambda run=run: _pack(kinds, run()) for run in branches]
    return _unpack(kinds, jax.lax.switch(_whole(operands[0]), packed))


def _carried_kinds(body: Callable[[Values], Values], first: Values) -> list[_Kind]:
    """Kinds that fit the first carry and every later one."""
    kinds = [_Kind(_Kind.of(x).axis) for x in first]

    def one_round() -> Values:
        return body(_unpack(kinds, _pack(kinds, first)))

    while (joined := [*map(_Kind.join, kinds, _kinds_of(one_round))]) != kinds:
        kinds = joined
    return kinds


def _while(eqn: JaxprEqn, operands: Values) -> Values:
    split = eqn.params["cond_nconsts"]
    end = split + eqn.params["body_nconsts"]

    def body(carry: Values) -> Values:
        return _run(eqn.params["body_jaxpr"], [*operands[split:end], *carry])

    def goes_on(arrays: Arrays) -> Array:
        return _whole(*_run(eqn.params["cond_jaxpr"], [*operands[:split], *_unpack(kinds, arrays)]))

    kinds = _carried_kinds(body, operands[end:])
    first = _pack(kinds, operands[end:])
    last = jax.lax.while_loop(goes_on, lambda x: _pack(kinds, body(_unpack(kinds, x))), first)
    return _unpack(kinds, last)


def _scan(eqn: JaxprEqn, operands: Values) -> Values:
    """Rows may be carried, but not scanned over or stacked."""
    start, count = compat.scan_layout(eqn)
    first, scanned = operands[start : start + count], [*map(_whole, operands[start + count :])]

    def body(carry: Values, slices: Arrays) -> Values:
        return _run(eqn.params["jaxpr"], [*operands[:start], *carry, *map(Whole.of, slices)])

    def packed(carry: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
        results = body(_unpack(kinds, carry), slices)
        return _pack(kinds, results[:count]), [*map(_whole, results[count:])]

    kinds = _carried_kinds(lambda x: body(x, [y[0] for y in scanned])[:count], first)
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = jax.lax.scan(packed, _pack(kinds, first), scanned, **options)
    return [*_unpack(kinds, last), *map(Whole.of, stacked)]


_CONTROL_FLOW = {"cond": _cond, "scan": _scan, "while": _while}
