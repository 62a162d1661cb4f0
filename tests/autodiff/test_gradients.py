"""Which gradients stay sparse, and that they equal the dense ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.sparse.support import checked_gradient, is_sparse, touched
from tests.support import T, assert_close, assert_equal, x64_for

IDS = np.array([[1, 4, 1], [7, 4, 2]], np.int32)
ROWS = [1, 2, 4, 7]
OFFSETS = np.array([0, 2, 2, 5], np.int32)
WEIGHTS = np.array([[0.5, 2, -1], [1, 3, 0]], np.float32)


@pytest.fixture
def table(rng):
    return rng.standard_normal((9, 5), np.float32)


def total(x):
    return jnp.sin(x.astype(jnp.promote_types(x.dtype, "float32"))).sum()


def bag(t, ids, **options):
    return je.embedding_bag(t, ids, **options)


def ragged(t, ids, **options):
    return je.embedding_bag(t, je.Bags(ids.ravel(), OFFSETS), **options)


def scan(body, xs, **options):
    return jax.lax.scan(lambda c, x: (c / 2 + total(body(x)) * (1 + c), c), 0.0, xs, **options)[0]


@jax.custom_vjp
def doubled_gradient(t, ids):
    return t[ids]


doubled_gradient.defvjp(
    lambda t, ids: (t[ids], ids), lambda ids, g: (jnp.zeros((9, 5)).at[ids].add(2 * g), None)
)

OURS = {
    **{mode: (functools.partial(bag, mode=mode), ROWS) for mode in ("sum", "sqrtn", "max")},
    **{f"ragged {m}": (functools.partial(ragged, mode=m), [1, 4, 7]) for m in ("mean", "max")},
    "weighted": (functools.partial(bag, per_sample_weights=WEIGHTS), ROWS),
    "zero divisor": (functools.partial(bag, per_sample_weights=WEIGHTS * [[0], [1]]), ROWS),
    "padding": (functools.partial(bag, padding_idx=4), [1, 2, 7]),
    "max_norm by frequency": (functools.partial(bag, max_norm=1.0, scale_grad_by_freq=True), ROWS),
    "skipped ids": (lambda t, i: bag(t, 2 * i - 4, out_of_range="skip"), [0, 4]),
    "forward_mode": (functools.partial(bag, mode="max", forward_mode=True), ROWS),
    "embedding": (functools.partial(je.embedding, padding_idx=1), [2, 4, 7]),
    "multi_embedding": (lambda t, i: je.multi_embedding([t, t, t], i), ROWS),
    "sum and max": (lambda t, i: bag(t, i, mode="max") * ragged(t, i + 1)[0], [1, 2, 4, 5, 7, 8]),
    "vmap, ragged": (lambda t, i: jax.vmap(lambda j: ragged(t, j))(jnp.stack([i, i])), [1, 4, 7]),
}

PATTERNS = {
    "index": (lambda t, i: t[i], ROWS),
    "negative ids": (lambda t, i: t[-i], [2, 5, 7, 8]),
    "narrow ids": (lambda t, i: t[i.astype(np.uint8)], ROWS),
    "index past the end": (lambda t, i: t[i + 4], [5, 6, 8]),
    "take": (lambda t, i: jnp.take(t, i, axis=0), ROWS),
    "take, clipped": (lambda t, i: jnp.take(t, 4 * i - 6, axis=0, mode="clip"), [0, 2, 8]),
    "take, filled": (lambda t, i: jnp.take(t, i + 4, axis=0, fill_value=0), [5, 6, 8]),
    "one id": (lambda t, i: t[i[1, 0]], [7]),
    "a fixed row beside ids": (lambda t, i: t[i] * t[0], [0, *ROWS]),
    "three lookups": (
        lambda t, i: t[i] * bag(t, i + 1)[0] * t[i[0, 0] - 1],
        [0, 1, 2, 3, 4, 5, 7, 8],
    ),
    "computed ids": (
        lambda t, i: t[jnp.argsort(jnp.abs(t[i[0, 0]]) * 0 - jnp.arange(5.0))[:2]],
        [3, 4],
    ),
    "converted": (lambda t, i: t.astype("float16")[i[1]], [2, 4, 7]),
    "reshaped rows": (lambda t, i: t.reshape(9, 1, 5)[i], ROWS),
    "a unit axis": (lambda t, i: t[:, None][i], ROWS),
    "dynamic_slice": (lambda t, i: jax.lax.dynamic_slice(t, (i[1, 0], 0), (1, 5)), [7]),
    "take_along_axis": (lambda t, i: jnp.take_along_axis(t, i.reshape(-1, 1), 0), ROWS),
    "custom_vjp": (doubled_gradient, ROWS),
    "jit": (lambda t, i: jax.jit(lambda t: jax.jit(bag)(t, i) + t[i[:, 0]])(t), ROWS),
    "handed through jit": (lambda t, i: jax.jit(lambda t: (t, t[i]))(t)[0][i], ROWS),
    "remat": (lambda t, i: jax.checkpoint(lambda t: jnp.sin(bag(t, i)))(t), ROWS),
    "vmap": (lambda t, i: jax.vmap(lambda j: bag(t, j) * t[j[0]])(i), ROWS),
    "scan": (lambda t, i: scan(lambda j: bag(t, j, mode="max"), i), ROWS),
    "scan, reversed": (lambda t, i: scan(lambda j: t[j], i, reverse=True, unroll=2), ROWS),
    "scan, empty": (lambda t, i: scan(lambda j: t[j], i[:0]) + t[i[0]], [1, 4]),
    "scan in scan": (lambda t, i: scan(lambda j: scan(lambda k: t[k], j), i), ROWS),
    "scan, carried": (
        lambda t, i: jax.lax.scan(lambda t, j: (t, t[j]), t, i)[1],
        ROWS,
    ),
    "fori_loop": (lambda t, i: jax.lax.fori_loop(0, 2, lambda k, c: c + t[i[k]], t[i[0]]), ROWS),
    "cond": (lambda t, i: jax.lax.cond(i[0, 0] > 0, lambda: t[i[0]], lambda: t[i[1]]), [1, 4]),
    "cond, not taken": (
        lambda t, i: jax.lax.cond(i[0, 0] > 1, lambda: total(t[i]), lambda: 0.0),
        [],
    ),
    "switch": (
        lambda t, i: jax.lax.switch(
            i[0, 0], [lambda: t[0], lambda: bag(t, i[1], mode="max"), lambda: bag(t, i[0])]
        ),
        [2, 4, 7],
    ),
    "remat in cond in scan": (
        lambda t, i: scan(
            lambda j: jax.lax.cond(j[0] > 1, jax.checkpoint(bag), lambda t, j: t[j[0]], t, j), i
        ),
        ROWS,
    ),
}


def check_sparse(model, rows, table):
    gradient, messages = checked_gradient(lambda t, i: total(model(t, i)), table, IDS)
    assert messages == []
    assert (gradient.shape, gradient.dtype) == (table.shape, table.dtype)
    assert touched(gradient) == rows


@pytest.mark.parametrize("name", OURS)
def test_every_mode_and_option(name, table, path):
    check_sparse(*OURS[name], table)


@pytest.mark.parametrize("name", PATTERNS)
def test_lookups_in_any_program(name, table):
    check_sparse(*PATTERNS[name], table)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_table_types(dtype, table):
    with x64_for(dtype):
        check_sparse(functools.partial(bag, mode="sum"), ROWS, jnp.asarray(table, dtype))


@pytest.mark.parametrize("shape", [(9,), (9, 2, 3), (9, 0)])
def test_tables_of_any_rank(shape, rng):
    gradient, _ = checked_gradient(lambda t, i: total(t[i]), rng.random(shape, np.float32), IDS)
    assert is_sparse(gradient) == (0 not in shape)


def test_no_ids(table):
    gradient, _ = checked_gradient(lambda t, i: total(bag(t, i)), table, IDS[:, :0])
    assert touched(gradient) == []


def test_repeats_of_a_stock_lookup_add_up_in_float32():
    gradient = je.sparse_grad(lambda t: t[np.zeros(600, int)].sum())(jnp.asarray(T, "bfloat16"))
    assert_equal(gradient.todense()[0], [600, 600])


def test_a_zero_divisor_adds_nothing_even_to_an_infinite_cotangent(path):
    def loss(t):
        return (bag(t, [[1, 2]], per_sample_weights=[[1.0, -1.0]]) * jnp.inf).sum()

    gradient = je.sparse_grad(loss)(T)
    assert touched(gradient) == [1, 2]
    assert_equal(gradient.todense(), np.zeros((5, 2)))


@pytest.mark.parametrize(("ids", "offsets"), [([1, 9, 3], [0, 2, 3]), ([1, 2, 3], [0, 3, 1])])
def test_bad_traced_input_touches_no_row(ids, offsets, path):
    gradient = jax.jit(je.sparse_grad(lambda t, bags: bag(t, bags).sum()))(T, je.Bags(ids, offsets))
    assert touched(gradient) == []


USED_WHOLE = {
    "tied": (lambda t, i: t[i] @ t.T, "also used whole.*`(dot_general|transpose)`"),
    "penalty": (lambda t, i: bag(t, i) + (t**2).sum(), "also used whole.*`mul`"),
    "a slice": (lambda t, i: bag(t, i) + t[:2], "also used whole.*`pad`"),
    "tied in a scan": (lambda t, i: scan(lambda j: t @ bag(t, j), i), "also used whole"),
    "tied in a branch": (
        lambda t, i: jax.lax.cond(i[0, 0] > 0, lambda: t[i[0, 0]], lambda: t.sum(0)),
        "also used whole",
    ),
    "scaled first": (lambda t, i: (2 * t)[i], "on the way to a lookup.*`mul`"),
    "concatenated": (lambda t, i: bag(jnp.concatenate([t, t]), i), "on the way"),
    "parts of rows": (lambda t, i: t[i, :2], "on the way.*`scatter-add`"),
    "changed in a scan": (
        lambda t, i: jax.lax.scan(lambda t, j: (t / 2, t[j]), t, i)[1],
        "on the way.*`scan`",
    ),
    "a stack of tables": (lambda t, i: t.reshape(3, 3, 5)[np.arange(3), i % 3], "on the way"),
    "a branch on batched ids": (
        lambda t, i: jax.vmap(lambda j: jax.lax.cond(j[0] > 1, lambda: t[j], lambda: t[j + 1]))(i),
        "on the way",
    ),
    "take_along_axis": (
        lambda t, i: jnp.take_along_axis(t, np.ones((2, 5), int) * i[0, 0], 0),
        "on the way",
    ),
    "part of one row": (lambda t, i: jax.lax.dynamic_slice(t, (i[0, 0], 1), (1, 2)), "on the way"),
    "a window of rows": (lambda t, i: jax.lax.dynamic_slice_in_dim(t, i[0, 0], 2), "on the way"),
    "a leading unit axis": (lambda t, i: t[None][:, i], "on the way"),
    "transposed": (lambda t, i: t.T[:, i], "on the way"),
    "overwritten": (lambda t, i: t.at[i[0, 0]].set(1.0)[i], "on the way"),
}


@pytest.mark.parametrize("name", USED_WHOLE)
def test_a_table_used_whole_is_dense_with_one_warning(name, table):
    model, reason = USED_WHOLE[name]

    def loss(params, ids):
        return total(model(params["tied"], ids)) * total(params["plain"][ids])

    gradient, (message,) = checked_gradient(loss, {"tied": table, "plain": table}, IDS)
    assert is_sparse(gradient["plain"])
    assert isinstance(gradient["tied"], jax.Array)
    with pytest.raises(je.DenseGradientWarning, match=rf"params\['tied'\] is dense.*{reason}"):
        raise je.DenseGradientWarning(message)


def test_the_warning_points_at_the_caller_and_the_use(table):
    with pytest.warns(je.DenseGradientWarning, match="test_gradients.py") as caught:
        je.sparse_grad(lambda t: (t[IDS] * t.sum()).sum())(table)
    assert [warning.filename for warning in caught] == [__file__]


def test_other_parameters_are_arrays_without_a_warning(table):
    def loss(p, ids):
        hidden = bag(p["table"], ids, per_sample_weights=p["weights"]) @ p["w"][0] + p["b"]
        return total(hidden[ids[0] % 2]) + total(jax.lax.stop_gradient(p["frozen"])[ids])

    params = {"table": table, "weights": WEIGHTS, "w": np.ones((2, 5, 3), "f4"), "b": T[:3, 0]}
    gradient, messages = checked_gradient(loss, params | {"frozen": table, "unused": 1.0}, IDS)
    assert messages == []
    assert [name for name, leaf in gradient.items() if is_sparse(leaf)] == ["table"]


def test_parameters_behind_looked_up_activations_are_no_tables(table):
    def loss(p, ids):
        hidden = p["table"][ids] + p["positions"]
        last = jnp.take_along_axis(hidden, ids[:, :1, None] % 3, axis=1)
        return total(last) + jax.lax.top_k(hidden.sum((0, 2)) + p["bias"], 2)[0].sum()

    params = {"table": table, "positions": table[:3], "bias": table[0, :1]}
    assert checked_gradient(loss, params, IDS)[1] == []


def test_a_tall_table_without_a_gradient_is_named():
    with pytest.warns(je.DenseGradientWarning, match="of t is a dense array of zeros"):
        gradient = je.sparse_grad(lambda t: jax.lax.stop_gradient(t)[IDS].sum())(jnp.ones(100_000))
    assert not gradient.any()


def test_one_dense_table_leaves_the_others_of_a_call_sparse(table):
    def loss(tables, ids):
        return total(je.multi_embedding(tables, ids)) + tables[1].sum()

    gradient, messages = checked_gradient(loss, [table] * 3, IDS)
    assert [is_sparse(leaf) for leaf in gradient] == [True, False, True]
    assert len(messages) == 1


def test_argnums_aux_and_keywords(table):
    def loss(scale, t, *, ids):
        return total(scale * t[ids]), {"ids": ids, "note": "kept"}

    (value, aux), (rows, scale) = je.sparse_value_and_grad(loss, (-1, 0), True)(2.0, table, ids=IDS)
    (want, _), dense = jax.value_and_grad(loss, (1, 0), True)(2.0, jnp.asarray(table), ids=IDS)
    jax.tree.map(assert_close, (value, rows.todense(), scale), (want, *dense))
    assert aux["note"] == "kept"
    gradient, aux = je.sparse_grad(loss, 1, has_aux=True)(2.0, table, ids=IDS)
    assert (touched(gradient), aux["note"]) == (ROWS, "kept")


def test_python_control_flow_and_known_bad_ids_outside_jit(table):
    assert touched(je.sparse_grad(lambda t: t[IDS].sum() if t[IDS].sum() < 99 else 0.0)(table))
    with pytest.raises(IndexError, match="9 rows"):
        je.sparse_grad(lambda t: bag(t, [[9]]).sum())(table)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: je.sparse_grad(3), "must be a function"),
        (lambda: je.sparse_grad(lambda t: t)(T), r"real scalar, but got float32\[5, 2\]"),
        (lambda: je.sparse_grad(lambda t: (t.sum(), 1))(T), "pass has_aux=True"),
        (lambda: je.sparse_grad(lambda t: t.sum(), has_aux=True)(T), "must return a pair"),
        (lambda: je.sparse_grad(lambda p: 1.0)({"ids": IDS}), r"p\['ids'\] is int32"),
        (lambda: je.sparse_grad(lambda t: t.sum(), 1)(T), "1 positional arguments"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_effects_in_the_backward_pass_run_once(table):
    seen = []

    @jax.custom_vjp
    def spy(x):
        return x

    spy.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g) or g,))
    jax.jit(je.sparse_grad(lambda t: spy(t[IDS].sum())))(table)
    jax.effects_barrier()
    assert seen == [1]


def test_under_vmap_each_element_has_its_own_gradient(table):
    def loss(t, ids):
        return total(bag(t, ids))

    stacked = jax.jit(jax.vmap(je.sparse_grad(loss), (None, 0)))(table, IDS)
    want = jax.vmap(jax.grad(loss), (None, 0))(table, IDS)
    assert stacked.shape == (2, 9, 5)
    assert_close(jax.jit(je.SparseRows.todense)(stacked), want)
    assert_close(stacked.sum(0).todense(), want.sum(0))


def test_a_step_can_be_differentiated(table):
    def after_a_step(grad, t, rate):
        return total(t + -rate * grad(lambda t: total(bag(t, IDS)))(t))

    got, want = (
        jax.jit(jax.grad(functools.partial(after_a_step, grad), (0, 1)))(table, 0.5)
        for grad in (je.sparse_grad, jax.grad)
    )
    jax.tree.map(assert_close, got, want)
