"""Recognises the equations that a row lookup leaves in a backward pass, and reads their entries."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive

from jax_embag._base.compat import type_of_atom
from jax_embag._base.types import Array, ArrayLike, PyTree
from jax_embag._formats.bag_csr import kernel_ids
from jax_embag._formats.gradients import CooGrad
from jax_embag._primitives.max_pool import scatter_argmax
from jax_embag._primitives.multi_take import multi_take_transpose, split_fields
from jax_embag._primitives.pool import pool_transpose
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import coo


@dataclasses.dataclass(frozen=True)
class Lookup:
    """An equation whose results are sums of rows.

    Attributes:
        read: maps the operands to each result's entries, which are replicated on every device.
        has_base: whether the rows are added to the first operand, the *base*.
        needs_zero_base: whether the rows overwrite the base, which is a sum only if that is zero.
        fixed: whether the index is a constant, as in `table[0]`. A parameter that is read only in
            this way keeps a dense gradient.
    """

    read: Callable[..., list[CooGrad]]
    has_base: bool = False
    needs_zero_base: bool = False
    fixed: bool = False


def is_zero(constant: PyTree) -> bool:
    """Whether the constant is a scalar 0 that is known while tracing."""
    if isinstance(constant, jax.Array | jax.Ref) or np.ndim(constant):
        return False
    return np.asarray(constant).dtype == jax.dtypes.float0 or bool(constant == 0)


def recognise(eqn: JaxprEqn) -> Lookup | None:
    rule = _RULES.get(eqn.primitive)
    return None if rule is None or type_of_atom(eqn.outvars[0]).ndim == 0 else rule(eqn)


def _bag_kernel(make: Callable[..., CooGrad], eqn: JaxprEqn) -> Lookup:
    return Lookup(lambda *operands: [make(*eqn.params["tree"].unflatten(operands))])


def _fields(eqn: JaxprEqn) -> Lookup:
    def read(ids: Array, cotangent: Array) -> list[CooGrad]:
        fields = split_fields(ids, cotangent, eqn.params["shapes"])
        return [coo.of_sums(*field, None) for field in fields]

    return Lookup(read)


def _scatter(eqn: JaxprEqn) -> Lookup | None:
    """Matches the `scatter_add` of `table[ids]`, `jnp.take`, or `table[id]` under `vmap`."""
    numbers, (base, _, updates) = eqn.params["dimension_numbers"], eqn.invars
    shape, indexed = type_of_atom(base).shape, numbers.scatter_dims_to_operand_dims
    if numbers.operand_batching_dims or 0 not in indexed:
        return None
    sizes = iter(type_of_atom(updates).shape[axis] for axis in numbers.update_window_dims)
    window = [1 if i in numbers.inserted_window_dims else next(sizes) for i in range(len(shape))]
    if window != [1, *shape[1:]]:
        return None

    def read(_: Array, indices: Array, rows: Array) -> list[CooGrad]:
        indices, rows = meshes.replicate((indices, rows))
        ids = kernel_ids(indices[..., indexed.index(0)], shape[0])
        if eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP:
            # An unsigned id that wrapped was too large, not too small.
            low = 0 if jnp.issubdtype(indices.dtype, jnp.signedinteger) else shape[0] - 1
            ids = jnp.where(ids < 0, low, jnp.minimum(ids, shape[0] - 1))
            inside = jnp.ones(ids.shape, bool)
        else:  # A whole row fits only if its other indices are 0. Otherwise the scatter drops it.
            column_axes = np.flatnonzero(indexed)
            inside = jnp.all(indices[..., column_axes] == 0, axis=-1)
        inside &= (ids >= 0) & (ids < shape[0])
        last = range(-len(numbers.update_window_dims), 0)
        rows = jnp.moveaxis(rows, numbers.update_window_dims, tuple(last))
        return [coo.of_rows(ids, inside, rows, shape)]

    return Lookup(read, has_base=True)


def _one_row(start: ArrayLike, row: Array, shape: tuple[int, ...]) -> list[CooGrad]:
    return [coo.of_rows(jnp.reshape(start, 1), jnp.ones(1, bool), row, shape)]


def _dynamic_slice(eqn: JaxprEqn) -> Lookup | None:
    """Matches the `dynamic_update_slice` that `table[id]` leaves in the backward pass."""
    base, update, start, *_ = eqn.invars
    shape = type_of_atom(base).shape
    if type_of_atom(update).shape != (1, *shape[1:]):
        return None

    def read(_: Array, row: Array, start: Array, *__: Array) -> list[CooGrad]:
        last = min(shape[0] - 1, int(jnp.iinfo(start.dtype).max))
        return _one_row(jnp.clip(start, 0, last), row, shape)

    return Lookup(read, has_base=True, needs_zero_base=True, fixed=isinstance(start, Literal))


def _static_slice(eqn: JaxprEqn) -> Lookup | None:
    """Matches the `pad` that `table[0]` leaves in the backward pass."""
    (operand, padding), shape = eqn.invars, type_of_atom(eqn.outvars[0]).shape
    (before, after, _), *others = eqn.params["padding_config"]
    whole_row = type_of_atom(operand).shape == (1, *shape[1:]) and not any(map(any, others))
    pads_zeros = isinstance(padding, Literal) and is_zero(padding.val)
    if not (whole_row and pads_zeros and before >= 0 and after >= 0):
        return None
    return Lookup(lambda row, _: _one_row(np.uint32(before), row, shape), fixed=True)


_RULES: dict[Primitive, Callable[[JaxprEqn], Lookup | None]] = {
    pool_transpose.primitive: functools.partial(_bag_kernel, coo.of_sums),
    scatter_argmax.primitive: functools.partial(_bag_kernel, coo.of_maxima),
    multi_take_transpose.primitive: _fields,
    jax.lax.scatter_add_p: _scatter,
    jax.lax.dynamic_update_slice_p: _dynamic_slice,
    jax.lax.pad_p: _static_slice,
}
