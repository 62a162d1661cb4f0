"""The advice that a user reads when code treats a `SparseRows` as an array.

JAX raises most such errors itself, so the advice is put into the reprs that its messages quote.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array

ADVICE = (
    "SparseRows is no array: wrap an optax optimizer in je.optim.lazy, map over gradients with "
    "je.tree.map, add up devices with je.tree.psum, apply updates with optax.apply_updates, or "
    "call todense()"
)


class DenseGradientWarning(UserWarning):
    """A table's gradient is an array and not a `SparseRows`, so a step costs the whole table."""


class Advising(type):
    """Adds the advice to a class's repr, which JAX quotes when the trees of a map do not match."""

    def __repr__(cls) -> str:
        return f"{super().__repr__()} ({ADVICE})"


def refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(f"{ADVICE}.")


_KEY_TYPE = define_prng_impl(
    key_shape=(1,),
    seed=refuse,
    split=refuse,
    random_bits=refuse,
    fold_in=refuse,
    name="jax_embag_advice",
    tag=ADVICE,
)


@always_jit()
def new_key() -> Array:
    """Returns a leaf that raises if JAX, Flax or Equinox does arithmetic on the private leaves.

    The leaf is a random key, the only public kind of array that passes through every transformation
    but allows no arithmetic. JAX's error quotes the key's type, whose name is our advice. The key
    has the shape `(1,)`, so any other axis on it was added by `vmap` or `scan`.
    """
    key: Array = jax.random.wrap_key_data(jnp.zeros((1, 1), np.uint32), impl=_KEY_TYPE)
    return key
