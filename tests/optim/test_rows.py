"""`reset_rows` and `grow_state`: a row that is reset or added trains as a fresh one would."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib as contrib
import pytest

import jax_embag as je
from jax_embag import optim
from tests.sharding.support import Placement
from tests.sparse.support import make_step
from tests.support import assert_equal, assert_trees_close, compiled, needs_kernels

LABELS = {"table": "rows", "bias": "rows", "head": "rest"}
OPTIMIZERS = {
    "sgd": optim.sgd(0.1),
    "adagrad": optim.adagrad(0.1, 0.7),
    "rowwise_adagrad": optax.chain(optim.rowwise_adagrad(0.1, 0.3), optim.stochastic_rounding(0)),
    "adam": optax.inject_hyperparams(optim.adam)(0.1),
    "rowwise_adam": optim.rowwise_adam(0.1),
    "ftrl": optim.ftrl(0.1, initial_accumulator_value=0.3),
    "wngrad": optim.wngrad(0.1),
    "lazy": optim.lazy(optax.chain(optax.yogi(0.1), optax.ema(0.5))),
    "a state made of the parameters": optim.lazy(contrib.schedule_free_sgd(0.1)),
    "partition": optax.partition({"rows": optim.adam(0.1), "rest": optax.lamb(0.1)}, LABELS),
}


def loss(p, ids):
    return jnp.sin(je.embedding(p["table"], ids) @ p["head"] + p["bias"][ids]).sum()


def make_params(height, dtype="float32"):
    table = jnp.cos(jnp.arange(height * 3.0)).reshape(height, 3)
    return {"table": table.astype(dtype), "bias": table[:, 0], "head": jnp.ones(3)}


def trained(tx, params, *batches, state=None):
    step, state = jax.jit(make_step(loss, tx)), tx.init(params) if state is None else state
    for ids in batches:
        params, state = step(params, state, np.array(ids))
    return params, state


def rows_from(tree, other, rows, height):
    """The tree, with these rows of every array of this height taken from the other."""
    return jax.tree.map(
        lambda x, y: x.at[rows].set(y[rows]) if x.shape[:1] == (height,) else x, tree, other
    )


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_reset_rows_get_the_first_state(tx, wrap, path):
    params, state = trained(tx, make_params(7), [1, 4, 5, 6])
    rows, values = np.array([4, -1, 1]), np.arange(9.0).reshape(3, 3)

    def reset(params, state, rows, values):
        named = {"table": rows, "bias": rows, "head": None}
        return optim.reset_rows(tx, params, state, named, {"table": values, "bias": 2})

    got = wrap(reset)(params, state, rows, values)
    rows = rows[::2]
    want = params | {
        "table": params["table"].at[rows].set(values[::2]),
        "bias": params["bias"].at[rows].set(2),
    }
    jax.tree.map(assert_equal, got, (want, rows_from(state, tx.init(want), rows, 7)))


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_grown_state_is_that_of_a_table_that_was_always_as_tall(tx):
    tall = make_params(9)
    short = {name: x[:5] for name, x in tall.items()}
    (_, state), want = trained(tx, short, [1, 4]), trained(tx, tall, [1, 4])
    assert_trees_close(optim.grow_state(tx, state, want[0]), want[1])


# With two micro-batches of two ids, a table of up to four rows has a place for each.
ACCUMULATING = optim.multi_steps(
    optim.adam(0.1, weight_decay=0.5), 2, max_ids={"table": 2, "bias": 2, "head": None}
)


@pytest.mark.parametrize("height", [4, 9])
def test_a_gradient_that_waits_is_forgotten(height):
    start = make_params(height)
    params, state = trained(ACCUMULATING, start, [1, 2])
    rows = {"table": [1, -1], "bias": [1]}
    params, state = optim.reset_rows(ACCUMULATING, params, state, rows, 0.25)
    for last in [3, 3], [1, 3]:
        got, got_state = trained(ACCUMULATING, params, last, state=state)
        assert (got["table"][1] == 0.25).all() == (1 not in last)
        assert (got["table"][2] != start["table"][2]).all()
    _, fresh = trained(ACCUMULATING, params, [0, 2], [1, 3])
    assert_equal(*(x.inner_opt_state[0].mu["table"][1] for x in (got_state, fresh)))


@pytest.mark.parametrize(("before", "after"), [(3, 4), (3, 9), (4, 9), (6, 9)])
def test_growing_between_micro_batches(before, after):
    batches = [0, 1], [1, 1], [2, 2], [0, after - 1]
    tall = make_params(after)
    short, state = trained(ACCUMULATING, {k: x[:before] for k, x in tall.items()}, *batches[:3])
    params = jax.tree.map(lambda x, y: jnp.concatenate([x, y[len(x) :]]), short, tall)
    state = optim.grow_state(ACCUMULATING, state, params)
    got = trained(ACCUMULATING, params, batches[3], state=state)[0]
    assert_trees_close(got, trained(ACCUMULATING, tall, *batches)[0])


@needs_kernels
@pytest.mark.inspects
@pytest.mark.parametrize(
    "tx", [*OPTIMIZERS.values(), ACCUMULATING], ids=[*OPTIMIZERS, "multi_steps"]
)
def test_an_online_step_copies_no_table(tx):
    def step(params, state, vocabulary, raw):
        vocabulary, ids, new = vocabulary.insert(raw)
        params, state = optim.reset_rows(tx, params, state, {"table": new, "bias": new}, 0.0)
        return *make_step(loss, tx)(params, state, ids), vocabulary

    params = jax.eval_shape(lambda: make_params(10**6))
    carried = jax.eval_shape(lambda p: (p, tx.init(p), je.Vocabulary.empty(10**6)), params)
    program = compiled(step, *carried, je.raw_ids([1, 2]), donate_argnums=(0, 1, 2))
    assert not re.search(r"\[1000000[^ ]* copy\(", program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < 10**6


def test_a_bare_bfloat16_table_and_rows_of_any_type(path):
    tx, table = optim.adagrad(0.1), jnp.ones((300, 2), jnp.bfloat16)
    for rows in [255, -1], np.array([255], np.uint8), np.array([-(2**40), 255]):
        new, _ = optim.reset_rows(tx, table, tx.init(table), rows, 3)
        assert new.dtype == jnp.bfloat16
        assert np.flatnonzero(new[:, 0] == 3).tolist() == [255]
    unchanged = jax.jit(lambda rows: optim.reset_rows(tx, table, tx.init(table), rows, 3)[0])
    assert_equal(unchanged(np.array([300, -2])), table)
    assert_equal(unchanged(np.zeros(0, int)), table)


@pytest.mark.parametrize("layout", ["rows", "rows and columns"])
@pytest.mark.parametrize("name", ["rowwise_adagrad", "a state made of the parameters"])
def test_on_a_mesh(layout, name):
    place, tx = Placement(layout, "explicit"), optim.multi_steps(OPTIMIZERS[name], 2, max_ids=4)

    def run(table, taller):
        state = tx.init(table)
        for _ in range(3):
            step = jax.jit(make_step(lambda t, ids: (je.embedding(t, ids) ** 2).sum(), tx))
            table, state = step(table, state, np.array([1, 6, 7]))
        reset = jax.jit(lambda *args: optim.reset_rows(tx, *args))
        table, state = reset(table, state, np.array([6, -1]), np.ones((2, 4)))
        return table, state, optim.grow_state(tx, state, taller)

    table = jnp.arange(64.0).reshape(16, 4)
    with jax.set_mesh(place.mesh):
        got = run(place.table(table[:8]), place.table(table))
    assert got[0].sharding.is_equivalent_to(place.table(table[:8]).sharding, 2)
    assert_trees_close(got, run(table[:8], table))


@pytest.mark.parametrize(
    "tx", [optim.rowwise_adagrad(0.1), optim.adam(0.1), optim.rowwise_adam(0.1), optim.ftrl(0.1)]
)
@pytest.mark.parametrize("as_state", [False, True])
def test_an_nnx_model_and_its_optimizer(tx, as_state):
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Dict({name: je.nnx.Embedding(4, 2, rngs=nnx.Rngs(0)) for name in "ab"})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(
        model, je.nnx.sparse_value_and_grad(lambda m: m.a([1, 2]).sum() + m.b([1]).sum())(model)[1]
    )

    @nnx.jit
    def reset(model, optimizer, rows):
        params, optimizer.opt_state = optim.reset_rows(
            tx, nnx.state(model) if as_state else model, optimizer.opt_state, {"a": rows}, 0.0
        )
        nnx.update(model, nnx.state(params))

    reset(model, optimizer, np.array([1]))
    assert [bool(model[x]([1]).any()) for x in "ab"] == [False, True]
    a, b = (np.asarray(x).reshape(4, -1).any(1) for x in jax.tree.leaves(optimizer.opt_state)[-2:])
    assert (a.tolist(), b.tolist()) == ([0, 0, 1, 0], [0, 1, 0, 0])


@pytest.mark.parametrize("height", [9, 20])
def test_an_nnx_optimizer_that_holds_gradients(height):
    nnx = pytest.importorskip("flax.nnx")
    tx = optim.multi_steps(optim.adam(0.1), 3, max_ids=4)
    model, taller = (je.nnx.Embedding(rows, 2, rngs=nnx.Rngs(0)) for rows in (height, 30))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    gradient = je.SparseRows.from_rows([1, 8], np.ones((2, 2), "f4"), (height, 2))
    optimizer.update(model, jax.tree.map(lambda _: gradient, nnx.state(model)))

    _, state = optim.reset_rows(tx, nnx.state(model), optimizer.opt_state, [1], 0.0)
    state = optim.grow_state(tx, state, nnx.state(taller))
    assert jax.tree.structure(state) == jax.tree.structure(optimizer.opt_state)
    assert state.acc_grads["embedding"].ids[...].tolist().count(-1) == 11
    assert 8 in state.acc_grads["embedding"].ids[:4]
    assert state.inner_opt_state[0].mu["embedding"].shape == (30, 2)


def test_one_vector_serves_leaves_of_one_height():
    tx, params = optim.sgd(0.1), {"a": {"table": jnp.ones((3, 2)), "bias": jnp.ones(3)}, "b": 1.0}
    new, _ = optim.reset_rows(tx, params, tx.init(params), {"a": [1]}, 0.0)
    assert new["a"]["bias"].tolist() == new["a"]["table"][:, 0].tolist() == [1, 0, 1]


Pair, Inner = collections.namedtuple("Pair", "emb mu"), collections.namedtuple("Inner", "emb")


@pytest.mark.parametrize(
    "build",
    [lambda x, y: {"emb": x, "mu": {"emb": y}}, lambda x, y: Pair(x, Inner(y))],
    ids=["dicts", "attributes"],
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_parameter_may_be_named_like_a_field_of_the_state(build, masked):
    params, tx = build(jnp.ones((5, 2)), jnp.ones((5, 2))), optim.adam(0.1)
    tx = optax.masked(tx, build(True, False)) if masked else tx
    _, state = tx.update(params, tx.init(params), params)
    _, state = optim.reset_rows(tx, params, state, build([4], None), 0.0)
    kept = [bool(x[4].any()) for x in jax.tree.leaves(state) if x.ndim]
    assert kept == ([False] * 2 if masked else [False, True] * 2)


def reset(rows, values, tx=OPTIMIZERS["adagrad"], height=7):
    return lambda: optim.reset_rows(tx, make_params(height), tx.init(make_params(7)), rows, values)


def grow(tx, height):
    return lambda: optim.grow_state(tx, tx.init(make_params(7)), make_params(height))


FLAT = optax.flatten(optax.adam(0.1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (reset({"table": [7]}, 0), r"rows\[0\] is 7, but params\['table'\] has 7 rows"),
        (reset({"tabel": [1]}, 0), r"rows\['tabel'\] matches no parameter"),
        (reset({"table": [1]}, {"bias": 0}), "values has none for them"),
        (reset({"bias": [1]}, np.ones((1, 3))), r"\['bias'\] needs a scalar, or the shape \(1,\)"),
        (jax.jit(reset([1], 0)), r"both params\['bias'\] and params\['head'\].*Say which"),
        (reset({"table": np.broadcast_to(1, 2**31)}, 0), "2147483648 ids in rows, but at most"),
        (reset({"table": [1]}, 0, height=9), "call grow_state first"),
        (reset({"table": [1]}, 0, FLAT), "does not hold a row for each row"),
        (grow(FLAT, 9), "does not hold a row for each row"),
        (grow(OPTIMIZERS["adagrad"], 5), "may only gain rows"),
        (lambda: optim.grow_state(optim.adam(0.1), (), make_params(7)), "not this optimizer's"),
    ],
)
def test_bad_input_says_why(call, message):
    with pytest.raises((IndexError, ValueError), match=message):
        call()
