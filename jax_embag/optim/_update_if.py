"""Runs an optimizer only if a condition holds, without copying its state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import tree as sparse_tree
from jax_embag._base import traversal
from jax_embag._base.promotion import is_float
from jax_embag._base.types import Array, Arrays, Function
from jax_embag._primitives.stack_tables import stack_tables
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import sparse_rows
from jax_embag._validation.arrays import is_traced
from jax_embag.optim._leaves import State, Updates, is_sparse

# An optimizer with any of these costs too much to run when its result is not wanted.
_COSTLY = ("cond", "custom_linear_solve", "dot_general", "scan", "while")


def update_if(
    is_due: Array, update: Function, gradients: Callable[[bool | Array], Updates], state: State
) -> tuple[Updates, State]:
    """Returns `update(gradients(True), state)` if it is due, or else zeros and the same state.

    The optimizer goes into a loop that runs once or not at all, because on a GPU XLA copies the
    state for a `cond`. But an update that comes out of a loop has to be stored. So if the optimizer
    only hands the sparse gradients to our kernels, and is cheap and free of effects otherwise, it
    runs every time. That needs each `SparseRows` of `gradients(False)` to touch no row.
    """

    def run(old: State, touches: bool | Array = True) -> tuple[Updates, State, Arrays | None]:
        given = gradients(touches)
        steps, new = update(given, old)
        new = jax.tree.map(_of_same_type, new, old)
        return steps, new, _stepped_states(given, steps, old, new)

    if not is_traced(is_due) and is_due:
        return run(state)[:2]
    program, (step_types, _, stepped) = jax.make_jaxpr(run, return_shape=True)(state)
    is_costly = any(traversal.contains(x.primitive, x.params, _COSTLY) for x in program.eqns)
    if is_traced(is_due) and stepped is not None and not is_costly and not program.effects:
        # The states must be JAX's arrays here too, so that `_stepped_states` can tell them by `is`.
        state = jax.tree.map(jnp.asarray, state)
        steps, new, stepped = run(state, is_due)
        kept = {*map(id, stepped or ())}

        def chosen(x: Array, old: Array) -> Array:
            return x if x is old or id(x) in kept else jnp.where(is_due, x, old)

        steps = sparse_tree.map(lambda x: x if is_sparse(x) else jnp.where(is_due, x, 0), steps)
        return steps, jax.tree.map(chosen, new, state)
    skipped = jax.tree.map(_zeros, step_types), state
    if not is_traced(is_due):
        return skipped
    result: tuple[Updates, State] = jax.lax.fori_loop(
        0, is_due.astype(np.int32), lambda _, old: run(old[1])[:2], skipped
    )
    return result


def _stepped_states(gradients: Updates, steps: Updates, old: State, new: State) -> Arrays | None:
    """Returns the new states that differ from the old only in the rows that the gradients touch.

    It returns None if the optimizer has done anything else with a sparse gradient, or has changed
    another state that is as tall as a table, since choosing that state would cost the whole table.
    """
    old_ids = {*map(id, jax.tree.leaves(old))}
    stepped: list[Array] = []
    tall_shapes = set()
    for gradient, step in zip(*map(sparse_tree.leaves, (gradients, steps)), strict=False):
        if is_sparse(gradient) != is_sparse(step):
            return None
        if not (is_sparse(gradient) and is_sparse(step)):
            continue
        # Scaling and sorting keep a gradient's values, and nothing that adds rows to it does.
        values, source = sparse_rows.gradient_of(gradient).values, sparse_rows.source_of(step)
        if source is not None and source.values is not values:
            return None
        recipe = sparse_rows.recipe_of(step)
        if recipe and old_ids.issuperset(map(id, recipe.step.states)):
            stepped += recipe.call.new_states
        if gradient.shape[0] != len(values):  # A table with a value for each row is short.
            tall_shapes.add(gradient.shape[:1])
    known = old_ids | {*map(id, stepped)}
    others = (x for x in jax.tree.leaves(new) if id(x) not in known)
    return None if any(jnp.shape(x)[:1] in tall_shapes for x in others) else stepped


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
