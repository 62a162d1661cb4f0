"""Runs JAX's traced programs, and their equations one by one."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar, cast

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.interpreters import partial_eval

from jax_embag._base.compat import Atom, flatten, inner_jaxprs, open_jaxpr, scan_layout
from jax_embag._base.types import Arrays, PyTree

Value = TypeVar("Value")
_TRACED = object()


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """Primitives bound in this context get the equation's source line, names and settings."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def rebind(eqn: JaxprEqn, operands: Arrays, **changes: object) -> Arrays:
    """Runs an equation on other operands, and with some of its parameters changed."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]


def interpret(
    program: Jaxpr | ClosedJaxpr,
    inputs: Sequence[Value],
    step: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    constant: Callable[[PyTree], Value] = lambda x: x,
) -> list[Value]:
    """Runs a program on values of any kind. `step` gives an equation's results."""
    jaxpr, consts = open_jaxpr(program)
    given = [*map(constant, consts), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Value]:
        return [constant(x.val) if isinstance(x, Literal) else values[x] for x in atoms]

    for eqn in jaxpr.eqns:
        with context_of(eqn):
            values.update(zip(eqn.outvars, step(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def contains(eqn: JaxprEqn, names: Collection[str]) -> bool:
    """Whether the equation, or one at any depth inside it, has a primitive of these names."""
    inner = (x for jaxpr in inner_jaxprs(eqn) for x in open_jaxpr(jaxpr)[0].eqns)
    return eqn.primitive.name in names or any(contains(x, names) for x in inner)


def scan_like(
    eqn: JaxprEqn, body: Callable[[Arrays], tuple[Arrays, PyTree]], operands: Arrays
) -> tuple[Arrays, PyTree]:
    """Runs a `scan` with a body that gives something more beside its results. That is stacked."""
    num_consts, num_carry = scan_layout(eqn)
    consts, rest = operands[:num_consts], list(operands[num_consts:])

    def step(carry: Arrays, slices: Arrays) -> PyTree:
        results, more = body([*consts, *carry, *slices])
        return results[:num_carry], (results[num_carry:], more)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, (stacked, more) = jax.lax.scan(step, rest[:num_carry], rest[num_carry:], **options)
    return [*carry, *stacked], more


def traced(function: Callable[[], PyTree], run: Callable[[ClosedJaxpr], Arrays]) -> PyTree:
    """Traces the function, and has `run` evaluate its program.

    Leaves of the result that are not traced stay as they are.
    """
    returned: list[PyTree] = []

    def traced_leaves() -> Arrays:
        leaves, tree = flatten(function())
        returned.extend(([_TRACED if isinstance(x, jax.core.Tracer) else x for x in leaves], tree))
        return [x for x in leaves if isinstance(x, jax.core.Tracer)]

    results = iter(run(jax.make_jaxpr(traced_leaves)()))
    leaves, tree = returned
    return tree.unflatten(next(results) if x is _TRACED else x for x in leaves)


def _run(program: ClosedJaxpr) -> Arrays:
    return cast(Arrays, jax.core.eval_jaxpr(*open_jaxpr(program)))


def without_dead_code(
    function: Callable[[], PyTree], run: Callable[[ClosedJaxpr], Arrays] = _run
) -> PyTree:
    """Calls the function, but computes only what its results and effects need, even eagerly."""

    def run_pruned(program: ClosedJaxpr) -> Arrays:
        jaxpr, consts = open_jaxpr(program)
        pruned, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        return run(ClosedJaxpr(pruned, consts))

    return traced(function, run_pruned)
