"""Divides an optimizer's state into what is kept by row, and what all the rows share."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base import compat, jaxprs, traversal
from jax_embag._base.types import Array, DType, HostArray, PyTree, Shape
from jax_embag._formats.stack_names import table_heights
from jax_embag._sparse.sparse_rows import SparseRows
from jax_embag._validation.error_context import naming
from jax_embag.optim import _paths
from jax_embag.optim._held_rows import HeldRows
from jax_embag.optim._lazy import interpreter
from jax_embag.optim._lazy.transformation import lazy
from jax_embag.optim._wngrad import ScaleByWngradState

Tables = Mapping[str, HostArray]
Optimizer: TypeAlias = optax.GradientTransformationExtraArgs

# A state that starts from the tables' values is made from this many elements of each at a time.
_BLOCK_ELEMENTS = 2**22


class Leaf(NamedTuple):
    """A table, or an array of its optimizer's state, as the host stores it.

    Attributes:
        name: its path in the state, or the table's name.
        table: the table for whose rows it has an entry each, or None if all the rows share it.
        key_impl: for a random key, its kind. The host stores the key's data.
    """

    name: str
    table: str | None
    shape: Shape
    dtype: DType
    key_impl: Any = None

    def working_type(self, lengths: Mapping[str, int]) -> jax.ShapeDtypeStruct:
        """Its type on the device, if the working tables have these lengths."""
        shape = self.shape if self.table is None else (lengths[self.table], *self.shape[1:])
        stored = jax.ShapeDtypeStruct(shape, self.dtype)
        return cast(jax.ShapeDtypeStruct, jax.eval_shape(self.from_host, stored))

    def to_host(self, array: Array) -> HostArray:
        return np.asarray(array if self.key_impl is None else jax.random.key_data(array))

    def from_host(self, array: Any) -> Any:
        if self.key_impl is None:
            return array
        return jax.random.wrap_key_data(array, impl=self.key_impl)


def layout_of(tx: Optimizer, tables: Tables) -> tuple[list[Leaf], compat.TreeDef]:
    """The leaves and the structure of `(tables, state)`. It refuses what needs whole tables."""
    state, taller = (jax.eval_shape(tx.init, _types(tables, more)) for more in (0, 1))
    _check_kinds(state, tables)
    _check_steps(tx, tables)
    owners = _paths.owners(state, _paths.arrays_by_path(dict(tables)))
    leaves = [Leaf(name, name, x.shape, x.dtype) for name, x in sorted(tables.items())]
    pairs = zip(_paths.arrays_by_path(state).items(), jax.tree.leaves(taller), strict=True)
    for (path, leaf), other in pairs:
        name, table = f"state{jax.tree_util.keystr(path)}", None
        if leaf.shape != other.shape:
            table = str(_paths.names_of(owner)[0]) if (owner := owners[path]) else None
            if table is None or leaf.shape != (len(tables[table]), *other.shape[1:]):
                raise ValueError(
                    f"The {name} has the shape {leaf.shape}, which does not hold a row for each "
                    "row of one table. Use an optimizer that keeps its state by row."
                )
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        stored = jax.eval_shape(jax.random.key_data, leaf) if is_key else leaf
        impl = jax.random.key_impl(jnp.zeros((), leaf.dtype)) if is_key else None
        leaves.append(Leaf(name, table, stored.shape, stored.dtype, impl))
    return leaves, compat.flatten((dict(tables), state))[1]


def initialize(tx: Optimizer, tables: Tables, state: list[tuple[Leaf, HostArray]]) -> None:
    """Writes the initial state into arrays of zeros. Pages that stay zero are not touched."""
    first = {name: jnp.asarray(x[:1]) for name, x in tables.items()}
    values = jaxprs.without_dead_code(
        lambda: [(x.array, x.rest) for x in jax.tree.leaves(interpreter.call(tx.init, first))]
    )
    for i, ((leaf, array), (value, constant)) in enumerate(zip(state, values, strict=True)):
        if leaf.table is None:
            array[...] = leaf.to_host(value)
        elif constant is None:
            table = tables[leaf.table]
            step = max(_BLOCK_ELEMENTS // max(table[:1].size, 1), 1)
            for start in range(0, len(table), step):
                block = first | {leaf.table: jnp.asarray(table[start : start + step])}
                array[start : start + step] = leaf.to_host(jax.tree.leaves(tx.init(block))[i])
        elif constant != 0:
            array[...] = np.asarray(constant)


def _types(tables: Tables, more_rows: Any) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct((len(x) + more_rows, *x.shape[1:]), x.dtype)
        for name, x in tables.items()
    }


def _check_kinds(state: PyTree, tables: Tables) -> None:
    nodes = jax.tree.leaves(state, lambda x: isinstance(x, HeldRows | ScaleByWngradState))
    if any(isinstance(x, HeldRows) for x in nodes):
        raise ValueError(
            "The state of multi_steps names rows, but each batch numbers its rows anew. Add the "
            "gradients of micro-batches up inside one step."
        )
    if any(isinstance(x, ScaleByWngradState) for x in nodes) and any(map(table_heights, tables)):
        raise ValueError(
            "Wngrad tells a stack's tables apart by their rows, but each batch numbers its rows "
            "anew. Pass the tables one by one."
        )


def _check_steps(tx: Optimizer, tables: Tables) -> None:
    """Refuses an optimizer whose step on a working table would differ from that on the whole."""

    def step(tx: Optimizer, gradients: PyTree, params: PyTree) -> PyTree:
        return tx.update(gradients, tx.init(params), params, value=1.0)

    def sparse_step(params: PyTree) -> PyTree:
        rows = jax.tree.map(lambda x: SparseRows.from_rows([0], x[:1], x.shape), params)
        return step(optax.with_extra_args_support(lazy(tx)), rows, params)

    with naming("HostTables, which steps only the rows of a batch, as lazy does"):
        jax.eval_shape(sparse_step, _types(tables, 0))
    (more_rows,) = jax.export.symbolic_shape("more_rows")
    program = jax.make_jaxpr(lambda x: step(tx, x, x))(_types(tables, more_rows))
    if any(traversal.contains(x.primitive, x.params, ["dim_as_value"]) for x in program.eqns):
        raise ValueError(
            "The optimizer's step depends on a table's height, as a mean over the table does, but "
            "the device holds only a batch's rows. Use one that treats each row by itself."
        )
