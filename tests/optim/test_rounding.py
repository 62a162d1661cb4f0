"""Stochastic rounding: no bias, only neighbours, and the same bits everywhere."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests import kernels
from tests.sparse.support import make_step
from tests.support import assert_equal

narrow_types = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def rounded(table, step, seed=0, sparse=True):
    tx = je.optim.stochastic_rounding(seed)
    step = np.broadcast_to(np.float32(step), table.shape)
    if sparse:
        step = je.SparseRows.from_rows(np.arange(len(table)), step, table.shape)
    apply = jax.jit(lambda t, s: optax.apply_updates(t, tx.update(s, tx.init(t), t)[0]))
    return apply(table, step)


@narrow_types
@pytest.mark.parametrize("sparse", [True, False])
def test_many_tiny_steps_add_up(dtype, sparse, path):
    unit, steps, ids = float(jnp.finfo(dtype).eps), 1000, np.arange(64)
    grad = je.sparse_grad if sparse else jax.grad

    def final_mean(tx):
        def step(carry, _):
            table, state = carry
            updates, state = tx.update(grad(lambda t: -t[ids].sum())(table), state, table)
            return (optax.apply_updates(table, updates), state), None

        table = jnp.ones((64, 67), dtype)
        (table, _), _ = jax.lax.scan(step, (table, tx.init(table)), length=steps)
        assert table.dtype == dtype
        return float(table.mean(dtype="float32"))

    sgd = je.optim.sgd(unit / 64)
    assert final_mean(sgd) == 1
    # Each element moves by a binomial number of units. This allows four standard errors.
    error = 4 * unit * np.sqrt(steps / 64 / (64 * 67))
    got = final_mean(optax.chain(sgd, je.optim.stochastic_rounding(0)))
    assert got == pytest.approx(1 + steps * unit / 64, abs=error)


def partitioned(*parts):
    return optax.partition({0: optax.chain(*parts), 1: parts[0]}, [0, 0, 1])


INSIDE_LAZY = {
    "a chain": optax.chain,
    "a branch": lambda *parts: optax.apply_if_finite(optax.chain(*parts), 1),
    "a partition": partitioned,
}


@pytest.mark.parametrize("grad", [je.sparse_grad, jax.grad])
@pytest.mark.parametrize("name", INSIDE_LAZY)
def test_it_rounds_inside_lazy(name, grad):
    tx = je.optim.lazy(INSIDE_LAZY[name](optax.sgd(2e-4), je.optim.stochastic_rounding(1)))
    params, ids = [jnp.ones((3, 512), "bfloat16")] * 3, np.array([1])
    step = make_step(lambda p: p[0][ids].sum() + p[1].sum() + p[2].sum(), tx, grad)
    new, _ = jax.lax.fori_loop(0, 1000, lambda _, old: step(*old), (params, tx.init(params)))
    means = [x.mean(axis=1, dtype="float32") for x in new]
    last = 1 if name == "a partition" else 0.8
    # Each element moves by a binomial number of units of 2⁻⁸. This allows four standard errors.
    np.testing.assert_allclose(means, [[1, 0.8, 1], [0.8] * 3, [last] * 3], atol=0.005)


@narrow_types
def test_inside_lazy_it_draws_the_same_bits(dtype, rng):
    table, rounding = (
        jnp.asarray(rng.standard_normal((9, 40)), dtype),
        je.optim.stochastic_rounding(0),
    )
    step = je.SparseRows.from_rows([7, 2], rng.normal(0, 0.01, (2, 40)), table.shape)
    apply = jax.jit(lambda tx, t: t + tx.update(step, tx.init(t), t)[0], static_argnums=0)
    assert_equal(apply(je.optim.lazy(rounding), table), apply(rounding, table))


@pytest.mark.parametrize("grad", [je.sparse_grad, jax.grad])
@pytest.mark.parametrize("sgd", [je.optim.sgd(1e-8), je.optim.lazy(optax.sgd(1e-8))])
def test_float16_keeps_steps_below_its_least_number(sgd, grad):
    tx = optax.chain(sgd, optax.scale(1.0), je.optim.stochastic_rounding(0))
    zeros, ids = jnp.zeros((2, 20_000), "float16"), np.arange(2)
    new, _ = jax.jit(make_step(lambda t: t[ids].sum(), tx, grad))(zeros, tx.init(zeros))
    assert new.dtype == np.float16
    assert np.mean(np.asarray(new, float)) == pytest.approx(-1e-8, rel=0.05)


def test_what_would_undo_the_rounding_is_refused():
    table, rounding = jnp.ones((2, 2), "bfloat16"), je.optim.stochastic_rounding(0)
    step = je.SparseRows.from_rows([1], table[:1], table.shape)
    for tx, params, message in [
        (optax.chain(rounding, optax.scale(1.0)), table, "Put stochastic_rounding last"),
        (optax.apply_if_finite(rounding, 1), table, "outside any wrapper"),
        (je.optim.lazy(rounding), None, "needs the parameters"),
        (je.optim.lazy(optax.flatten(rounding)), [table], "cannot tell their types"),
    ]:
        with pytest.raises(ValueError, match=message):
            tx.update([step] if isinstance(params, list) else step, tx.init(table), params)


@narrow_types
def test_each_result_is_a_neighbour_with_the_right_odds(dtype, backend):
    unit = float(jnp.finfo(dtype).eps)
    least = float(jnp.finfo("float16").smallest_subnormal)
    # The start, the step, and the two neighbours of their sum.
    cases = [
        (1, 0.25 * unit, 1, 1 + unit),
        (1, 0.9 * unit, 1, 1 + unit),
        (1, -0.1 * unit, 1 - unit / 2, 1),
        (-3, 4.6 * unit, -3 + 4 * unit, -3 + 6 * unit),
        (0, 1 + 0.5 * unit, 1, 1 + unit),
        *([(0, -0.3 * least, -least, 0)] if dtype == "float16" else []),
    ]
    start, step, low, high = np.array(cases).T[..., None]
    got = np.asarray(rounded(jnp.asarray(start * np.ones(20_015), dtype), step), float)
    assert ((got == low) | (got == high)).all()
    odds = (start + step - low) / (high - low)
    np.testing.assert_allclose((got == high).mean(1, keepdims=True), odds, atol=2 / 20_015**0.5)


def test_a_step_too_small_for_a_float32_sum_still_counts(path):
    moved = rounded(jnp.ones((1024, 4096), "bfloat16"), 2.0**-25) != 1
    assert 2 <= moved.sum() <= 36  # 16 on average


@narrow_types
@pytest.mark.parametrize("sparse", [True, False])
def test_exact_and_special_values_stay(dtype, sparse, path):
    top = float(jnp.finfo(dtype).max)
    table = jnp.asarray([[0, 1.5, top, np.inf, -np.inf, np.nan, 1, 1, top]] * 50, dtype)
    step = [0, 0.5, 0, 1, 1, 1, np.nan, np.inf, top]
    want = [0, 2, top, np.inf, -np.inf, np.nan, np.nan, np.inf, np.inf]
    assert_equal(rounded(table, step, sparse=sparse), [want] * 50)


@narrow_types
def test_every_back_end_draws_the_same_bits(dtype, isa, rng):
    table, step = jnp.asarray(rng.standard_normal((40, 95)), dtype), rng.normal(0, 0.01, (40, 95))
    got = rounded(table, step)
    with kernels.using("jax"):
        assert_equal(got, rounded(table, step))
    assert_equal(got, rounded(table, step, sparse=False))


def test_seeds_leaves_rows_and_columns_are_independent():
    table = jnp.ones((128, 128), "bfloat16")
    seeds = (0, 1, jax.random.key(0), jax.random.PRNGKey(1), jnp.int32(2))
    coins = [np.asarray(rounded(table, 2.0**-8, seed)) > 1 for seed in seeds]
    tx, half = je.optim.stochastic_rounding(3), [jnp.full_like(table, 2.0**-8)] * 2
    coins += [np.asarray(x) > 0 for x in tx.update(half, tx.init(None), [table] * 2)[0]]
    coins += [np.roll(coins[0], 1, axis) for axis in (0, 1)] + [coins[0].T]
    correlations = np.corrcoef(np.reshape(coins, (len(coins), -1))) - np.eye(len(coins))
    assert np.abs(correlations).max() < 4 / 128


def test_wider_parameters_are_left_alone(rng):
    table, step = rng.standard_normal((2, 3, 4), np.float32)
    for sparse in (True, False):
        assert_equal(rounded(table, step, sparse=sparse), table + step)


def test_narrow_arrays_need_the_parameters():
    tx = je.optim.stochastic_rounding(0)
    with pytest.raises(ValueError, match="stochastic_rounding needs the parameters"):
        tx.update(jnp.ones(2, "bfloat16"), tx.init(None))
