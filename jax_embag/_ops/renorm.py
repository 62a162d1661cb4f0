"""`renorm_rows`: the lasting effect of PyTorch's `max_norm`, as a function."""

import jax
import jax.numpy as jnp

from jax_embag import _mesh
from jax_embag._arrays import as_integers, as_table
from jax_embag._backends import selection
from jax_embag._jit import always_jit
from jax_embag._norms import norm_scales, row_norms
from jax_embag._ops import matrices
from jax_embag._options import Options, check_options
from jax_embag._primitives import sums
from jax_embag._primitives.rows import put_rows
from jax_embag._promotion import sum_type
from jax_embag._scalars import positive
from jax_embag._types import ArrayInput


def renorm_rows(
    table: ArrayInput,
    indices: ArrayInput,
    max_norm: float,
    norm_type: float = 2.0,
    *,
    out_of_range: str = "error",
) -> jax.Array:
    """Returns the table with the named rows scaled down to `max_norm`, each of them once.

    Under `jit` with the table donated, this works in place and costs only the named rows. Its
    derivatives, in either mode, are the true ones of that function.

    Args:
        table: `[V, D]`; float32, bfloat16, float16 or float64.
        indices: ids of any shape, which may repeat.
        max_norm: a row whose norm is above this becomes `row * max_norm / (norm + 1e-7)`.
        norm_type: the order of that norm; above 0, and may be infinite.
        out_of_range: with "error", an id outside the table raises if its value is known, and
            `checkify` reports it if it is traced. It never changes a row.

    Example:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> print(je.renorm_rows(jnp.array([[6.0, 8.0], [6.0, 8.0]]), [1, 1], 5.0))
        [[6. 8.]
         [3. 4.]]
    """
    table = as_table(table)
    max_norm = positive(max_norm, "max_norm")
    options = check_options(table.shape[0], norm_type=norm_type, out_of_range=out_of_range)
    ids = as_integers(indices, "indices")
    matrices.check_ids(ids, table.shape[0], options.poison)
    return _renorm(table, ids, max_norm, options, selection.use_native())


@always_jit(2, 3, 4)
def _renorm(
    table: jax.Array, ids: jax.Array, max_norm: float, options: Options, native: bool
) -> jax.Array:
    matrix = matrices.single_ids(ids, table.shape[0], options, native).replace(poison=False)
    rows = sums.pool(matrix, table, None, dtype=table.dtype).astype(sum_type(table.dtype))
    rows = _mesh.whole(rows)
    scales = norm_scales(row_norms(rows, options.norm_type), max_norm)[:, None]
    return put_rows(matrix, table, jnp.where(scales == 1, rows, rows * scales))
