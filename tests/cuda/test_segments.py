"""Bags and runs at the sizes where the CUDA kernels change their ways. Any kernels must pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests import kernels
from tests.cuda import emulated
from tests.primitives.test_run_kernels import check as check_run_kernels
from tests.support import (
    FLOATS,
    assert_close,
    assert_equal,
    assert_rounded_once,
    bag_and_gradients,
    check_against_oracle,
    needs_kernels,
    small_integers,
    x64_for,
)

pytestmark = [needs_kernels, pytest.mark.kernels]

ORDERS = ("ascending", "descending", "shuffled") if emulated.LIBRARY else kernels.VARIANTS[-1:] * 3
# A piece has 64 terms. Past 33 pieces, a block merges them, in 32 shares of one piece or more. The
# short lengths shift the rest.
LENGTHS = [63, 64, 65, 0, 1, 127, 128, 129, 65, 65, 7, 2112, 2113, 2113, 3, 4160, 4161, 0]


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize(("width", "dtype"), [(3, "float32"), (8, "bfloat16"), (2, "float64")])
def test_bags_and_runs_across_the_borders_of_pieces(isa, rng, mode, width, dtype):
    offsets, count = np.cumsum([0, *LENGTHS]), len(LENGTHS)
    ids = rng.permutation(np.repeat(np.arange(count), LENGTHS))
    table, cotangent = small_integers(rng, (2, count, width), dtype)
    with x64_for(dtype):
        weights = small_integers(rng, len(ids), dtype) if mode == "sum" else None
        check_against_oracle(
            table, ids, offsets, cotangent, weights, assert_rounded_once, mode=mode
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "lengths",
    [
        [1] * 64,
        [1] * 129,
        [64, 64, 1, 63, 2, 62, 63, 64],
        [*[1, 2, 3] * 30, 65, *[1] * 70, 2200, 2, 128, 1],
    ],
    ids=len,
)
def test_runs_across_the_borders_of_slices(isa, rng, lengths, dtype):
    """The entries are cut into slices of 64, and the ids that are skipped leave the last empty."""
    rows = rng.choice(300, len(lengths), replace=False)
    ids = np.repeat(np.sort(rows), lengths)
    ids = rng.permutation(np.append(ids, np.full(100 if len(lengths) > 64 else 0, -1)))
    offsets, weights = np.array([0, 3, 40, len(ids)]), small_integers(rng, len(ids), dtype)
    table, cotangent = small_integers(rng, (300, 8), dtype), small_integers(rng, (3, 8), dtype)
    check_run_kernels(table, je.Bags(ids, offsets, weights), cotangent, "sum")


def test_a_runs_bits_follow_from_the_run_alone(rng):
    terms = rng.standard_normal((5100, 12), np.float32)
    results = []
    for shift, variant in zip((0, 37, 100), ORDERS, strict=True):
        ids = np.repeat([0, 1, 2], [shift, 5000, 100 - shift])
        with kernels.using(variant):
            gradient = je.SparseRows.from_rows(ids, np.roll(terms, shift, axis=0), (9999, 12))
            results.append(np.asarray(gradient.todense()[1]).tobytes())
    assert len(set(results)) == 1


def test_each_position_of_a_long_bag_can_win(isa):
    places = [0, 63, 64, 67, 68, 127, 128, 383, 384, 4160, 8255, 8256, 8299]
    table = np.zeros((8305, len(places)), np.float32)
    for column, place in enumerate(places):
        table[5 + place :, column] = 1  # All the later ones tie.
    bags = np.arange(8305), np.array([0, 5, 8305])
    _, gradient, _ = bag_and_gradients(table, *bags, np.ones((2, len(places))), mode="max")
    assert_equal(gradient[5:], np.arange(8300)[:, None] == places)


@pytest.mark.parametrize("length", [64, 65, 200])
def test_long_bags_of_one_size_on_rows_of_several_tiles(isa, rng, length):
    table, cotangent = small_integers(rng, (2, 3, 132))
    check_against_oracle(table, rng.integers(3, size=(3, length)), None, cotangent, mode="mean")


def test_one_id_a_million_times(isa, rng):
    weights = small_integers(rng, 1_000_000)

    def loss(table):
        bags = je.Bags(jnp.full(weights.size, 2), np.array([0, 9, weights.size]), weights)
        return je.embedding_bag(table, bags, mode="sum").sum()

    value, gradient = jax.jit(je.sparse_value_and_grad(loss))(jnp.ones((4, 1)))
    assert value == weights.sum()
    assert_equal(gradient.todense()[:, 0], [0, 0, value, 0])


@pytest.mark.kernels
@pytest.mark.skipif(not kernels.ON_CUDA, reason="the CPU adds in longer chains")
def test_a_sum_of_millions_stays_accurate():
    ids = jnp.zeros(2**22, np.int32)
    total = je.embedding_bag(np.full((1, 1), 0.1, np.float32), ids, mode="sum")
    assert_close(total, [ids.size * float(np.float32(0.1))])


@pytest.mark.parametrize(
    ("height", "width", "count"),
    [(30, 4, 3000), (200, 4, 3000), (3000, 4, 3000), (9000, 67, 20_000)],
)
def test_slices_with_few_and_with_many_workers(isa, rng, height, width, count):
    """A short table's slices get one or four, a small batch's 32, and a large batch's eight."""
    table, cotangent = small_integers(rng, (height, width)), small_integers(rng, (2, width))
    ids, offsets = rng.integers(height, size=count), np.array([0, 9, count])
    check_against_oracle(table, ids, offsets, cotangent, None, assert_equal, mode="sum")


