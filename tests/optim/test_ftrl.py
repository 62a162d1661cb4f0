"""FTRL against its formula in float64, and against Keras."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.support import assert_close, assert_equal, assert_trees_close, x64_for

SHAPE = (40, 19)
OPTIONS = {"l1": 0.5, "l2": 0.25, "initial_accumulator_value": 0.2, "beta": 0.3}


def stepper(tx):
    @jax.jit
    def step(table, state, gradient):
        update, state = tx.update(gradient, state, table)
        return optax.apply_updates(table, update), state

    return step


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_touched_rows_follow_the_formula(dtype, rng, path):
    rates = [0.5, 0.25, 0.125, 0.5]
    w = rng.standard_normal(SHAPE, np.float32).astype(float)
    n, z = np.full(SHAPE, 0.2), np.zeros(SHAPE)
    with x64_for(dtype):
        tx = je.optim.ftrl(lambda count: jnp.array(rates)[count], **OPTIONS)
        # JAX may share an array's memory, and the loop changes `w` while a step is running.
        table, step = jnp.asarray(w.copy(), dtype), stepper(tx)
        state = tx.init(table)
        for rate in rates:
            ids, rows = rng.integers(30, size=12), rng.standard_normal((12, SHAPE[1]), np.float32)
            gradient = je.SparseRows.from_rows(ids, rows.astype(dtype), SHAPE)
            table, state = step(table, state, gradient)
            g = np.zeros(SHAPE)
            np.add.at(g, ids, rows)
            z += g - (np.sqrt(n + g**2) - np.sqrt(n)) * w / rate
            n += g**2
            w[ids] = ((np.clip(z, -0.5, 0.5) - z) / ((0.3 + np.sqrt(n)) / rate + 2 * 0.25))[ids]
    assert_trees_close((table, state.n, state.z), (w, n, z))
    assert (w == 0).any()
    assert_equal(np.asarray(table) == 0, w == 0)


@pytest.mark.parametrize("form", ["sparse", "dense", "stored"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("rounds", [False, True])
def test_zeros_are_exact(form, dtype, rounds, rng):
    tx = optax.chain(je.optim.ftrl(0.3, l1=1e4), *[je.optim.stochastic_rounding(0)] * rounds)
    table = jnp.asarray(rng.standard_normal(SHAPE), dtype)
    gradient = je.SparseRows.from_rows(np.arange(SHAPE[0]), table / 3, SHAPE)
    gradient = gradient.todense() if form == "dense" else gradient
    if form == "stored":
        new = optax.apply_updates(table, jax.jit(tx.update)(gradient, tx.init(table), table)[0])
    else:
        new, _ = stepper(tx)(table, tx.init(table), gradient)
    assert_equal(new, np.zeros(SHAPE))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_rate_of_zero_changes_nothing_and_no_divisor_is_zero(sparse, path):
    tx = je.optim.ftrl(optax.linear_schedule(0.0, 1.0, 1), initial_accumulator_value=0.0)
    table, step = jnp.ones((2, 2)), stepper(tx)
    gradient = je.SparseRows.from_rows([0, 1], [[0.0, 2.0]] * 2, (2, 2))
    gradient = gradient if sparse else gradient.todense()
    new, state = step(table, tx.init(table), gradient)
    jax.tree.map(assert_equal, (new, state[1:]), (table, tx.init(table)[1:]))
    assert_equal(step(new, state, 2 * gradient)[0], np.zeros((2, 2)))


@pytest.mark.parametrize("sparse", [False, True])
def test_it_is_kerass(sparse, rng):
    keras = pytest.importorskip("keras")
    theirs = keras.optimizers.Ftrl(
        0.1,
        l1_regularization_strength=0.5,
        l2_regularization_strength=0.25,
        initial_accumulator_value=0.2,
        beta=0.3,
    )
    tx, table = je.optim.ftrl(0.1, **OPTIONS), rng.standard_normal(SHAPE, np.float32)
    variable, state, step = keras.Variable(table), tx.init(table), stepper(tx)
    for g in rng.standard_normal((6, *SHAPE), np.float32):
        theirs.apply([jnp.asarray(g)], [variable])
        gradient = je.SparseRows.from_rows(np.arange(SHAPE[0]), g, SHAPE) if sparse else g
        table, state = step(table, state, gradient)
    assert_close(table, variable.numpy())
    assert_equal(np.asarray(table) == 0, variable.numpy() == 0)
