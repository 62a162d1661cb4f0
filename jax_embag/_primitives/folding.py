"""`vmap` for every kernel: the batch becomes more bags, so a shared table is never copied."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._backends.matrix import BagMatrix
from jax_embag._limits import check_limits
from jax_embag._promotion import canonical

_PADDING = -1
_BAD = -2


def merge(x: jax.Array) -> jax.Array:
    """Merges the two leading axes."""
    return jax.lax.collapse(x, 0, 2)


def fold(batched: BagMatrix, *, stack_tables: bool) -> BagMatrix:
    """Joins matrices, whose arrays all have a leading batch axis, into one.

    With `stack_tables` the ids are moved to name rows of the elements' tables laid end to end.
    An element with bad offsets gets bags in which no id counts.
    """
    size, per_element = batched.ids.shape[:2]
    num_rows = batched.num_rows * size if stack_tables else batched.num_rows
    check_limits(num_rows=num_rows, num_ids=batched.ids.size, context=" under vmap")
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
        if not isinstance(num_rows, int) or num_rows > np.iinfo(np.int32).max:
            ids = ids.astype(canonical(np.int64))
        ids += jax.lax.broadcasted_iota(ids.dtype, ids.shape, 0) * batched.num_rows
    ids = jnp.where(jax.vmap(BagMatrix.counting)(batched), ids, _PADDING)
    ids = jnp.where(jax.vmap(BagMatrix.bad)(batched), _BAD, ids)
    return batched.replace(ids=ids, num_rows=num_rows, padding=_PADDING)