def test_a_bags_bits_follow_from_the_bag_alone(rng):
    table, ids = rng.standard_normal((500, 12), np.float32), rng.integers(500, size=5100)
    results = []
    for shift, variant in zip((0, 37, 100), ORDERS, strict=True):
        with kernels.using(variant):
            offsets = np.array([0, shift, shift + 5000])
            out, *_ = bag_and_gradients(table, np.roll(ids, shift), offsets, table[:2], mode="sum")
            results.append(np.asarray(out[1]).tobytes())
    assert len(set(results)) == 1


def test_a_steps_bits_are_the_same_in_any_order_of_threads(rng):
    table, weights = rng.standard_normal((50, 24), np.float32), rng.random((90, 70), np.float32)
    ids, tx = np.minimum(rng.zipf(1.3, weights.shape), 49), je.optim.rowwise_adagrad(0.1)

    def loss(table, weights):
        return jnp.sin(je.embedding_bag(table, ids, per_sample_weights=weights)).sum()

    @jax.jit
    def step(table, weights):
        update, _ = tx.update(je.sparse_grad(loss)(table, weights), tx.init(table))
        return table + update, jax.grad(loss, (0, 1))(table, weights)

    results = []
    for variant in ORDERS:
        with kernels.using(variant):
            results.append(jax.device_get(step(table, weights)))
    for result in results[1:]:
        jax.tree.map(assert_equal, result, results[0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widths", [[8, 16, 0, 8], [1, 2, 5], [4] * 50], ids=len)
def test_several_tables_of_any_shapes(isa, rng, dtype, widths):
    if len(widths) > 4 and dtype != "float32":
        widths = [2, 6]
    heights = [0 if field == 1 else rng.choice([1, 3, 200]) for field in range(len(widths))]
    tables = [small_integers(rng, shape, dtype) for shape in zip(heights, widths, strict=True)]
    ids = rng.integers(-1, np.add(heights, 1), (300, len(widths)))
    cotangent = small_integers(rng, (300, sum(widths)), dtype)
    with x64_for(dtype):
        joined, (gradients,) = _joined_and_gradients(tables, ids, cotangent)
    parts = (np.split(np.asarray(x), np.cumsum(widths)[:-1], 1) for x in (joined, cotangent))
    for table, table_ids, rows, terms, got in zip(tables, ids.T, *parts, gradients, strict=True):
        matrix = (table_ids[:, None] == np.arange(len(table))).astype(float)
        assert_equal(rows, matrix @ table.astype(float))
        assert_rounded_once(got, matrix.T @ terms.astype(float))


@jax.jit
def _joined_and_gradients(tables, ids, cotangent):
    joined, pull_back = jax.vjp(lambda t: je.multi_embedding(t, ids, out_of_range="skip"), tables)
    return joined, pull_back(cotangent)


@pytest.mark.parametrize("width", [4, 9, 70, 300])
@pytest.mark.parametrize("p", [2.0, 1.0, 3.0, np.inf])
def test_norms_of_neighbouring_rows_that_take_different_branches(isa, rng, width, p):
    scales = np.array([1, 1e30, 0, 1e-30, 1, 1, 1e30])[:, None]
    table = (scales * rng.standard_normal((7, width))).astype(np.float32)
    ids = np.array([0, 1, 2, -1, 3, 4, 7, 5, 6])
    got = je.embedding(table, ids, max_norm=0.5, norm_type=p, out_of_range="skip")
    rows = np.append(table, np.zeros((1, width)), axis=0)[ids]
    norms = np.linalg.norm(rows, p, axis=1, keepdims=True)
    assert_close(got, np.where(norms > 0.5, rows * 0.5 / (norms + 1e-7), rows))
