"""The buffer in which `multi_steps` accumulates sparse gradients over its micro-batches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import check_limits
from jax_embag._base.types import Array, Arrays
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import NO_ROW, kernel_ids
from jax_embag._primitives.put_rows import put_rows
from jax_embag._primitives.run_kernels import step_runs
from jax_embag._primitives.step_kernel import Gives, Step
from jax_embag._primitives.step_rule import StepRule
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import Role, TableSharding
from jax_embag._sparse import touched_rows
from jax_embag._sparse.sparse_rows import SparseRows, presorted, runs_sharded_as
from jax_embag.optim import _leaves


class HeldRows(NamedTuple):
    """The gradient rows that `multi_steps` holds for one parameter. An unused slot has the id -1.

    A parameter with more than `every_k * max_ids` rows gets `max_ids` slots for each micro-batch.
    A shorter one gets a slot for each of its rows, in which its gradients are added up.
    """

    ids: Array
    values: Array


class _Hold(StepRule):
    """Writes each run's sum straight into the buffer, which is passed as the rule's state."""

    num_states = 1

    def step(self, gradient: Array, *_: object) -> tuple[Array, Arrays]:
        return gradient, [gradient]


_HOLD = _Hold("hold")


def empty(param: Array, max_slots: int) -> HeldRows:
    """A buffer with no row in it. `max_slots` is `every_k * max_ids`."""
    height, *row_shape = jnp.shape(param)
    size = min(height, max_slots)
    check_limits(num_ids=size, context=" in multi_steps")
    if size == height:
        values = jnp.zeros_like(param, _leaves.wide_type(param))
    else:
        values = jnp.zeros((size, *row_shape), _leaves.wide_type(param))
        if sharding := TableSharding.of_columns(param):
            values = meshes.reshard(values, sharding.mesh, sharding.spec(Role.TABLE))
    return HeldRows(kernel_ids(jnp.full(size, NO_ROW, "int32"), height), values)


def added(held: HeldRows, gradient: SparseRows, mini_step: Array, max_ids: int) -> HeldRows:
    """Adds a micro-batch's gradient. Micro-batch 0 first drops the rows of the last update."""
    height = gradient.shape[0]
    old_ids = jnp.where(mini_step == 0, NO_ROW, held.ids)
    if len(held.ids) == height:
        # Only the slots that are in use can be other than zero.
        stale = jnp.where(mini_step == 0, held.ids, NO_ROW)
        values = put_rows(held.values, stale[:, None], jnp.zeros(()))
        gradient = presorted(gradient)  # so that the next two uses share one sort
        ids = touched_rows.ids(runs_sharded_as(gradient, TableSharding.of_columns(values)), height)
        return HeldRows(old_ids.at[ids].set(ids, mode="drop"), values + gradient)

    runs = runs_sharded_as(gradient, TableSharding.of_columns(held.values))
    assert len(runs.rows) <= max_ids  # More would silently overwrite other micro-batches.
    first = mini_step * max_ids
    slots = first.astype(np.uint32) + jnp.arange(len(runs.rows), dtype=np.uint32)
    step = Step(states=[held.values])
    (values,) = step_runs(runs.replace(rows=slots), step, rule=_HOLD, gives=Gives(0))
    ids = touched_rows.ids(runs, height)
    ids = jnp.where(ids < height, ids, NO_ROW)
    old_ids = meshes.reshard_like(old_ids, ids)
    return HeldRows(jax.lax.dynamic_update_slice_in_dim(old_ids, ids, first, 0), values)


def without(held: HeldRows, rows: Array, height: int) -> HeldRows:
    """Forgets the gradients of these rows, which `reset_rows` is resetting."""
    if rows.size == 0:
        return held
    ordered, ids = jnp.sort(rows), meshes.replicate(held.ids)
    dropped = segments.take(ordered, jnp.searchsorted(ordered, ids)) == ids
    values = held.values
    if len(ids) == height:  # The next gradient is added to these values, so they must be cleared.
        values = jnp.where(jnp.expand_dims(dropped, range(1, values.ndim)), 0, values)
    return HeldRows(meshes.reshard_like(jnp.where(dropped, NO_ROW, ids), held.ids), values)


def compacted(held: HeldRows) -> HeldRows:
    """Moves the used slots to the front, for a parameter that grows too tall for a slot per row.

    Each later micro-batch then writes a block of slots, and must find that block unused.
    """
    replicated = meshes.replicate(held)
    order = jnp.argsort(replicated.ids < 0, stable=True)
    return HeldRows(
        meshes.reshard_like(replicated.ids[order], held.ids),
        meshes.reshard_like(replicated.values[order], held.values),
    )
