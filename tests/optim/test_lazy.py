"""From the same state, `lazy` takes the dense step on the touched rows, or it refuses."""

import collections
import functools
import inspect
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
from tests.sparse.support import densified, make_step, touched
from tests.support import assert_equal, assert_trees_close

HEIGHT, ROWS, IDS = 23, [2, 5, 20], np.array([5, 2, 20, 5, 5])
SHAPES = {"table": (HEIGHT, 4), "bias": (HEIGHT,), "head": (4, 3)}
LABELS = {"table": "rows", "bias": "rows", "head": "rest"}
EXTRA = {"value": jnp.float32(0.7)}
sgd, adam, chain = optax.sgd(0.1), optax.adam(0.1), optax.chain


def rule(function):
    return optax.stateless_with_tree_map(function)


def of_table(function):
    return optax.masked(rule(function), {"table": True, "bias": False, "head": False})


def at_rate(module, names):
    return {name: getattr(module, name)(0.1) for name in names.split()}


SEPARABLE = {
    **at_rate(
        optax, "adabelief adadelta adagrad adam adamax adamaxw adamw adan amsgrad lion nadam"
    ),
    **at_rate(optax, "nadamw optimistic_adam_v2 optimistic_gradient_descent radam rmsprop rprop"),
    **at_rate(optax, "sgd sign_sgd signum yogi novograd polyak_sgd"),
    **at_rate(contrib, "acprop ademamix adopt cocob madgrad simplified_ademamix"),
    "schedule_free_adamw": contrib.schedule_free_adamw(0.1, warmup_steps=2),
    "schedule_free_sgd": contrib.schedule_free_sgd(0.1, warmup_steps=2),
    "noisy_sgd": optax.noisy_sgd(0.1, eta=0.0, key=0),
}
MIXING = {
    **at_rate(optax, "adafactor fromage lamb lars lbfgs sm3"),
    **at_rate(contrib, "dadapt_adamw dog dowg momo momo_adam prodigy muon"),
    "galore": contrib.galore(0.1, rank=2),
    "dpsgd": contrib.dpsgd(0.1, 1.0, 0.0, 0),
    "sophia": contrib.sophia(0.1),
}
with pytest.warns(DeprecationWarning, match="optimistic_adam_v2"):
    SEPARABLE["optimistic_adam"] = optax.optimistic_adam(0.1)

