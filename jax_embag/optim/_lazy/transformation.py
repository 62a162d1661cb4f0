"""`lazy`: any row-separable optax transformation, on the touched rows alone."""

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
from jax_embag._sparse.sparse_rows import SparseRows, runs_for, runs_of, with_runs
from jax_embag.optim import _leaves, _paths
from jax_embag.optim._lazy import interpreter
from jax_embag.optim._lazy.row_values import Axis, Mixed, MixesRows, Rows, Table, Value, Whole
from jax_embag.optim._leaves import Params, State, Updates
from jax_embag.optim._rounding import StochasticRoundingState
from jax_embag.optim._stored_types import StepAndTypes

_ACCUMULATORS = (optax.MultiStepsState, optax.ApplyEvery)


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Runs `tx` on the rows that a `SparseRows` gradient touches, and on array leaves as usual.

    The touched rows get the step and the state that `tx` gives them for the dense gradient. The
    other rows and their state stay as they are, so momentum and decay act on a row only in the
    steps that touch it. Counters and schedules advance at every step. Labels and masks see whole
    tables.

    Args:
        tx: a transformation in which untouched rows do not affect the touched ones. It may reduce
            over a gradient, as clipping does, and do anything with the leaves whose gradients are
            arrays. It gets parameters and gradients in at least float32, but
            `stochastic_rounding` in it still rounds to each parameter's own type.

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
    inner = _leaves.as_transformation(tx)

    def update(
        updates: Updates, state: State, params: Params = None, **extra: object
    ) -> tuple[Updates, State]:
        rule, gradients = functools.partial(inner.update, **extra), sparse_tree.leaves(updates)
        stored = updates if params is None else params
        state = _replaced(state, StochasticRoundingState, lambda x: StepAndTypes.of(x.step, stored))
        if any(map(_leaves.is_sparse, gradients)):
            steps, state = _sparse_step(inner, rule, updates, state, params)
        else:
            steps, state = rule(sparse_tree.map(_leaves.widened, updates), state, _widened(params))
        steps = sparse_tree.map(lambda g, step: _leaves.narrowed(step, g), updates, steps)
        return steps, _replaced(state, StepAndTypes, lambda x: StochasticRoundingState(x.step))

    return optax.GradientTransformationExtraArgs(lambda p: inner.init(_widened(p)), update)


def _replaced(state: State, kind: type, change: Function) -> State:
    """The state with each node of this kind changed."""
    nodes, tree = compat.flatten(state, is_leaf=lambda node: isinstance(node, kind))
    return tree.unflatten(change(node) if isinstance(node, kind) else node for node in nodes)


def _widened(params: Params) -> Params:
    return jax.tree.map(lambda p: _leaves.widened(p) if is_float(_leaves.type_of(p)) else p, params)


def _sparse_step(
    tx: optax.GradientTransformation, rule: Function, updates: Updates, state: State, params: Params
) -> tuple[Updates, State]:
    gradients, tree = compat.flatten(updates, is_leaf=_leaves.is_sparse)
    arrays = [None] * len(gradients) if params is None else tree.flatten_up_to(params)
    axes = [_row_axis(*pair) for pair in zip(gradients, arrays, strict=True)]
    paths = _paths.arrays_by_path(updates, _leaves.is_sparse)
    tables: dict[_paths.Path | None, Axis | None] = dict(zip(paths, axes, strict=True))
    owners = _paths.owners(state, paths)
    held = [(tables.get(owners[path]), x) for path, x in _paths.arrays_by_path(state).items()]

    def step(rule: Function) -> tuple[list[PyTree], State]:
        given = [*map(_gradient_rows, gradients, axes)]
        read = [*map(_parameter_rows, arrays, axes)]
        own = compat.flatten(state)[1].unflatten(_state_rows(*x) for x in held)
        own_params = None if params is None else tree.unflatten(x for x, _ in read)
        steps, new = interpreter.call(rule, tree.unflatten(given), own, own_params)
        _refuse_accumulators(new)
        results = map(_step_of, tree.flatten_up_to(steps), gradients, axes)
        waits = [one for _, one in read]
        return list(zip(results, waits, strict=True)), _stored(new, own, state)

    try:
        results, state = jaxprs.without_dead_code(lambda: step(rule))
    except jax.errors.ConcretizationTypeError:  # Outside `jit`, a schedule may branch in Python.
        results, state = jaxprs.without_dead_code(
            lambda: step(jax.ensure_compile_time_eval()(rule))
        )
    except TypeError:
        _check_state(tx, updates, state)
        raise
    steps = [
        x if axis is None else with_runs(g, axis.table.runs.with_sums(x).scaled(one))
        for (x, one), g, axis in zip(results, gradients, axes, strict=True)
    ]
    return tree.unflatten(steps), state


