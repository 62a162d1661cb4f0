"""The buffer in which `multi_steps` accumulates sparse gradients over its micro-batches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_embag._base.limits import check_limits
from jax_embag._base.types import Array
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import NO_ROW, kernel_ids
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import Role, TableSharding
from jax_embag._sparse.sparse_rows import SparseRows, presorted, rows_of
from jax_embag.optim import _leaves


class HeldRows(NamedTuple):
    """The gradient rows that `multi_steps` holds for one parameter. An unused slot has the id -1.

    A parameter with more than `every_k * max_ids` rows gets `max_ids` slots for each micro-batch.
    A shorter one gets a slot for each of its rows, in which its gradients are added up.
    """

    ids: Array
    values: Array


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
    columns = TableSharding.of_columns(held.values)
    if len(held.ids) == height:
        gradient = presorted(gradient)  # so that the next two uses share one sort
        ids, _ = rows_of(gradient, columns)
        values = jnp.where(mini_step == 0, 0, held.values) + gradient
        return HeldRows(old_ids.at[ids].set(ids, mode="drop"), values)

    def written(old: Array, new: Array) -> Array:
        old = meshes.reshard_like(old, new)
        return jax.lax.dynamic_update_slice_in_dim(old, new, mini_step * max_ids, 0)

    ids, rows = rows_of(gradient, columns)
    assert len(ids) <= max_ids  # A longer update would silently overwrite earlier micro-batches.
    ids = jnp.where(ids < height, ids, NO_ROW)
    return HeldRows(written(old_ids, ids), written(held.values, rows))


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
