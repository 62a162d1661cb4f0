"""Stochastic rounding, which lets 16-bit parameters take steps below their resolution."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base import compat, rounding_noise
from jax_embag._base.promotion import is_integer
from jax_embag._base.types import Array
from jax_embag._formats.stack_names import without_digest
from jax_embag._sparse.sparse_rows import with_seed
from jax_embag._validation.scalars import integer
from jax_embag.optim import _leaves, _paths
from jax_embag.optim._leaves import Params, Updates
from jax_embag.optim._stored_types import StepAndTypes


class StochasticRoundingState(NamedTuple):
    """`step` is the number of steps so far, as a uint32 scalar."""

    step: Array


def _as_bits(seed: Any) -> Array:
    if isinstance(seed, Array) and seed.shape == () and is_integer(seed.dtype):
        return seed.astype(np.uint32)
    is_key = isinstance(seed, Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    if (is_key and seed.shape == ()) or (getattr(seed, "shape", 0) == (2,) and seed.dtype == "u4"):
        return jax.random.bits(seed, dtype=np.uint32)
    number = integer(seed, "seed")
    return jnp.asarray((number ^ number >> 32) % 2**32, np.uint32)


def _rounded_step(step: Array, param: Array, seed: Array) -> Array:
    """The float32 step that takes the parameter exactly to a rounded value."""
    param = jnp.asarray(param)
    shape = math.prod(param.shape[:1]), math.prod(param.shape[1:])
    wide = jnp.broadcast_to(jnp.asarray(step, np.float32), param.shape)
    rows = jnp.arange(shape[0], dtype=np.uint32)
    new = rounding_noise.add_stochastically(param.reshape(shape), wide.reshape(shape), rows, seed)
    difference = new.reshape(param.shape).astype(np.float32) - param.astype(np.float32)
    return jnp.where(jnp.isfinite(param), difference, wide)


def _draw_order(updates: Updates) -> list[int]:
    """The leaves' positions, with a layer's stacks in the order of their names without digests.

    A digest puts `embedding_stack_10` before `embedding_stack_1`, which would swap their draws.
    """
    keys, firsts = [], dict[_paths.Path, int]()
    for i, (path, _) in enumerate(jax.tree.leaves_with_path(updates, _leaves.is_sparse)):
        names = _paths.names_of(path)
        stacks = [(names[:j], x) for j, x in enumerate(map(without_digest, names)) if x]
        keys.append((firsts.setdefault(stacks[0][0], i), stacks[0][1]) if stacks else (i, ""))
    return sorted(range(len(keys)), key=keys.__getitem__)


def stochastic_rounding(seed: int | Array) -> optax.GradientTransformation:
    """Makes updates to bfloat16 and float16 parameters round without bias. It goes last in a chain.

    Rounding to nearest drops any step below half a unit in the last place, which in bfloat16 is up
    to 0.4% of the value. With this, a value moves to either neighbour of the exact sum, with the
    probabilities that make that sum its mean. Wider parameters are left alone.

    A 16-bit array's update comes out as float32, and needs `params`.

    Args:
        seed: an integer or a random key. The same seed gives the same training run.

    Returns:
        An `optax.GradientTransformation` whose state is a `StochasticRoundingState`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> table, tx = jnp.ones((1, 100_000), jnp.bfloat16), je.optim.stochastic_rounding(0)
        >>> step = je.SparseRows.from_rows([0], jnp.full(table.shape, 0.001), table.shape)
        >>> rounding, _ = tx.update(step, tx.init(table), table)
        >>> [round(float((table + x).mean(dtype=jnp.float32)), 4) for x in (step, rounding)]
        [1.0, 1.001]
    """
    bits = _as_bits(seed)

    def update(
        updates: Updates, state: StochasticRoundingState, params: Params = None, **_: object
    ) -> tuple[Updates, StochasticRoundingState]:
        params = state.as_stored(params) if isinstance(state, StepAndTypes) else params
        steps, tree = compat.flatten(updates, is_leaf=_leaves.is_sparse)
        targets = steps if params is None else tree.flatten_up_to(params)
        step_seed = rounding_noise.draw(rounding_noise.draw(bits, 0), state.step)
        for number, i in enumerate(_draw_order(updates)):
            step, target = steps[i], targets[i]
            is_narrow = _leaves.type_of(target) in (jnp.bfloat16, jnp.float16)
            # Without the parameters, a float32 update may yet be meant for a 16-bit table.
            if _leaves.is_sparse(step) and (is_narrow or params is None):
                steps[i] = with_seed(step, rounding_noise.draw(step_seed, number))
            elif is_narrow:
                _leaves.require_params(params, "stochastic_rounding")
                steps[i] = _rounded_step(step, target, rounding_noise.draw(step_seed, number))
        return tree.unflatten(steps), jax.tree.map(lambda count: count + 1, state)

    return optax.GradientTransformationExtraArgs(
        lambda _: StochasticRoundingState(jnp.zeros((), np.uint32)), update
    )
