"""Reports bad ids and offsets under `checkify`, and costs nothing without it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_embag import _compat, _messages
from jax_embag._backends.matrix import BagMatrix


def guarded(matrix: BagMatrix, name: str = "indices") -> BagMatrix:
    """The same matrix, whose ids may still have the caller's shape. `name` is their argument."""
    if not _HAS_CHECKIFY_RULE:
        _check(matrix, name)
        return matrix
    leaves, tree = jax.tree.flatten(matrix)
    leaves = _compat.vary_together(leaves)
    return matrix.replace(ids=_guard_p.bind(*leaves, tree=tree, name=name, batch_axes=0))


def _check(matrix: BagMatrix, name: str) -> None:
    if matrix.offsets is not None:
        checkify.debug_check(
            matrix.offsets_are_valid(),
            "offsets must start at 0, never decrease, and not pass the number of ids.",
        )
    if matrix.poison and matrix.ids.size != 0:
        bad = matrix.bad().ravel()
        first = jnp.argmax(bad)
        checkify.debug_check(
            ~bad.any(),
            _messages.id_out_of_range(name + "{position}", "{value}", "{num_rows}"),
            position=jnp.array(jnp.unravel_index(first, matrix.ids.shape), first.dtype),
            value=matrix.ids.ravel()[first],
            num_rows=jnp.asarray(matrix.num_rows),
        )


def _check_batch(*leaves: jax.Array, tree: Any, name: str, batch_axes: int) -> jax.Array:
    check = functools.partial(_check, name=name)
    for _ in range(batch_axes):
        check = jax.vmap(check)
    check(tree.unflatten(leaves))
    return leaves[0]


def _batch(leaves: Any, axes: Any, *, batch_axes: int, **params: Any) -> tuple[jax.Array, int]:
    pairs = list(zip(leaves, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    leaves = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    return _guard_p.bind(*leaves, batch_axes=batch_axes + 1, **params), 0


# It returns the ids, its first operand, so that it lives for as long as the lookup does.
_guard_p = Primitive("jax_embag_guard")
_guard_p.def_impl(lambda ids, *_, **__: ids)
_guard_p.def_abstract_eval(lambda ids, *_, **__: ids)
mlir.register_lowering(_guard_p, lambda _, ids, *__, **___: [ids])
batching.primitive_batchers[_guard_p] = _batch
_HAS_CHECKIFY_RULE = _compat.define_checkify_rule(_guard_p, _check_batch)
