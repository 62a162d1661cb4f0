"""The first leaf of every `SparseRows`, which turns arithmetic on its leaves into an error.

Stock optax maps over leaves, and would scale ids or add unrelated cotangents without complaint.
A random key is the one public kind of array that passes through every transformation and allows no
arithmetic. JAX's error quotes the key's type, so the type's name carries the advice.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from jax_embag import _values
from jax_embag._arrays import is_traced

_ADVICE = (
    "SparseRows is no array: use the optimizers of jax_embag.optim, wrap optax's in "
    "jax_embag.optim.lazy, pass is_leaf to jax.tree.map, or call todense()"
)


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(_ADVICE)


_KIND = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jax_embag_tripwire",
    tag=_ADVICE,
)


def tripwire() -> jax.Array:
    key: jax.Array = jax.random.wrap_key_data(jnp.zeros(1, np.uint32), impl=_KIND)
    return key


def check_untouched(key: jax.Array) -> None:
    """`ones_like` and `full_like` do accept a key, and fill it. That shows only outside `jit`."""
    data = None if is_traced(key) else _values.known(jax.random.key_data(key))
    if data is not None and data.any():
        raise TypeError(f"The leaves of a SparseRows were filled with a constant. {_ADVICE}.")