def _row_axis(gradient: PyTree, param: Array | None) -> Axis | None:
    if not isinstance(gradient, SparseRows):
        return None
    if param is not None:
        _leaves.check_param(param, gradient)
    runs = runs_of(gradient) if param is None else runs_for(gradient, param)
    return Axis(Table(runs, gradient.shape[0]), 0)


def _gradient_rows(gradient: PyTree, axis: Axis | None) -> PyTree:
    if axis is None:
        return _leaves.widened(gradient)
    sums = run_sums(axis.table.runs).reshape(axis.short(gradient.shape))
    return Rows(sums, axis, np.zeros((), sums.dtype)[()])


def _parameter_rows(param: PyTree, axis: Axis | None) -> tuple[PyTree, PyTree]:
    """Also gives a 1 that waits for the loss's reads of the table, and for this one.

    An update need not depend on either, and XLA would then copy the table to keep them in order.
    """
    if axis is None:
        return _widened(param), None
    runs = axis.table.runs
    one = read_barrier(runs.scale)
    if param is None:
        return None, one
    rows = touched_rows.get(runs, param, runs.values.dtype).reshape(axis.short(param.shape))
    one, rows = wait_if_used(one, rows)
    return Rows(rows, axis), one


def _state_rows(axis: Axis | None, leaf: PyTree) -> PyTree:
    if axis is None or not _paths.holds_rows(leaf, axis.table.height):
        return leaf
    return Rows(axis.gather(jnp.asarray(leaf)), axis)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"lazy needs a row-separable transformation, but this one {reason}. Keep it to the "
        "parameters whose gradients are arrays, with optax.partition, or give it todense()."
    )


def _rows_of(value: Value, axis: Axis | None, shape: Shape, what: str) -> Array:
    """The touched rows of a result that must have this shape. Without an axis, all of it."""
    if isinstance(value, Mixed):
        _refuse(f"lets untouched rows affect {what}: see `{value.primitive}` at {value.source}")
    if axis is None and isinstance(value, Whole):
        return value.array
    got = jnp.shape(value.array) if isinstance(value, Whole) else value.full_type.shape
    if axis is not None and got == shape:
        with contextlib.suppress(MixesRows):
            return value.take(axis)
    _refuse(f"gives {what} the shape {got}, which does not hold a row for each row of its table")


def _step_of(value: Value, gradient: PyTree, axis: Axis | None) -> PyTree:
    step = _rows_of(value, axis, np.shape(gradient), "an update")
    if axis is None:
        return step
    runs = axis.table.runs
    return axis.filled(step, 0).reshape(runs.rows.size, runs.values.shape[1])


def _stored(new: State, given: State, state: State) -> State:
    """The new state, with the touched rows written into the old one's arrays."""
    values, tree = compat.flatten(new)
    leaves = []
    for value, own, old in zip(values, *map(jax.tree.leaves, (given, state)), strict=True):
        if value is own:
            leaves.append(old)
            continue
        axis = next(
            (x.axis._replace(position=0) for x in (own, value) if isinstance(x, Rows)), None
        )
        rows = _rows_of(value, axis, jnp.shape(old), "its state")
        leaves.append(rows if axis is None else touched_rows.put(axis.table.runs, old, rows))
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
