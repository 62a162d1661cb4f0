"""Runs a lookup in `table.astype(dtype)` by converting only the rows that it reads."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_embag._base import jaxprs
from jax_embag._base.compat import type_of_atom
from jax_embag._base.types import Array, Arrays, DType, PyTree
from jax_embag._formats.bag_csr import BAD_ID, NO_ROW, BagCSR
from jax_embag._primitives.bag_kernel import BagKernel
from jax_embag._primitives.kernel import KERNELS
from jax_embag._primitives.multi_take import multi_take, multi_take_with_vjp
from jax_embag._primitives.pool import pool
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
    return positions[:1] if eqn.primitive.name in _GATHERS else ()


def look_up(eqn: JaxprEqn, operands: Arrays) -> Arrays:
    """Runs a lookup's equation, whose tables may have other types than it was traced with."""
    traced = {k: type_of_atom(eqn.invars[k]).dtype for k in table_positions(eqn)}
    dtype = next((x for k, x in traced.items() if x != operands[k].dtype), None)
    if dtype is None:
        return jaxprs.rebind(eqn, operands)
    if eqn.primitive.name in _GATHERS:
        return [_gathered(dtype, eqn, operands)]
    params = dict(eqn.params)
    operands = params.pop("tree").unflatten(operands)
    if kernel := _bag_kernel(eqn):
        return jax.tree.leaves(kernel(*_converted(dtype, *operands), **params))
    params["dtype"] = _read_as(dtype, *operands[1:])
    return [multi_take(*operands, **params).astype(dtype)]


def _read_as(dtype: DType, *tables: Array) -> DType:
    """Keeps float64 rows wide: XLA rounds them to 16 bits in two steps, and the kernels in one."""
    return np.dtype(np.float64) if any(x.dtype == np.float64 for x in tables) else dtype


def _gathered(dtype: DType, eqn: JaxprEqn, operands: Arrays) -> Array:
    """Gathers as if from `table.astype(dtype)`. The fill value is rounded only to `dtype`."""
    fill = eqn.params.get("fill_value")
    if fill is None or np.isnan(fill):
        return jaxprs.rebind(eqn, operands)[0].astype(dtype)
    rows, others = (jaxprs.rebind(eqn, operands, fill_value=x)[0] for x in (0, 1))
    filled = (rows == 0) & (others == 1)
    return jax.lax.select(filled, jax.lax.full_like(rows, fill, dtype), rows.astype(dtype))


def _converted(dtype: DType, bags: BagCSR, table: Array, *operands: PyTree) -> Sequence[PyTree]:
    """Returns operands on which a bag kernel gives what it would on `table.astype(dtype)`."""
    size = bags.ids.size
    if table.dtype.itemsize == 2 and dtype == np.float32:  # The kernels widen rows as they read.
        return bags, table, *operands
    if isinstance(size - bags.num_rows, int) and size >= bags.num_rows:
        return bags, table.astype(dtype), *operands
    single = BagCSR(ids=meshes.reshape_leading(bags.ids, (size, 1)), num_rows=bags.num_rows)
    positions = jnp.arange(size, dtype=np.int32).reshape(bags.ids.shape)
    invalid_ids = jnp.where(bags.bad_mask(), np.int32(BAD_ID), np.int32(NO_ROW))
    ids = jnp.where(bags.valid_mask(), meshes.reshard_like(positions, bags.ids), invalid_ids)
    rows = pool(single, table, None, dtype=_read_as(dtype, table)).astype(dtype)
    return bags.replace(ids=ids, num_rows=size, padding=NO_ROW), rows, *operands
