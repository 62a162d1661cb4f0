"""Folds the elements of a `vmap`, or the parts of a batch, into one batch of bags."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import check_limits, fits_int32
from jax_embag._base.promotion import canonical
from jax_embag._base.types import Array
from jax_embag._formats.bag_csr import BAD_ID, NO_ROW, BagCSR
from jax_embag._sharding import mesh as meshes


def merge_leading(x: Array) -> Array:
    """Merges the two leading axes. If the second is sharded, it is gathered."""
    first, _, *later = meshes.spec_of(x)
    return jax.lax.collapse(meshes.reshard(x, meshes.explicit_mesh([x]), (first, (), *later)), 0, 2)


def fold_elements(batched: BagCSR, *, stack_tables: bool) -> BagCSR:
    """Joins the elements of a `BagCSR` whose arrays all have a leading batch axis.

    Elements with flat ids and offsets become the parts of one batch. With `stack_tables`, each
    element's ids are shifted to its table's rows in the concatenation of all the tables.
    """
    size = batched.ids.shape[0]
    num_rows = batched.num_rows * size if stack_tables else batched.num_rows
    if stack_tables:
        check_limits(num_rows=num_rows, context=" under vmap")
        ids = batched.ids if fits_int32(num_rows) else batched.ids.astype(canonical(np.int64))
        ids += jax.lax.broadcasted_iota(ids.dtype, ids.shape, 0) * batched.num_rows
        batched = _with_ids(batched, ids).replace(num_rows=num_rows)
    if batched.in_parts:
        folded = batched.replace(divisors=jax.tree.map(merge_leading, batched.divisors))
    else:
        folded = jax.tree.map(merge_leading, batched)
    check_limits(num_ids=folded.ids.size, num_bags=folded.num_bags, context=" under vmap")
    return folded


def fold_parts(bags: BagCSR) -> BagCSR:
    """Joins the parts into one flat batch. A part with bad offsets gets bags with no valid id."""
    assert bags.offsets is not None
    size, capacity = bags.ids.shape
    if size == 1:
        flat: BagCSR = jax.tree.map(jnp.ravel, bags)
        return flat
    # Each part's last bag absorbs the unused ids after it, which `_with_ids` turns into padding.
    starts = jnp.where(bags.offsets_are_valid()[..., None], bags.offsets[:, :-1], 0)
    starts += jnp.arange(size, dtype=np.int32)[:, None] * capacity
    offsets = jnp.append(starts, jnp.asarray(bags.ids.size, np.int32))
    folded: BagCSR = jax.tree.map(jnp.ravel, _with_ids(bags, bags.ids))
    return folded.replace(offsets=offsets, offsets_checked=True)


def _with_ids(bags: BagCSR, ids: Array) -> BagCSR:
    """Takes `ids` where the bags' ids are valid. Padding and bad ids become negative markers."""
    ids = jnp.where(bags.valid_mask(), ids, NO_ROW)
    return bags.replace(ids=jnp.where(bags.bad_mask(), BAD_ID, ids), padding=NO_ROW)
