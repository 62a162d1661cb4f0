"""`embedding`: a lookup of single rows, as bags of one id."""

import jax
import jax.numpy as jnp

from jax_embag import _mesh
from jax_embag._arrays import as_integers, as_table
from jax_embag._backends import selection
from jax_embag._jit import always_jit
from jax_embag._ops import gradients, matrices
from jax_embag._options import Options, check_options
from jax_embag._types import ArrayInput


def embedding(
    table: ArrayInput,
    indices: ArrayInput,
    *,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    out_of_range: str = "error",
    out_dtype: jax.typing.DTypeLike | None = None,
    forward_mode: bool = False,
) -> jax.Array:
    """Looks up a row for each id. The gradients of repeated ids add up in at least float32.

    Args:
        table: `[V, D]`; float32, bfloat16, float16 or float64.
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

    Example:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])
        >>> je.embedding(table, [2, -1], out_of_range="skip")
        Array([[ 3., 30.],
               [ 0.,  0.]], dtype=float32)
    """
    table = as_table(table)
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
    matrices.check_ids(ids, table.shape[0], options.poison)
    return _look_up(table, ids, options, selection.use_native())


@always_jit(2, 3)
def _look_up(table: jax.Array, ids: jax.Array, options: Options, native: bool) -> jax.Array:
    dtype = table.dtype if options.out_dtype is None else options.out_dtype
    pool = gradients.pool(options.forward_mode)
    matrix = matrices.single_ids(ids, table.shape[0], options, native)
    wide = matrix.sum_type(dtype, table)
    rows: jax.Array = pool(
        matrices.with_scales(matrix, table, options, wide), table, None, dtype=dtype
    )
    if options.padding is not None:
        # The bags passed over the padding row, so it is read apart, where no gradient reaches it.
        frozen = jax.lax.stop_gradient(table)
        alone = matrix.replace(
            ids=jnp.full((1, 1), options.padding, matrix.ids.dtype), padding=None
        )
        stored = pool(matrices.with_scales(alone, frozen, options, wide), frozen, None, dtype=dtype)
        stored = _mesh.placed(stored, _mesh.explicit_mesh([rows]), ((), _mesh.spec_of(rows)[1]))
        rows = jnp.where(matrix.ids == options.padding, stored, rows)
    return _mesh.regrouped(rows, ids.shape, 1)
