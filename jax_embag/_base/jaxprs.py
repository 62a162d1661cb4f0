"""Traces a function to a jaxpr, prunes that, and runs it or one of its equations."""

import contextlib
from collections.abc import Callable, Iterator
from typing import cast

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import partial_eval

from jax_embag._base.compat import flatten, open_jaxpr
from jax_embag._base.types import Arrays, PyTree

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


def evaluate(program: ClosedJaxpr) -> Arrays:
    """Runs a program that has no inputs."""
    return cast(Arrays, jax.core.eval_jaxpr(*open_jaxpr(program)))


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


def without_dead_code(
    function: Callable[[], PyTree], run: Callable[[ClosedJaxpr], Arrays] = evaluate
) -> PyTree:
    """Calls the function, but computes only what its results and effects need, even eagerly."""

    def run_pruned(program: ClosedJaxpr) -> Arrays:
        jaxpr, consts = open_jaxpr(program)
        pruned, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        return run(ClosedJaxpr(pruned, consts))

    return traced(function, run_pruned)