SEPARABLE_PARTS = {
    "clip, then Adam": chain(optax.clip_by_global_norm(0.1), adam),
    "Adagrad, then clip": chain(
        optax.clip(0.5), optax.adagrad(1.0), optax.clip_by_global_norm(0.1)
    ),
    "clip_by_block_rms": optax.clip_by_block_rms(0.01),
    "factored moments of tall tables": optax.scale_by_factored_rms(min_dim_size_to_factor=2),
    "normalize": contrib.normalize(),
    "zero_nans": chain(optax.zero_nans(), adam),
    "centralize": of_table(lambda g, _: optax.centralize().update(g, None)[0]),
    "ema": chain(optax.ema(0.9), sgd),
    "keep_params_nonnegative": chain(sgd, optax.keep_params_nonnegative()),
    "reduce_on_plateau": chain(adam, contrib.reduce_on_plateau()),
    "split_real_and_imaginary": contrib.split_real_and_imaginary(adam),
    "schedule_free": contrib.schedule_free(sgd, 0.1),
    "sam": optax.with_extra_args_support(
        optax.GradientTransformation(*contrib.sam(sgd, chain(contrib.normalize(), sgd)))
    ),
    "a schedule": optax.adamw(optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)),
    "a mask of ranks": optax.adamw(0.1, mask=functools.partial(jax.tree.map, lambda x: x.ndim > 1)),
    "muon for the head": optax.partition({"rows": adam, "rest": contrib.muon(0.1)}, LABELS),
    "lamb for the head": optax.partition({"rows": sgd, "rest": optax.lamb(0.1)}, LABELS),
    "frozen by height": optax.partition(
        {True: optax.set_to_zero(), False: adam},
        functools.partial(jax.tree.map, lambda x: len(x) > 20),
    ),
    "apply_if_finite": optax.apply_if_finite(chain(optax.clip_by_global_norm(0.1), adam), 3),
    "conditionally_mask": optax.conditionally_mask(adam, lambda step: step % 2 == 0),
    "conditionally_transform": optax.conditionally_transform(adam, lambda step: step % 2 == 1),
    "injected": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.0, 9)),
    "an injected clip": chain(
        optax.inject_hyperparams(optax.clip)(0.5), optax.clip_by_global_norm(1)
    ),
    "ours": chain(optim.clip_by_global_norm(1.0), optim.rowwise_adagrad(0.1), optim.adam(0.1)),
    "a rate for each row": of_table(lambda g, _: g * np.arange(HEIGHT, dtype="f4")[:, None]),
    "row numbers": of_table(lambda g, _: g * jnp.arange(len(g))[:, None]),
    "a shared matrix": of_table(lambda g, p: (np.tri(4, dtype="f4") @ (g @ jnp.eye(4) + p).T).T),
    "each row's dot": of_table(lambda g, p: g - p * jnp.einsum("ij,ij->i", g, p)[:, None]),
    "a dot with the gradient": rule(lambda g, p: g * jnp.vdot(g, p)),
    "a mean with an offset": rule(lambda g, _: g / jnp.sqrt(jnp.mean(g * g + 0.5, axis=0))),
    "the largest element": rule(lambda g, _: g * jnp.max(-jnp.abs(g)) + g * jnp.min(g)),
    "along the row": of_table(lambda g, p: jnp.roll(jnp.sort(p), 1, 1) + g.cumsum(1)[:, ::-1]),
    "picks in the row": of_table(
        lambda g, p: g[:, np.array([3, 0, 0, 1])] + jnp.take_along_axis(g, p.argsort(), 1)
    ),
    "a row's median": of_table(lambda g, p: g * jnp.median(p, axis=1, keepdims=True)),
    "flatten, without state": optax.flatten(chain(optax.clip_by_global_norm(0.1), sgd)),
    "custom_jvp": rule(lambda g, p: jax.nn.relu(g) * p),
    "remat": rule(jax.checkpoint(lambda g, p: jnp.sin(g) * p)),
    "a loop": rule(lambda g, p: jax.lax.fori_loop(0, 3, lambda _, x: x / 2 + g, jnp.ones_like(p))),
    "a loop on a norm": rule(
        lambda g, p: jax.lax.while_loop(
            lambda x: x[0] > 0.1, lambda x: (x[0] / 2, x[1] / 2), (optax.tree.norm(g), p)
        )[1]
    ),
}
MIXING_PARTS = {
    "Adam, then clip": chain(adam, optax.clip_by_global_norm(0.1)),
    "decay, then clip": chain(optax.add_decayed_weights(0.1), optax.clip_by_block_rms(0.1)),
    "noise, then clip": chain(optax.add_noise(1.0, 0.0, 0), optax.clip_by_global_norm(0.1)),
    "adaptive_grad_clip": optax.adaptive_grad_clip(0.01),
    "lamb from a rate of 0": optax.lamb(optax.linear_schedule(0.0, 0.1, 5, 100)),
    "adafactor on a plateau": chain(optax.adafactor(0.1), contrib.reduce_on_plateau()),
    "mechanize": contrib.mechanize(adam),
    "MultiSteps": optax.MultiSteps(sgd, 2),
    "apply_every": chain(optax.apply_every(2), sgd),
    "flatten": optax.flatten(adam),
    "lamb if finite": optax.apply_if_finite(optax.lamb(0.1), 3),
    "lamb at a late step": optax.conditionally_transform(optax.lamb(0.1), lambda step: step > 999),
    "injected lars": optax.inject_hyperparams(optax.lars)(0.1),
    "lamb for the tables": optax.partition({"rows": optax.lamb(0.1), "rest": sgd}, LABELS),
    "a rule for tall leaves": rule(lambda g, p: g / p.std() if len(p) > 20 else g),
    "picked rows": rule(lambda g, _: g[np.arange(len(g))[::-1]]),
    "a flattened norm of parameters": optax.flatten(optax.scale_by_trust_ratio()),
    "rolled rows": rule(lambda g, _: jnp.roll(g, 1, 0)),
    "a running sum": rule(lambda g, _: g.cumsum(0)),
    "another table's rows": optax.stateless(
        lambda g, _: g | {"table": g["table"] * g["bias"][:, None]}
    ),
}


