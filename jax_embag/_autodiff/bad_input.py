"""Runs a forward pass, and finds out whether any of its lookups got a bad id or bad offsets.

Each lookup leaves a `guard` in the program. The guards of one body are checked by one kernel, and
its answer, a *flag*, is passed out of the loops, branches and `shard_map`s around that body. A flag
is an int32 scalar that is above 0 for bad input.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.sharding import NamedSharding

from jax_embag._base import compat, jaxprs
from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._formats.id_check import IdCheck
from jax_embag._primitives.check_ids import check_ids
from jax_embag._primitives.guard import guard

Outcome = tuple[Arrays, Array]


def has_guard(eqn: JaxprEqn) -> bool:
    return jaxprs.contains(eqn, [guard.primitive.name])


def run_traced(function: Callable[[], PyTree]) -> tuple[PyTree, Array | None]:
    """The function's result, and its flag, which is None if nothing is looked up."""
    findings = Findings()
    result = jaxprs.traced(function, lambda program: jaxprs.interpret(program, [], findings.step))
    return result, findings.flag()


def on_all_devices(flag: Array, axes: Sequence[str]) -> Array:
    """Inside `shard_map`: a flag that is set on every device along these axes if it is on one."""
    total: Array = jax.lax.psum(_varying(flag), tuple(axes))
    return total


class Findings:
    """Runs the equations of one body, and collects the guards and the flags of inner bodies."""

    def __init__(self) -> None:
        self.checks: list[IdCheck] = []
        self.flags: list[Array] = []

    def flag(self) -> Array | None:
        own = [check_ids(*self.checks, for_gradient=True)] if self.checks else []
        return functools.reduce(jnp.bitwise_or, flags) if (flags := own + self.flags) else None

    def step(self, eqn: JaxprEqn, operands: Arrays) -> Arrays:
        if eqn.primitive is guard.primitive:
            self.checks += eqn.params["tree"].unflatten(operands)
        elif has_guard(eqn) and eqn.primitive.name in compat.CALLS:
            inputs = _placed(operands, eqn.params.get("in_shardings"))
            outputs = jaxprs.interpret(compat.inner_jaxprs(eqn)[0], inputs, self.step)
            return _placed(outputs, eqn.params.get("out_shardings"))
        elif has_guard(eqn):
            results, flag = _RULES.get(eqn.primitive.name, _opaque_call)(eqn, operands)
            self.flags.append(flag)
            return results
        return jaxprs.rebind(eqn, operands)


def _run(program: Jaxpr | ClosedJaxpr, inputs: Arrays) -> Outcome:
    """An inner body's flag always has the same type, so that branches and loops can pass it on."""
    findings = Findings()
    results, flag = jaxprs.interpret(program, inputs, findings.step), findings.flag()
    return results, _varying(jnp.zeros((), np.int32) if flag is None else flag)


def _varying(flag: Array) -> Array:
    same = jax.typeof(flag).manual_axis_type.varying
    axes = tuple(x for x in jax.sharding.get_abstract_mesh().manual_axes if x not in same)
    varying: Array = jax.lax.pcast(flag, axes, to="varying") if axes else flag
    return varying


def _placed(arrays: Arrays, shardings: Sequence[object] | None) -> Arrays:
    """Keeps what an inlined `jit` told XLA about automatic axes. Explicit ones are in the types."""
    return [
        jax.lax.with_sharding_constraint(x, sharding)
        if isinstance(sharding, NamedSharding) and sharding.mesh.are_all_axes_auto
        else x
        for x, sharding in zip(arrays, shardings or [None] * len(arrays), strict=True)
    ]


def _scan(eqn: JaxprEqn, operands: Arrays) -> Outcome:
    results, flags = jaxprs.scan_like(eqn, functools.partial(_run, eqn.params["jaxpr"]), operands)
    return results, flags.max(initial=0)


def _cond(eqn: JaxprEqn, operands: Arrays) -> Outcome:
    branches = tuple(
        jax.make_jaxpr(functools.partial(_run, x))(operands[1:]) for x in eqn.params["branches"]
    )
    *results, flag = jaxprs.rebind(eqn, operands, branches=branches)
    return results, flag


def _while(eqn: JaxprEqn, operands: Arrays) -> Outcome:
    """The flag is carried. The body gets the predicate's constants too, to check its lookups."""
    predicate, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    first, second = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    consts, carry = operands[: first + second], operands[first + second :]

    def decide(consts: Arrays, carry: Arrays, _: Array) -> Arrays:
        return jaxprs.interpret(predicate, [*consts, *carry], jaxprs.rebind)

    def advance(consts: Arrays, carry: Arrays, flag: Array) -> Outcome:
        carry, own = _run(body, [*consts[first:], *carry])
        return carry, flag | own | _flag_alone(predicate, [*consts[:first], *carry])

    # Under `vmap` the predicate has axes, with which all that is carried must start.
    shape = compat.type_of_atom(compat.open_jaxpr(predicate)[0].outvars[0]).shape
    flag = jnp.broadcast_to(_flag_alone(predicate, [*consts[:first], *carry]), shape)
    *results, flag = jaxprs.rebind(
        eqn,
        [*consts[:first], *consts, *carry, flag],
        cond_jaxpr=jax.make_jaxpr(decide)(consts[:first], carry, flag),
        body_jaxpr=jax.make_jaxpr(advance)(consts, carry, flag),
        body_nconsts=len(consts),
    )
    return results, flag.max(initial=0)


def _shard_map(eqn: JaxprEqn, operands: Arrays) -> Outcome:
    outer = jax.sharding.get_abstract_mesh().manual_axes

    def body(*shards: Array) -> Outcome:
        results, flag = _run(eqn.params["jaxpr"], shards)
        axes = [x for x in jax.sharding.get_abstract_mesh().manual_axes if x not in outer]
        return tuple(results), on_all_devices(flag, axes)

    specs = tuple(eqn.params["out_specs"]), jax.P()
    outcome: Outcome = compat.shard_map_like(eqn, body, specs)(*operands)
    return outcome


def _opaque_call(eqn: JaxprEqn, operands: Arrays) -> Outcome:
    """A call that must stay as it is, such as one with a custom derivative."""
    for program in compat.inner_jaxprs(eqn):
        if len(compat.open_jaxpr(program)[0].invars) == len(operands):
            return jaxprs.rebind(eqn, operands), _flag_alone(program, operands)
    return jaxprs.rebind(eqn, operands), jnp.zeros((), np.int32)


def _flag_alone(program: Jaxpr | ClosedJaxpr, inputs: Arrays) -> Array:
    """Runs a second copy of a program, of which XLA keeps only what computes the ids.

    Equations without results, such as prints, are left out so that they happen once.
    """
    jaxpr, consts = compat.open_jaxpr(program)
    silent = jaxpr.replace(eqns=[eqn for eqn in jaxpr.eqns if eqn.outvars])
    return _run(ClosedJaxpr(silent, consts), inputs)[1]


_RULES = {"scan": _scan, "cond": _cond, "while": _while, "shard_map": _shard_map}
