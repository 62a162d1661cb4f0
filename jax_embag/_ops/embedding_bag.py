"""`embedding_bag`: checks its arguments on the host, then runs one compiled function."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.promotion import accumulation_dtype, canonical, is_integer, product_type
from jax_embag._base.types import AnyArray, Array, ArrayInput, DType, DTypeLike, Shape
from jax_embag._formats.bag_csr import BagCSR
from jax_embag._formats.bags import Bags
from jax_embag._formats.table_input import TableInput, as_looked_up
from jax_embag._ops import bag_setup
from jax_embag._primitives.max_pool import max_pool, max_pool_with_vjp
from jax_embag._sharding import mesh as meshes
from jax_embag._validation import bag_arguments
from jax_embag._validation.arrays import as_integers, require_vector
from jax_embag._validation.options import Options, check_options
from jax_embag._validation.scalars import flag


def embedding_bag(
    table: TableInput,
    indices: ArrayInput | Bags,
    offsets: ArrayInput | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: ArrayInput | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    out_of_range: str = "error",
    out_dtype: DTypeLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """Looks up bags of rows and pools each bag into one row, without storing the rows.

    With weights w (1 when absent), over the ids that are not padding, a bag gives:

        sum    Σ w·row
        mean   Σ w·row / Σ w
        sqrtn  Σ w·row / √(Σ w²)
        max    the column-wise maximum

    An empty bag, or a zero divisor, gives zeros. Sums run in at least float32.

    Args:
        table: `[V, D]`; float32, bfloat16, float16 or float64, or a `QuantizedTable`.
        indices: the ids, as `[N]` with `offsets`, as `[..., L]` for bags of L ids, or as `Bags`.
        offsets: `[B]`; where each bag starts in `indices`.
        mode: "sum", "mean", "sqrtn" or "max".
        per_sample_weights: shaped like the ids, and differentiable. Refused with "max".
        include_last_offset: whether `offsets` ends with a closing offset, and so is `[B + 1]`.
            Ids past it are never read.
        padding_idx: an id that is passed over. Negative counts from the end of the table.
        max_norm: a row whose norm is above this is read as `row * max_norm / (norm + 1e-7)`. The
            table is not changed, and its gradient passes straight through.
        norm_type: the order of that norm; above 0, and may be infinite.
        scale_grad_by_freq: divides each row's gradient by the number of times its id occurs.
        out_of_range: with "error", an id outside the table raises if its value is known, and
            turns its bag into NaN if it is traced. With "skip" it is padding.
        out_dtype: the result's type. By default it is the type of `table * weights`.
        forward_mode: makes `jax.jvp` and `jax.jacfwd` work. Reverse mode works either way.

    Returns:
        `[B, D]`, or `[..., D]` for `indices` of `[..., L]`.

    Raises:
        IndexError: for a known id outside the table.
        ValueError: for a wrong shape or option, or known offsets that are out of order. Traced
            offsets that are out of order make the whole result NaN.
        TypeError: for a wrong type.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])
        >>> je.embedding_bag(table, [0, 2, 1], [0, 2], mode="sum")
        Array([[ 4., 40.],
               [ 2., 20.]], dtype=float32)
    """
    table = as_looked_up(table)
    options = check_options(
        table.shape[0],
        mode=mode,
        padding_idx=padding_idx,
        max_norm=max_norm,
        norm_type=norm_type,
        scale_grad_by_freq=scale_grad_by_freq,
        out_of_range=out_of_range,
        out_dtype=out_dtype,
        forward_mode=forward_mode,
    )
    closed = flag(include_last_offset, "include_last_offset")
    bags, dtype = check_bags(
        table.shape[0], table.dtype, options, indices, offsets, per_sample_weights, closed
    )
    return _pool_bags(table, bags, dtype, options, closed or isinstance(indices, Bags))


class BagArrays(NamedTuple):
    """A lookup's checked arrays: ids `[N]` or `[P, N]` with offsets, or ids `[..., L]` without."""

    ids: Any
    offsets: Any
    weights: Any

    @property
    def samples(self) -> Shape:
        """The shape of the batch of bags. Offsets, if any, must end with a closing offset."""
        if self.offsets is None:
            return tuple(self.ids.shape[:-1])
        return (math.prod(self.offsets.shape[:-1]) * (self.offsets.shape[-1] - 1),)


