"""Draws single rows from an initializer, at the scale that it has for a whole table.

An initializer such as `lecun_normal` takes its scale from the shape that it is given, so asking it
for a few rows would give the wrong scale, and asking for the table would cost the table. It is
therefore traced for one row and for the table. The two programs normally take the same steps, with
other constants. The first is then run with the constants of the second.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jax_embag._base import compat, flax_boxes, jaxprs, traversal
from jax_embag._base.types import Array, DType, Function, PyTree, Shape
from jax_embag._formats import segments
from jax_embag._validation.arrays import is_traced
from jax_embag.optim._lazy import elementwise_rules

# These treat all rows alike, and each row by itself, as long as their result has every row.
_BY_ROW = {*elementwise_rules.PRIMITIVES, "broadcast_in_dim", "random_bits", "reduce_sum"}
# Drawing a table of this many elements takes some milliseconds on a CPU.
_SLOW_ELEMENTS = 2**20
# A turn of the loop draws this share of the rows, or this many if that is more. With blocks of a
# fixed size, the turns' overhead doubled the time for a million ids of width 16.
_BLOCK_SHARE, _LEAST_BLOCK = 1 / 128, 256


def drawer(
    initializer: Function, key: Array, heights: Sequence[int], row_shape: Shape, dtype: DType
) -> Callable[[Array], Array]:
    """Returns a function from row numbers to new rows. A row depends only on `key` and its number.

    The rows are those of tables of these heights that lie end to end, as in a stack.
    """

    def draw(key: Array, height: int) -> Array:
        shape = height, *row_shape
        array = jnp.asarray(flax_boxes.unboxed(initializer(key, shape, dtype)), dtype)
        if array.shape != shape:
            raise ValueError(
                f"The initializer gave the shape {array.shape} when asked for {shape}."
            )
        return array

    def traced(height: int) -> ClosedJaxpr:
        with jax.disable_jit():  # The program is then flat.
            return jax.make_jaxpr(lambda key: draw(key, height))(key)

    tables = {height: traced(height) for height in dict.fromkeys(heights)}
    try:
        one_row = traced(1)
    except (TypeError, ValueError):  # It serves only the tables' shapes.
        one_row = None
    if one_row is None or not all(_is_by_row(one_row, table) for table in tables.values()):
        if sum(heights) * math.prod(row_shape) >= _SLOW_ELEMENTS:
            warnings.warn(
                "The initializer does not draw each row by itself, so every call draws the whole "
                "table to take a few rows from it, which is slow. Use one such as normal, uniform "
                "or variance_scaling.",
                stacklevel=2,
            )
        whole = jnp.concatenate([*map(draw, jax.random.split(key, len(heights)), heights)])
        return lambda rows: segments.take(whole, rows)

    by_table = list(zip(*(_constants(tables[height]) for height in heights), strict=True))

    def draw_row(row: Array) -> Array:
        table = (row >= np.cumsum(heights[:-1]).astype(row.dtype)).sum()
        constants = (x[0] if _are_equal(x) else jnp.stack(x)[table] for x in by_table)
        (values,) = traversal.interpret(
            one_row, [jax.random.fold_in(key, row)], jaxprs.rebind, lambda _: next(constants)
        )
        return jnp.asarray(values)[0]

    return jax.vmap(draw_row)


def over_blocks(
    write: Function, carried: PyTree, rows: Mapping[Any, tuple[Array, int]], is_eager: bool
) -> PyTree:
    """Calls `write(carried, {name: ids})` until it has seen every id that is not padding.

    `rows` has each table's ids and its height, which is also the id that pads. Few of a batch's
    keys are new, and a CPU draws slowly, so there a loop visits only the blocks that name a row. A
    GPU draws for all the ids at once, since a loop would wait for the host. So does an eager
    call, which would compile its loop each time.
    """
    sizes = [ids.size for ids, _ in rows.values()]
    is_long = all(isinstance(size, int) for size in sizes) and max(sizes) > _LEAST_BLOCK
    if is_eager or not is_long or jax.default_backend() != "cpu":
        return write(carried, {name: ids for name, (ids, _) in rows.items()})
    blocks, counts = {}, []
    for name, (ids, height) in rows.items():
        size = max(int(ids.size * _BLOCK_SHARE) // len(rows), _LEAST_BLOCK)
        # The last block is all padding, for the turns in which only other tables have rows left.
        padding = -ids.size % size + size
        padded = jnp.pad(ids, (0, padding), constant_values=height).reshape(-1, size)
        is_used = ((padded >= 0) & (padded < height)).any(1)
        blocks[name] = padded, jnp.flatnonzero(is_used, size=len(padded), fill_value=-1)
        counts.append(is_used.sum())

    def turn(i: Array, carried: PyTree) -> PyTree:
        chosen = {name: ids[segments.take(order, i)] for name, (ids, order) in blocks.items()}
        return write(carried, chosen)

    return jax.lax.fori_loop(0, jnp.stack(counts).max(), turn, carried)


def _constants(program: ClosedJaxpr) -> list[PyTree]:
    """The program's constants, in the order in which `traversal.interpret` reads them."""
    jaxpr, consts = compat.open_jaxpr(program)
    atoms = [*(x for eqn in jaxpr.eqns for x in eqn.invars), *jaxpr.outvars]
    return [*consts, *(x.val for x in atoms if isinstance(x, Literal))]


def _are_equal(values: Sequence[PyTree]) -> bool:
    first = values[0]
    return all(x is first or (not is_traced(x) and np.array_equal(x, first)) for x in values)


def _is_by_row(one_row: ClosedJaxpr, table: ClosedJaxpr) -> bool:
    """Whether the table's program takes the steps of the one for a row, for each row by itself."""
    steps, constants = [], []
    for program in one_row, table:
        steps.append([eqn.primitive for eqn in program.eqns])
        constants.append([*map(np.shape, _constants(program))])
    if steps[0] != steps[1] or constants[0] != constants[1]:
        return False
    return all(map(_step_is_by_row, one_row.eqns, table.eqns)) and _uses_only_its_key(table)


def _uses_only_its_key(program: ClosedJaxpr) -> bool:
    """Whether all random bits come from the given key. Another would give each row the same."""
    jaxpr, _ = compat.open_jaxpr(program)
    from_key = set(jaxpr.invars)
    for eqn in jaxpr.eqns:
        if any(x in from_key for x in eqn.invars if not isinstance(x, Literal)):
            from_key.update(eqn.outvars)
        elif eqn.primitive.name == "random_bits":
            return False
    return True


def _step_is_by_row(for_row: JaxprEqn, for_table: JaxprEqn) -> bool:
    def has_rows(atoms: str) -> list[bool]:
        pairs = zip(getattr(for_row, atoms), getattr(for_table, atoms), strict=True)
        return [x.aval.shape != y.aval.shape for x, y in pairs]

    if not any(has_rows("invars") + has_rows("outvars")):
        return str(for_row.params) == str(for_table.params)
    return for_table.primitive.name in _BY_ROW and all(has_rows("outvars"))
