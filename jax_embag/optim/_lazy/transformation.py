"""`lazy`: runs an optax transformation that treats rows separately on the touched rows alone."""

import contextlib
import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag import tree as sparse_tree
from jax_embag._base import compat, jaxprs
from jax_embag._base.promotion import is_float
from jax_embag._base.types import Array, Function, PyTree, Shape
from jax_embag._primitives.read_barrier import read_barrier, wait_if_used
from jax_embag._primitives.run_kernels import run_sums
from jax_embag._sparse import touched_rows
from jax_embag._sparse.sparse_rows import SparseRows, runs_for, runs_of, with_gradient
from jax_embag.optim import _checks, _leaves, _paths, _rounding
from jax_embag.optim._lazy import interpreter
from jax_embag.optim._lazy.row_values import Axis, Mixed, MixesRows, Rows, Table, Value, Whole
from jax_embag.optim._leaves import Leaf, Params, State, Updates

_ACCUMULATORS = (optax.MultiStepsState, optax.ApplyEvery)


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Runs `tx` on the rows that a `SparseRows` gradient touches, and on array leaves as usual.

    The touched rows get the step and the state that `tx` gives them for the dense gradient. The
    other rows and their state stay as they are, so momentum and decay act on a row only in the
    steps that touch it. Counters and schedules advance at every step. Functions that make labels
    or masks see each table at its full shape.

    Args:
        tx: a transformation in which untouched rows do not affect the touched ones. It may reduce
            over a gradient, as clipping does, and do anything with the leaves whose gradients are
            arrays. It gets parameters and gradients in at least float32, but
            `stochastic_rounding` in it still rounds to each parameter's stored type.

    Returns:
        A transformation with the state of `tx`. Its `update` reads the program that `tx` traces to,
        and raises a `ValueError` if that needs whole tables, as those of `adafactor` and `lamb` do.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> import optax
        >>> tx = je.optim.lazy(optax.sgd(1.0, momentum=0.5))
        >>> state = tx.init(jnp.zeros(2))
        >>> for row in (0, 1, 0):
        ...     update, state = tx.update(je.SparseRows.from_rows([row], [1.0], (2,)), state)
        >>> print(update.todense())
        [-1.5  0. ]
    """
    inner = _checks.as_transformation(tx)

    def update(
        updates: Updates, state: State, params: Params = None, **extra: object
    ) -> tuple[Updates, State]:
        rule = functools.partial(inner.update, **extra)
        state = _rounding.with_types(state, updates if params is None else params)
        if any(map(_leaves.is_sparse, sparse_tree.leaves(updates))):
            steps, state = _sparse_step(inner, rule, updates, state, params)
        else:
            steps, state = rule(sparse_tree.map(_leaves.widened, updates), state, _widened(params))
        steps = sparse_tree.map(lambda g, step: _leaves.narrowed(step, g), updates, steps)
        return steps, _rounding.without_types(state)

    return optax.GradientTransformationExtraArgs(lambda p: inner.init(_widened(p)), update)


def _widened(params: Params) -> Params:
    return jax.tree.map(lambda p: _leaves.widened(p) if is_float(_leaves.type_of(p)) else p, params)


def _sparse_step(
    tx: optax.GradientTransformation, rule: Function, updates: Updates, state: State, params: Params
) -> tuple[Updates, State]:
    """Gathers the touched rows, runs `rule` on them, and writes the new state's rows back."""
    gradients, tree = compat.flatten(updates, is_leaf=_leaves.is_sparse)
    arrays = [None] * len(gradients) if params is None else tree.flatten_up_to(params)
    axes = [_row_axis(*pair) for pair in zip(gradients, arrays, strict=True)]
    paths = _paths.arrays_by_path(updates, _leaves.is_sparse)
    axis_of: dict[_paths.Path | None, Axis | None] = dict(zip(paths, axes, strict=True))
    owners = _paths.owners(state, paths)

    def step(rule: Function) -> tuple[Updates, State]:
        gradient_rows = tree.unflatten(map(_gradient_rows, gradients, axes))
        read, barriers = zip(*map(_parameter_rows, arrays, axes), strict=True)
        param_rows = None if params is None else tree.unflatten(read)
        state_rows = compat.flatten(state)[1].unflatten(
            _state_rows(leaf, axis_of.get(owners[path]))
            for path, leaf in _paths.arrays_by_path(state).items()
        )
        steps, new_state = interpreter.call(rule, gradient_rows, state_rows, param_rows)
        _refuse_accumulators(new_state)
        leaves = map(_as_update, tree.flatten_up_to(steps), gradients, axes, barriers)
        return tree.unflatten(leaves), _written_back(new_state, state_rows, state)

    try:
        steps, new_state = jaxprs.without_dead_code(lambda: step(rule))
    except jax.errors.ConcretizationTypeError:  # Outside `jit`, a schedule may branch in Python.
        eager_rule = jax.ensure_compile_time_eval()(rule)
        steps, new_state = jaxprs.without_dead_code(lambda: step(eager_rule))
    except TypeError:  # If the cause is a state made for other parameters, say so.
        _check_state(tx, updates, state)
        raise
    return steps, new_state


