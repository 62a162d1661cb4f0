"""`embedding`: a lookup of single rows, as bags of one id."""

import jax
import jax.numpy as jnp

from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, ArrayInput, DType, DTypeLike
from jax_embag._formats.bag_csr import BagCSR, kernel_ids
from jax_embag._formats.bags import Bags
from jax_embag._formats.table_input import TableInput, as_looked_up
from jax_embag._ops import bag_setup
from jax_embag._ops.embedding_bag import BagArrays, as_bag_csr, check_bags, pool_by_mode
from jax_embag._sharding import mesh as meshes
from jax_embag._validation import bag_arguments
from jax_embag._validation.arrays import as_integers
from jax_embag._validation.options import Options, check_options


def embedding(
    table: TableInput,
    indices: ArrayInput | Bags,
    *,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    out_of_range: str = "error",
    out_dtype: DTypeLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """Looks up a row for each id. The gradients of repeated ids add up in at least float32.

    Args:
        table: `[V, D]`; float32, bfloat16, float16 or float64, or a `QuantizedTable`.
        indices: ids of any shape, or `Bags`. Their ids past the closing offset give zeros and touch
            no row, and their weights, if any, multiply the rows.
        padding_idx: an id whose stored row is returned, but gets no gradient.
        max_norm: as in `embedding_bag`.
        norm_type: as in `embedding_bag`.
        scale_grad_by_freq: divides each row's gradient by the number of times its id occurs.
        out_of_range: with "error", an id outside the table raises if its value is known, and
            gives a row of NaN if it is traced. With "skip" it gives zeros.
        out_dtype: the result's type, by default the table's.
        forward_mode: makes `jax.jvp` and `jax.jacfwd` work. Reverse mode works either way.

    Returns:
        `[*indices.shape, D]`, or `[N, D]` for `Bags` of N ids.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])
        >>> je.embedding(table, [2, -1], out_of_range="skip")
        Array([[ 3., 30.],
               [ 0.,  0.]], dtype=float32)
    """
    table = as_looked_up(table)
    options = check_options(
        table.shape[0],
        padding_idx=padding_idx,
        max_norm=max_norm,
        norm_type=norm_type,
        scale_grad_by_freq=scale_grad_by_freq,
        out_of_range=out_of_range,
        out_dtype=out_dtype,
        forward_mode=forward_mode,
    )
    if isinstance(indices, Bags):
        arrays, dtype = check_bags(table.shape[0], table.dtype, options, indices)
        return _look_up_bags(table, arrays, dtype, options)
    ids = as_integers(indices, "indices")
    bag_arguments.check_ids(ids, table.shape[0], options)
    return _look_up(table, ids, options)


@always_jit(2)
def _look_up(table: Array, ids: Array, options: Options) -> Array:
    dtype = table.dtype if options.out_dtype is None else options.out_dtype
    bags = bag_setup.single_ids(ids, table.shape[0], options)
    rows = pool_by_mode(bags, table, None, dtype, options)
    if options.padding is not None:
        rows = jnp.where(bags.ids == options.padding, _padding_row(table, rows, options), rows)
    return meshes.reshape_leading(rows, ids.shape, 1)


@always_jit(2, 3)
def _look_up_bags(table: Array, arrays: BagArrays, dtype: DType, options: Options) -> Array:
    """Gives each id before the closing offset a bag of its own, and each other id an empty one."""
    bags, weights = as_bag_csr(arrays, table.shape[0], options)
    assert bags.offsets is not None
    closing, are_valid = bags.offsets[..., -1:], bags.offsets_are_valid()[..., None]
    steps = jnp.expand_dims(
        jnp.arange(bags.ids.shape[-1] + 1, dtype="int32"), range(closing.ndim - 1)
    )
    bags = bags.replace(offsets=jnp.where(are_valid, jnp.minimum(steps, closing), -1))
    rows = pool_by_mode(bags, table, weights, dtype, options)
    stored = None if options.padding is None else _padding_row(table, rows, options)
    rows = meshes.reshape_leading(rows, bags.ids.shape, 1)
    if stored is None:
        return rows
    is_padding = (bags.ids == options.padding) & (steps[..., :-1] < closing) & are_valid
    stored = stored.reshape(*[1] * bags.ids.ndim, table.shape[1])
    stored = stored if weights is None else stored * weights[..., None].astype(dtype)
    return jnp.where(is_padding[..., None], stored, rows)


def _padding_row(table: Array, rows: Array, options: Options) -> Array:
    """Reads the padding id's row without a gradient, since `pool` gave zeros for it in `rows`."""
    ids = kernel_ids(jnp.array([[options.padding]]), table.shape[0])
    alone = BagCSR(ids=ids, num_rows=table.shape[0])
    stored = pool_by_mode(alone, jax.lax.stop_gradient(table), None, rows.dtype, options)
    return meshes.reshard(stored, meshes.explicit_mesh([rows]), ((), meshes.spec_of(rows)[1]))
