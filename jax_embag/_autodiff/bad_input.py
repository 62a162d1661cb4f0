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
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_embag._base import compat, jaxprs, traversal
from jax_embag._base.compat import Program
from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._formats.id_check import IdCheck
from jax_embag._primitives.check_ids import check_ids
from jax_embag._primitives.guard import guard


def run_traced(function: Callable[[], PyTree]) -> tuple[PyTree, Array | None]:
    """Returns the function's result and its flag. The flag is None if nothing is looked up."""
    findings = Findings()
    result = jaxprs.traced(function, lambda x: traversal.interpret(x, [], findings.step))
    return result, findings.flag()


def on_all_devices(flag: Array, axes: Sequence[str]) -> Array:
    """Inside `shard_map`: sets the flag on all devices along `axes` if any of them has it set."""
    total: Array = jax.lax.psum(_varying(flag), tuple(axes))
    return total


class Findings:
    """Runs the equations of one body, and collects the guards and the flags of inner bodies."""

    def __init__(self) -> None:
        self.checks: list[IdCheck] = []
        self.flags: list[Array] = []

    def flag(self) -> Array | None:
        """Combines all that was collected into one flag, or None if the body looks nothing up."""
        flags = [check_ids(*self.checks, for_gradient=True)] if self.checks else []
        flags += self.flags
        return functools.reduce(jnp.bitwise_or, flags) if flags else None

    def step(self, eqn: JaxprEqn, operands: Arrays) -> Arrays:
        if eqn.primitive is guard.primitive:
            self.checks += eqn.params["tree"].unflatten(operands)
        elif traversal.contains(eqn.primitive, eqn.params, [guard.primitive.name]):
            if nested := traversal.nested(eqn):
                return self._enter(nested, operands)
            self._check_opaque_call(eqn, operands)
        return jaxprs.rebind(eqn, operands)

    def _enter(self, nested: traversal.Nested, operands: Arrays) -> Arrays:
        def run_body(body: Program, inputs: Arrays) -> tuple[Arrays, Array | None]:
            if isinstance(nested, traversal.Call):  # It is inlined, so its guards join ours.
                return traversal.interpret(body, inputs, self.step), None
            results, flag = _run(body, inputs)
            if isinstance(nested, traversal.ShardMap):
                flag = on_all_devices(flag, nested.axes)
            return results, flag

        results, flags = nested.run(operands, run_body)
        self.flags += [flag.max(initial=0) for flag in jax.tree.leaves(flags)]
        return results

    def _check_opaque_call(self, eqn: JaxprEqn, operands: Arrays) -> None:
        """Checks the lookups in a call that has a custom derivative or `vmap` rule.

        Such a call must not be rewritten, so a copy runs beside it, of which XLA keeps only what
        computes the ids. The copy omits equations without results, so that a print happens once.
        """
        if (body := traversal.body_of_opaque_call(eqn)) is not None:
            jaxpr, consts = compat.open_jaxpr(body)
            silent = jaxpr.replace(eqns=[x for x in jaxpr.eqns if x.outvars])
            self.flags.append(_run(ClosedJaxpr(silent, consts), operands)[1])


def _run(program: Program, inputs: Arrays) -> tuple[Arrays, Array]:
    """Returns an inner body's results and flag. Flags share one type, so a loop can carry them."""
    findings = Findings()
    results, flag = traversal.interpret(program, inputs, findings.step), findings.flag()
    return results, _varying(jnp.zeros((), np.int32) if flag is None else flag)


def _varying(flag: Array) -> Array:
    """Inside `shard_map`: the flag, with a type that lets it differ between any two devices."""
    varies = jax.typeof(flag).manual_axis_type.varying
    axes = tuple(x for x in jax.sharding.get_abstract_mesh().manual_axes if x not in varies)
    varying: Array = jax.lax.pcast(flag, axes, to="varying") if axes else flag
    return varying
