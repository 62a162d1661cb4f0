"""A traced bad id, or bad offsets, make the value NaN and every gradient zero, and are printed."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.sparse.support import assert_as_dense, assert_given_up, make_step
from tests.support import assert_equal, assert_prints, run_python

ROWS = 9
PARAMS = {"table": jnp.arange(ROWS * 2.0).reshape(ROWS, 2) / 8, "head": jnp.array([1.0, -2.0])}
GOOD, BAD = np.array([[4, 1], [0, 8]], np.int32), np.array([[4, 1], [ROWS, 8]], np.int32)
FROZEN = jnp.ones((ROWS, 2))
STACK = je.TableStack({"a": je.TableSpec(ROWS, 2), "b": je.TableSpec(ROWS + 5, 2)})


def check(lookup, good=GOOD, bad=BAD, transform=jax.jit):
    """`lookup(table, batch)` gives anything, and a clean lookup beside it reaches every leaf."""

    def loss(params, batch):
        clean = je.embedding_bag(params["table"], GOOD) @ params["head"]
        return jnp.sin(clean).sum() + jnp.sum(lookup(params["table"], batch))

    run = transform(je.sparse_value_and_grad(loss))
    assert_given_up(*run(PARAMS, bad))
    assert_as_dense(run(PARAMS, good), jax.jit(jax.value_and_grad(loss))(PARAMS, good))


def bags(table, ids):
    return je.embedding_bag(table, ids)


def in_stack(features, table):
    params = STACK.stack({"a": FROZEN, "b": jnp.ones((ROWS + 5, 2))})
    return STACK.lookup(params, features, concatenate=True)


LOOKUPS = {
    "max": lambda t, i: je.embedding_bag(t, i, mode="max"),
    "ragged": lambda t, i: je.embedding_bag(t, i.ravel(), [0, 1]),
    "embedding": je.embedding,
    "many ids": lambda t, i: je.embedding_bag(t, i.repeat(2**13, 1), mode="max"),
    "one id": lambda t, i: je.embedding(t, i[1, 0]),
    "seven axes": lambda t, i: je.embedding(t, i.reshape(2, 1, 1, 1, 1, 1, 2)),
    "dot": lambda t, i: je.embedding_dot(t, i, jnp.ones((2, 2))),
    "multi": lambda t, i: je.multi_embedding([t, jnp.ones((99, 1))], i),
    "quantized": lambda t, i: bags(je.quantize(FROZEN), i),
    "stack": lambda t, i: in_stack({"a": i, "b": i + 5 * (i < ROWS)}, t),
    "keyed": lambda t, i: in_stack(
        je.KeyedBags(["b", "a"], je.Bags(jnp.append(i, i), [0, 1, 4, 5, 8])), t
    ),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_each_lookup(path, lookup):
    check(lookup)


@jax.custom_vjp
def with_own_rule(ids):
    return bags(FROZEN, ids)


with_own_rule.defvjp(lambda ids: (with_own_rule(ids), None), lambda *_: (None,))
with_own_tangent = jax.custom_jvp(lambda ids: bags(FROZEN, ids))
with_own_tangent.defjvps(None)


def in_loop(_, ids):
    def body(carry):
        return carry[0] + 1, carry[1] + bags(FROZEN, jnp.asarray(ids)[carry[0]]).sum()

    return jax.lax.while_loop(lambda carry: carry[0] < len(ids), body, (0, 0.0))[1]


def in_predicate(_, ids):
    return jax.lax.while_loop(lambda i: i + bags(FROZEN, ids[i]).sum() < 3, lambda i: i + 1, 0)


USES = {
    "relu": lambda t, i: jax.nn.relu(bags(t, i)),
    "abs": lambda t, i: abs(bags(t, i)),
    "masked": lambda t, i: jnp.nan_to_num(bags(t, i)),
    "dropped": lambda t, i: (bags(t, i), 0.0)[1],
    "frozen": lambda t, i: bags(FROZEN, i) * t[0],
    "jit": jax.jit(bags),
    "remat": jax.checkpoint(lambda t, i: jnp.sin(bags(t, i))),
    "vmap": jax.vmap(bags, (None, 0)),
    "scan": lambda t, i: jax.lax.map(lambda row: bags(t, row), i),
    "cond": lambda t, i: jax.lax.cond(i[0, 0] > 0, bags, lambda *_: FROZEN[:2], t, i),
    "while": in_loop,
    "a predicate": in_predicate,
    "while under vmap": lambda t, i: jax.vmap(in_predicate, (None, 0))(t, jnp.stack([i, GOOD])),
    "frozen in remat": lambda t, i: jax.checkpoint(bags)(FROZEN, i),
    "custom_jvp": lambda t, i: with_own_tangent(i),
    "custom_vjp": lambda t, i: with_own_rule(i),
    "custom_vmap": lambda t, i: jax.custom_batching.sequential_vmap(lambda i: bags(FROZEN, i))(i),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_whatever_the_loss_does_with_the_lookup(use):
    check(use)


@pytest.mark.parametrize("name", ["jit", "vmap", "scan", "cond", "while", "frozen in remat"])
def test_outside_jit_ids_that_are_traced_further_in(name):
    check(USES[name], transform=lambda function: function)


@pytest.mark.skipif(
    jax.config.values.get("jax_custom_jvp3", False), reason="JAX then always traces the function"
)
def test_outside_jit_a_function_with_its_own_derivative_may_branch_on_values():
    @jax.custom_jvp
    def branching(x, ids):
        return jax.jit(bags)(FROZEN, ids) if x > 0 else x

    branching.defjvps(None, None)
    gradient = je.sparse_value_and_grad(lambda t, i: t[0].sum() + branching(1.0, i).sum())
    assert_given_up(*gradient(FROZEN, BAD))
    assert gradient(FROZEN, GOOD)[0] == 6


def test_a_predicate_that_is_checked_prints_once_a_turn():
    turns = []

    def goes_on(i):
        jax.debug.callback(turns.append, i)
        return i + bags(FROZEN, i[None]).sum() < 4

    jax.jit(je.sparse_grad(lambda x: x * jax.lax.while_loop(goes_on, lambda i: i + 1, 0)))(1.0)
    jax.effects_barrier()
    assert sorted(turns) == [0, 1, 2]


@pytest.mark.parametrize("out_of_range", ["error", "skip"])
@pytest.mark.parametrize("offsets", [[0, 3, 2, 4], [1, 1, 2, 4], [0, 1, 2, 5], [0, -1, 2, 4]])
def test_bad_offsets(path, out_of_range, offsets):
    def lookup(table, offsets):
        return abs(
            je.embedding_bag(table, je.Bags(GOOD.ravel(), offsets), out_of_range=out_of_range)
        )

    check(lookup, np.array([0, 1, 2, 3]), np.array(offsets))


FINE = {
    "skipped": lambda t, i: je.embedding_bag(t, i, out_of_range="skip"),
    "past the closing offset": lambda t, i: je.embedding_bag(t, je.Bags(i.ravel(), [0, 2])),
    "a branch that is not taken": lambda t, i: jax.lax.cond(
        i[0, 0] < 0, bags, lambda t, _: t[GOOD[0]], t, i
    ),
    "JAX's indexing": lambda t, i: t[i],
}


@pytest.mark.parametrize("lookup", FINE.values(), ids=FINE)
def test_an_id_that_is_not_bad(lookup):
    def loss(table, ids):
        return jnp.sin(lookup(table, ids)).sum()

    got = jax.jit(je.sparse_value_and_grad(loss))(FROZEN, BAD)
    assert np.isfinite(got[0])
    assert_as_dense(got, jax.value_and_grad(jax.jit(loss))(FROZEN, BAD))


def squares(params, ids):
    return jnp.mean((bags(params["table"], ids) @ params["head"]) ** 2)


def test_under_vmap_only_the_bad_element_is_given_up(path):
    run = jax.vmap(je.sparse_value_and_grad(squares), (None, 0))
    value, gradient = jax.jit(run)(PARAMS, np.stack([GOOD, BAD]))
    want = jax.value_and_grad(squares)(PARAMS, GOOD)
    want = jax.tree.map(lambda x: np.stack([x, x * 0]), want)
    assert_as_dense((value, gradient), (want[0] + [0, np.nan], want[1]))


OPTIMIZERS = {
    "sgd": je.optim.sgd(0.1, weight_decay=0.1),
    "wngrad": optax.chain(je.optim.clip_by_global_norm(1.0), je.optim.wngrad(0.1)),
    "adagrad": je.optim.adagrad(0.1),
    "rowwise_adagrad": je.optim.rowwise_adagrad(0.1),
    "adam": je.optim.multi_steps(je.optim.adam(0.1), 2, max_ids=16),
    "lazy": je.optim.lazy(optax.rmsprop(0.1)),
}


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("repeats", [1, 4], ids=["tall", "short"])
def test_the_optimizer_takes_the_step_of_an_empty_batch(path, tx, repeats):
    def loss(params, batch):
        return squares(params, je.Bags(batch[0].ravel(), batch[1]))

    step, results = jax.jit(make_step(loss, tx)), []
    good, bad = ((np.tile(x, repeats), np.array([0, 2, 4 * repeats])) for x in (GOOD, BAD))
    for second in bad, (good[0], np.zeros(3, int)):
        results.append(step(*step(*step(PARAMS, tx.init(PARAMS), good), second), good))
    jax.tree.map(assert_equal, *results)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results[0]))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_any_ids_and_offsets_are_judged_as_in_a_loop(backend, rng, dtype):
    """Three features in two parts. The 60 lookups beside them need a second launch on a GPU."""
    heights = [3, 7, 5]
    stack = je.TableStack({f"{i}": je.TableSpec(rows, 1) for i, rows in enumerate(heights)})
    params = stack.stack({f"{i}": np.ones((rows, 1), "float32") for i, rows in enumerate(heights)})

    def loss(x, ids, offsets, fields):
        for _ in range(0 if backend == "jax" else 60):
            je.embedding(FROZEN, fields[0, 0] * 0)
        stack.lookup(params, je.KeyedBags(["0", "1", "2"], je.Bags(ids, offsets)))
        je.multi_embedding([FROZEN[:rows] for rows in heights], fields)
        return x

    def is_fine(ids, offsets):
        ordered = offsets[0] == 0 and offsets[-1] <= len(ids) and (np.diff(offsets) >= 0).all()
        by_table = [ids[begin:end] for begin, end in itertools.pairwise(offsets[::2])]
        return ordered and all(
            0 <= i < h for x, h in zip(by_table, heights, strict=True) for i in x
        )

    with jax.enable_x64(dtype == "int64"):
        run, verdicts = jax.jit(je.sparse_value_and_grad(loss)), []
        for _ in range(150):
            ids, fields = rng.integers(3, size=(2, 20), dtype=dtype), np.zeros((11, 3), dtype)
            offsets = np.sort(rng.integers(21, size=(2, 7))) * (np.arange(7) > 0)
            spoiled = [ids, offsets, fields][rng.integers(3)]
            extreme = np.iinfo(dtype if spoiled is not offsets else "int32")
            spoiled.flat[rng.integers(spoiled.size)] = rng.choice(
                [-1, 3, 4, 5, 6, 7, 21, extreme.min, extreme.max, extreme.max // 2 + 1]
            )
            fine = all(map(is_fine, ids, offsets)) and ((fields >= 0) & (fields < heights)).all()
            verdicts.append(fine)
            assert np.isfinite(run(1.0, ids, offsets, fields)[0]) == fine
    assert 20 < sum(verdicts) < 130


@pytest.mark.kernels
def test_the_report_has_the_position_the_id_and_the_bound(path, capfd):
    run, end = jax.jit(je.sparse_grad(squares)), "The value is NaN, and the gradient is zero."
    assert_prints(capfd, f"indices[1, 0] is 9, but the table has 9 rows. {end}", run, PARAMS, BAD)
    ragged = jax.jit(lambda offsets: run(PARAMS, je.Bags(GOOD.ravel(), offsets)))
    line = f"offsets[2] is 2, but must be from 3 to 4. {end}"
    assert_prints(capfd, line, ragged, np.array([0, 3, 2, 4]))


SGD = je.optim.sgd(1.0)
WRITERS = {
    "reset_rows": lambda table, rows: je.optim.reset_rows(SGD, table, SGD.init(table), rows, 0.0)[
        0
    ],
    "from_rows": lambda table, rows: (
        table + je.SparseRows.from_rows(rows, jnp.ones((len(rows), 2)), table.shape)
    ),
    "renorm_rows": lambda table, rows: je.renorm_rows(table, rows, 1.0),
    "sparse_wngrad_update": lambda table, rows: (
        je.optim.sparse_wngrad_update(table, 1.0, rows, jnp.ones((len(rows), 2)), 1.0).param
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_function_that_writes_rows_reports_a_traced_bad_id(path, capfd, write):
    table, rows = jnp.ones((10, 2)), np.array([1, 12])
    line = "indices[1] is 12, but the table has 10 rows. It is left out."
    assert_prints(capfd, line, jax.jit(write), table, rows)
    assert_equal(jax.jit(write)(table, rows), write(table, rows[:1]))
    with pytest.raises(IndexError, match=r"\[1\] is 12"):
        write(table, rows)


def test_padding_that_a_writer_allows_is_not_reported():
    result = run_python("-c", PADDED_WRITES)
    assert (result.stdout, "jax_embag" in result.stderr) == ("[0. 1. 0.] [0. 1. 0.]\n", False)


PADDED_WRITES = """
import jax, jax.numpy as jnp, jax_embag as je
tx, table = je.optim.sgd(1.0), jnp.zeros(3)
reset = jax.jit(lambda rows: je.optim.reset_rows(tx, table, tx.init(table), rows, 1.0)[0])
added = jax.jit(lambda rows: table + je.SparseRows.from_rows(rows, jnp.ones(2), (3,)))
print(reset(jnp.array([1, -5])), added(jnp.array([1, 3])))
"""
MANY_BAD_BATCHES = """
import time, jax, jax.numpy as jnp, jax_embag as je
run = jax.jit(je.sparse_grad(lambda table, ids: je.embedding(table, ids).sum()))
jax.block_until_ready(run(jnp.ones((3, 1)), 2))
start = time.monotonic()
for i in range(3, 300):
    jax.block_until_ready(run(jnp.ones((3, 1)), i))
print(time.monotonic() - start)
"""


@pytest.mark.parametrize("environment", [{}, {"JAX_EMBAG_BACKEND": "jax"}], ids=["native", "pure"])
def test_reports_come_a_few_times_a_second_at_most(environment):
    result = run_python("-c", MANY_BAD_BATCHES, **environment)
    reported = re.findall(r"jax_embag: indices is (\d+), but the table has 3 rows", result.stderr)
    assert reported[0] == "3"
    assert len(reported) <= 3 * (float(result.stdout) + 2)
