"""`HostTables` gives what training the whole tables on the device gives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from jax_embag import optim
from tests.host.support import (
    MAX_ROWS,
    assert_same,
    batches,
    loss,
    stepper,
    tables,
    train,
    trained_whole,
)
from tests.sparse.support import make_step
from tests.support import assert_equal, x64_for

ADAM = optim.adam(optax.linear_schedule(0.1, 0.01, 8), weight_decay=0.1)
OPTIMIZERS = {
    "adam": ADAM,
    "sgd": optim.sgd(0.1, weight_decay=0.1),
    "adagrad": optim.adagrad(0.1),
    "rowwise_adagrad": optim.rowwise_adagrad(0.1, initial_accumulator_value=0.5),
    "rowwise_adam": optim.rowwise_adam(0.1),
    "ftrl": optim.ftrl(0.1),
    "wngrad": optim.wngrad(1.0, 2.0),
    "clipped": optax.chain(optim.clip_by_global_norm(0.5), optim.adam(0.1)),
    "lazy": optim.lazy(optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1))),
    "partition": optax.partition({"item": ADAM, "bias": optim.sgd(0.1)}, {x: x for x in MAX_ROWS}),
    "a state made of the tables": optim.lazy(optax.contrib.cocob()),
    "a random key": optim.lazy(optax.noisy_sgd(0.1, eta=0.0, key=0)),
}


def other_device():
    """A GPU if there is one, or else a second CPU device."""
    return jax.devices()[1 if jax.default_backend() == "cpu" else 0]


@pytest.mark.kernels
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_however_far_ahead(name):
    tx = OPTIMIZERS[name]
    want = trained_whole(tx)
    for ahead in 0, 1, 2, 5, 20:
        host = je.HostTables(params := tables(), tx, max_rows=MAX_ROWS, device=other_device())
        got = train(host, tx, batches(), ahead)
        assert_same(got, want)
        assert all(got[0][name] is params[name] for name in params)
        assert host.steps == 8


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_types_on_disk(dtype, tmp_path):
    tx = optim.lazy(optax.adam(0.1, mu_dtype=dtype))
    with x64_for(dtype):
        params, given = tables(dtype), batches()
        for part in itertools.islice(given, 3), given:
            got = train(je.HostTables(params, tx, max_rows=99, directory=tmp_path), tx, part)
        assert_same(got, trained_whole(tx, dtype=dtype))


@pytest.mark.parametrize("count", [1500, 20_001])
def test_a_batch_that_several_threads_read(count):
    tx, rng = optim.sgd(1.0), np.random.default_rng(0)
    start, ids = rng.integers(9, size=(30_000, 3)), rng.integers(30_000, size=(3, count))
    host = je.HostTables({"t": start.astype(np.float32)}, tx, max_rows=count)
    step = jax.jit(make_step(lambda p, ids, _: p["t"][ids["t"]].sum(), tx))
    for arguments in host.stream(({"t": x}, None) for x in ids):
        host.put(*step(*arguments))
    assert_equal(host.arrays()[0]["t"], start - np.bincount(ids.ravel(), None, 30_000)[:, None])


def test_stochastic_rounding_keeps_small_steps():
    tx = optax.chain(optim.sgd(2.0**-11), optim.stochastic_rounding(0))
    host = je.HostTables({"t": np.ones((9, 4096), jnp.bfloat16)}, tx, max_rows=1)
    step = jax.jit(make_step(lambda p, ids, _: p["t"][ids["t"]].sum(), tx))
    for arguments in host.stream([({"t": [5]}, None)] * 8):
        host.put(*step(*arguments))
    np.testing.assert_allclose(1 - host.arrays()[0]["t"][5].astype("f8").mean(), 2.0**-8, rtol=0.1)


@pytest.mark.kernels
def test_one_program_runs_on_the_device_beside_dense_parameters():
    traces, dense_tx = [], optax.adam(0.1)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, dense, dense_state, ids, target):
        traces.append(None)
        grads = je.sparse_grad(lambda p, x: loss(p, ids, target * x), (0, 1))(params, dense)
        updates, state = ADAM.update(grads[0], state, params)
        change, dense_state = dense_tx.update(grads[1], dense_state)
        return optax.apply_updates(params, updates), state, dense + change, dense_state

    start = jax.device_put((jnp.float32(1), dense_tx.init(jnp.float32(1))), other_device())
    host, dense = je.HostTables(tables(), ADAM, max_rows=MAX_ROWS, device=other_device()), start
    for params, state, ids, target in host.stream(batches(), ahead=2):
        assert {x.device for x in jax.tree.leaves((params, state, ids))} == {other_device()}
        params, state, *dense = step(params, state, *dense, ids, target)
        host.put(params, state)
    assert len(traces) == 1
    whole = tables(), ADAM.init(tables()), *start
    for batch in batches():
        whole = step(*whole, *batch)
    assert_same((*host.arrays(), *dense), whole)


def test_a_dense_gradient_steps_only_the_rows_of_the_batch():
    step = jax.jit(make_step(loss, optax.adagrad(0.1), jax.grad))
    host = je.HostTables(tables(), optax.adagrad(0.1), max_rows=MAX_ROWS)
    for arguments in host.stream(batches()):
        host.put(*step(*arguments))
    assert_same(host.arrays(), trained_whole(optim.lazy(optax.adagrad(0.1))))


@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_a_batch_that_is_not_put_changes_nothing(ahead):
    host = je.HostTables(tables(), ADAM, max_rows=MAX_ROWS)
    thrice = (batch for batch in batches() for _ in range(3))
    for number, arguments in enumerate(host.stream(thrice, ahead)):
        results = stepper(ADAM)(*arguments)
        if number % 3 == number // 3 % 3:
            host.put(*results)
    assert_same(host.arrays(), trained_whole(ADAM))


def test_streams_inside_a_loop_see_and_add_steps():
    host, given = je.HostTables(tables(), ADAM, max_rows=MAX_ROWS), [*batches()]
    for number, arguments in enumerate(host.stream([given[0], given[4], given[5]], ahead=2)):
        for params, _, ids, target in host.stream(given[7:]):
            whole, _ = trained_whole(ADAM, host.steps)
            assert_same(loss(params, ids, target), loss(whole, *given[7]))
        host.put(*stepper(ADAM)(*arguments))
        if number == 0:
            train(host, ADAM, given[1:4])
    assert_same(host.arrays(), trained_whole(ADAM, 6))


def test_every_form_of_ids_reads_its_own_rows():
    table = np.arange(1, 201, dtype="f4").reshape(100, 2)
    lists = [[99, 4], [], [4, 50, 7], [0]]
    features = {
        "bags": je.Bags([99, 4, 10**6], [0, 2], [0.5, 2, 1]),
        "parts": je.pack_bags(lists, shards=2),
        "keyed": je.pack_features({"a": lists, "b": lists[::-1]}),
        "list": [[7, -5], [-(2**40), 4]],
        "jax": jnp.array([[50]], "uint8"),
    }
    host = je.HostTables({"t": table, "unused": np.ones(3, "f4")}, ADAM, max_rows=5)
    ((params, _, ids, rest),) = host.stream([({"t": features, "unused": []}, lists)])
    assert rest == lists
    assert ids["t"]["list"].tolist() == [[2, -1], [-1, 1]]
    assert not params["t"][-1].any()
    features["list"] = [[7, -1], [-1, 4]]
    for name, given in features.items():
        pair = (ids["t"][name].bags, given.bags) if name == "keyed" else (ids["t"][name], given)
        pooled = (
            je.embedding_bag(*x, out_of_range="skip")
            for x in zip((params["t"], table), pair, strict=True)
        )
        assert_equal(*pooled)


def test_batches_may_reuse_their_dicts_and_arrays():
    def reusing():
        ids, target = {"item": np.zeros((3, 4), int)}, np.zeros((), "f4")
        for given, number in batches():
            ids["item"][...], ids["bias"], target[...] = given["item"], given["bias"], number
            yield ids, target

    host = je.HostTables(tables(), ADAM, max_rows=MAX_ROWS)
    assert_same(train(host, ADAM, reusing(), ahead=3), trained_whole(ADAM))


def of_items(ids):
    return {"item": ids, "bias": []}, 0


@pytest.mark.parametrize("ahead", [0, 2])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (of_items([[0, 40]]), IndexError, r"'item': indices\[0, 1\] is 40, but .* 40 rows"),
        (of_items(np.array([2**63], "u8")), IndexError, "is 9223372036854775808"),
        (of_items(range(13)), ValueError, "'item': .* 13 distinct ids, but max_rows is 12"),
        (of_items(je.Bags([1], [0, 2])), ValueError, "only 1 ids"),
        (of_items([0.5]), TypeError, "must hold integers"),
        (of_items(je.pack_bags([["a"]], raw=True)), TypeError, "Map them to rows first"),
        (({"items": [1]}, 0), ValueError, r"dict by table.* the names \['items'\]"),
        (({"bias": [1]}, 0), ValueError, "a table that it does not read"),
        ({"item": [1], "bias": [1]}, TypeError, "must yield pairs"),
    ],
)
def test_a_bad_batch_raises_in_its_turn(bad, error, message, ahead):
    host = je.HostTables(tables(), ADAM, max_rows=MAX_ROWS)
    with pytest.raises(error, match=message):
        train(host, ADAM, [*batches(3), bad, *batches(2)], ahead)
    assert_same(host.arrays(), trained_whole(ADAM, 3))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optim.multi_steps(ADAM, 2, max_ids=4), "multi_steps names rows"),
        (optax.MultiSteps(optax.sgd(0.1), 2), "row-separable"),
        (optax.lamb(0.1), "row-separable"),
        (optim.lazy(optax.lamb(0.1)), "row-separable"),
        (optax.adafactor(0.1, min_dim_size_to_factor=2), "row-separable"),
        (optax.flatten(optax.adam(0.1)), "row-separable"),
        (optim.lazy(optax.clip_by_block_rms(1.0)), "depends on a table's height"),
        (optax.scale(1.0).update, "must be an optax transformation"),
    ],
)
def test_an_optimizer_that_needs_whole_tables_is_refused_before_any_file(tx, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        je.HostTables(tables(), tx, max_rows=4, directory=tmp_path / "state")
    assert not [*tmp_path.iterdir()]


def test_what_the_constructor_refuses():
    table = np.zeros((6, 4), "f4")
    (stack,) = je.TableStack({"a": je.TableSpec(6, 4)}).stack({"a": table})
    for params, options, message in [
        (table, {}, "must be a dict of tables"),
        ({"t": jnp.asarray(table)}, {}, "must be a NumPy or memory-mapped array"),
        ({"t": table.astype("f8")}, {}, "would round to float32"),
        ({"t": table.astype("i4")}, {}, "must be float32"),
        ({"t": table.T}, {}, "ascontiguousarray"),
        ({"t": table, "u": table[3:]}, {}, "share memory"),
        ({"t": table}, {"max_rows": {"u": 3}}, "max_rows must name the tables"),
        ({"t": table}, {"max_rows": 0}, "at least 1"),
        ({"t": table}, {"device": "gpu"}, "one of jax.devices"),
        ({stack: table}, {"tx": optim.wngrad(1.0)}, "Pass the tables one by one"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            je.HostTables(params, **{"tx": ADAM, "max_rows": 3} | options)


def test_what_put_refuses_changes_nothing():
    host = je.HostTables(given := tables(), ADAM, max_rows=MAX_ROWS)
    for params, state, *batch in host.stream(batches(2)):
        new, new_state = stepper(ADAM)(params, state, *batch)
        for arguments, message in [
            ((params, state), "has been donated"),
            ((new | {"head": new["bias"]}, new_state), "Keep dense parameters"),
            ((new | {"bias": new["bias"][1:]}, new_state), r"bias must stay float32\[7\]"),
            ((new | {"item": new["item"].astype("f2")}, new_state), "put got float16"),
        ]:
            with pytest.raises(ValueError, match=message):
                host.put(*arguments)
        given["item"].flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            host.put(new, new_state)
        given["item"].flags.writeable = True
        for _ in host.stream(batches(1)):
            with pytest.raises(RuntimeError, match="there are 2"):
                host.put(new, new_state)
        host.put(new, new_state)
        with pytest.raises(RuntimeError, match="there are 0"):
            host.put(new, new_state)
    assert_same(host.arrays(), trained_whole(ADAM, 2))
