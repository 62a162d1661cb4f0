"""Recognises the equations that a row lookup leaves in a backward pass, and reads their entries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jax_embag._backends.factors import Entries
from jax_embag._backends.matrix import kernel_ids
from jax_embag._primitives import fields, maxima, sums
from jax_embag._sparse import entries


@dataclasses.dataclass(frozen=True)
class Lookup:
    """An equation whose results are sums of rows.

    Attributes:
        read: takes the operands, and gives each result's entries.
        base: an operand that the rows are added to.
        needs_zero_base: whether they replace its rows instead.
        fixed: whether the program names the row, as in `table[0]`. That alone makes no table.
    """

    read: Callable[..., list[Entries]]
    base: Any = None
    needs_zero_base: bool = False
    fixed: bool = False


def is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and np.ndim(atom.val) == 0 and bool(atom.val == 0)


def recognise(eqn: Any) -> Lookup | None:
    rule = _RULES.get(eqn.primitive)
    return None if rule is None or eqn.outvars[0].aval.ndim == 0 else rule(eqn)


def indexes_rows(eqn: Any) -> bool:
    """Whether it undoes a lookup by ids, even of parts of rows or in a stack of tables."""
    if eqn.primitive is jax.lax.scatter_add_p:
        numbers = eqn.params["dimension_numbers"]
        picks_elements = not numbers.update_window_dims and eqn.outvars[0].aval.ndim > 1
        return not picks_elements
    lookup = recognise(eqn)
    return lookup is not None and not lookup.fixed


def _ours(make: Callable[..., Entries], eqn: Any) -> Lookup:
    return Lookup(lambda *operands: [make(*eqn.params["tree"].unflatten(operands))])


def _fields(eqn: Any) -> Lookup:
    def read(*operands: jax.Array) -> list[Entries]:
        return [entries.of_sums(*field, None) for field in fields.each(*operands, **eqn.params)]

    return Lookup(read)


def _scatter(eqn: Any) -> Lookup | None:
    """`table[ids]` and `jnp.take`, also when `vmap` made them from a dynamic slice."""
    numbers, (base, _, updates) = eqn.params["dimension_numbers"], eqn.invars
    shape, indexed = base.aval.shape, numbers.scatter_dims_to_operand_dims
    if numbers.operand_batching_dims or 0 not in indexed:
        return None
    sizes = iter(updates.aval.shape[axis] for axis in numbers.update_window_dims)
    window = [1 if i in numbers.inserted_window_dims else next(sizes) for i in range(len(shape))]
    if window != [1, *shape[1:]]:
        return None

    def read(_: jax.Array, indices: jax.Array, rows: jax.Array) -> list[Entries]:
        ids = kernel_ids(indices[..., indexed.index(0)], shape[0])
        if eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP:
            # An unsigned id that wrapped was too large, not too small.
            low = 0 if jnp.issubdtype(indices.dtype, jnp.signedinteger) else shape[0] - 1
            ids = jnp.where(ids < 0, low, jnp.minimum(ids, shape[0] - 1))
            inside = jnp.ones(ids.shape, bool)
        else:  # Any other start of a whole row is out of bounds, and drops it.
            others = np.flatnonzero(indexed)
            inside = jnp.all(indices[..., others] == 0, axis=-1)
        inside &= (ids >= 0) & (ids < shape[0])
        last = range(-len(numbers.update_window_dims), 0)
        rows = jnp.moveaxis(rows, numbers.update_window_dims, tuple(last))
        return [entries.of_rows(ids, inside, rows, shape)]

    return Lookup(read, base)


def _one_row(start: Any, row: jax.Array, shape: tuple[int, ...]) -> list[Entries]:
    return [entries.of_rows(jnp.reshape(start, 1), jnp.ones(1, bool), row, shape)]


def _dynamic_slice(eqn: Any) -> Lookup | None:
    """`table[id]`."""
    base, update, start, *_ = eqn.invars
    shape = base.aval.shape
    if update.aval.shape != (1, *shape[1:]):
        return None

    def read(_: jax.Array, row: jax.Array, start: jax.Array, *__: jax.Array) -> list[Entries]:
        last = min(shape[0] - 1, int(jnp.iinfo(start.dtype).max))
        return _one_row(jnp.clip(start, 0, last), row, shape)

    return Lookup(read, base, needs_zero_base=True, fixed=isinstance(start, Literal))


def _static_slice(eqn: Any) -> Lookup | None:
    """`table[0]`."""
    (operand, padding), shape = eqn.invars, eqn.outvars[0].aval.shape
    (before, after, _), *others = eqn.params["padding_config"]
    whole_row = operand.aval.shape == (1, *shape[1:]) and not any(map(any, others))
    if not (whole_row and is_zero(padding) and before >= 0 and after >= 0):
        return None
    return Lookup(lambda row, _: _one_row(np.uint32(before), row, shape), fixed=True)


_RULES: dict[Any, Callable[[Any], Lookup | None]] = {
    sums.pool_transpose.primitive: functools.partial(_ours, entries.of_sums),
    maxima.pick_transpose.primitive: functools.partial(_ours, entries.of_maxima),
    fields.take_transpose.primitive: _fields,
    jax.lax.scatter_add_p: _scatter,
    jax.lax.dynamic_update_slice_p: _dynamic_slice,
    jax.lax.pad_p: _static_slice,
}
