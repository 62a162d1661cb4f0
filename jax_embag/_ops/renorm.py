"""`renorm_rows`: the lasting effect of PyTorch's `max_norm`, as a function."""

import jax
import jax.numpy as jnp

from jax_embag._base.jit import always_jit
from jax_embag._base.norms import norm_scales, row_norms
from jax_embag._base.promotion import accumulation_dtype
from jax_embag._base.types import Array, ArrayInput
from jax_embag._ops import bag_setup
from jax_embag._primitives.pool import pool
from jax_embag._primitives.put_rows import put_rows
from jax_embag._sharding import mesh as meshes
from jax_embag._validation import bag_arguments
from jax_embag._validation.arrays import as_integers, as_table
from jax_embag._validation.options import Options, check_options
from jax_embag._validation.scalars import positive


def renorm_rows(
    table: ArrayInput,
    indices: ArrayInput,
    max_norm: float,
    norm_type: float = 2.0,
    *,
    out_of_range: str = "error",
) -> Array:
    """Returns the table with the named rows scaled down to `max_norm`, each of them once.

    Under `jit` with the table donated, this works in place and costs only the named rows. Its
    derivatives, in either mode, are the true ones of that function.

    Args:
        table: `[V, D]`; float32, bfloat16, float16 or float64.
        indices: ids of any shape, which may repeat.
        max_norm: a row whose norm is above this becomes `row * max_norm / (norm + 1e-7)`.
        norm_type: the order of that norm; above 0, and may be infinite.
        out_of_range: with "error", an id outside the table raises if its value is known, and is
            printed on stderr if it is traced. It never changes a row.

    Examples:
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
    bag_arguments.check_ids(ids, table.shape[0], options)
    return _renorm(table, ids, max_norm, options)


@always_jit(2, 3)
def _renorm(table: Array, ids: Array, max_norm: float, options: Options) -> Array:
    bags = bag_setup.rows_to_write(ids, table.shape[0], options)
    rows = pool(bags, table, None, dtype=table.dtype).astype(accumulation_dtype(table.dtype))
    rows = meshes.replicate(rows)
    # Multiply a huge row by `unit` first, or its norm could overflow and its scale become 0.
    largest = jax.lax.stop_gradient(jnp.abs(rows).max(axis=1, initial=0, keepdims=True))
    is_huge = jnp.isfinite(largest) & (largest > max(2.0**32, min(max_norm, 2.0**126)))
    unit = jnp.where(is_huge, 256 / largest, 1)
    norms = row_norms(rows * unit, options.norm_type)[:, None]
    scaled = rows * unit * norm_scales(norms, max_norm, unit, boost=1 / unit)
    return put_rows(table, bags.ids, jnp.where(norms > max_norm * unit, scaled, rows))
