"""The parts of JAX that are private or that change between its releases."""

import functools
from collections.abc import Callable, Set
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive


def define_checkify_rule(primitive: Primitive, checks: Callable[..., None]) -> None:
    """Makes `checkify` run `checks` on the operands of a primitive that returns the first of them.

    The public way, `checkify.debug_check`, leaves an effect in the program, and `jit` dispatches a
    program with effects from Python: 50 to 70 microseconds a call instead of 4, on jax 0.10.2 and
    0.12.1. This way is private and may stop working, so the caller must try it first.
    """
    from jax._src.checkify import error_checks

    def rule(*args: Any, **params: Any) -> Any:
        # What comes before the operands differs between releases, and ends with the set of enabled
        # errors. The rule for `jit` is handed all of it unread.
        start = 1 + next(i for i, x in enumerate(args) if isinstance(x, Set))
        jitted = jax.jit(functools.partial(checks, **params))
        (call,) = jax.make_jaxpr(jitted)(*args[start:]).eqns
        error, _ = error_checks[call.primitive](*args, **call.params)
        return error, args[start]

    error_checks[primitive] = rule


def vary_together(arrays: list[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, casts the arrays to vary over the same mesh axes.

    The cast's transpose sums over devices, which a replicated table's gradient needs.
    """
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    joint = frozenset().union(*axes)
    return [
        x if own == joint else jax.lax.pcast(x, tuple(sorted(joint - own)), to="varying")
        for x, own in zip(arrays, axes, strict=True)
    ]


def result_aval(operand: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """The type of a result that lives on `operand`'s mesh and varies over the same axes."""
    whole = operand.sharding.update(spec=jax.sharding.PartitionSpec())
    return operand.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)
