"""What a user reads when code takes a `SparseRows` for an array. Most such errors are JAX's."""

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
    """A metaclass. When a map's trees differ, JAX's error quotes nothing but their classes."""

    def __repr__(cls) -> str:
        return f"{super().__repr__()} ({ADVICE})"


def refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(f"{ADVICE}.")


_KIND = define_prng_impl(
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
    """A leaf that makes arithmetic on all the private leaves raise, inside JAX, Flax or Equinox.

    A random key is the only public kind of array that passes through every transformation but
    allows no arithmetic. JAX's error quotes the key's type, whose name is our advice. Its one
    axis, of length 1, shows which axes `vmap` and `scan` have added before it or after it.
    """
    key: Array = jax.random.wrap_key_data(jnp.zeros((1, 1), np.uint32), impl=_KIND)
    return key