def draw(rng):
    return {name: jnp.asarray(rng.uniform(-1, 1, shape), "f4") for name, shape in SHAPES.items()}


def sparse_gradient(rng):
    rows = {
        x: rng.uniform(-1, 1, (IDS.size, *SHAPES[x][1:])).astype("f4") for x in ("table", "bias")
    }
    return draw(rng) | {x: je.SparseRows.from_rows(IDS, y, SHAPES[x]) for x, y in rows.items()}


def test_every_optimizer_in_optax_has_a_verdict():
    def optimizers(module):
        return {
            name
            for name, value in vars(module).items()
            if inspect.isfunction(value)
            and {"learning_rate", "max_learning_rate"} & inspect.signature(value).parameters.keys()
            and not name.startswith(("_", "scale_by"))
        }

    listed = {*SEPARABLE, *MIXING, *SEPARABLE_PARTS}
    if optax.__version__ == "0.2.8":  # Later releases may add some.
        assert (optimizers(optax) | optimizers(contrib)) - listed == set()
    assert SEPARABLE.keys() & MIXING.keys() == set()


@pytest.mark.parametrize("name", SEPARABLE | SEPARABLE_PARTS)
def test_it_takes_the_dense_step_on_touched_rows(name, rng):
    tx = optax.with_extra_args_support((SEPARABLE | SEPARABLE_PARTS)[name])
    params, dense_update = draw(rng), jax.jit(functools.partial(tx.update, **EXTRA))
    state = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tx.init(params))
    for _ in range(2):  # Every row then has a state of its own.
        state = dense_update(draw(rng), state, params)[1]
    gradient = sparse_gradient(rng)

    @jax.jit
    def lazy_update(gradient, state, params):
        updates, state = optim.lazy(tx).update(gradient, state, params, **EXTRA)
        return densified(updates), state

    def check(got, want, old):
        if np.shape(want)[:1] == (HEIGHT,):
            assert_equal(np.delete(got, ROWS, 0), np.delete(old, ROWS, 0))
            got, want = np.asarray(got)[ROWS], np.asarray(want)[ROWS]
        if not jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)

    want = dense_update(densified(gradient), state, params)
    untouched = optax.tree.zeros_like(params), state
    jax.tree.map(check, lazy_update(gradient, state, params), want, untouched)


@pytest.mark.parametrize("name", MIXING | MIXING_PARTS)
def test_it_refuses_what_mixes_rows(name, rng):
    tx, params = optim.lazy((MIXING | MIXING_PARTS)[name]), draw(rng)
    gradient, objective = sparse_gradient(rng), lambda p: optax.tree.norm(p) ** 2
    extra = {"sophia": {"obj_fn": objective}, "lbfgs": {"value_fn": objective, "grad": params}}
    update = functools.partial(tx.update, **EXTRA, **extra.get(name, {}))
    if name == "dpsgd":  # It takes the first axis of every leaf for the batch.
        gradient, params = gradient["table"], params["table"]
    with pytest.raises(ValueError, match="lazy needs a row-separable"):
        jax.eval_shape(update, gradient, jax.eval_shape(tx.init, params), params)


def test_the_refusal_names_the_operation_and_its_source(rng):
    tx, params = optim.lazy(MIXING_PARTS["a running sum"]), draw(rng)
    with pytest.raises(ValueError, match=rf"an update: see `cumsum` at .*{re.escape(__file__)}"):
        tx.update(sparse_gradient(rng), tx.init(params), params)


@pytest.mark.parametrize("name", ["muon", "adafactor"])
def test_any_rule_is_fine_on_arrays(name, rng):
    tx, params, gradient = MIXING[name], draw(rng), draw(rng)
    got, want = (jax.jit(x.update)(gradient, x.init(params), params) for x in (optim.lazy(tx), tx))
    jax.tree.map(assert_equal, got, want)


def test_a_table_that_a_label_function_freezes_stays_as_it_is():
    labels = functools.partial(jax.tree.map, lambda x: "frozen" if len(x) > 1000 else "trained")
    tx = optim.lazy(optax.partition({"frozen": optax.set_to_zero(), "trained": sgd}, labels))
    table, step = jnp.ones((2000, 2)), jax.jit(make_step(lambda t: t[IDS].sum(), tx))
    assert_equal(step(table, tx.init(table))[0], table)


