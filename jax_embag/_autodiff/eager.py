"""Runs a pass outside `jit`, where a loss may branch on values and so cannot become one jaxpr.

A JAX trace sees each operation, and intercepts two kinds. Lookups are checked for bad input. Loops
and branches are cached by their structure. JAX's cache goes by identity, and differentiation makes
new programs each time, so they would otherwise be compiled again at every call.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    set_current_trace,
    take_current_trace,
)

from jax_embag._autodiff.bad_input import Findings
from jax_embag._base import compat, jaxprs, traversal
from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, Arrays, PyTree
from jax_embag._primitives.guard import guard
from jax_embag._validation.arrays import is_traced

_WATCHED = ("cond", "scan", guard.primitive.name)


def run(function: Callable[[], PyTree]) -> tuple[PyTree, Array | None]:
    """Returns the function's result and its bad-input flag, as `bad_input.run_traced` does."""
    with take_current_trace() as parent, set_current_trace(watcher := _Watcher(parent)):
        result = function()
    return result, watcher.findings.flag()


class _Watcher(jax.core.Trace):
    """A trace without tracers. It passes each operation on to the trace that was current before."""

    def __init__(self, parent: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parent_trace, self.requires_low = parent, parent.requires_low
        self.findings = Findings()

    def stage_value(self, value: object) -> PyTree:
        return self.parent_trace.stage_value(value)

    def process_primitive(self, primitive: Primitive, args: Arrays, params: PyTree, /) -> PyTree:
        if traversal.contains(primitive, params, _WATCHED):
            return self._traced(lambda: primitive.bind(*args, **params))
        return self.parent_trace.process_primitive(primitive, args, params)

    def _traced(self, operation: Callable[[], PyTree]) -> PyTree:
        def step(eqn: JaxprEqn, operands: Arrays) -> Arrays:
            if not traversal.contains(eqn.primitive, eqn.params, _WATCHED):
                return jaxprs.rebind(eqn, operands)
            results, flag = _compiled(_Equation(_operation(eqn), eqn), operands)
            self.findings.flags += [] if flag is None else [flag]
            return results

        with set_current_trace(self.parent_trace):
            return jaxprs.traced(operation, lambda program: traversal.interpret(program, [], step))

    def _process_function(self, method: str, /, *args: PyTree, **params: object) -> PyTree:
        """Handles an operation that JAX hands over as a Python function, not yet traced."""
        returned = []

        def operation() -> Arrays:
            with take_current_trace() as tracing:
                returned.append(getattr(tracing, method)(*args, **params))
            return list(returned[0])

        results = self._traced(operation)
        return returned[0].update(results) if hasattr(returned[0], "update") else results

    def _process_custom_derivative(self, method: str, /, *args: PyTree, **params: object) -> PyTree:
        """Calls the function directly on concrete operands, since it may branch on their values."""
        _, function, *_, operands = args
        if any(map(is_traced, operands)):
            return self._process_function(method, *args, **params)
        with set_current_trace(self):
            return function.call_wrapped(*operands)

    process_call: Any = functools.partialmethod(_process_function, "process_call")
    process_shard_map: Any = functools.partialmethod(_process_function, "process_shard_map")
    process_custom_jvp_call: Any = functools.partialmethod(
        _process_custom_derivative, "process_custom_jvp_call"
    )
    process_custom_vjp_call: Any = functools.partialmethod(
        _process_custom_derivative, "process_custom_vjp_call"
    )


@dataclasses.dataclass(frozen=True)
class _Equation:
    operation: Hashable
    # Holding the equation keeps its constants alive, so that no other object reuses their `id`.
    eqn: JaxprEqn = dataclasses.field(compare=False)


@always_jit(0)
def _compiled(equation: _Equation, operands: Arrays) -> tuple[Arrays, Array | None]:
    findings = Findings()
    return findings.step(equation.eqn, operands), findings.flag()


def _operation(eqn: JaxprEqn) -> Hashable:
    return eqn.primitive, eqn.ctx, _structure(tuple(eqn.params.items()))


def _structure(value: PyTree) -> Hashable:
    """A hashable form of an equation's parameter, which is equal for programs that are alike."""
    if isinstance(value, tuple):
        return type(value), *map(_structure, value)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return cast(Hashable, (type(value), value))
    (jaxpr, consts), numbers = compat.open_jaxpr(value), dict[object, int]()

    def atoms(listed: PyTree) -> Hashable:
        return tuple(
            (
                x.aval,
                np.asarray(x.val).tobytes()
                if isinstance(x, Literal)
                else numbers.setdefault(x, len(numbers)),
            )
            for x in listed
        )

    inputs = tuple(map(id, consts)), atoms([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple((_operation(x), atoms(x.invars), atoms(x.outvars)) for x in jaxpr.eqns)
    return inputs, equations, atoms(jaxpr.outvars)
