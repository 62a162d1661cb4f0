"""Runs an optimizer only if a condition holds, without copying its state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import tree as sparse_tree
from jax_embag._base.promotion import is_float
from jax_embag._base.types import Array, Arrays, Function
from jax_embag._primitives.stack_tables import stack_tables
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import sparse_rows
from jax_embag._validation.arrays import is_traced
from jax_embag.optim._leaves import State, Updates, is_sparse


def update_if(
    is_due: Array, update: Function, gradients: Callable[[bool | Array], Updates], state: State
) -> tuple[Updates, State]:
    """Returns `update(gradients(True), state)` if it is due, or else zeros and the same state.

    A `SparseRows` in `gradients(False)` must touch no row. This package's optimizers cost nothing
    for such a gradient, so they always run, and `table + update` can still take their whole step
    in one kernel. Any other optimizer goes into a loop that runs once or not at all, because on a
    GPU XLA copies the state for a `cond`.
    """

    def run(old: State, touches: bool | Array = True) -> tuple[Updates, State, Arrays | None]:
        given = gradients(touches)
        steps, new = update(given, old)
        new = jax.tree.map(_of_same_type, new, old)
        return steps, new, _changed_by_row(given, steps, old, new)

    if not is_traced(is_due) and is_due:
        return run(state)[:2]
    step_types, _, by_row_types = jax.eval_shape(run, state)
    if is_traced(is_due) and by_row_types is not None:
        steps, new, by_row = run(state, is_due)
        if by_row is not None:
            kept = {*map(id, by_row)}
            new = jax.tree.map(
                lambda x, old: x if x is old or id(x) in kept else jnp.where(is_due, x, old),
                new,
                state,
            )
            return sparse_tree.map(
                lambda x: x if is_sparse(x) else jnp.where(is_due, x, 0), steps
            ), new
    skipped = jax.tree.map(_zeros, step_types), state
    if not is_traced(is_due):
        return skipped
    result: tuple[Updates, State] = jax.lax.fori_loop(
        0, is_due.astype(np.int32), lambda _, old: run(old[1])[:2], skipped
    )
    return result


def _changed_by_row(gradients: Updates, steps: Updates, old: State, new: State) -> Arrays | None:
    """Returns the new states that a kernel changed in only the rows that the gradients touch.

    It returns None if the optimizer has done anything else with a sparse gradient, or has changed
    another state that is as tall as a table.
    """
    by_row: list[Array] = []
    heights = set()
    for gradient, step in zip(*map(sparse_tree.leaves, (gradients, steps)), strict=False):
        if is_sparse(gradient) != is_sparse(step):
            return None
        if not (is_sparse(gradient) and is_sparse(step)):
            continue
        # Scaling and sorting keep a gradient's values, and nothing that adds rows to it does.
        source = sparse_rows.source_of(step)
        if source is not None and source.values is not sparse_rows.gradient_of(gradient).values:
            return None
        if recipe := sparse_rows.recipe_of(step):
            by_row += recipe.call.new_states
        if gradient.shape[0] != len(sparse_rows.gradient_of(gradient).values):
            heights.add(gradient.shape[:1])
    known = {*map(id, [*by_row, *jax.tree.leaves(old)])}
    others = [x for x in jax.tree.leaves(new) if id(x) not in known]
    return None if any(jnp.shape(x)[:1] in heights for x in others) else by_row


def _of_same_type(new: Array, old: Array) -> Array:
    dtype = jax.typeof(old).dtype
    return new if jax.typeof(new).dtype == dtype else jnp.asarray(new, dtype)


def _zeros(like: Array) -> Array:
    """`jnp.zeros_like`, except that a large matrix is cleared by a kernel, on huge pages.

    An update can have a row for each id, and XLA would clear so many rows slowly, on small pages.
    """
    is_large = like.ndim == 2 and like.size >= 2**20 and is_float(like.dtype)
    if not is_large or not jax.sharding.get_abstract_mesh().empty or meshes.explicit_mesh([like]):
        return jnp.zeros_like(like)
    return stack_tables(jnp.zeros((0, like.shape[1]), like.dtype), height=like.shape[0])