def _row_axis(gradient: PyTree, param: Array | None) -> Axis | None:
    if not isinstance(gradient, SparseRows):
        return None
    if param is not None:
        _checks.check_param(param, gradient)
    runs = runs_of(gradient) if param is None else runs_for(gradient, param)
    return Axis(Table(runs, gradient.shape[0]), 0)


def _gradient_rows(gradient: PyTree, axis: Axis | None) -> PyTree:
    if axis is None:
        return _leaves.widened(gradient)
    sums = run_sums(axis.table.runs).reshape(axis.short(gradient.shape))
    return Rows(sums, axis, np.zeros((), sums.dtype)[()])


def _parameter_rows(param: PyTree, axis: Axis | None) -> tuple[PyTree, PyTree]:
    """Returns the parameter's touched rows, and a barrier to multiply its update by.

    The barrier is a 1 that is ready once the loss and this function have read the table. An update
    need not depend on those reads, and XLA would then copy the table to keep the old rows readable.
    """
    if axis is None:
        return _widened(param), None
    runs = axis.table.runs
    barrier = read_barrier(runs.scale)
    if param is None:
        return None, barrier
    rows = touched_rows.get(runs, param, runs.values.dtype).reshape(axis.short(param.shape))
    barrier, rows = wait_if_used(barrier, rows)
    return Rows(rows, axis), barrier


def _state_rows(leaf: PyTree, axis: Axis | None) -> PyTree:
    if axis is None or not _paths.holds_rows(leaf, axis.table.height):
        return leaf
    return Rows(axis.gather(jnp.asarray(leaf)), axis)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"lazy needs a row-separable transformation, but this one {reason}. Keep it to the "
        "parameters whose gradients are arrays, with optax.partition, or give it todense()."
    )


def _rows_of(value: Value, axis: Axis | None, shape: Shape, what: str) -> Array:
    """Returns the touched rows of a result whose full shape must be `shape`, or raises.

    Without an axis, it returns the entire array. `what` names the result in errors.
    """
    if isinstance(value, Mixed):
        _refuse(f"lets untouched rows affect {what}: see `{value.primitive}` at {value.source}")
    if axis is None and isinstance(value, Whole):
        return value.array
    got = jnp.shape(value.array) if isinstance(value, Whole) else value.full_type.shape
    if axis is not None and got == shape:
        with contextlib.suppress(MixesRows):
            return value.take(axis)
    _refuse(f"gives {what} the shape {got}, which does not hold a row for each row of its table")


def _as_update(value: Value, gradient: PyTree, axis: Axis | None, barrier: Array) -> Leaf:
    step = _rows_of(value, axis, np.shape(gradient), "an update")
    if axis is None:
        return step
    runs = axis.table.runs
    sums = axis.filled(step, 0).reshape(runs.rows.size, runs.values.shape[1])
    return with_gradient(gradient, runs.with_sums(sums).scaled(barrier))


def _written_back(new_rows: State, old_rows: State, state: State) -> State:
    """Writes the touched rows of the new state into the arrays of `state`.

    `old_rows` is the state that the interpreter was given, and `new_rows` the one it returned.
    """
    new_leaves, tree = compat.flatten(new_rows)
    leaves = []
    for new, old, array in zip(new_leaves, *map(jax.tree.leaves, (old_rows, state)), strict=True):
        if new is old:
            leaves.append(array)
            continue
        axis = next((x.axis._replace(position=0) for x in (old, new) if isinstance(x, Rows)), None)
        rows = _rows_of(new, axis, jnp.shape(array), "its state")
        leaves.append(rows if axis is None else touched_rows.put(axis.table.runs, array, rows))
    return tree.unflatten(leaves)


def _refuse_accumulators(state: State) -> None:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _ACCUMULATORS))
    held = jax.tree.leaves([node for node in nodes if isinstance(node, _ACCUMULATORS)])
    if not all(isinstance(x, Whole) for x in held):
        raise ValueError(
            "lazy needs a row-separable transformation, but MultiSteps and apply_every would hold "
            "a row's gradient back until the row came again. Use multi_steps(lazy(tx), ...)."
        )


def _check_state(tx: optax.GradientTransformation, updates: Updates, state: State) -> None:
    like = sparse_tree.map(
        lambda g: jax.ShapeDtypeStruct(np.shape(g), _leaves.wide_type(g)), updates
    )
    wanted, got = (
        [*map(np.shape, jax.tree.leaves(x))] for x in (jax.eval_shape(tx.init, like), state)
    )
    if wanted != got:
        raise ValueError(
            f"The optimizer's state has the shapes {got}, but these gradients need {wanted}. Make "
            "it with this optimizer's init, from the same parameters."
        )
