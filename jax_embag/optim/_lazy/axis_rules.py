"""How each primitive that moves or reduces axes acts on the touched rows.

A rule gets an equation, its operands, and the row axis of the first operand that is `Rows`. It
raises `MixesRows` if the result depends on untouched rows whose values are unknown. A primitive
without a rule is assumed to mix rows.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_embag._base import jaxprs
from jax_embag._base.compat import type_of_atom
from jax_embag._base.types import Array, Shape
from jax_embag._sharding import mesh as meshes
from jax_embag.optim._lazy.row_values import Axis, Known, MixesRows, Rest, Rows, Whole, is_zero

Operands = Sequence[Known]
Rule = Callable[[JaxprEqn, Operands, Axis], Sequence[Known]]


def _require(keeps_rows_apart: bool) -> None:
    if not keeps_rows_apart:
        raise MixesRows


def _shapes(eqn: JaxprEqn) -> tuple[Shape, Shape]:
    """Returns the full shapes of the first operand and of the first result."""
    return type_of_atom(eqn.invars[0]).shape, type_of_atom(eqn.outvars[0]).shape


def _moved(eqn: JaxprEqn, x: Known, axis: Axis, position: int, size_name: str = "") -> list[Known]:
    """Runs an equation that moves the row axis to `position`.

    `size_name` names the equation's parameter that holds a full shape, which is made short.
    """
    moved = axis._replace(position=position)
    sizes = {size_name: moved.short(eqn.params[size_name])} if size_name else {}
    return [Rows(jaxprs.rebind(eqn, [x.take(axis)], **sizes)[0], moved, x.rest)]


def _broadcast(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    before, after = _shapes(eqn)
    position = eqn.params["broadcast_dimensions"][axis.position]
    _require(before[axis.position] == after[position])
    return _moved(eqn, operands[0], axis, position, "shape")


def _transpose(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    return _moved(eqn, operands[0], axis, eqn.params["permutation"].index(axis.position))


def _reshape(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    """Finds the axis of the result that runs over the rows.

    Its length must be a multiple of the table's height, and the axes before it must have as many
    elements as those before the old row axis.
    """
    before, after = _shapes(eqn)
    leading, height = math.prod(before[: axis.position]), axis.table.height
    fitting = [
        i
        for i, size in enumerate(after)
        if math.prod(after[:i]) == leading and (size == height or (height and size % height == 0))
    ]
    _require(bool(fitting) and eqn.params["dimensions"] is None)
    return _moved(eqn, operands[0], axis, fitting[0], "new_sizes")


def _without(axes: Sequence[int], axis: Axis) -> int:
    """Returns the position of the row axis once these axes have been removed."""
    return axis.position - sum(i < axis.position for i in axes)


def _squeeze(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    _require(axis.position not in eqn.params["dimensions"])
    return _moved(eqn, operands[0], axis, _without(eqn.params["dimensions"], axis))


def _slice(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    before, after = _shapes(eqn)
    _require(before[axis.position] == after[axis.position])
    return _moved(eqn, operands[0], axis, axis.position, "limit_indices")


def _pad(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    x, padding = operands
    _require(not any(eqn.params["padding_config"][axis.position]))
    assert isinstance(padding, Whole)  # It is a scalar.
    return [Rows(jaxprs.rebind(eqn, [x.take(axis), padding.array])[0], axis)]


def _gather(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    """Allows a gather within the rows, with separate indices for each row or the same for all."""
    (x, indices), numbers = operands, eqn.params["dimension_numbers"]
    _require(isinstance(x, Rows) and axis.position not in numbers.start_index_map)
    sizes = eqn.params["slice_sizes"]
    if axis.position in numbers.operand_batching_dims:
        pair = numbers.operand_batching_dims.index(axis.position)
        index_axis = axis._replace(position=numbers.start_indices_batching_dims[pair])
        chosen = indices.take(index_axis)
        others = [i for i in range(len(_shapes(eqn)[1])) if i not in numbers.offset_dims]
        position = others[index_axis.position]
    elif isinstance(indices, Whole) and sizes[axis.position] == _shapes(eqn)[0][axis.position] > 1:
        dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
        chosen, sizes = indices.array, axis.short(sizes)
        position = numbers.offset_dims[_without(dropped, axis)]
    else:
        raise MixesRows
    (picked,) = jaxprs.rebind(eqn, meshes.vary_together([x.take(axis), chosen]), slice_sizes=sizes)
    return [Rows(picked, axis._replace(position=position))]


def _along_other_axes(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    """Allows a primitive such as `sort` or `cumsum` along any axes but the row axis."""
    name = next(x for x in ("axes", "axis", "dimension", "dimensions") if x in eqn.params)
    axes = np.atleast_1d(eqn.params[name]).tolist()
    _require(axis.position not in axes)
    results = jaxprs.rebind(eqn, meshes.vary_together([x.take(axis) for x in operands]))
    moved = axis._replace(position=_without(axes, axis)) if name == "axes" else axis
    return [Rows(x, moved) for x in results]


# For each reduction: a function that joins two partial results, and one that reduces `count` copies
# of a scalar.
REDUCTIONS: dict[str, tuple[Callable[[Array, Rest], Array], Callable[[Rest, int], Rest]]] = {
    "reduce_sum": (jnp.add, lambda x, count: x * np.asarray(count).astype(x.dtype)[()]),
    "reduce_prod": (jnp.multiply, lambda x, count: jnp.power(x, float(count)).astype(x.dtype)),
    "reduce_max": (jnp.maximum, lambda x, _: x),
    "reduce_min": (jnp.minimum, lambda x, _: x),
    "reduce_and": (jnp.bitwise_and, lambda x, _: x),
    "reduce_or": (jnp.bitwise_or, lambda x, _: x),
}


def _reduce(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    """Reduces the touched rows. A reduction over the row axis also needs the value's `rest`."""
    (x,) = operands
    axes, shape = eqn.params["axes"], _shapes(eqn)[0]
    join, total_of = REDUCTIONS[eqn.primitive.name]
    count = math.prod(shape[i] for i in axes)
    if axis.position not in axes:
        rest = None if x.rest is None else total_of(x.rest, count)
        moved = axis._replace(position=_without(axes, axis))
        return [Rows(jaxprs.rebind(eqn, [x.take(axis)])[0], moved, rest)]
    _require(x.rest is not None)
    (total,) = jaxprs.rebind(eqn, [axis.filled(x.take(axis), x.rest)])
    missing = count - math.prod(axis.short(shape)[i] for i in axes)
    return [Whole.of(total if missing == 0 else join(total, total_of(x.rest, missing)))]


