"""`vmap` for every kernel: the batch becomes more bags, so a shared table is never copied."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag import _mesh
from jax_embag._backends.matrix import NO_ROW, BagMatrix
from jax_embag._limits import check_limits, fits_int32
from jax_embag._primitives.roles import Role
from jax_embag._primitives.rules import batch_size, to_front
from jax_embag._promotion import canonical

_BAD = -2


def merge(x: jax.Array) -> jax.Array:
    """Merges the two leading axes."""
    return jax.lax.collapse(x, 0, 2)


def batch(
    kernel: Any, leaves: Sequence[Any], axes: Sequence[Any], *, tree: Any, **params: Any
) -> Any:
    """The batching rule of a `Kernel`."""
    size = batch_size(leaves, axes)
    matrix, *operands = tree.unflatten(leaves)
    matrix_axes, *operand_axes = tree.unflatten(axes)
    batched = jax.tree.map(functools.partial(to_front, size=size), matrix, matrix_axes)

    stack_tables = kernel.needs_all_bags
    _refuse_stacks_of_split_rows(kernel, matrix, operands, operand_axes)
    outer: _mesh.Axes = ()
    if batched.offsets is not None:  # Ragged bags are gathered, and their results split again.
        outer = max(_mesh.spec_of(x)[0] for x in jax.tree.leaves(batched))
        batched = _mesh.whole(batched)
    folded = []
    for role, x, axis in zip(kernel.operands, operands, operand_axes, strict=True):
        if x is None or (role is Role.TABLE and axis is None):
            folded.append(x)
        else:
            folded.append(merge(to_front(x, axis, size)))
            stack_tables |= role is Role.TABLE
    outputs = kernel.bind(_fold(batched, stack_tables=stack_tables), folded, params)

    element = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batched)
    lengths = {Role.TABLE: element.num_rows, Role.PER_ID: element.ids.shape[0]}
    results = []
    for role, output in zip(kernel.results, outputs, strict=True):
        result = output.reshape(size, lengths.get(role, element.num_bags), *output.shape[1:])
        if role is Role.POOLED and batched.offsets is not None:
            valid = jax.vmap(BagMatrix.offsets_are_valid)(batched)
            result = jnp.where(valid[:, None, None], result, jnp.nan)
        if outer:
            spec = (outer, *_mesh.spec_of(result)[1:])
            result = _mesh.placed(result, _mesh.explicit_mesh([result]), spec)
        results.append(result)
    return results, [0] * len(results)


def _refuse_stacks_of_split_rows(
    kernel: Any, matrix: BagMatrix, operands: Sequence[Any], axes: Sequence[Any]
) -> None:
    """`vmap` lays tables end to end, which would move every shard."""
    rows = matrix.table_spec[0] if Role.TABLE in kernel.results else ()
    for role, x, axis in zip(kernel.operands, operands, axes, strict=True):
        if role is Role.TABLE and axis is not None:
            rows = _mesh.spec_of(x)[axis == 0]
    if rows:
        raise ValueError(
            "vmap asks for a table, or a dense gradient, for each of its elements, but their "
            f"rows are split over {rows}. Split the table by columns, with P(None, axis), or "
            "split a stack of tables along the mapped axis."
        )


def _fold(batched: BagMatrix, *, stack_tables: bool) -> BagMatrix:
    """Joins matrices, whose arrays all have a leading batch axis, into one.

    With `stack_tables` the ids are moved to name rows of the elements' tables laid end to end.
    An element with bad offsets gets bags in which no id counts.
    """
    size, per_element = batched.ids.shape[:2]
    num_rows = batched.num_rows * size if stack_tables else batched.num_rows
    num_bags = size * (per_element if batched.offsets is None else batched.offsets.shape[1] - 1)
    check_limits(
        num_rows=num_rows, num_ids=batched.ids.size, num_bags=num_bags, context=" under vmap"
    )
    if stack_tables or batched.offsets is not None:
        batched = _with_neutral_padding(batched, num_rows, stack_tables)
    folded: BagMatrix = jax.tree.map(merge, batched.replace(offsets=None))
    if batched.offsets is None:
        return folded
    # Each element's last bag takes in the unused ids after it, which are padding by now.
    valid = jax.vmap(BagMatrix.offsets_are_valid)(batched)
    starts = jnp.where(valid[:, None], batched.offsets[:, :-1], 0)
    starts += jnp.arange(size, dtype=np.int32)[:, None] * per_element
    closing = jnp.full(1, folded.ids.size, np.int32)
    return folded.replace(offsets=jnp.concatenate([merge(starts), closing]))


def _with_neutral_padding(batched: BagMatrix, num_rows: int, stack_tables: bool) -> BagMatrix:
    """Renames the ids that do not count, so that none can be taken for another element's row."""
    ids = batched.ids
    if stack_tables:
        if not fits_int32(num_rows):
            ids = ids.astype(canonical(np.int64))
        ids += jax.lax.broadcasted_iota(ids.dtype, ids.shape, 0) * batched.num_rows
    ids = jnp.where(jax.vmap(BagMatrix.counting)(batched), ids, NO_ROW)
    ids = jnp.where(jax.vmap(BagMatrix.bad)(batched), _BAD, ids)
    return batched.replace(ids=ids, num_rows=num_rows, padding=NO_ROW)
