"""`embedding`: a lookup of single rows, as bags of one id."""

import jax
import jax.numpy as jnp

from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, ArrayInput, DTypeLike
from jax_embag._formats.table_input import TableInput, as_looked_up
from jax_embag._ops import bag_setup
from jax_embag._sharding import mesh as meshes
from jax_embag._validation import bag_arguments
from jax_embag._validation.arrays import as_integers
from jax_embag._validation.options import Options, check_options


def embedding(
    table: TableInput,
    indices: ArrayInput,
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
        indices: ids of any shape.
        padding_idx: an id whose stored row is returned, but gets no gradient.
        max_norm: as in `embedding_bag`.
        norm_type: as in `embedding_bag`.
        scale_grad_by_freq: divides each row's gradient by the number of times its id occurs.
        out_of_range: with "error", an id outside the table raises if its value is known, and
            gives a row of NaN if it is traced. With "skip" it gives zeros.
        out_dtype: the result's type, by default the table's.
        forward_mode: makes `jax.jvp` and `jax.jacfwd` work. Reverse mode works either way.

    Returns:
        `[*indices.shape, D]`.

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
    ids = as_integers(indices, "indices")
    bag_arguments.check_ids(ids, table.shape[0], options)
    return _look_up(table, ids, options)


@always_jit(2)
def _look_up(table: Array, ids: Array, options: Options) -> Array:
    dtype = table.dtype if options.out_dtype is None else options.out_dtype
    kernel = bag_setup.weighted_sum(None, options)
    bags = bag_setup.single_ids(ids, table.shape[0], options)
    wide = bags.accumulation_dtype(dtype, table)
    rows = bag_setup.read_scaled(kernel, bags, table, options, dtype, wide)
    if options.padding is not None:
        # `pool` gave zeros for the padding id. Read that row separately, without a gradient.
        frozen = jax.lax.stop_gradient(table)
        alone = bags.replace(ids=jnp.full((1, 1), options.padding, bags.ids.dtype), padding=None)
        stored = bag_setup.read_scaled(kernel, alone, frozen, options, dtype, wide)
        stored = meshes.reshard(stored, meshes.explicit_mesh([rows]), ((), meshes.spec_of(rows)[1]))
        rows = jnp.where(bags.ids == options.padding, stored, rows)
    return meshes.reshape_leading(rows, ids.shape, 1)
