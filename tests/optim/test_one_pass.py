"""An optimizer's step is one kernel, whatever code stands between `update` and `apply_updates`.

No value shows how many passes a step takes, so these tests count the kernels. Each also compares
the result with that of `update` and `apply_updates` in two programs, which cannot be joined.
"""

import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.support import assert_trees_close, compiled, kernels_called, needs_kernels

pytestmark = needs_kernels
optim = je.optim
ROWS, WIDTH = 1009, 6
ADAM = optim.adam(0.1, eps=0.1, weight_decay=0.1)


@pytest.fixture
def problem(rng):
    shapes = {"table": (ROWS, WIDTH), "head": (WIDTH,)}
    params = {name: jnp.asarray(rng.uniform(1, 2, shape), "f4") for name, shape in shapes.items()}
    return params, jnp.asarray(rng.integers(30, size=(8, 5)))


@jax.jit
@je.sparse_grad
def gradient(params, ids):
    return jnp.sin(je.embedding_bag(params["table"], ids) @ params["head"]).sum()


def passes(step, *args):
    return sum(name.startswith("step_") for name in kernels_called(step, *args))


def check(tx, params, ids, finish=None, *, want_passes=1, in_place=True):
    """`finish(params, updates, state)` stands for all that a step does after `update`."""
    finish = finish or (lambda p, u, s: (optax.apply_updates(p, u), s))

    def step(params, state, ids):
        return finish(params, *tx.update(gradient(params, ids), state, params))

    state = tx.init(params)
    want = jax.jit(finish)(params, *jax.jit(tx.update)(gradient(params, ids), state, params))
    with jax.enable_checks(), jax.checking_leaks():
        assert_trees_close(jax.jit(step)(params, state, ids), want)
    assert passes(step, params, state, ids) == want_passes
    if in_place:
        text = compiled(step, params, state, ids, donate_argnums=(0, 1)).as_text()
        assert not re.search(rf"\[{ROWS}\b[^\n=]* copy\(", text)


OPTIMIZERS = {
    "sgd": optim.sgd(0.1, 0.1),
    "wngrad": optim.wngrad(0.1),
    "adagrad": optim.adagrad(optax.linear_schedule(0.1, 0.0, 5)),
    "rowwise adagrad": optim.rowwise_adagrad(0.1, weight_decay=0.1),
    "adam": ADAM,
    "rowwise adam": optim.rowwise_adam(0.1, weight_decay=0.1, mask={"table": True, "head": False}),
    "no first moment": optim.rowwise_adam(0.1, b1=0),
    "ftrl": optim.ftrl(0.1, 0.1),
    "chain": optax.chain(optim.adagrad(1.0), optim.sgd(-0.1, weight_decay=0.1)),
    "partition": optax.partition({"a": ADAM, "b": optax.adam(0.1)}, {"table": "a", "head": "b"}),
    "injected": optax.inject_hyperparams(optim.rowwise_adam)(0.1, weight_decay=0.1),
}


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimizer(tx, problem):
    check(tx, *problem)


@pytest.mark.parametrize("inner", [ADAM, optim.ftrl(0.1, 0.1)], ids=["adam", "ftrl"])
def test_stochastic_rounding_joins_in(inner, problem):
    params, ids = problem
    tx = optax.chain(inner, optim.stochastic_rounding(0))
    check(tx, params | {"table": params["table"].astype("bfloat16")}, ids)


def test_clipping_costs_one_more_pass(problem):
    check(optax.chain(optim.clip_by_global_norm(0.1), ADAM), *problem, want_passes=2)


def test_accumulation_costs_one_more_pass(problem):
    check(optim.multi_steps(ADAM, 1, max_ids=40), *problem, want_passes=2)


@pytest.mark.parametrize("wide", ["gradient", "state", "table"])
def test_types_that_differ(wide, problem):
    params, ids = problem

    @jax.jit(static_argnums=1)
    def step(params, wide):
        def widened(name, tree):
            return je.tree.map(lambda x: x.astype("f8") if name == wide and x.ndim else x, tree)

        state, table = widened("state", ADAM.init(params)), widened("table", params)
        updates, _ = ADAM.update(widened("gradient", gradient(params, ids)), state, table)
        return optax.tree.cast(optax.apply_updates(table, updates), "f4")

    with jax.enable_x64(True):
        assert_trees_close(step(params, wide), step(params, None))


