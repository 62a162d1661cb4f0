"""Reads and edits the program that `jit` is recording, through parts of JAX that are private.

optax returns an optimizer's new state from `update`, and changes the table later, in
`apply_updates`. One kernel can do both only if the state that was already returned comes to stand
for that kernel's result. JAX has no public way to say so. An edit changes no value beyond its
rounding, so where one cannot be made, a program is only slower.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive

from jax_embag._base.types import Array, Arrays


class Producer(NamedTuple):
    """The recorded operation that gave an array, as its result number `position`."""

    primitive: Primitive
    params: dict[str, Any]
    operands: Arrays
    position: int


def producer(x: Array) -> Producer | None:
    """Returns None unless `jit` has recorded the array as an operation's result."""
    return _producer(x) if _edits_work() else None


def redirect(old: Arrays, compute: Callable[[], Arrays]) -> Callable[[], None] | None:
    """Makes the arrays `old` stand for the results of `compute`, in all their uses.

    `compute` must take its results from one operation. Whatever has used `old` moves after that
    operation. Returns a function that undoes the edit, or None if it could not be made.
    """
    return _redirect(old, compute) if _edits_work() else None


def _producer(x: Any) -> Producer | None:
    if not isinstance(x, jax.core.Tracer) or (eqn := getattr(x, "parent", None)) is None:
        return None
    tracer: Any = x
    return Producer(eqn.primitive, eqn.params, eqn.in_tracers, eqn.outvars.index(tracer.val))


def _redirect(old: Any, compute: Callable[[], Any]) -> Callable[[], None] | None:
    if not all(map(_producer, old)):
        return None
    new, trace = compute(), old[0]._trace
    pairs = list(zip(old, new, strict=True))
    is_alike = all(x._trace is y._trace is trace and x.aval == y.aval for x, y in pairs)
    # With `auto_dce`, the list of operations holds weak references.
    if not is_alike or trace.frame.auto_dce or not _move_uses_last(old, new[0].parent, trace.frame):
        return None
    before = [(x, x.val, x.parent) for x in old]
    for x, y in pairs:
        x.val, x.parent = y.val, y.parent

    def undo() -> None:
        for x, val, parent in before:
            x.val, x.parent = val, parent

    return undo


def _move_uses_last(arrays: Any, earlier: Any, frame: Any) -> bool:
    """Moves all that depends on the arrays to the program's end, unless `earlier` is among that."""
    eqns, ids = frame.tracing_eqns, {*map(id, arrays)}
    order = [*map(id, eqns)]  # Comparing the operations themselves would compare their arrays.
    start = min(order.index(id(x.parent)) for x in arrays)
    kept = []
    moved: dict[int, Any] = {}
    has_moved_effect = False  # Effects, such as prints, keep their order.
    for eqn in eqns[start:]:
        is_use = not ids.isdisjoint(map(id, eqn.in_tracers))
        follows = moved and any(id(x.parent) in moved for x in eqn.in_tracers)
        if is_use or follows or (has_moved_effect and eqn.effects):
            moved[id(eqn)] = eqn
            has_moved_effect |= bool(eqn.effects)
        else:
            kept.append(eqn)
    if id(earlier) in moved:
        return False
    eqns[start:] = [*kept, *moved.values()]
    return True


@functools.cache
def _edits_work() -> bool:
    """Tries an edit on this release of JAX."""

    def probe(x: Array) -> Array:
        old = jax.lax.sin(x)
        use = jax.lax.neg(old)
        _redirect([old], lambda: [jax.lax.cos(x)])
        return use

    try:
        _, new, use = jax.make_jaxpr(probe)(1.0).eqns
    except Exception:
        return False
    return new.primitive is jax.lax.cos_p and list(use.invars) == list(new.outvars)