def _dot(eqn: JaxprEqn, operands: Operands, axis: Axis) -> Sequence[Known]:
    """Multiplies the touched rows. A sum over the row axis needs an operand whose `rest` is 0."""
    contracted, batched = eqn.params["dimension_numbers"]
    side = 0 if isinstance(operands[0], Rows) else 1
    has_zeros = any(is_zero(x.rest) for x in operands)
    rest = np.zeros((), type_of_atom(eqn.outvars[0]).dtype)[()] if has_zeros else None

    def product(parts: Sequence[Array]) -> Array:
        return jaxprs.rebind(eqn, meshes.vary_together(parts))[0]

    for pairs in (contracted, batched):
        if axis.position not in pairs[side]:
            continue
        pair = list(pairs[side]).index(axis.position)
        axes = [axis._replace(position=positions[pair]) for positions in pairs]
        parts = [x.take(along) for x, along in zip(operands, axes, strict=True)]
        if pairs is batched:
            return [Rows(product(parts), axis._replace(position=pair), rest)]
        _require(has_zeros)
        parts = [along.filled(x, 0) for x, along in zip(parts, axes, strict=True)]
        return [Whole.of(product(parts))]

    _require(isinstance(operands[1 - side], Whole))
    parts = [x.array if isinstance(x, Whole) else x.short for x in operands]
    # The result has the batch's axes, then the left operand's other axes, then the right one's.
    earlier = parts[0].ndim - len(contracted[0]) if side else len(batched[0])
    position = earlier + _without([*contracted[side], *batched[side]], axis)
    return [Rows(product(parts), axis._replace(position=position), rest)]


_SCANS = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": _squeeze,
    "transpose": _transpose,
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(_SCANS, _along_other_axes),
    **dict.fromkeys(("argmax", "argmin", "concatenate", "rev"), _along_other_axes),
    **dict.fromkeys(("sort", "split", "top_k"), _along_other_axes),
}


def on_whole_arrays(eqn: JaxprEqn, operands: Sequence[Whole]) -> Sequence[Whole]:
    """Runs an equation that has no `Rows` among its operands.

    A broadcast or random bits may be as large as a table, so they get a recipe for their rows.
    """
    name = eqn.primitive.name
    results = jaxprs.rebind(eqn, [x.array for x in operands])
    if name not in ("broadcast_in_dim", "random_bits"):
        return [Whole.of(x) for x in results]
    (x,), (before, after) = operands, _shapes(eqn)

    def recipe(axis: Axis) -> Array:
        places = list(eqn.params.get("broadcast_dimensions", range(len(before))))
        source = x.array
        if axis.position in places and before[places.index(axis.position)] == after[axis.position]:
            source = x.take(axis._replace(position=places.index(axis.position)))
        return jaxprs.rebind(eqn, [source], shape=axis.short(after)[-len(eqn.params["shape"]) :])[0]

    if name == "broadcast_in_dim":
        return [Whole(results[0], x.rest, recipe)]
    return [Whole.of(results[0]) if before or not after else Whole(results[0], None, recipe)]
