"""Wngrad as an optax transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.sharding.support import Placement
from tests.sparse.support import train
from tests.support import FLOATS, assert_close, assert_equal, assert_trees_close, x64_for


def minimize(tx, loss, params, steps):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0][0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_rule_with_one_accumulator_for_each_leaf(rng, dtype):
    tx, b = je.optim.wngrad(0.7, 3.0, 0.5), {"table": 3.0, "bias": 3.0}
    shapes = {"table": (50, 4), "bias": ()}
    with x64_for(dtype):
        state = tx.init({name: jnp.zeros(shape, dtype) for name, shape in shapes.items()})
        for _ in range(3):
            grads = {name: jnp.asarray(rng.standard_normal(s), dtype) for name, s in shapes.items()}
            updates, state = tx.update(grads, state)
            for name, grad in grads.items():
                g = np.asarray(grad, float)
                assert updates[name].dtype == (
                    np.float32 if grad.dtype == np.float16 else grad.dtype
                )
                assert_close(updates[name], -0.7 * g / (b[name] + 0.5))
                b[name] += (g**2).sum() / (b[name] + 0.5)
                assert state[0].b[name].dtype == ("float64" if dtype == "float64" else "float32")
                assert_close(state[0].b[name], b[name])


def test_scale_by_wngrad_has_no_rate_and_no_sign():
    tx = je.optim.scale_by_wngrad(2.0, eps=0.5)
    updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
    assert_close(updates, [1.2, 1.6])
    assert_close(state.b, 12)


def test_float16_neither_overflows_the_accumulator_nor_underflows_the_step():
    tx = je.optim.wngrad(1e4, 1e4, 0.0)
    grads = [jnp.full(4, 1000, jnp.float16), jnp.full(4, 2.0**-14, jnp.float16)]
    updates, state = tx.update(grads, tx.init(grads))
    assert_close(state[0].b[0], 1e4 + 400)
    assert_equal(updates[1], -grads[1])


def test_it_recovers_a_linear_model(rng):
    x, truth = rng.standard_normal((200, 4), np.float32), np.array([2, -3, 0.5, 0], np.float32)

    def loss(params):
        return jnp.mean((x @ params["w"] + params["c"] - (x @ truth + 1)) ** 2)

    params = minimize(je.optim.wngrad(20.0), loss, {"w": jnp.zeros(4), "c": jnp.zeros(())}, 200)
    np.testing.assert_allclose(np.append(params["w"], params["c"]), [*truth, 1], atol=1e-4)


@pytest.mark.parametrize("rate", [1.0, 10.0, 100.0])
def test_it_stays_finite_where_sgd_diverges(rate):
    def loss(x):
        return (jnp.array([2.0, 5.0]) * x**2).sum()

    assert not np.isfinite(minimize(optax.sgd(rate), loss, jnp.ones(2), 500)).any()
    early, late = (minimize(je.optim.wngrad(rate, 1.0), loss, jnp.ones(2), n) for n in (10, 500))
    assert loss(late) < loss(early) < np.inf


def run(tx, gradients):
    state, all_updates = tx.init(gradients[0]), []
    for gradient in gradients:
        updates, state = jax.jit(tx.update)(gradient, state, gradient)
        all_updates.append(updates)
    return all_updates


G = [jnp.array([3.0, 4.0]), jnp.array([1.0, -2.0]), jnp.array([0.5, 8.0]), jnp.array([1.5, 0.0])]


def test_a_schedule():
    want = [(i + 1) * update for i, update in enumerate(run(je.optim.wngrad(1.0), G))]
    assert_trees_close(run(je.optim.wngrad(lambda step: step + 1.0), G), want)


def test_a_chain():
    chained = optax.chain(optax.clip(1.0), je.optim.scale_by_wngrad(), optax.scale(-2.0))
    assert_trees_close(run(chained, G), run(je.optim.wngrad(2.0), [g.clip(-1, 1) for g in G]))


def test_inject_hyperparams():
    tx = optax.inject_hyperparams(je.optim.wngrad)(learning_rate=2.0, initial_accumulator_value=3.0)
    assert_trees_close(run(tx, G), run(je.optim.wngrad(2.0, 3.0), G))
    state = tx.init(G[0])
    state.hyperparams["learning_rate"] = jnp.array(6.0)
    assert_close(tx.update(G[0], state)[0], -6 * G[0] / (3 + 1e-5))


def test_multi_steps():
    got = run(optax.MultiSteps(je.optim.wngrad(2.0, 3.0), 2), G)
    assert not np.any(got[::2])
    assert_trees_close(
        got[1::2], run(je.optim.wngrad(2.0, 3.0), [(G[0] + G[1]) / 2, (G[2] + G[3]) / 2])
    )


def test_the_states_layout_is_a_stored_format():
    state = je.optim.wngrad(lambda step: 1.0).init({"t": jnp.zeros((3, 2), jnp.bfloat16)})
    layout = {
        jax.tree_util.keystr(p): x.aval.str_short() for p, x in jax.tree.leaves_with_path(state)
    }
    assert layout == {"[0].b['t']": "float32[]", "[1].count": "int32[]"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"eps": -1}, ValueError, "eps must be at least 0"),
        ({"initial_accumulator_value": np.nan}, ValueError, "initial_accumulator_value must be"),
        ({"initial_accumulator_value": 0, "eps": 0}, ValueError, "both 0"),
        ({"eps": None}, TypeError, "eps must be a number"),
        ({"learning_rate": None}, TypeError, "learning_rate must be a number or a schedule"),
    ],
)
def test_bad_settings(arguments, error, message):
    with pytest.raises(error, match=message):
        je.optim.wngrad(**{"learning_rate": 1.0, **arguments})


@pytest.mark.parametrize(
    "tx", [je.optim.wngrad(-1.0, 2.0, 0.0), je.optim.scale_by_wngrad(2.0, 0.0)]
)
def test_the_arguments_of_update(tx):
    assert_close(tx.update(updates=G[0], state=tx.init(G[0]), value=1.0)[0], [1.5, 2])
    for dtype in (np.int32, np.complex64, jax.dtypes.float0):
        with pytest.raises(TypeError, match="needs float gradients"):
            tx.update(np.zeros(2, dtype), tx.init(G[0]))


# On four devices, the second table lies in three shards and the padding fills most of the last.
STACK = je.TableStack({"a": je.TableSpec(20, 4), "b": je.TableSpec(70, 4), "c": je.TableSpec(9, 4)})
TABLES = {"a": np.ones((20, 4), "f4"), "b": np.ones((70, 4), "f4"), "c": np.ones((9, 4), "f4")}
BATCHES = [{"a": np.array([[19, 0]]), "b": np.array([[0, 69, 40, 40]])}] * 2


def assert_steps_as_separate_tables(grad, place=lambda x: x):
    def total(rows):
        return 10 * rows["a"].sum() + (rows["b"] ** 2).sum()

    def apart(tables, ids):
        return total(
            {name: je.embedding_bag(tables[name], x, mode="sum") for name, x in ids.items()}
        )

    tx = optax.chain(je.optim.clip_by_global_norm(20.0), je.optim.wngrad(0.1, 1.0))
    want, want_state = train(apart, tx, TABLES, BATCHES, jax.grad)
    params = place(STACK.stack(TABLES))
    got, state = train(lambda *args: total(STACK.lookup(*args)), tx, params, BATCHES, grad)
    assert_trees_close(STACK.unstack(got), want)
    assert_close(*state[1][0].b.values(), list(want_state[1][0].b.values()))


@pytest.mark.parametrize("grad", [je.sparse_grad, jax.grad])
def test_each_table_of_a_stack_has_its_own_b(path, grad):
    assert_steps_as_separate_tables(grad)


@pytest.mark.parametrize(
    ("layout", "kind", "grad"),
    [
        ("rows", "explicit", je.sparse_grad),
        ("rows", "auto", je.sparse_grad),
        ("rows and columns", "explicit", je.sparse_grad),
        ("rows and columns", "explicit", jax.grad),
    ],
)
def test_a_sharded_stack(layout, kind, grad):
    place = Placement(layout, kind)
    with jax.set_mesh(place.mesh):
        assert_steps_as_separate_tables(grad, place.table)


def test_a_stack_of_unknown_tables_is_refused():
    with pytest.raises(ValueError, match="tables of embedding_stack_4_00000000 are unknown"):
        je.optim.wngrad(0.1).init({"embedding_stack_4_00000000": jnp.ones((128, 4))})