Inner = collections.namedtuple("Inner", "emb")
Outer = collections.namedtuple("Outer", "emb mu")


@pytest.mark.parametrize(
    "tree", [lambda x, y: {"emb": x, "mu": {"emb": y}}, lambda x, y: Outer(x, Inner(y))]
)
def test_a_path_may_end_in_another_parameters(tree):
    params, tx = tree(*[jnp.ones((5, 2))] * 2), optim.lazy(adam)
    gradient = tree(*(je.SparseRows.from_rows([i], jnp.ones((1, 2)), (5, 2)) for i in (1, 3)))
    got, want = (jax.jit(tx.update)(g, tx.init(params)) for g in (gradient, densified(gradient)))
    assert_trees_close(densified(got), want)


def with_state_by_row(width):
    def update(g, state, params=None):
        state += (g**2).mean(axis=1, keepdims=True)
        return g / (1 + state.sum(axis=1, keepdims=True)), state

    return optax.GradientTransformation(lambda p: jnp.zeros((len(p), width)), update)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("layout", ["columns", "rows and columns"])
def test_state_by_row_beside_a_table_split_by_columns(layout, rng):
    parts = optim.rowwise_adagrad(0.1), with_state_by_row(1), with_state_by_row(3)
    tx, place = optim.lazy(chain(*parts)), Placement(layout, "explicit")
    table = jnp.asarray(rng.standard_normal((24, 8)), "float32")
    step = jax.jit(make_step(lambda t: jnp.sin(je.embedding(t, IDS)).sum(), tx))
    want = step(*step(table, tx.init(table)))
    with jax.set_mesh(place.mesh):
        got = step(*step(place.table(table), tx.init(place.table(table))))
    assert_trees_close(got, want)


def test_noise_has_its_distribution_on_the_touched_rows():
    tx, ids = optim.lazy(optax.add_noise(4.0, 0.0, 0)), np.arange(0, 4000, 2)
    gradient = je.SparseRows.from_rows(ids, jnp.ones((2000, 5)), (10**7, 5))
    update, _ = tx.update(gradient, tx.init(None))
    values = update.rows()[1]
    assert touched(update) == ids.tolist()
    np.testing.assert_allclose([values.mean(), values.std()], [1, 2], atol=0.06)


def test_a_step_whose_gradient_is_not_finite_is_skipped():
    tx, table = optim.lazy(optax.apply_if_finite(optax.adamw(0.1), 3)), jnp.ones((9, 1))
    gradient = je.SparseRows.from_rows([1, 1, 4], [[3e38], [3e38], [1.0]], table.shape)
    update, state = jax.jit(tx.update)(gradient, tx.init(table), table)
    assert_equal(table + update, table)
    assert (state.notfinite_count, state.inner_state[0].nu.sum()) == (1, 0)


def test_zero_nans_sees_each_rows_sum():
    tx = optim.lazy(optax.zero_nans())
    gradient = je.SparseRows.from_rows([1, 1, 2], [np.inf, -np.inf, 3.0], (3,))
    assert_equal(tx.update(gradient, tx.init(jnp.ones(3)))[0].todense(), [0, 0, 3])


def test_outside_jit_a_schedule_may_branch_in_python():
    tx = optim.lazy(optax.sgd(lambda step: 1.0 if step < 1 else 0.5))
    gradient, table = je.SparseRows.from_rows([1], [2.0], (3,)), jnp.zeros(3)
    state = tx.init(table)
    for _ in range(2):
        update, state = tx.update(gradient, state, table)
        table += update
    assert_equal(table, [0, -3, 0])


@pytest.mark.parametrize(("height", "ids"), [(1, [0, 0]), (2, [1]), (3, [0, 1, 2]), (4, [])])
def test_short_tables_and_empty_batches(height, ids):
    tx, table = chain(optax.add_noise(0.0, 0.0, 0), adam), jnp.ones((height, 2))
    tx = chain(optax.clip_by_block_rms(0.1), tx)
    gradient = je.SparseRows.from_rows(np.array(ids, int), jnp.ones((len(ids), 2)), table.shape)
    got = optim.lazy(tx).update(gradient, tx.init(table), table)[0].todense()
    want = tx.update(gradient.todense(), tx.init(table), table)[0]
    np.testing.assert_allclose(got, want, rtol=1e-5)