def scaled(params, updates, state):
    factor = jnp.cos(state[0].count) / params["head"][0]
    return optax.apply_updates(params, je.tree.map(lambda x: -(x * factor) / 3, updates)), state


def state_used_first(params, updates, state):
    size = jnp.sqrt(state[0].nu["table"][:30].sum())
    return optax.apply_updates(params, updates), state, size


def in_a_loop(params, updates, state):
    def body(_, carry):
        updates, state = ADAM.update(gradient(carry[0], np.ones((2, 2), int)), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    turns = state[0].count
    return jax.lax.fori_loop(0, turns, body, (optax.apply_updates(params, updates), state))


@pytest.mark.parametrize(("finish", "count"), [(scaled, 1), (state_used_first, 1), (in_a_loop, 2)])
def test_code_that_does_not_read_the_update(finish, count, problem):
    check(ADAM, *problem, finish, want_passes=count)


def norm_first(params, updates, state):
    size = optim.global_norm(updates)
    return optax.apply_updates(params, updates), state, size


def norm_last(params, updates, state):
    new = optax.apply_updates(params, updates)
    first_rows = new["table"][:30] * state[0].mu["table"][:30]
    return new, state, first_rows, optim.global_norm(updates)


def scaled_by_the_state(params, updates, state):
    factor = state[0].nu["table"][:30].sum()
    return optax.apply_updates(params, je.tree.map(lambda x: x * factor, updates)), state


def added_twice(params, updates, state):
    return optax.apply_updates(optax.apply_updates(params, updates), updates), state


def added_in_a_branch(params, updates, state):
    add = lambda: optax.apply_updates(params, updates)  # noqa: E731
    return jax.lax.cond(params["head"][0] > 0, add, lambda: params), state


@pytest.mark.parametrize(
    ("finish", "count"),
    [(norm_first, 3), (norm_last, 3), (scaled_by_the_state, 2), (added_twice, 3)],
)
def test_code_that_needs_the_update_gets_it_stored(finish, count, problem):
    check(optim.adam(0.1, eps=0.1), *problem, finish, want_passes=count)


@pytest.mark.parametrize("tx", [optim.adam(0.1, eps=0.1), optim.sgd(0.1, 0.1)], ids=["adam", "sgd"])
def test_an_update_that_is_added_in_a_branch(tx, problem):
    check(tx, *problem, added_in_a_branch, want_passes=2, in_place=False)


def test_a_step_that_keeps_only_the_state_copies_no_table(problem):
    def finish(params, updates, state):
        optax.apply_updates(params, updates)
        return params, state

    check(ADAM, *problem, finish)


def test_an_eager_update_does_not_hold_the_old_state(problem):
    params, ids = problem
    state = ADAM.init(params)
    old = weakref.ref(state[0].mu["table"])
    updates, state = ADAM.update(gradient(params, ids), state, params)
    assert (old(), updates["table"].shape) == (None, (ROWS, WIDTH))


def test_decay_is_that_of_the_table_which_update_saw(problem):
    def finish(params, updates, state):
        return optax.apply_updates(jax.tree.map(jnp.cos, params), updates), state

    check(ADAM, *problem, finish, want_passes=3, in_place=False)


def test_prints_keep_their_order(problem):
    params, ids = problem
    seen = []

    def show(name, value):
        jax.debug.callback(lambda x: seen.append((name, x > 0)), value, ordered=True)

    def step(params, state):
        updates, state = ADAM.update(gradient(params, ids), state, params)
        show("state", state[0].nu["table"].sum())
        show("count", state[0].count)
        return optax.apply_updates(params, updates), state

    jax.block_until_ready(jax.jit(step)(params, ADAM.init(params)))
    jax.effects_barrier()
    assert seen == [("state", True), ("count", True)]
    assert passes(step, params, ADAM.init(params)) == 1


def test_a_step_in_nnx(problem):
    nnx = pytest.importorskip("flax.nnx")
    model = je.nnx.EmbeddingBag(ROWS, WIDTH, rngs=nnx.Rngs(0))
    graph, state = nnx.split((model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)))

    def step(state, ids):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, je.nnx.sparse_value_and_grad(lambda m: m(ids).sum())(model)[1])
        return nnx.state((model, optimizer))

    assert passes(step, state, problem[1]) == 1


def test_a_step_in_linens_train_state(problem):
    train_state = pytest.importorskip("flax.training.train_state")
    params, ids = problem
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=ADAM)
    assert passes(lambda s: s.apply_gradients(grads=gradient(s.params, ids)), state) == 1
