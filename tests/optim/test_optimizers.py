"""One contract for every optimizer, and each one's rule against an independent statement of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.sparse.support import densified, is_sparse, touched, train
from tests.support import T, assert_close, assert_equal, assert_trees_close, x64_for

optim = je.optim

# Each takes a rate.
OPTIMIZERS = {
    "wngrad": lambda rate: optim.wngrad(rate, 2.0),
    "sgd": lambda rate: optim.sgd(rate, weight_decay=0.1),
    "adagrad": optim.adagrad,
    "rowwise_adagrad": optim.rowwise_adagrad,
    "adam": lambda rate: optim.adam(rate, weight_decay=0.1),
    "rowwise_adam": lambda rate: optim.rowwise_adam(rate, weight_decay=0.1),
    "ftrl": lambda rate: optim.ftrl(rate, 0.01, 0.1),
    "lazy": lambda rate: optim.lazy(optax.sgd(rate, momentum=0.9)),
    "clipped and rounded": lambda rate: optax.chain(
        optim.clip_by_global_norm(1.0),
        optim.scale_by_wngrad(2.0),
        optim.sgd(rate),
        optim.stochastic_rounding(0),
    ),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def loss(params, ids):
    pooled = je.embedding_bag(params["table"], ids, per_sample_weights=params["weights"])
    return jnp.sin(pooled.sum(1) * params["gain"] + params["bias"][ids[:, 0]]).sum()


@pytest.fixture
def params(rng):
    shapes = {"table": (12, 5), "bias": (12,), "weights": (4, 3), "gain": ()}
    return {name: jnp.asarray(rng.uniform(0.5, 1.5, shape), "f4") for name, shape in shapes.items()}


@pytest.fixture
def batches(rng):
    return rng.integers(10, size=(4, 4, 3))  # never the last two rows


@each_optimizer
def test_sparse_equals_dense_when_every_row_is_touched(make, params, rng, path):
    def every_row(params, ids):
        return (
            loss(params, ids) + jnp.cos(params["table"][order].sum(1) * params["bias"][order]).sum()
        )

    order, batches = rng.permutation(12), rng.integers(12, size=(3, 4, 3))
    tx = make(optax.linear_schedule(0.1, 0.02, 3))
    assert_trees_close(
        *(train(every_row, tx, params, batches, g) for g in (je.sparse_grad, jax.grad))
    )


@each_optimizer
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_types_and_untouched_rows(make, dtype, params, batches):
    with x64_for(dtype):
        tx, params = make(0.1), optax.tree.cast(params, dtype)
        start = tx.init(params)
        new, state = train(loss, tx, params, batches)
    describe = functools.partial(jax.tree.map, jax.typeof)
    assert describe((new, state)) == describe((params, start))
    floats = [x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating)]
    assert all(x.dtype.itemsize >= max(4, jnp.dtype(dtype).itemsize) for x in floats)
    assert (np.asarray(new["table"]) != np.asarray(params["table"])).any()
    for after, before in zip(*map(jax.tree.leaves, ((new, state), (params, start))), strict=True):
        if after.shape[:1] == (12,):
            assert_equal(np.asarray(after)[10:], np.asarray(before)[10:])


@each_optimizer
def test_at_home_in_optax(make, params, batches):
    """Eagerly and under strict promotion, with an injected rate, in a partition and a mask."""
    labels = {"table": "ours", "bias": "frozen", "weights": "ours", "gain": "stock"}
    parts = {"frozen": optim.sgd(0.0), "stock": optax.sgd(0.1)}
    plain = optax.partition(parts | {"ours": make(0.1)}, labels)
    injected = optax.partition(parts | {"ours": optax.inject_hyperparams(make)(0.1)}, labels)
    grads = jax.jit(je.sparse_grad(loss))(params, batches[0])

    def step(tx, params, grads):
        updates, _ = tx.update(grads, tx.init(params), params, value=1.0)
        assert jax.tree.map(is_sparse, updates, is_leaf=is_sparse) == {
            name: name in ("table", "bias") for name in params
        }
        return optax.apply_updates(params, updates), densified(updates)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got, updates = jax.jit(step, static_argnums=0)(injected, params, grads)
    assert_trees_close(got, step(plain, params, grads)[0])
    assert_trees_close(got, optax.apply_updates(params, updates))
    assert_equal(got["bias"], params["bias"])


@each_optimizer
@pytest.mark.parametrize(("ids", "shape"), [([], (5, 2)), ([1], (5, 0)), ([0], (0, 2))])
def test_nothing_to_do(make, ids, shape, path):
    table, tx = jnp.ones(shape), make(0.1)

    @jax.jit
    def step(table):
        gradient = je.SparseRows.from_rows(ids, np.ones((len(ids), shape[1])), shape)
        return table + tx.update(gradient, tx.init(table), table)[0]

    assert_equal(step(table), table)


@each_optimizer
def test_an_ensemble_under_vmap(make, params, batches):
    tx = make(0.1)
    together = jax.vmap(lambda ids: train(loss, tx, params, [ids]))(batches[:2])
    assert_trees_close(
        jax.tree.map(lambda x: x[1], together), train(loss, tx, params, batches[1:2])
    )


def plain_rowwise(rate, start, eps):
    def update(grads, m, _):
        squares = jax.tree.map(lambda g: (g**2).mean(tuple(range(1, g.ndim))), grads)
        m = jax.tree.map(jnp.add, m, squares)
        return jax.tree.map(lambda g, m: (-rate * g.T / (m**0.5 + eps)).T, grads, m), m

    return optax.GradientTransformation(
        lambda params: jax.tree.map(lambda p: jnp.full(p.shape[:1], start), params), update
    )


@pytest.mark.parametrize("max_norm", [0.3, 1e9])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        # At a rate of 0.1, unclipped steps overshoot, and each magnifies the last one's roundings.
        pytest.param(optim.sgd(0.01), optax.sgd(0.01), id="sgd"),
        pytest.param(optim.adagrad(0.1, 0.2, 0.01), optax.adagrad(0.1, 0.2, 0.01), id="adagrad"),
        pytest.param(optim.wngrad(0.5, 2.0), optim.wngrad(0.5, 2.0), id="wngrad"),
        pytest.param(
            optim.rowwise_adagrad(0.1, 0.2, 0.01), plain_rowwise(0.1, 0.2, 0.01), id="row"
        ),
    ],
)
def test_sparse_training_equals_dense_training(ours, theirs, max_norm, params, batches, path):
    got = train(loss, optax.chain(optim.clip_by_global_norm(max_norm), ours), params, batches)
    dense = optax.chain(optax.clip_by_global_norm(max_norm), theirs)
    want = train(loss, dense, params, batches, jax.grad)
    assert_trees_close(*map(jax.tree.leaves, (got, want)))


@pytest.mark.parametrize("name", ["adagrad", "adam", "sgd"])
def test_on_arrays_they_are_optaxs_with_its_state(name, params, batches):
    rate = optax.linear_schedule(0.1, 0.02, 3)
    options = {"b1": 0.8, "b2": 0.9, "eps": 0.01, "weight_decay": 0.1} if name == "adam" else {}
    ours, theirs = getattr(optim, name), getattr(optax, name.replace("adam", "adamw"))
    assert_trees_close(
        *(train(loss, make(rate, **options), params, batches, jax.grad) for make in (ours, theirs))
    )


@pytest.mark.parametrize("make", [optim.adam, lambda *a, **k: optim.lazy(optax.adamw(*a, **k))])
def test_adam_moves_touched_rows_with_the_global_step(make, rng, path):
    tx, table = make(0.1, 0.8, 0.9, 0.01, weight_decay=0.2), jnp.asarray(T)
    state, update = tx.init(table), jax.jit(tx.update)
    want, mu, nu = T.astype(float), np.zeros((5, 2)), np.zeros((5, 2))
    for t, ids in enumerate([[0, 1], [1, 2], [3, 0]], 1):
        g = rng.standard_normal((2, 2), np.float32) * [[1], [t != 2]]  # Zeros touch a row too.
        step, state = update(je.SparseRows.from_rows(ids, g, (5, 2)), state, table)
        table += step
        mu[ids], nu[ids] = 0.8 * mu[ids] + 0.2 * g, 0.9 * nu[ids] + 0.1 * g**2
        direction = mu[ids] / (1 - 0.8**t) / (np.sqrt(nu[ids] / (1 - 0.9**t)) + 0.01)
        want[ids] -= 0.1 * (direction + 0.2 * want[ids])
    assert_trees_close((table, state[0].mu, state[0].nu), (want, mu, nu))


@pytest.mark.parametrize("b1", [0.8, 0])
def test_rowwise_adam_moves_touched_rows_with_the_global_step(b1, rng, path):
    tx, table = optim.rowwise_adam(0.1, b1, 0.9, 0.01, weight_decay=0.2), jnp.asarray(T)

    @jax.jit
    def step(table, state, gradient):
        update, state = tx.update(gradient, state, table)
        return table + update, state

    state = tx.init(table)
    want, mu, nu = T.astype(float), np.zeros((5, 2)), np.zeros(5)
    for t, ids in enumerate([[0, 1], [1, 2], [3, 0]], 1):
        g = rng.standard_normal((2, 2), np.float32) * [[1], [t != 2]]  # Zeros touch a row too.
        table, state = step(table, state, je.SparseRows.from_rows(ids, g, (5, 2)))
        mu[ids], nu[ids] = b1 * mu[ids] + (1 - b1) * g, 0.9 * nu[ids] + 0.1 * (g**2).mean(1)
        direction = mu[ids] / (1 - b1**t) / (np.sqrt(nu[ids, None] / (1 - 0.9**t)) + 0.01)
        want[ids] -= 0.1 * (direction + 0.2 * want[ids])
    assert_trees_close((table, state[0].mu, state[0].nu), (want, mu if b1 else None, nu))


def repeated_id_gradient():
    return je.sparse_grad(lambda t: je.embedding_bag(t, [1, 1, 3], mode="sum").sum())(T)


def test_the_global_norm_sums_repeated_ids_first(path):
    assert_close(optim.global_norm(repeated_id_gradient()), np.sqrt(10))


def test_weight_decay_acts_once_on_each_touched_row(path):
    tx = optim.sgd(0.5, weight_decay=0.1)
    update, _ = tx.update(repeated_id_gradient(), tx.init(T), T)
    want = np.array([[1, 10], [0.9, 18], [3, 30], [3.3, 37.5], [5, 50]])
    assert_close(T + update, want)
    assert_close(T + 2 * update, 2 * want - T)
    assert_close(2 * T + update, want + T)  # The decay is that of the table which `update` saw.
    assert touched(update) == [1, 3]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "tx",
    [
        optim.rowwise_adagrad(0.1, eps=0.0),
        optim.rowwise_adam(0.1, eps=0.0),
        optim.adagrad(0.1, 0.0, 0.0),
        optim.clip_by_global_norm(0.0),
    ],
)
def test_zero_gradients_and_no_eps_give_zero_updates(tx, sparse, path):
    gradient = je.SparseRows.from_rows([1], np.zeros((1, 2)), (5, 2))
    update, _ = tx.update(gradient if sparse else gradient.todense(), tx.init(T))
    assert_equal(densified(update), np.zeros((5, 2)))


def test_clipping_does_not_overflow_in_float16():
    gradient = {
        "sparse": je.SparseRows.from_rows([0], np.float16([3e4]), (2,)),
        "dense": np.float16(4e4),
    }
    update, _ = optim.clip_by_global_norm(5.0).update(gradient, optax.EmptyState())
    jax.tree.map(assert_equal, densified(update), {"sparse": np.array([3, 0]), "dense": 4})


@pytest.mark.parametrize(
    "inner",
    [
        optax.rmsprop(0.1, momentum=0.5),
        optax.lion(0.1),
        optax.adam(0.1, mu_dtype="bfloat16", nesterov=True),
        optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.1, 0.0, 0.0)),
        optax.apply_if_finite(optax.adam(0.1, eps=0.0, eps_root=1e-9), 3),
        optax.inject_hyperparams(optax.adamax)(optax.linear_schedule(0.1, 0.0, 4)),
        optim.rowwise_adagrad(0.1),
    ],
    ids=["rmsprop", "lion", "narrow state", "clipped", "if finite", "injected", "rowwise"],
)
def test_lazy_is_the_inner_optimizer_on_a_short_table(inner, rng):
    table, rows = rng.standard_normal((9, 2, 3), np.float32), np.array([2, 5, 6])

    def loss(t, ids):
        return jnp.sin(t[ids] * 3).sum()

    batches = [[0, 1, 2, 2], [2, 1, 1, 0], [0, 0, 2, 1]]
    got, _ = train(loss, optim.lazy(inner), table, rows[batches])
    table[rows], _ = train(loss, inner, table[rows], np.array(batches), jax.grad)
    assert_close(got, table)


def test_rowwise_adagrad_decays_touched_rows_and_keeps_its_state(path):
    plain, tx = optim.rowwise_adagrad(0.5), optim.rowwise_adagrad(0.5, weight_decay=0.1)
    without, want = plain.update(repeated_id_gradient(), plain.init(T))
    update, state = tx.update(repeated_id_gradient(), tx.init(T), T)
    assert_close(T + update, T + without - 0.05 * T * np.c_[[0, 1, 0, 1, 0]])
    assert_trees_close(state, want)
    injected = optax.inject_hyperparams(optim.rowwise_adagrad)(0.5).init(T)
    assert "weight_decay" not in injected.hyperparams


@pytest.mark.parametrize(
    "mask",
    [
        {"table": True, "bias": False, "weights": False, "gain": True},
        lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
        False,
    ],
    ids=["a tree", "a function", "a prefix"],
)
def test_adams_mask_is_adamws(mask, params):
    batches = [np.arange(12).reshape(4, 3)] * 2
    options = {"eps": 0.1, "weight_decay": 0.5, "mask": mask}
    got = train(loss, optim.adam(0.1, **options), params, batches)
    assert_trees_close(got, train(loss, optax.adamw(0.1, **options), params, batches, jax.grad))


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(optim.adam, "bfloat16")]
    + [(x, "float16") for x in (optim.adam, optim.adagrad, optim.rowwise_adagrad, optim.sgd)],
)
def test_injected_hyperparameters_are_right_or_refused(make, dtype):
    table, inject = jnp.asarray(T, dtype), optax.inject_hyperparams
    for init in inject(make)(0.1).init, jax.jit(inject(make)(0.1).init):
        with pytest.raises(ValueError, match=f"rounded to {dtype}.*hyperparam_dtype"):
            init(table)
    tx, gradient = inject(make, hyperparam_dtype="float32")(0.1), repeated_id_gradient()
    assert_close(*(x.update(gradient, x.init(table), table)[0].todense() for x in (tx, make(0.1))))


def test_tree_map_params_visits_each_parameters_state(params):
    for tx, wanted in (optim.rowwise_adagrad(0.1), [12, 1, 12, 4]), (optim.wngrad(0.1), [1] * 4):
        sizes = optax.tree_map_params(tx, lambda x, _: x.size, tx.init(params), params)
        assert jax.tree.leaves(sizes) == wanted


def update_with(tx, init_shape, params):
    return tx.update(repeated_id_gradient(), tx.init(jnp.zeros(init_shape)), params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.sgd("0.1"), TypeError, "learning_rate must be a number or a schedule"),
        (lambda: optim.sgd(np.ones(2)), TypeError, "learning_rate"),
        (lambda: optim.sgd(0.1, -1), ValueError, "weight_decay must be at least 0"),
        (lambda: optim.adam(0.1, b2=1), ValueError, "b2 must be below 1"),
        (lambda: optim.adagrad(0.1, eps=None), TypeError, "eps must be a number"),
        (lambda: optim.rowwise_adam(0.1, b1=1), ValueError, "b1 must be below 1"),
        (lambda: optim.ftrl(0.1, -1), ValueError, "l1 must be at least 0"),
        (lambda: optim.ftrl(None), TypeError, "learning_rate must be a number or a schedule"),
        (lambda: update_with(optim.ftrl(0.1), (5, 2), None), ValueError, "ftrl needs the param"),
        (lambda: update_with(optim.ftrl(0.1), (5, 2), T[:4]), ValueError, r"shape \(4, 2\)"),
        (lambda: update_with(optim.rowwise_adam(0.1, 0), (4, 2), T), ValueError, "state is"),
        (
            lambda: optim.rowwise_adam(0.1).update(T, optim.rowwise_adam(0.1, 0).init(T)),
            ValueError,
            "made with another b1",
        ),
        (lambda: optim.clip_by_global_norm(-1), ValueError, "max_norm"),
        (lambda: optim.stochastic_rounding(0.5), TypeError, "seed must be an integer"),
        (lambda: optim.lazy(optax.adam), TypeError, r"such as optax.adam\(0.01\)"),
        (
            lambda: update_with(optim.sgd(0.1, 0.1), (5, 2), None),
            ValueError,
            "needs the parameters",
        ),
        (lambda: update_with(optim.sgd(0.1, 0.1), (5, 2), T[:4]), ValueError, r"shape \(4, 2\)"),
        (lambda: update_with(optim.adam(0.1), (4, 2), T), ValueError, r"state is float32\[4, 2\]"),
        (lambda: update_with(optim.rowwise_adagrad(0.1), (4, 2), T), ValueError, "state is"),
        (lambda: update_with(optim.lazy(optax.adam(0.1)), (4, 2), T), ValueError, r"\(4, 2\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_layout_of_every_state():
    """Checkpoints hold these names, shapes and types."""
    rate = optax.constant_schedule(0.1)
    states = {
        "sgd": optim.sgd(rate),
        "adagrad": optim.adagrad(0.1),
        "rowwise": optim.rowwise_adagrad(rate),
        "adam": optim.adam(rate),
        "rowwise_adam": optim.rowwise_adam(rate),
        "no_first": optim.rowwise_adam(0.1, b1=0),
        "ftrl": optim.ftrl(rate),
        "rounding": optim.stochastic_rounding(0),
        "clip": optim.clip_by_global_norm(1.0),
        "lazy": optim.lazy(optax.trace(0.9)),
    }
    states = {name: tx.init({"t": jnp.zeros((5, 2), "bfloat16")}) for name, tx in states.items()}
    assert {
        jax.tree_util.keystr(path, simple=True, separator="/"): f"{x.dtype}{list(x.shape)}"
        for path, x in jax.tree.leaves_with_path(states)
    } == {
        "sgd/1/count": "int32[]",
        "adagrad/0/sum_of_squares/t": "float32[5, 2]",
        "rowwise/0/m/t": "float32[5]",
        "rowwise/1/count": "int32[]",
        "adam/0/count": "int32[]",
        "adam/0/mu/t": "float32[5, 2]",
        "adam/0/nu/t": "float32[5, 2]",
        "adam/2/count": "int32[]",
        "rowwise_adam/0/count": "int32[]",
        "rowwise_adam/0/mu/t": "float32[5, 2]",
        "rowwise_adam/0/nu/t": "float32[5]",
        "rowwise_adam/2/count": "int32[]",
        "no_first/0/count": "int32[]",
        "no_first/0/nu/t": "float32[5]",
        "ftrl/count": "int32[]",
        "ftrl/n/t": "float32[5, 2]",
        "ftrl/z/t": "float32[5, 2]",
        "rounding/step": "uint32[]",
        "lazy/trace/t": "float32[5, 2]",
    }
