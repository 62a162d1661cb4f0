"""Resets and adds rows of a table together with their optimizer state."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base import compat, jaxprs
from jax_embag._base.limits import check_limits
from jax_embag._base.types import Array, Function, PyTree
from jax_embag._formats.bag_csr import kernel_ids
from jax_embag._primitives.check_ids import reporting_bad_ids
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import touched_rows
from jax_embag._validation import known_values
from jax_embag._validation.arrays import as_integers, as_reals, describe, require_vector
from jax_embag.optim import _checks, _draw_rows, _held_rows, _paths
from jax_embag.optim._held_rows import HeldRows
from jax_embag.optim._lazy import interpreter
from jax_embag.optim._lazy.row_values import Whole
from jax_embag.optim._leaves import Params, State
from jax_embag.optim._paths import Path


class _Reset(NamedTuple):
    """The rows to reset in one parameter. An id of `table.shape[0]` is padding."""

    table: Array
    ids: Array
    values: Array


def reset_rows(
    tx: optax.GradientTransformation,
    params: Params,
    state: State,
    rows: PyTree,
    values: PyTree,
    *,
    key: Array | None = None,
) -> tuple[Params, State]:
    """Sets some rows of the parameters, and gives those rows the optimizer's initial state.

    A row that a `Vocabulary` hands to a new key then inherits nothing, not even a gradient that
    waits in `multi_steps`. Under `jit`, with `params` and `state` donated, it works in place. State
    that the rows share, such as a step count or Wngrad's b, stays as it is.

    Args:
        tx: the optimizer that made `state`.
        params: the parameters.
        state: the optimizer's state.
        rows: a vector of rows, or a tree prefix of `params` that holds such vectors. A vector
            applies to every leaf below it, and those leaves must be equally tall. Leaves with None
            or without an entry are kept. Negative rows are ignored. A row past the end raises
            if it is known, and is printed on stderr and left out if it is traced.
        values: `[len(rows), ...]`, a scalar or an initializer, or a tree prefix of those. A row
            that is named more than once gets the last of its values. An initializer is a function
            of `(key, shape, dtype)`. It draws the rows at the scale that it has for their whole
            table, which in a stack is each row's own table.
        key: a random key, which an initializer needs.

    Returns:
        The new parameters and state.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx, params = je.optim.rowwise_adagrad(1.0), {"table": jnp.ones((3, 1))}
        >>> _, state = tx.update(params, tx.init(params))
        >>> params, state = je.optim.reset_rows(tx, params, state, {"table": [2, -1]}, 0.5)
        >>> print(params["table"][:, 0], state[0].m["table"])
        [1.  1.  0.5] [1. 1. 0.]
    """
    tx = _checks.as_transformation(tx)
    tables = _paths.arrays_by_path(params)
    rows_by_path = _paths.prefix_by_path(rows, "rows", tables)
    values_by_path = _paths.prefix_by_path(values, "values", tables)
    _require_one_height(rows_by_path, tables)
    resets, drawers = {}, {}
    for number, (path, (_, ids)) in enumerate(rows_by_path.items()):
        _, new_rows = values_by_path.get(path, ((), None))
        if callable(new_rows):
            drawers[path], new_rows = _drawer(new_rows, key, number, path, tables[path]), 0
        resets[path] = _checked(_name(path), tables[path], ids, new_rows)
    drawn = {path: resets.pop(path) for path in drawers}

    def write(carried: tuple[Params, State], resets: Mapping[Path, _Reset]) -> tuple[Params, State]:
        (params, state), tables = carried, _paths.arrays_by_path(carried[0])
        arrays = (
            touched_rows.put_at(x, resets[path].ids, resets[path].values) if path in resets else x
            for path, x in tables.items()
        )
        new = compat.flatten(params)[1].unflatten(arrays)
        # The interpreter finds the arrays of the initial state that hold one constant. Their rows
        # are known without building arrays as large as the table.
        initial = interpreter.call(tx.init, new)
        leaves = [_reset_leaf(*leaf, resets) for leaf in _side_by_side(state, initial, tables)]
        return new, compat.flatten(state)[1].unflatten(jax.tree.leaves(leaves))

    def write_drawn(carried: PyTree, ids: Mapping[Path, Array]) -> tuple[Params, State]:
        return write(carried, {x: _Reset(tables[x], ids[x], drawers[x](ids[x])) for x in ids})

    def run() -> PyTree:
        if not drawn:
            return write((params, state), resets)
        ids = {path: (x.ids, len(x.table)) for path, x in drawn.items()}
        carried = write((params, state), resets) if resets else (params, state)
        return _draw_rows.over_blocks(write_drawn, carried, ids, is_eager)

    is_eager = not compat.is_staging()
    new_params, new_state = jaxprs.without_dead_code(run)
    return new_params, new_state


def grow_state(tx: optax.GradientTransformation, state: State, params: Params) -> State:
    """Returns the optimizer's state for parameters that have gained rows at the end.

    The old rows keep their state, and the new rows get the optimizer's initial state.

    Args:
        tx: the optimizer that made `state`.
        state: the optimizer's state from before the parameters grew.
        params: the parameters as they are now.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx, table = je.optim.rowwise_adagrad(1.0), jnp.ones((2, 4))
        >>> _, state = tx.update(table, tx.init(table))
        >>> print(je.optim.grow_state(tx, state, jnp.ones((3, 4)))[0].m)
        [1. 1. 0.]
    """
    tables = _paths.arrays_by_path(params)
    leaves: list[PyTree] = []
    fresh = _checks.as_transformation(tx).init(params)
    for path, owner, old, initial in _side_by_side(state, fresh, tables):
        height = None if owner is None else next(iter(jnp.shape(tables[owner])), None)
        if isinstance(old, HeldRows):
            if len(initial.ids) != height:  # The parameter is now too tall for a slot for each row.
                old = _held_rows.compacted(old)
            leaves += [_grown(path, x, y, len(y)) for x, y in zip(old, initial, strict=True)]
        else:
            leaves.append(_grown(path, old, initial, height))
    return compat.flatten(state)[1].unflatten(jax.tree.leaves(leaves))


def _is_held(node: object) -> bool:
    return isinstance(node, HeldRows)


def _side_by_side(
    state: State, initial: State, tables: Iterable[Path]
) -> list[tuple[Path, Path | None, Any, Any]]:
    """Pairs each leaf of a state with the same leaf of the initial state.

    Returns each leaf's path, its parameter's path, its value and its initial value. The values are
    taken out of Flax's boxes, and a `HeldRows` counts as one leaf.
    """
    old, new = (_paths.arrays_by_path(x, _is_held) for x in (state, initial))
    if list(map(_paths.names_of, old)) != list(map(_paths.names_of, new)):
        raise ValueError(
            "The state is not this optimizer's for these parameters: it has the leaves "
            f"{[*map(jax.tree_util.keystr, old)]}, and not {[*map(jax.tree_util.keystr, new)]}. "
            "If tables were added or a stack has changed, use migrate_tables."
        )
    # Each `HeldRows` is replaced by one leaf, so that `owners` has the same paths as `new`.
    owners = _paths.owners(jax.tree.map(lambda _: 0, initial, is_leaf=_is_held), tables)
    return [
        (path, owners[new_path], HeldRows(*jax.tree.leaves(x)) if _is_held(x) else x, new[new_path])
        for (path, x), new_path in zip(old.items(), new, strict=True)
    ]


def _name(path: Path) -> str:
    return f"params{jax.tree_util.keystr(path)}"


def _require_one_height(rows: Mapping[Path, tuple[Path, PyTree]], tables: PyTree) -> None:
    """Refuses one vector of rows for leaves of different heights, since one is not the table."""
    firsts: dict[Path, Path] = {}
    for path, (entry, _) in rows.items():
        first = firsts.setdefault(entry, path)
        if jnp.shape(tables[path])[:1] != jnp.shape(tables[first])[:1]:
            raise ValueError(
                f"One vector of rows stands for both {_name(first)} and {_name(path)}, which have "
                f"the shapes {jnp.shape(tables[first])} and {jnp.shape(tables[path])}. Say which "
                "leaf to reset, with a tree such as {'table': rows}."
            )


def _drawer(
    initializer: Function, key: Array | None, number: int, path: Path, table: Array
) -> Function:
    """Draws new rows for the parameter at this path, which is the `number`th to be reset."""
    if key is None:
        raise TypeError("values holds an initializer, which needs a random key. Pass key.")
    shape, dtype = jnp.shape(table), jnp.result_type(table)
    heights = _paths.stacked_heights(path) or shape[:1]
    return _draw_rows.drawer(
        initializer, jax.random.fold_in(key, number), heights, shape[1:], dtype
    )


def _checked(name: str, table: Array, rows: PyTree, values: PyTree) -> _Reset:
    ids = require_vector(as_integers(rows, "rows"), "rows")
    shape = jnp.shape(table)
    check_limits(num_ids=ids.size, context=" in rows")
    if not shape:
        raise ValueError(f"{name} is a scalar, and has no rows to reset. Give it None in rows.")
    if (known := known_values.on_host(ids)) is not None:
        if (past := np.flatnonzero(known >= shape[0])).size:
            raise IndexError(
                f"rows[{past[0]}] is {known[past[0]]}, but {name} has {shape[0]} rows."
            )
        ids = np.where(known < 0, shape[0], known.astype(np.int64))
    if values is None:
        raise ValueError(f"rows names rows of {name}, but values has none for them.")
    new = as_reals(values, "values")
    if new.shape not in ((), (ids.size, *shape[1:])):
        raise ValueError(
            f"values is {describe(new)}, but {name} needs a scalar, or the shape "
            f"{(ids.size, *shape[1:])}. If it is to be kept, give it None in rows."
        )
    ids = meshes.replicate(jnp.asarray(ids))
    narrow = kernel_ids(ids, shape[0])
    if known is None:
        narrow = reporting_bad_ids(narrow, shape[0], is_padding=ids < 0)
    ids = jnp.where(narrow < 0, shape[0], narrow)
    if new.ndim:
        # The CPU writes rows in order. A GPU writes them all at once, and could mix two of them.
        ids = jax.lax.platform_dependent(ids, shape[0], cpu=lambda ids, _: ids, default=_last_only)
    return _Reset(table, ids, jnp.asarray(new))


def _last_only(ids: Array, padding: Array) -> Array:
    """Replaces each id that comes again later with padding: `[4, 1, 4]` gives `[padding, 1, 4]`."""
    order = jnp.argsort(ids, stable=True)
    ordered = ids[order]
    comes_again = jnp.append(ordered[:-1] == ordered[1:], False)
    return ids.at[order].set(jnp.where(comes_again, padding, ordered), unique_indices=True)


def _reset_leaf(
    path: Path, owner: Path | None, old: PyTree, initial: PyTree, resets: Mapping[Path, _Reset]
) -> PyTree:
    """Returns a leaf of the state, with its parameter's reset rows set to their initial values."""
    reset = None if owner is None else resets.get(owner)
    if isinstance(old, HeldRows):
        return old if reset is None else _held_rows.without(old, reset.ids, len(reset.table))
    shape = jnp.shape(old)
    if shape != jnp.shape(initial.array):
        raise ValueError(
            f"The state{jax.tree_util.keystr(path)} has the shape {shape}, but these parameters "
            f"need {jnp.shape(initial.array)}. If they have grown, call grow_state first."
        )
    if reset is not None and _paths.holds_rows(old, len(reset.table)):
        return touched_rows.put_at(old, reset.ids, _initial_rows(initial, reset.ids))
    # A leaf as large as a table probably holds that table's state in another layout, as with
    # `optax.flatten`, and would keep stale rows. Counters and random keys have under 3 elements.
    suspects = [x for table_path, x in resets.items() if owner in (None, table_path)]
    if any(math.prod(shape) >= max(x.table.size, 3) for x in suspects):
        raise ValueError(_no_rows_in(path, shape))
    return old


