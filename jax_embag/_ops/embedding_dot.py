"""`embedding_dot`: scores rows against vectors, without gathering the rows."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import accumulation_dtype, canonical, product_type
from jax_embag._base.types import AnyArray, Array, ArrayInput, DType, DTypeLike
from jax_embag._formats.bags import Bags
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._formats.table_input import TableInput, as_looked_up
from jax_embag._ops import bag_setup
from jax_embag._ops.embedding import embedding
from jax_embag._ops.embedding_bag import check_bags
from jax_embag._primitives.pool import row_dot, row_dot_with_vjp
from jax_embag._sharding import mesh as meshes
from jax_embag._validation.arrays import as_floats, describe
from jax_embag._validation.options import Options, check_options


def embedding_dot(
    table: TableInput,
    indices: ArrayInput | Bags,
    vectors: ArrayInput,
    *,
    padding_idx: int | None = None,
    out_of_range: str = "error",
    out_dtype: DTypeLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """The dot product of each id's row with its bag's vector, as in sampled softmax or word2vec.

    It is `einsum("...kd,...d->...k", table[indices], vectors)`, but never stores those rows. Under
    `sparse_grad`, the table's gradient is a `SparseRows`. Sums run in at least float32.

    Args:
        table: `[V, D]`; float32, bfloat16, float16 or float64, or a `QuantizedTable`.
        indices: ids `[..., K]`, or `Bags` without weights.
        vectors: floats; `[..., D]`, or `[B, D]` for `Bags`.
        padding_idx: an id that scores 0, and gets no gradient.
        out_of_range: with "error", an id outside the table raises if its value is known, and
            scores NaN if it is traced. With "skip" it scores 0.
        out_dtype: the result's type. By default it is the type of `table * vectors`.
        forward_mode: makes `jax.jvp` and `jax.jacfwd` work. Reverse mode works either way.

    Returns:
        A score for each id: `[..., K]`, or shaped like the ids of `Bags`, whose unused tail
        scores 0.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])
        >>> je.embedding_dot(table, [[0, 2], [1, 1]], [[1.0, 0.0], [1.0, 1.0]]).tolist()
        [[1.0, 3.0], [22.0, 22.0]]
    """
    table = as_looked_up(table)
    options = check_options(
        table.shape[0],
        padding_idx=padding_idx,
        out_of_range=out_of_range,
        out_dtype=out_dtype,
        forward_mode=forward_mode,
    )
    if isinstance(indices, Bags) and indices.weights is not None:
        raise ValueError(
            "The Bags has weights, but embedding_dot takes none. Pass Bags(bags.indices, "
            "bags.offsets), and multiply the scores by the weights."
        )
    bags, _ = check_bags(table.shape[0], table.dtype, options, indices)
    vectors = as_floats(vectors, "vectors")
    wanted = (*bags.samples, table.shape[1])
    if vectors.shape != wanted:
        raise ValueError(
            f"vectors is {describe(vectors)}, but these ids and this table need the shape "
            f"{wanted}: a vector for each bag. For one id a vector, pass indices[..., None]."
        )
    dtype = _result_type(table, vectors, options)
    return _score(table, bags.ids, bags.offsets, vectors, dtype, options)


def dot_with_every_row(table: TableInput, query: ArrayInput, **keywords: Any) -> Array:
    """`query @ table.T`, with `max_norm` applied. As in Flax, every row gets a gradient."""
    table, query = as_looked_up(table), as_floats(query, "query")
    options = check_options(table.shape[0], **keywords)
    if query.shape[-1:] != table.shape[1:]:
        raise ValueError(f"query is {describe(query)}, but a row has {table.shape[1]} elements.")
    dtype = _result_type(table, query, options)
    wide = accumulation_dtype(dtype, canonical(table.dtype), canonical(query.dtype))
    if options.max_norm is not None:
        keywords |= {"out_dtype": wide, "padding_idx": None}
        table = embedding(table, np.arange(table.shape[0]), **keywords)
    if isinstance(table, QuantizedTable):
        shape = *query.shape[:-1], table.shape[0]
        check_limits(num_ids=math.prod(shape), context=", one for each query and row")
        ids = jnp.broadcast_to(jnp.arange(shape[-1], dtype=np.int32), shape)
        return _score(table, ids, None, query, dtype, dataclasses.replace(options, padding=None))
    common = product_type(table, query)
    operands = jnp.asarray(query, common), jnp.asarray(table, common).T
    return jnp.dot(*operands, preferred_element_type=wide).astype(dtype)


def _result_type(table: AnyArray, vectors: AnyArray, options: Options) -> DType:
    dtype = product_type(*(np.zeros(0, canonical(x.dtype)) for x in (table, vectors)))
    return dtype if options.out_dtype is None else options.out_dtype


@always_jit(4, 5)
def _score(
    table: Array, ids: Array, offsets: Array | None, vectors: Array, dtype: DType, options: Options
) -> Array:
    ids, offsets = bag_setup.as_kernels_take(ids, offsets)
    given = bag_setup.make_bags(ids, offsets, table.shape[0], options)
    # Let the kernel skip bad ids, and put in the NaNs afterwards, so that gradients stay finite.
    bags = given.replace(nan_on_bad_id=False)
    if offsets is None:
        leading = (math.prod(ids.shape[:-1]),)
        bags = bags.replace(ids=meshes.reshape_leading(bags.ids, leading, 1))
        vectors = bag_setup.shard_by_first_axis(vectors) if vectors.ndim > 2 else vectors
        vectors = meshes.reshape_leading(vectors, leading, 1)
    else:
        vectors, _ = meshes.shard_leading((vectors, ids), bags.bag_axes)
        vectors = bags.where_offsets_valid(vectors, 0)
    kernel = row_dot if options.forward_mode else row_dot_with_vjp
    scores = kernel(bags, table, vectors, dtype=dtype)
    scores = meshes.reshape_leading(scores, ids.shape[:-1], 1)
    bad = given.bad_mask() & options.nan_on_bad_id
    if offsets is not None:
        bad |= ~given.offsets_are_valid()[..., None]
    return jnp.where(bad, jnp.nan, scores)
