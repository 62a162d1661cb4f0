"""The parts of JAX that are private or that change between its releases."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify
from jax.extend.core import Primitive

try:
    from jax._src.checkify import error_checks as _checkify_rules
except ImportError:
    _checkify_rules = None  # type: ignore[assignment]


def define_checkify_rule(primitive: Primitive, function: Callable[..., Any]) -> bool:
    """Makes `checkify` run `function`, which holds checks, in place of `primitive`.

    The public way, `checkify.debug_check`, leaves an effect in the program, and `jit` dispatches a
    program with effects from Python: 50 to 70 microseconds a call instead of 4, on jax 0.10.2 and
    0.12.1. Returns False if this JAX keeps its rules elsewhere.
    """
    if _checkify_rules is None:
        return False

    def rule(error: checkify.Error, enabled: Any, *args: Any, **params: Any) -> Any:
        def after_earlier_errors() -> Any:
            checkify.check_error(error)
            return function(*args, **params)

        return checkify.checkify(after_earlier_errors, enabled)()

    _checkify_rules[primitive] = rule
    return True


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
