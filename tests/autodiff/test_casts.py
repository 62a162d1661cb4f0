"""A change of type or a unit axis before a lookup costs only the rows that are read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.sparse.support import make_step, touched
from tests.support import assert_close, assert_equal, compiled, needs_kernels, x64_for

IDS = np.array([[1, 4, 1], [7, 4, 2]], np.int32)
WEIGHTS = np.array([[0.5, 2, -1], [1, 3, 1]], np.float32)


def bag(table, ids, **options):
    return je.embedding_bag(table, ids, out_dtype="float32", **options)


LOOKUPS = {
    "mean": bag,
    "max": lambda t, i: bag(t, i, mode="max"),
    "options": lambda t, i: bag(t, i, padding_idx=4, max_norm=1.0, scale_grad_by_freq=True),
    "ragged": lambda t, i: bag(t, je.Bags(i.ravel(), np.array([0, 2, 2, 5]))),
    "skipped": lambda t, i: bag(t, i - 2, out_of_range="skip"),
    "embedding": lambda t, i: je.embedding(t, i, padding_idx=1),
    "multi_embedding": lambda t, i: je.multi_embedding([t, t, t], i),
    "indexing": lambda t, i: t[i],
    "unit axes": lambda t, i: bag(t[:, None][:, 0, :, None].squeeze(2), i),
    "in jit and remat": jax.jit(jax.checkpoint(bag)),
    "in vmap": lambda t, i: jax.vmap(bag, (None, 0))(t, i),
    "in scan": lambda t, i: jax.lax.map(lambda j: bag(t, j) * t[j[0]], i),
    "in cond": lambda t, i: jax.lax.cond(i[0, 0] > 0, bag, lambda t, i: bag(t, i + 1), t, i),
    "max_norm in scan": lambda t, i: jax.lax.map(lambda j: bag(t, j, max_norm=1.0), i),
}


def loss_of(lookup, dtype):
    def loss(p, ids):
        table = p["table"].astype(dtype)
        rows = lookup(table, ids).astype("float32")
        weighted = bag(table, ids, per_sample_weights=p["weights"])
        return rows.sum() + weighted.sum(), (rows, weighted)

    return loss


@pytest.mark.parametrize(
    ("name", "stored", "dtype"),
    [
        *((name, "float32", "bfloat16") for name in LOOKUPS),
        ("max", "bfloat16", "float32"),
        ("options", "float16", "bfloat16"),
    ],
)
def test_each_row_is_converted_before_it_is_summed(name, stored, dtype, rng):
    params = {"table": jnp.asarray(rng.standard_normal((50, 5)), stored), "weights": WEIGHTS}
    loss = loss_of(LOOKUPS[name], dtype)
    got, rows = jax.jit(je.sparse_grad(loss, has_aux=True))(params, IDS)
    # Outside jit, the whole table is converted.
    want, wanted_rows = je.sparse_grad(loss, has_aux=True)(params, IDS)
    jax.tree.map(assert_close, (rows, got["weights"]), (wanted_rows, want["weights"]))
    assert touched(got["table"]) == touched(want["table"])
    assert_close(got["table"].todense(), want["table"].todense())


def test_a_bad_id_still_gives_nan():
    grad = jax.jit(je.sparse_grad(loss_of(bag, "bfloat16"), has_aux=True))
    _, (rows, _) = grad({"table": jnp.ones((50, 1)), "weights": WEIGHTS}, IDS * [[1], [9]])
    assert_equal(rows, [[1], [np.nan]])


TYPES = [
    ("float16", "float32"),
    ("bfloat16", "float32"),
    ("float16", "bfloat16"),
    ("float32", "float16"),
    ("float64", "bfloat16"),
    ("float64", "float16"),
    ("float32", "float64"),
]


@pytest.mark.parametrize(("stored", "dtype"), TYPES)
def test_fills_and_extreme_elements_are_those_of_the_converted_table(stored, dtype):
    def lookups(table, ids):
        fills = [jnp.take(table, ids, axis=0, fill_value=x) for x in (-1e9, 0.1, 1, None)]
        modes = [je.embedding_bag(table, ids[:1], mode=mode) for mode in ("sum", "max")]
        return *fills, *modes, je.multi_embedding([table] * 2, ids.T % 9)

    def loss(table, ids):
        table = table.astype(dtype)
        return table[ids].sum(), lookups(table, ids)

    # Each overflows or underflows in some type, or lies just past a tie between two of its values.
    row = [0, 1, np.inf, np.nan, 7e4, -1e39, 3e-8, 1e-6, 1 + 2**-8 + 2**-30, 1 + 2**-11 + 2**-30]
    with x64_for(stored, dtype), np.errstate(over="ignore"):
        table, ids = jnp.asarray(np.tile(row, (9, 1)).astype(stored)), jnp.array([[3], [9]])
        _, got = jax.jit(je.sparse_grad(loss, has_aux=True))(table, ids)
        jax.tree.map(assert_equal, got, jax.jit(lookups)(table.astype(dtype), ids))


def temporary_bytes_of_step(loss, params):
    tx = je.optim.sgd(0.1)
    program = compiled(make_step(loss, tx), params, tx.init(params), IDS, donate_argnums=0)
    return program.memory_analysis().temp_size_in_bytes


@needs_kernels
@pytest.mark.inspects
@pytest.mark.parametrize("name", LOOKUPS)
def test_no_table_is_converted(name):
    params = {"table": jax.ShapeDtypeStruct((10**6, 8), "float32"), "weights": WEIGHTS}
    loss = loss_of(LOOKUPS[name], "bfloat16")
    assert temporary_bytes_of_step(lambda *args: loss(*args)[0], params) < 200_000


@needs_kernels
@pytest.mark.inspects
@pytest.mark.parametrize(
    "lookup",
    [
        lambda bias, ids: je.embedding(bias[:, None], ids),
        lambda bias, ids: je.embedding(jnp.expand_dims(bias.astype("float16"), 1), ids),
        jax.jit(lambda bias, ids: bag(bias.reshape(-1, 1).astype("bfloat16"), ids)),
    ],
)
def test_a_vector_with_a_unit_axis_is_a_table(lookup):
    bias = jax.ShapeDtypeStruct((10**6,), "float32")
    assert temporary_bytes_of_step(lambda *args: lookup(*args).sum(), bias) < 200_000
