"""Runs a lookup in `table.astype(dtype)` by converting only the rows that it reads."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_embag._base import jaxprs
from jax_embag._base.types import Array, Arrays, DType, PyTree
from jax_embag._formats.bag_csr import BAD_ID, NO_ROW, BagCSR
from jax_embag._primitives.bag_kernel import BagKernel
from jax_embag._primitives.kernel import KERNELS
from jax_embag._primitives.multi_take import multi_take, multi_take_with_vjp
from jax_embag._primitives.pool import pool
from jax_embag._primitives.pool_columns import Sum, pool_columns
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import Role

_GATHERS = ("dynamic_slice", "gather")


def _bag_kernel(eqn: JaxprEqn) -> BagKernel[PyTree] | None:
    """Returns the equation's kernel if that is a `BagKernel` that reads a table, or else None."""
    kernel = next((x for x in KERNELS if x.primitive is eqn.primitive), None)
    return kernel if isinstance(kernel, BagKernel) and Role.TABLE in kernel.operand_roles else None


def table_positions(eqn: JaxprEqn) -> Sequence[int]:
    """The positions of the operands that the equation reads as tables, a few rows at a time."""
    positions = range(len(eqn.invars))
    if _bag_kernel(eqn):
        return jax.tree.leaves(eqn.params["tree"].unflatten(positions)[1])
    if eqn.primitive in (multi_take.primitive, multi_take_with_vjp.primitive):
        return positions[1:]
    if eqn.primitive is pool_columns.primitive:
        return jax.tree.leaves([x.table for x in eqn.params["tree"].unflatten(positions)])
    return positions[:1] if eqn.primitive.name in _GATHERS else ()


def look_up(eqn: JaxprEqn, operands: list[Array], casts: Mapping[int, Sequence[DType]]) -> Arrays:
    """Runs a lookup as if each operand k had been converted to each type of `casts[k]` in turn."""
    if not (dtypes := max(casts.values(), key=len)):
        return jaxprs.rebind(eqn, operands)
    if eqn.primitive.name in _GATHERS:
        return [_gathered(dtypes, eqn, operands)]
    params = dict(eqn.params)
    unflatten = params.pop("tree").unflatten
    if kernel := _bag_kernel(eqn):
        return jax.tree.leaves(kernel(*_converted(dtypes, *unflatten(operands)), **params))
    if eqn.primitive is pool_columns.primitive:
        pairs = zip(table_positions(eqn), unflatten(operands), strict=True)
        sums = (Sum(*_converted(casts[k], *x)) if casts.get(k) else x for k, x in pairs)
        return [pool_columns(*sums, **params)]
    for k, of_table in casts.items():  # The tables share only their last type.
        operands[k] = _cast(operands[k], of_table[:-1])
    ids, *tables = unflatten(operands)
    params["dtype"] = _read_as(dtypes[-1], *tables)
    return [multi_take(ids, *tables, **params).astype(dtypes[-1])]


def _cast(x: Array, dtypes: Sequence[DType]) -> Array:
    return functools.reduce(jnp.astype, dtypes, x)


def _read_as(dtype: DType, *tables: Array) -> DType:
    """Keeps float64 rows wide: XLA rounds them to 16 bits in two steps, and the kernels in one."""
    return np.dtype(np.float64) if any(x.dtype == np.float64 for x in tables) else dtype


def _gathered(dtypes: Sequence[DType], eqn: JaxprEqn, operands: Arrays) -> Array:
    """Gathers as if from the converted table. The fill value is rounded only to the last type."""
    fill = eqn.params.get("fill_value")
    if fill is None or np.isnan(fill):
        return _cast(jaxprs.rebind(eqn, operands)[0], dtypes)
    rows, others = (jaxprs.rebind(eqn, operands, fill_value=x)[0] for x in (0, 1))
    filled = (rows == 0) & (others == 1)
    return jax.lax.select(filled, jax.lax.full_like(rows, fill, dtypes[-1]), _cast(rows, dtypes))


def _converted(dtypes: Sequence[DType], bags: BagCSR, table: Array, *operands: PyTree) -> PyTree:
    """Returns operands on which a bag kernel gives what it would on the converted table."""
    size = bags.ids.size
    if table.dtype.itemsize == 2 and all(x == np.float32 for x in dtypes):
        return bags, table, *operands  # The kernels widen rows as they read.
    if isinstance(size - bags.num_rows, int) and size >= bags.num_rows:
        return bags, _cast(table, dtypes), *operands
    single = BagCSR(ids=meshes.reshape_leading(bags.ids, (size, 1)), num_rows=bags.num_rows)
    positions = jnp.arange(size, dtype=np.int32).reshape(bags.ids.shape)
    invalid_ids = jnp.where(bags.bad_mask(), np.int32(BAD_ID), np.int32(NO_ROW))
    ids = jnp.where(bags.valid_mask(), meshes.reshard_like(positions, bags.ids), invalid_ids)
    rows = _cast(pool(single, table, None, dtype=_read_as(dtypes[0], table)), dtypes)
    return bags.replace(ids=ids, num_rows=size, padding=NO_ROW), rows, *operands
