"""The rows of gradients that `multi_steps` holds between steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_embag._base.limits import check_limits
from jax_embag._base.types import Array, Shape
from jax_embag._formats import segments
from jax_embag._formats.bag_csr import NO_ROW, kernel_ids
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import Role, TableSharding
from jax_embag._sparse.sparse_rows import SparseRows, of_rows, presorted, rows_of
from jax_embag.optim import _leaves


class HeldRows(NamedTuple):
    """The gradients that `multi_steps` holds for one leaf. An unused place has the id -1.

    A tall leaf has `max_ids` places for each micro-batch. Any other has one for each of its rows.
    """

    ids: Array
    values: Array


def empty(param: Array, places: int) -> HeldRows:
    (height, *rest), dtype = jnp.shape(param), _leaves.wide_type(param)
    size = min(height, places)
    check_limits(num_ids=size, context=" in multi_steps")
    values = jnp.zeros((size, *rest), dtype) if size < height else jnp.zeros_like(param, dtype)
    if size < height and (sharding := TableSharding.of_columns(param)):
        values = meshes.reshard(values, sharding.mesh, sharding.spec(Role.TABLE))
    return HeldRows(kernel_ids(jnp.full(size, NO_ROW, "int32"), height), values)


def added(held: HeldRows, gradient: SparseRows, mini_step: Array, max_ids: int) -> HeldRows:
    """The first micro-batch of a step drops what is held, so a NaN lasts for one step only."""
    height, columns = gradient.shape[0], TableSharding.of_columns(held.values)
    old_ids = jnp.where(mini_step == 0, NO_ROW, held.ids)
    if len(held.ids) == height:
        gradient = presorted(gradient)
        ids, _ = rows_of(gradient, columns)
        values = jnp.where(mini_step == 0, 0, held.values) + gradient
        return HeldRows(old_ids.at[ids].set(ids, mode="drop"), values)
    ids, rows = rows_of(gradient, columns)
    assert len(ids) <= max_ids  # A longer update would silently overwrite earlier micro-batches.
    new = zip((old_ids, held.values), (jnp.where(ids < height, ids, NO_ROW), rows), strict=True)
    return HeldRows(
        *(
            jax.lax.dynamic_update_slice_in_dim(
                meshes.reshard_like(x, y), y, mini_step * max_ids, 0
            )
            for x, y in new
        )
    )


def total(held: HeldRows, shape: Shape) -> SparseRows:
    return of_rows(held.ids, held.values, shape)


def without(held: HeldRows, rows: Array, height: int) -> HeldRows:
    """Forgets the gradients of these rows."""
    if rows.size == 0:
        return held
    ordered, ids = jnp.sort(rows), meshes.replicate(held.ids)
    dropped = segments.take(ordered, jnp.searchsorted(ordered, ids)) == ids
    values = held.values
    if len(ids) == height:  # The next gradient is added to these values.
        values = jnp.where(jnp.expand_dims(dropped, range(1, values.ndim)), 0, values)
    return HeldRows(meshes.reshard_like(jnp.where(dropped, NO_ROW, ids), held.ids), values)


def before_growth(held: HeldRows, *, is_tall: bool) -> HeldRows:
    """A leaf that has become tall needs its rows at the front, clear of the next micro-batch's."""
    if not is_tall:
        return held
    whole = meshes.replicate(held)
    order = jnp.argsort(whole.ids < 0, stable=True)
    return HeldRows(*(meshes.reshard_like(x[order], y) for x, y in zip(whole, held, strict=True)))
