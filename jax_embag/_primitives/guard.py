"""Marks a lookup's ids in the program, for `checkify` and `sparse_grad` to check.

Without those two, the mark costs nothing.
"""

import functools

import jax
from jax.experimental import checkify

from jax_embag._base import compat
from jax_embag._base.types import Array, PyTree
from jax_embag._formats.id_check import IdCheck
from jax_embag._primitives.kernel import Kernel, Operands, Result, batch_to_front
from jax_embag._sharding import mesh as meshes
from jax_embag._validation.known_values import id_out_of_range


class _Guard(Kernel[Array]):
    """Returns the ids to the lookup, so dead-code elimination keeps it as long as the lookup."""

    has_native = False

    def result_types(self, check: IdCheck) -> list[Result]:
        return [Result.like(check.ids)]

    def reference(self, check: IdCheck) -> Array:
        return check.ids

    def batch(self, operands: Operands, axes: Operands) -> PyTree:
        return self(*batch_to_front(operands, axes)), 0


guard = _Guard("guard")


def guarded(ids: Array, offsets: Array | None, heights: tuple[int, ...]) -> Array:
    """Marks and returns ids that still have the user's shape. The arguments are `IdCheck`'s."""
    if offsets is None and not heights:
        return ids
    check = IdCheck(ids, offsets, heights)
    if not _checkify_runs_guards():
        _checkify(check)
    return guard(check)


def _checkify(check: IdCheck) -> None:
    faults = meshes.replicate(check).faults()
    if fault := faults.get("offsets"):
        checkify.debug_check(
            ~fault.found, "offsets must start at 0, never decrease, and not pass the number of ids."
        )
    if fault := faults.get("indices"):
        checkify.debug_check(
            ~fault.found,
            id_out_of_range("indices{position}", "{value}", "{num_rows}"),
            position=fault.position,
            value=fault.value,
            num_rows=fault.high + 1,
        )


@functools.cache
def _checkify_runs_guards() -> bool:
    """Installs the private `checkify` rule and tries it. If it fails, dispatch is only slower."""

    def rule(*leaves: Array, tree: compat.TreeDef) -> None:
        _checkify(*tree.unflatten(leaves))

    probe = checkify.checkify(lambda ids: guard(IdCheck(ids, None, (1,))))
    try:
        compat.define_checkify_rule(guard.primitive, rule)
        error, _ = jax.eval_shape(probe, jax.ShapeDtypeStruct((1,), "int32"))
    except Exception:
        return False
    return bool(jax.tree.leaves(error))