def _initial_rows(initial: Whole, ids: Array) -> Array:
    """Returns these rows of an array of the initial state, or a scalar if it is constant."""
    if initial.rest is not None:
        return jnp.asarray(initial.rest)
    rows = touched_rows.get_at(initial.array, ids, initial.array.dtype)
    return rows.reshape(ids.size, *initial.array.shape[1:])


def _grown(path: Path, old: Array, initial: Array, height: int | None) -> Array:
    """Extends an array of the state with the rows that only its initial value has."""
    before, after = jnp.shape(old), jnp.shape(initial)
    if before == after:
        return old
    if after[:1] != (height,) or len(before) != len(after):
        raise ValueError(_no_rows_in(path, before))
    if before[1:] != after[1:] or before[0] > after[0]:
        raise ValueError(
            f"The state{jax.tree_util.keystr(path)} has the shape {before}, and these parameters "
            f"need {after}. Parameters may only gain rows, at the end."
        )
    joined = jnp.concatenate([meshes.replicate(old), meshes.replicate(initial)[before[0] :]])
    return meshes.reshard_like(joined.astype(old.dtype), initial)


def _no_rows_in(path: Path, shape: tuple[int, ...]) -> str:
    return (
        f"The state{jax.tree_util.keystr(path)} has the shape {shape}, which does not hold a row "
        "for each row of one parameter. Keep this optimizer from the tables, with optax.partition."
    )