def check_bags(
    num_rows: int,
    table_type: DType,
    options: Options,
    indices: ArrayInput | Bags,
    offsets: ArrayInput | None = None,
    per_sample_weights: ArrayInput | None = None,
    closed: bool = False,
) -> tuple[BagArrays, DType]:
    """Checks the bags against their table. Returns their arrays, and the result's type."""
    weights_name = "per_sample_weights"
    if isinstance(indices, Bags):
        _refuse_twice_given(indices, offsets, per_sample_weights)
        if indices.weights is not None:
            per_sample_weights, weights_name = indices.weights, "Bags.weights"
        offsets, closed = as_integers(indices.offsets, "offsets"), True
        indices = indices.indices
    elif offsets is not None:
        offsets = require_vector(as_integers(offsets, "offsets"), "offsets")

    ids, starts = as_integers(indices, "indices"), cast(AnyArray | None, offsets)
    bag_arguments.check_shapes(ids, starts, closed)
    dtype = canonical(table_type)
    weights = None
    if per_sample_weights is not None:
        weights = bag_arguments.as_weights(per_sample_weights, weights_name, ids, options)
        dtype = product_type(np.zeros(0, dtype), weights)  # A table is never weakly typed.
    dtype = dtype if options.out_dtype is None else options.out_dtype
    if isinstance(weights, np.ndarray) and is_integer(weights.dtype):
        # Convert them on the host, because JAX would wrap 64-bit integers to 32 bits.
        weights = weights.astype(accumulation_dtype(canonical(table_type), dtype))
    bag_arguments.check_values(ids, starts, closed, num_rows, options)
    return BagArrays(ids, starts, weights), dtype


def _refuse_twice_given(bags: Bags, offsets: object, weights: object) -> None:
    if offsets is not None:
        raise ValueError("offsets was given beside a Bags, which has its own. Leave it out.")
    if weights is not None and bags.weights is not None:
        raise ValueError(
            "per_sample_weights was given beside a Bags that has weights. Give them only once."
        )


@always_jit(2, 3, 4)
def _pool_bags(
    table: Array, arrays: BagArrays, dtype: DType, options: Options, closed: bool
) -> Array:
    """Pools checked bags in one table. `closed` says whether the offsets have a closing one."""
    bags, weights = as_bag_csr(arrays, table.shape[0], options, closed)
    pooled = pool_by_mode(bags, table, weights, dtype, options)
    samples = arrays.ids.shape[:-1] if arrays.offsets is None else (bags.num_bags,)
    return meshes.reshape_leading(pooled, samples, 1)


def as_bag_csr(
    arrays: BagArrays, num_rows: int, options: Options, closed: bool = True
) -> tuple[BagCSR, Array | None]:
    """Returns checked bags and their weights in the form that `pool_by_mode` takes."""
    (ids, offsets), weights = bag_setup.as_kernels_take(arrays.ids, arrays.offsets), arrays.weights
    if offsets is not None and not closed:
        closing = jnp.full(1, 0 if offsets.size == 0 else ids.size, np.int32)
        offsets = jnp.concatenate([offsets, closing])
    bags = bag_setup.make_bags(ids, offsets, num_rows, options)
    if offsets is None:
        bags = bags.replace(ids=meshes.reshape_leading(bags.ids, (math.prod(ids.shape[:-1]),), 1))

    if weights is not None:
        weights = meshes.reshape_leading(meshes.reshard_like(weights, ids), bags.ids.shape)
    return bags, weights


def pool_by_mode(
    bags: BagCSR, table: Array, weights: Array | None, dtype: DType, options: Options
) -> Array:
    """Pools the bags to `[B, D]`. They must already hold the options' padding and bad-id rule."""
    bag_axes, columns = bags.bag_axes, meshes.spec_of(table)[1]
    if (kept := meshes.without(bag_axes, columns)) != bag_axes:
        # One mesh axis shards both bags and columns. A device pools its columns of all bags, and an
        # all-to-all returns the bags to their owners. Both passes share this one gather of the ids.
        bags, weights = meshes.shard_leading((bags, weights), kept)
        pooled = pool_by_mode(bags, table, weights, dtype, options)
        spec = bag_axes, meshes.without(columns, bag_axes)
        return meshes.reshard(pooled, meshes.explicit_mesh([pooled]), spec)
    wide = bags.accumulation_dtype(dtype, table, weights)
    bags, weights = bag_setup.as_weighted_sum(bags, weights, options.mode, wide)
    kernel: Callable[..., Array]
    if options.mode == "max":
        kernel = max_pool if options.forward_mode else max_pool_with_vjp
    else:
        kernel = bag_setup.weighted_sum(weights, options)
    return bag_setup.read_scaled(kernel, bags, table, options, dtype, wide)
