"""`multi_steps` against `optax.MultiSteps`, and against one step on the mean gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from jax_embag import optim
from tests.sparse.support import is_sparse, make_step, touched, train
from tests.support import assert_equal, assert_trees_close

# With three micro-batches of four ids, the first is held as rows and the second as a table.
SHAPES = {"tall": (40, 3), "short": (7, 3), "head": (3,), "gain": ()}


def loss(p, ids):
    rows = je.embedding_bag(p["tall"], ids) + p["short"][ids[:, 0] % 5]
    return jnp.sin(rows.astype("float32") @ p["head"] * p["gain"]).sum()


@pytest.fixture
def params(rng):
    return {name: jnp.asarray(rng.uniform(0.5, 1.5, shape), "f4") for name, shape in SHAPES.items()}


@pytest.fixture
def batches(rng):
    return rng.integers(20, size=(7, 2, 2))


@pytest.mark.parametrize("max_ids", [4, {"tall": 5, "short": 2, "head": None, "gain": None}])
def test_it_is_optaxs(max_ids, params, batches, path):
    inner = optax.chain(
        optim.clip_by_global_norm(0.5), optim.adagrad(optax.linear_schedule(1, 0, 4))
    )
    got, state = train(loss, optim.multi_steps(inner, 3, max_ids=max_ids), params, batches)
    want, dense = train(loss, optax.MultiSteps(inner, 3), params, batches, jax.grad)
    assert_trees_close((got, state[:3]), (want, dense[:3]))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "inner", [optim.adam(0.1, eps=0.1, weight_decay=0.5), optim.lazy(optax.adamw(0.1, eps=0.1))]
)
def test_only_the_last_micro_batch_moves_rows_and_only_touched_ones(inner, wrap, params, batches):
    tx = optim.multi_steps(inner, 3, max_ids=4)
    state, inner_state = tx.init(params), inner.init(params)
    grad, update = jax.jit(je.sparse_grad(loss)), wrap(tx.update)
    for group in batches[:3], batches[3:6] + 20:
        for i, ids in enumerate(group):
            updates, state = update(grad(params, ids), state, params)
            assert is_sparse(updates["short"])
            assert touched(updates["tall"]) == (np.unique(group).tolist() if i == 2 else [])
            assert bool(updates["head"].any()) == (i == 2)
        mean = je.tree.map(lambda *xs: sum(xs) / 3, *(grad(params, ids) for ids in group))
        want, inner_state = inner.update(mean, inner_state, params)
        got = optax.apply_updates(params, updates), state.inner_opt_state
        assert_trees_close(got, (optax.apply_updates(params, want), inner_state))


def adding_a_row(grads, _):
    """A transformation that touches a row which no gradient does."""
    row = je.SparseRows.from_rows([39], jnp.ones((1, 3)), SHAPES["tall"])
    return grads | {"tall": grads["tall"] + row}


def forgetting(tx):
    """The optimizer, with a state that fades at every step."""
    return optax.GradientTransformation(
        tx.init, lambda grads, state, _=None: tx.update(grads, optax.tree.scale(0.5, state))
    )


def counting(init):
    """A transformation that changes the state `init(params)` at every step."""
    return optax.GradientTransformation(
        init, lambda grads, state, _=None: (grads, jax.tree.map(lambda x: x + 1, state))
    )


@pytest.mark.parametrize(
    "inner",
    [
        optax.chain(optim.rowwise_adam(0.1, eps=0.1), optim.stochastic_rounding(0)),
        optim.ftrl(optax.linear_schedule(0.1, 0.05, 2), 0.01),
        optim.wngrad(0.1, 1.0),
        optax.chain(optax.stateless(adding_a_row), optim.adagrad(0.1)),
        forgetting(optim.adagrad(0.1)),
        optax.chain(counting(optax.tree.zeros_like), optim.sgd(0.1)),
        optax.partition(
            {"table": optim.adagrad(0.1), "dense": optax.noisy_sgd(0.1, key=0)},
            {"tall": "table", "short": "table", "head": "dense", "gain": "dense"},
        ),
    ],
    ids=[
        "rowwise adam",
        "ftrl",
        "wngrad",
        "more rows",
        "a fading state",
        "a tall state",
        "a random key",
    ],
)
def test_a_whole_step_is_the_inner_optimizers_on_the_mean(inner, params, batches):
    got, state = train(loss, optim.multi_steps(inner, 3, max_ids=4), params, batches)

    def mean_loss(params, group):
        return sum(loss(params, ids) for ids in group) / 3

    want, inner_state = train(mean_loss, inner, params, [batches[:3], batches[3:6]])
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    plain = jax.tree.map(
        lambda x: jax.random.key_data(x) if is_key(x) else x,
        [(got, state.inner_opt_state), (want, inner_state)],
    )
    assert_trees_close(*plain)


def test_the_inner_optimizers_effects_happen_once_a_step(params, batches):
    calls = []

    def logging(grads, _):
        jax.debug.callback(lambda: calls.append(1))
        return grads

    inner = optax.chain(optax.stateless(logging), optim.adam(0.1))
    jax.block_until_ready(train(loss, optim.multi_steps(inner, 3, max_ids=4), params, batches))
    jax.effects_barrier()
    assert len(calls) == 2


def test_a_nan_spoils_only_its_own_step(params, batches):
    tx = optim.multi_steps(optim.lazy(optax.apply_if_finite(optax.sgd(0.1), 3)), 2, max_ids=4)
    batches[0, 0, 1] = 99

    def spoiled(params, ids):
        return loss(params, ids % 40) * jnp.where(ids.max() == 99, jnp.nan, 1)

    got, state = train(spoiled, tx, params, batches[:4])
    assert_trees_close(got, train(loss, tx, params, batches[2:4])[0])
    assert state.inner_opt_state.total_notfinite == 1


@pytest.mark.parametrize("height", [2, 9999])
def test_16_bit_gradients_add_up_in_float32(height):
    tx, table = optim.multi_steps(optim.sgd(1.0), 600, max_ids=1), jnp.zeros(height, "bfloat16")
    step = make_step(lambda t, i: t[i].sum(), tx)
    ids = jnp.ones((600, 1), int)
    (table, _), _ = jax.lax.scan(lambda c, i: (step(*c, i), None), (table, tx.init(table)), ids)
    assert_equal(table[:2], [0, -1])


@pytest.mark.parametrize(
    ("max_ids", "grad", "message"),
    [
        (3, je.sparse_grad, r"\['tall'\] has room for 4 ids, but its max_ids is 3"),
        (4, jax.grad, r"\['tall'\] is an array.*None for this leaf"),
        (None, je.sparse_grad, r"\['short'\] is a SparseRows, but its max_ids is None"),
    ],
)
def test_a_gradient_that_does_not_fit_says_why(max_ids, grad, message, params, batches):
    tx = optim.multi_steps(optim.sgd(0.1), 3, max_ids=max_ids)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(make_step(loss, tx, grad), params, tx.init(params), batches[0])


def test_bad_arguments(params, batches):
    with pytest.raises(ValueError, match="every_k must be at least 1"):
        optim.multi_steps(optim.sgd(0.1), 0, max_ids=4)
    with pytest.raises(ValueError, match="every_k is 2147483648, but at most"):
        optim.multi_steps(optim.sgd(0.1), 2**31, max_ids=4)
    with pytest.raises(TypeError, match="max_ids must be an integer"):
        optim.multi_steps(optim.sgd(0.1), 2, max_ids=0.5)
    two, three = (optim.multi_steps(optim.sgd(0.1), k, max_ids=4) for k in (2, 3))
    with pytest.raises(ValueError, match="does not fit the state"):
        make_step(loss, two)(params, three.init(params), batches[0])
