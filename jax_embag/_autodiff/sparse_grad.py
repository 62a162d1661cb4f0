"""`sparse_value_and_grad` and `sparse_grad`."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_embag._autodiff import backward_pass, bad_input, eager
from jax_embag._autodiff.choose_sparse import Leaf, Plan, leaves_of, make_plan
from jax_embag._autodiff.table_copies import run_without_copies
from jax_embag._base import compat, jaxprs
from jax_embag._base.promotion import is_float
from jax_embag._base.types import Array, Function, PyTree, Scalar
from jax_embag._formats.gradients import CooGrad
from jax_embag._primitives.join_columns import find_columns
from jax_embag._primitives.list_entries import drop_entries
from jax_embag._primitives.read_barrier import read_barrier
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import TableSharding
from jax_embag._sparse import coo, sparse_rows
from jax_embag._validation.arrays import describe, is_traced
from jax_embag._validation.scalars import flag, integer

# `_to_wait_for` slices only this many keys or more. With fewer, it saves too little memory.
_MANY_KEYS = 2**17


def sparse_value_and_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, *, sparse: PyTree = None
) -> Callable[..., tuple[PyTree, PyTree]]:
    """`jax.value_and_grad`, with a `SparseRows` for each leaf that only row lookups read.

    Row lookups are this library's, `table[ids]`, `jnp.take(table, ids, axis=0)` and Flax's `Embed`.
    Every other leaf gets an array. So does a table that is also used whole, with a
    `DenseGradientWarning`.

    If one of this library's lookups gets a traced id outside its table, or bad offsets, the value
    is NaN, every gradient is zero and touches no row, and a line on stderr says which it was.

    Args:
        fun: returns a real scalar, or with `has_aux` a pair of that and anything else.
        argnums: the positional argument, or arguments, to differentiate by.
        has_aux: whether `fun` returns a pair.
        sparse: a tree prefix of the gradient. True demands a `SparseRows`, and raises a
            `ValueError` where there can be none. False gives an array, without a warning. None
            decides as above.

    Returns:
        A function of `fun`'s arguments that gives `(value, gradient)`, or with `has_aux`
        `((value, aux), gradient)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> def loss(params, ids):
        ...     return (je.embedding_bag(params["table"], ids) @ params["head"]).sum()
        >>> params = {"table": jnp.ones((1000, 4)), "head": jnp.ones(4)}
        >>> value, grads = je.sparse_value_and_grad(loss)(params, jnp.array([[7, 9]]))
        >>> grads["table"], grads["head"].shape
        (SparseRows(float32[1000, 4]), (4,))
    """
    return _transformed(fun, argnums, has_aux, sparse, with_value=True)


def sparse_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, *, sparse: PyTree = None
) -> Function:
    """`jax.grad`, as `sparse_value_and_grad` is `jax.value_and_grad`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> gradient = je.sparse_grad(lambda t: t[jnp.array([7, 2, 7])].sum())(jnp.ones(1000))
        >>> print(*gradient.rows())
        [   2    7 1000] [1. 2. 0.]
    """
    return _transformed(fun, argnums, has_aux, sparse, with_value=False)


def _transformed(
    fun: Function, argnums: int | Sequence[int], has_aux: bool, sparse: PyTree, with_value: bool
) -> Function:
    check_function(fun)
    has_aux = flag(has_aux, "has_aux")
    listed = argnums if isinstance(argnums, Sequence) else [argnums]
    numbers = [integer(number, "argnums") for number in listed]

    @functools.wraps(fun)
    def transformed(*args: PyTree, **kwargs: PyTree) -> PyTree:
        positions = check_positions(numbers, len(args))

        def of_chosen(*chosen: PyTree) -> tuple[PyTree, PyTree]:
            all_args = dict(enumerate(args)) | dict(zip(positions, chosen, strict=True))
            return split_result(fun(*all_args.values(), **kwargs), has_aux)

        chosen = {argument_name(fun, i): args[i] for i in positions}
        prefix = sparse if isinstance(argnums, Sequence) else (sparse,)
        value, aux, gradients, _ = differentiate(of_chosen, chosen, prefix)
        gradient = gradients if isinstance(argnums, Sequence) else gradients[0]
        if with_value:
            return (value, aux) if has_aux else value, gradient
        return (gradient, aux) if has_aux else gradient

    return transformed


def check_function(fun: object) -> None:
    if not callable(fun):
        raise TypeError(f"fun must be a function, but got {type(fun).__name__}.")


def check_positions(numbers: Sequence[int], count: int) -> list[int]:
    if not all(-count <= number < count for number in numbers):
        raise TypeError(
            f"argnums is {list(numbers)}, but the call has {count} positional arguments. Pass what "
            "is differentiated by position."
        )
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums is {list(numbers)}, which names an argument twice.")
    return positions


def argument_name(fun: Function, position: int) -> str:
    try:
        parameter = list(inspect.signature(fun).parameters.values())[position]
    except (IndexError, TypeError, ValueError):
        return f"args[{position}]"
    named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return parameter.name if named else f"args[{position}]"


def split_result(result: PyTree, has_aux: bool) -> tuple[PyTree, PyTree]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux=True, fun must return a pair, but got {_kind(result)}.")
    value, aux = result if has_aux else (result, None)
    is_array = hasattr(value, "dtype") and hasattr(value, "shape")
    if not (isinstance(value, float) or (is_array and value.shape == () and is_float(value.dtype))):
        hint = " For a pair, pass has_aux=True." if isinstance(value, tuple) and not has_aux else ""
        raise TypeError(f"fun must return a real scalar, but got {_kind(value)}.{hint}")
    return value, aux


def _kind(value: PyTree) -> str:
    return describe(value) if hasattr(value, "dtype") else type(value).__name__


def differentiate(
    function: Function, arguments: dict[str, PyTree], sparse: PyTree
) -> tuple[PyTree, PyTree, PyTree, Array | None]:
    """Returns the value, the aux, a tuple of gradients, and `is_bad` (None without any lookup).

    The arguments' names are for messages, and `sparse` is a prefix of the tuple of their values.
    """
    passes = functools.partial(_both_passes, function, arguments, leaves_of(arguments, sparse))
    staged = compat.is_staging()
    outcome = jaxprs.without_dead_code(passes, run_without_copies) if staged else passes()
    value, aux, results, is_bad, plan = outcome
    for message in plan.warnings:
        warnings.warn(message, stacklevel=3)
    awaited = [_to_wait_for(x) if k in plan.sparse else x for k, x in enumerate(results)]
    one = _barrier_after((value, aux, awaited)) if plan.sparse else None
    for k, table in plan.types.items():
        gradient = results[k].scaled(one).sharded_as(TableSharding.of(table))
        results[k] = sparse_rows.make(gradient, table.shape, table.dtype)
    return value, aux, plan.tree.unflatten(results), is_bad


def _both_passes(
    function: Function, arguments: dict[str, PyTree], leaves: list[Leaf]
) -> tuple[PyTree, PyTree, list[PyTree], Array | None, Plan]:
    """The value, the aux, an array or a `CooGrad` for each leaf, `is_bad`, and the plan."""
    staged = compat.is_staging()
    forward = functools.partial(jax.vjp, function, *arguments.values(), has_aux=True)
    (value, pull_back, aux), found = (bad_input.run_traced if staged else eager.run)(forward)
    seed = jnp.ones_like(value)
    backward, types = jax.make_jaxpr(pull_back, return_shape=True)(seed)
    plan = make_plan(backward, compat.flatten(types)[1], leaves)

    def gradients() -> list[PyTree]:
        dense, entries = backward_pass.run(backward, [seed], plan.sparse)
        return [
            coo.sum_parts(entries[k] or [coo.empty(x)]) if k in entries else x
            for k, x in enumerate(dense)
        ]

    results = gradients() if staged else eager.run(lambda: jaxprs.without_dead_code(gradients))[0]
    if found is None:
        return value, aux, results, None, plan
    # Devices may have exchanged NaNs, so bad input on one makes all of them skip the step.
    is_bad = bad_input.on_all_devices(found, jax.sharding.get_abstract_mesh().manual_axes)
    if is_traced(is_bad) or is_bad:
        value = jnp.where(is_bad != 0, jnp.nan, value)
        results = [_zero_if(is_bad, x) for x in results]
    return value, aux, results, is_bad != 0, plan


def _zero_if(is_bad: Array, gradient: Array | CooGrad) -> Array | CooGrad:
    if isinstance(gradient, CooGrad):  # A key of 0 drops its entry, even if that holds NaN.
        return gradient.replace(keys=drop_entries(gradient.keys, is_bad))
    return jnp.where(is_bad != 0, 0, gradient)


def _to_wait_for(gradient: CooGrad) -> PyTree:
    """Returns arrays that are ready only once all of the gradient is, for the barrier to wait on.

    A barrier keeps its operands in memory until the backward pass ends, so it gets few. The bag ids
    are left out, since they are ready when the keys are. Of many keys it gets only the first, so
    that the sort can free the others. Of values that are columns of a joined cotangent it gets that
    cotangent, so that they need not be copied out of it.
    """
    keys = gradient.keys
    if isinstance(keys.size, int) and keys.size >= _MANY_KEYS and not any(meshes.spec_of(keys)):
        keys = keys[:1]
    values, _ = find_columns(gradient.values)
    return keys, values, gradient.weights, gradient.argmax, gradient.scale


def _barrier_after(results: PyTree) -> Scalar:
    """Returns a 1 that is ready after `results`. An update scaled by it waits for their reads."""
    traced = [x for x in jax.tree.leaves(results) if is_traced(x)]
    numeric = [x for x in traced if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool]
    return read_barrier(*numeric) if numeric else 1
