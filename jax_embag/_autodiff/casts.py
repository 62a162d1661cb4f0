"""Moves a table's change of type past its lookups, so that only the rows that are read convert.

XLA cannot do that for a custom call, and would convert the whole table for it in every step. The
program is rewritten after it has been differentiated, so its gradient does not change.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_embag._autodiff.forwarding import Forwarding
from jax_embag._autodiff.rewriting import GATHERS, VIEWS, Rewrite, bag_kernel, differs
from jax_embag._base import jaxprs
from jax_embag._base.compat import type_of_atom
from jax_embag._base.promotion import FLOAT_TYPES
from jax_embag._base.types import Array, Arrays, DType, PyTree
from jax_embag._formats.bag_csr import BAD_ID, NO_ROW, BagCSR
from jax_embag._primitives.multi_take import multi_take
from jax_embag._primitives.pool import pool
from jax_embag._sharding import mesh as meshes


def run(program: ClosedJaxpr) -> Arrays:
    """Evaluates a program that has no inputs. Copies go first, since they hide a table's uses."""
    if (forwarding := Forwarding(program)).changes:
        return [*jaxprs.without_dead_code(forwarding.run, lambda pruned: _Casts(pruned).run())]
    return _Casts(program).run()


class _Casts(Rewrite):
    """A table arrives with the element type that it had before its change of type."""

    def rewrites(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive is not jax.lax.convert_element_type_p:
            return False
        before, after = type_of_atom(eqn.invars[0]), type_of_atom(eqn.outvars[0])
        floats = before.dtype in FLOAT_TYPES and after.dtype in FLOAT_TYPES
        alike = before.dtype != after.dtype and before.sharding == after.sharding
        return floats and alike and after.ndim > 0 and self.is_only_looked_up(eqn.outvars[0])

    def step(self, eqn: JaxprEqn, operands: list[Array]) -> Arrays:
        if self.rewrites(eqn):
            return operands
        pairs = zip(eqn.invars, operands, strict=True)
        wanted = [type_of_atom(atom).dtype for atom, given in pairs if differs(atom, given)]
        passes_on = id(eqn) in self.inner or eqn.primitive.name in (*VIEWS, "optimization_barrier")
        if passes_on or not wanted:
            return self.rebind(eqn, operands)
        if eqn.primitive.name in GATHERS:
            return [_gathered(wanted[0], eqn, operands)]
        params = dict(eqn.params)
        operands = params.pop("tree").unflatten(operands)
        if kernel := bag_kernel(eqn):
            return jax.tree.leaves(kernel(*_converted(wanted[0], *operands), **params))
        params["dtype"] = _read_as(wanted[0], *operands[1:])
        return [multi_take(*operands, **params).astype(wanted[0])]


def _read_as(dtype: DType, *tables: Array) -> DType:
    """The kernels round rows as `astype` does, but XLA rounds float64 to 16 bits in two steps."""
    return np.dtype(np.float64) if any(x.dtype == np.float64 for x in tables) else dtype


def _gathered(dtype: DType, eqn: JaxprEqn, operands: Arrays) -> Array:
    """A gather from `table.astype(dtype)`. Its fill must not be rounded to the table's type."""
    fill = eqn.params.get("fill_value")
    if fill is None or np.isnan(fill):
        return jaxprs.rebind(eqn, operands)[0].astype(dtype)
    rows, others = (jaxprs.rebind(eqn, operands, fill_value=x)[0] for x in (0, 1))
    filled = (rows == 0) & (others == 1)
    return jax.lax.select(filled, jax.lax.full_like(rows, fill, dtype), rows.astype(dtype))


def _converted(dtype: DType, bags: BagCSR, table: Array, *rest: PyTree) -> Sequence[PyTree]:
    """A bag kernel's operands, which stand for those with `table.astype(dtype)`."""
    size = bags.ids.size
    if table.dtype.itemsize == 2 and dtype == np.float32:  # The kernels widen rows as they read.
        return bags, table, *rest
    if isinstance(size - bags.num_rows, int) and size >= bags.num_rows:
        return bags, table.astype(dtype), *rest
    single = BagCSR(ids=meshes.reshape_leading(bags.ids, (size, 1)), num_rows=bags.num_rows)
    positions = jnp.arange(size, dtype=np.int32).reshape(bags.ids.shape)
    others = jnp.where(bags.bad_mask(), np.int32(BAD_ID), np.int32(NO_ROW))
    ids = jnp.where(bags.valid_mask(), meshes.reshard_like(positions, bags.ids), others)
    rows = pool(single, table, None, dtype=_read_as(dtype, table)).astype(dtype)
    return bags.replace(ids=ids, num_rows=size, padding=NO_ROW), rows, *rest
