"""`multi_embedding`: one id for each of several tables."""

import math
from collections.abc import Mapping, Sequence

import jax

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import common_type
from jax_embag._base.types import AnyArray, Array, ArrayInput, DTypeLike
from jax_embag._formats.bag_csr import kernel_ids
from jax_embag._formats.table_input import TableInput, as_looked_up
from jax_embag._ops import bag_setup, feature_groups
from jax_embag._ops.embedding_bag import BagArrays
from jax_embag._ops.feature_groups import FeatureLookup, Source
from jax_embag._ops.feature_lookup import Place
from jax_embag._primitives.guard import guarded
from jax_embag._primitives.multi_take import multi_take, multi_take_with_vjp
from jax_embag._sharding import mesh as meshes
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_integers, as_tables, describe
from jax_embag._validation.options import Options, check_options


def multi_embedding(
    tables: Sequence[TableInput],
    indices: ArrayInput,
    *,
    out_of_range: str = "error",
    out_dtype: DTypeLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """Looks up one row in each of several tables, and returns the rows side by side.

    Args:
        tables: F tables of any heights and widths.
        indices: `[..., F]`; the last axis holds an id for each table. With one table, `[B]` means
            `[B, 1]`.
        out_of_range: as in `embedding`. Each id is checked against its own table, and affects only
            that table's columns.
        out_dtype: the result's type, by default the widest of the tables' types.
        forward_mode: makes `jax.jvp` and `jax.jacfwd` work. Reverse mode works either way.

    Returns:
        `[..., sum of the widths]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> colors, sizes = jnp.array([[1.0], [2.0]]), jnp.array([[3.0, 30.0], [4.0, 40.0]])
        >>> je.multi_embedding([colors, sizes], [[1, 0]])
        Array([[ 2.,  3., 30.]], dtype=float32)
    """
    arrays = as_tables(tables, "tables", as_looked_up)
    options = check_options(
        0, out_of_range=out_of_range, out_dtype=out_dtype, forward_mode=forward_mode
    )
    # `jit` sorts the names. The gradients of a repeated table are added up in that order.
    params = {f"{field:010}": table for field, table in enumerate(arrays)}
    places = [Place(name, 0, table.shape[0]) for name, table in params.items()]
    return look_up_fields(params, places, indices, options)


def look_up_fields(
    params: Mapping[str, AnyArray], places: Sequence[Place], indices: ArrayInput, options: Options
) -> Array:
    """`multi_embedding`, for tables that lie at these places in the parameters."""
    check_limits(width=sum(params[place.parameter].shape[1] for place in places))
    ids = _check_ids(indices, [place.height for place in places], options)
    return _look_up(params, ids, tuple(places), options)


def _check_ids(indices: ArrayInput, heights: Sequence[int], options: Options) -> AnyArray:
    ids = as_integers(indices, "indices")
    if ids.shape[-1:] != (len(heights),) and not (len(heights) == ids.ndim == 1):
        raise ValueError(
            f"indices is {describe(ids)}, but its last axis must hold an id for each of the "
            f"{len(heights)} tables. Stack the fields' ids with axis=-1."
        )
    check_limits(num_ids=ids.size)
    if (values := known_values.on_host(ids)) is not None:
        if options.nan_on_bad_id:
            known_values.check_in_tables(values, heights)
        known_values.check_fits(values, "indices")
    return ids


@always_jit(2, 3)
def _look_up(
    params: Mapping[str, Array], ids: Array, places: Sequence[Place], options: Options
) -> Array:
    stacks, heights = [params[x.parameter] for x in places], tuple(x.height for x in places)
    is_one_sample = ids.ndim == 1 and len(places) > 1
    ids = meshes.replicate(ids) if is_one_sample else bag_setup.shard_by_first_axis(ids)
    for height in heights:
        ids = kernel_ids(ids, height)
    ids = guarded(ids, None, heights if options.nan_on_bad_id else ())
    samples = ids.shape if len(places) == ids.ndim == 1 else ids.shape[:-1]
    ids = meshes.reshape_leading(ids, (math.prod(samples), len(places)))
    dtype = common_type(x.dtype for x in stacks) if options.out_dtype is None else options.out_dtype

    if heights == tuple(stack.shape[0] for stack in stacks):
        # One kernel reads all the separate tables. Pooling each table as a group by itself took
        # 1.8 to 3.5 times as long, on two Zen 3 cores.
        take = multi_take if options.forward_mode else multi_take_with_vjp
        rows = take(ids, *stacks, dtype=dtype, nan_on_bad_id=options.nan_on_bad_id)
    else:
        lookups = [FeatureLookup(x.first_row, x.height, options, dtype) for x in places]
        columns = [BagArrays(x, None, None) for x in jax.lax.split(ids, [1] * len(places), axis=1)]
        sources = [Source(*x, ids.shape[:1]) for x in zip(stacks, columns, strict=True)]
        groups = feature_groups.pool_groups(lookups, sources, True)
        rows = feature_groups.concatenate(groups, [stacks[x.members[0]] for x in groups])
    return meshes.reshape_leading(rows, samples, 1)
