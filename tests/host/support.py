"""A small model on two tables, trained with `HostTables` or whole."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_embag as je
from tests.sparse.support import make_step

MAX_ROWS = {"item": 12, "bias": 6}


def tables(dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = {"item": (40, 4), "bias": (7,)}
    return {name: rng.normal(size=shape).astype(jnp.dtype(dtype)) for name, shape in shapes.items()}


def batches(count=8):
    """Row 3 is in every batch, and the others come back after one step or several."""
    rng = np.random.default_rng(1)
    for number in range(count):
        items = np.append(rng.integers(20, 40, 9), [3, 3, -1]).reshape(3, 4)
        yield {"item": items, "bias": rng.integers(7, size=3)}, np.float32(number)


def loss(params, ids, target):
    pooled = je.embedding_bag(params["item"], ids["item"], out_of_range="skip")
    return jnp.sin(pooled.sum(1) + params["bias"][ids["bias"]] - target).sum()


@functools.cache
def stepper(tx):
    return jax.jit(make_step(loss, tx), donate_argnums=(0, 1))


def trained_whole(tx, count=8, dtype="float32"):
    params = jax.tree.map(jnp.array, tables(dtype))
    state = jax.tree.map(jnp.array, tx.init(params))  # Some states hold the parameters themselves.
    for batch in batches(count):
        params, state = stepper(tx)(params, state, *batch)
    return params, state


def train(host, tx, given, ahead=1):
    for arguments in host.stream(given, ahead):
        host.put(*stepper(tx)(*arguments))
    return host.arrays()


def assert_same(got, want):
    def check(x, y):
        assert x.dtype == y.dtype
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x, y = map(jax.random.key_data, (x, y))
        np.testing.assert_allclose(*(np.asarray(z, np.float64) for z in (x, y)), 1e-6, 1e-7)

    jax.tree.map(check, got, want)
