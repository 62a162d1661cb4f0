"""`multi_steps`: accumulates gradients at a cost that grows with the ids, not with the table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag import tree as sparse_tree
from jax_embag._base import compat
from jax_embag._base.types import Array, PyTree
from jax_embag._formats.bag_csr import NO_ROW
from jax_embag._primitives.read_barrier import read_barrier
from jax_embag._sparse import sparse_rows
from jax_embag._sparse.sparse_rows import SparseRows
from jax_embag._validation.arrays import describe
from jax_embag._validation.scalars import integer
from jax_embag.optim import _checks, _held_rows, _leaves
from jax_embag.optim._held_rows import HeldRows
from jax_embag.optim._leaves import Leaf, Params, Updates
from jax_embag.optim._update_if import update_if

_MAX_STEPS = 2**31 - 1  # The state counts micro-batches in int32.


def multi_steps(
    tx: optax.GradientTransformation, every_k: int, *, max_ids: PyTree
) -> optax.GradientTransformation:
    """`optax.MultiSteps`: gives `tx` the mean of every `every_k` gradients.

    The steps in between touch no row, and give zeros for arrays. A leaf with more than
    `every_k * max_ids` rows is held as that many ids and rows, and so needs `SparseRows` gradients.

    Args:
        tx: one of this package's optimizers, or one of optax's inside `lazy`.
        every_k: the number of micro-batches in a step.
        max_ids: a bound on the length of one micro-batch's `gradient.rows()[0]`, which is its
            number of ids, padding included. It is a number, or a tree prefix of the parameters with
            None for the parameters whose gradients are arrays.

    Returns:
        An `optax.GradientTransformation`. Its state is an `optax.MultiStepsState`, with a
        `HeldRows` for each leaf that has a bound. More ids than the bound raise while tracing.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> tx = je.optim.multi_steps(je.optim.sgd(1.0), 2, max_ids=1)
        >>> state = tx.init(jnp.zeros(3))
        >>> for row in (0, 2):
        ...     update, state = tx.update(je.SparseRows.from_rows([row], [4.0], (3,)), state)
        ...     print(update.todense())
        [0. 0. 0.]
        [-2.  0. -2.]
    """
    inner = _checks.as_transformation(tx)
    count = integer(every_k, "every_k", least=1, most=_MAX_STEPS)
    max_ids = jax.tree.map(lambda limit: integer(limit, "max_ids", least=1), max_ids)

    def init(params: Params) -> optax.MultiStepsState:
        limits = iter(compat.broadcast_prefix(max_ids, params))
        held = _leaves.map_unboxed(lambda param: _empty(param, next(limits), count), params)
        counters = [jnp.zeros((), np.int32) for _ in range(2)]
        return optax.MultiStepsState(*counters, inner.init(params), held)

    def update(
        updates: Updates, state: optax.MultiStepsState, params: Params = None, **extra: object
    ) -> tuple[Updates, optax.MultiStepsState]:
        gradients, tree = compat.flatten(updates, is_leaf=_leaves.is_sparse)
        paths = [path for path, _ in jax.tree.leaves_with_path(updates, is_leaf=_leaves.is_sparse)]
        old, layout = compat.flatten(state.acc_grads, is_leaf=lambda x: isinstance(x, HeldRows))
        held = []
        limits = compat.broadcast_prefix(max_ids, updates, _leaves.is_sparse)
        for path, gradient, before, limit in zip(paths, gradients, old, limits, strict=True):
            _check(f"The gradient{jax.tree_util.keystr(path)}", gradient, before, limit, count)
            held.append(_added(before, gradient, state.mini_step, limit))

        def means(is_due: bool | Array) -> Updates:
            pairs = zip(held, gradients, strict=True)
            return tree.unflatten(_mean(*pair, count, is_due) for pair in pairs)

        is_last = state.mini_step == count - 1
        steps, inner_state = update_if(
            is_last,
            lambda *args: inner.update(*args, params, **extra),
            means,
            state.inner_opt_state,
        )
        # The gradients come from reads of the tables. Unless the writes wait, XLA copies a table.
        barrier = read_barrier(state.mini_step, *jax.tree.leaves(held))
        steps = sparse_tree.map(lambda x: x * barrier if _leaves.is_sparse(x) else x, steps)
        return steps, state._replace(
            mini_step=(state.mini_step + 1) % count,
            gradient_step=jnp.where(
                is_last, optax.safe_increment(state.gradient_step), state.gradient_step
            ),
            inner_opt_state=inner_state,
            acc_grads=layout.unflatten(held),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _empty(param: Array, limit: int | None, count: int) -> Array | HeldRows:
    if limit is None or not jnp.shape(param):
        return jnp.zeros_like(param, _leaves.wide_type(param))
    return _held_rows.empty(param, limit * count)


def _check(
    name: str, gradient: Leaf, held: Array | HeldRows, limit: int | None, count: int
) -> None:
    shape = np.shape(gradient)
    rows = shape[:1] if limit is None else tuple(min(height, limit * count) for height in shape[:1])
    stored = held.values if isinstance(held, HeldRows) else held
    if jnp.shape(stored) != (*rows, *shape[1:]):
        raise ValueError(
            f"{name} has the shape {shape}, which does not fit the state's {describe(stored)}. "
            "Make the state with this optimizer's init, from the same parameters."
        )
    if not isinstance(gradient, SparseRows):
        if rows != shape[:1]:
            raise ValueError(
                f"{name} is an array, but multi_steps holds only {rows[0]} of its {shape[0]} rows. "
                "Pass max_ids as a tree with None for this leaf, or take it with sparse_grad."
            )
    elif limit is None:
        raise ValueError(f"{name} is a SparseRows, but its max_ids is None. Give it a number.")
    elif (size := jax.eval_shape(gradient.rows)[0].size) > limit:
        raise ValueError(f"{name} has room for {size} ids, but its max_ids is {limit}. Raise that.")


def _added(held: PyTree, gradient: Leaf, mini_step: Array, limit: PyTree) -> PyTree:
    """Adds a micro-batch's gradient to `held`, which is an array or a `HeldRows`.

    The first micro-batch of a step overwrites the old values, so a NaN spoils only one step.
    """
    if not isinstance(held, HeldRows):
        return jnp.where(mini_step == 0, 0, held) + jnp.asarray(gradient, held.dtype)
    if not isinstance(gradient, SparseRows):
        all_rows = jnp.arange(len(held.ids), dtype=held.ids.dtype)
        return HeldRows(all_rows, _added(held.values, gradient, mini_step, limit))
    return _held_rows.added(held, gradient.astype(held.values.dtype), mini_step, limit)


def _mean(held: PyTree, like: Leaf, count: int, is_due: bool | Array) -> Leaf:
    """Returns the mean of the held gradients. A `SparseRows` touches no row unless it `is_due`."""
    if isinstance(like, SparseRows):
        ids = jnp.where(is_due, held.ids, NO_ROW)
        return (sparse_rows.of_rows(ids, held.values, like.shape) / count).astype(like.dtype)
    total = held.values if isinstance(held, HeldRows) else held
    return _leaves.narrowed(total / count, like)
