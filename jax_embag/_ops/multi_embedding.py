"""`multi_embedding`: one id for each of several tables."""

import math
from collections.abc import Iterable, Mapping, Sequence

import jax

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import common_type
from jax_embag._base.types import AnyArray, Array, ArrayInput, DType, DTypeLike, Shape
from jax_embag._formats.bag_csr import kernel_ids
from jax_embag._formats.table_input import TableInput, as_looked_up
from jax_embag._ops import bag_setup, feature_groups
from jax_embag._ops.embedding_bag import BagArrays
from jax_embag._ops.feature_groups import FeatureLookup, Place, Source
from jax_embag._primitives.guard import guarded
from jax_embag._primitives.multi_take import multi_take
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
    check_limits(width=sum(table.shape[1] for table in arrays))
    return _look_up(arrays, _check_ids(indices, [x.shape[0] for x in arrays], options), options)


def look_up_in_stacks(
    params: Mapping[str, AnyArray], places: Sequence[Place], indices: ArrayInput, options: Options
) -> Array:
    """`multi_embedding`, for tables that lie at these places."""
    check_limits(width=sum(params[place.parameter].shape[1] for place in places))
    ids = _check_ids(indices, [place.height for place in places], options)
    return _look_up_in_stacks(params, ids, tuple(places), options)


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


def _as_matrix(ids: Array, heights: tuple[int, ...], options: Options) -> tuple[Array, Shape]:
    """The ids as `[B, F]`, and the shape that B stands for."""
    one_sample = ids.ndim == 1 and len(heights) > 1
    ids = meshes.replicate(ids) if one_sample else bag_setup.shard_by_first_axis(ids)
    for height in heights:
        ids = kernel_ids(ids, height)
    if options.nan_on_bad_id:
        ids = guarded(ids, None, heights)
    samples = ids.shape if len(heights) == ids.ndim == 1 else ids.shape[:-1]
    return meshes.reshape_leading(ids, (math.prod(samples), len(heights))), samples


def _result_type(tables: Iterable[Array], options: Options) -> DType:
    return common_type(x.dtype for x in tables) if options.out_dtype is None else options.out_dtype


@always_jit(2)
def _look_up(tables: list[Array], ids: Array, options: Options) -> Array:
    ids, samples = _as_matrix(ids, tuple(table.shape[0] for table in tables), options)
    rows = multi_take(
        ids,
        *tables,
        dtype=_result_type(tables, options),
        nan_on_bad_id=options.nan_on_bad_id,
        forward_mode=options.forward_mode,
    )
    return meshes.reshape_leading(rows, samples, 1)


@always_jit(2, 3)
def _look_up_in_stacks(
    params: Mapping[str, Array], ids: Array, places: Sequence[Place], options: Options
) -> Array:
    ids, samples = _as_matrix(ids, tuple(place.height for place in places), options)
    lookups = [
        FeatureLookup(place, options, _result_type(params.values(), options)) for place in places
    ]
    columns = jax.lax.split(ids, [1] * len(places), axis=1)
    sources = [Source(BagArrays(column, None, None), ids.shape[:1]) for column in columns]
    rows = feature_groups.side_by_side(feature_groups.pool_groups(params, lookups, sources))
    return meshes.reshape_leading(rows, samples, 1)
