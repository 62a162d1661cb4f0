"""Every shape of kernel and every way of splitting work, on data whose sums are exact."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.cuda import emulated
from tests.kernels import ON_CUDA, keep_64_bit_ids
from tests.support import (
    FLOATS,
    MODES,
    assert_close,
    assert_equal,
    assert_rounded_once,
    bag_and_gradients,
    check_against_oracle,
    needs_kernels,
    ragged_offsets,
    small_integers,
    x64_for,
)

pytestmark = needs_kernels

# The CPU's kernels get every width from the C++ test program, so a few check the way there. CUDA's
# have no such program. Their widths give every size of load, and rows of one and several tiles.
WIDTHS = [1, 3, 8, 12, 17, 71, 257, 515]
if ON_CUDA:
    WIDTHS = [*range(1, 10), *range(12, 68, 4), 17, *range(71, 260, 8), 256, 257, 515, 2051]


@pytest.mark.parametrize("width", WIDTHS)
def test_every_width(isa, rng, width):
    dtype = FLOATS[WIDTHS.index(width) // 2 % 4] if width % 8 != 4 else "float32"
    table, cotangent = small_integers(rng, (2, 9, width), dtype)
    bags = rng.integers(9, size=30), ragged_offsets(rng, 9, 28)
    with x64_for(dtype):
        weights = small_integers(rng, 30, dtype)
        check_against_oracle(
            table, *bags, cotangent, weights, compare=assert_rounded_once, mode="sum"
        )
        for mode in ("max", "sum"):
            check_against_oracle(table, *bags, cotangent, compare=assert_rounded_once, mode=mode)


@pytest.mark.parametrize("width", [1, 7, 43])
def test_the_kernels_for_tables_that_need_64_bit_ids(isa, rng, x64, monkeypatch, width):
    keep_64_bit_ids(monkeypatch)
    table, cotangent = small_integers(rng, (2, 11, width))
    ids = np.append(rng.integers(11, size=30), 2**32 + 1)
    for mode in ("max", "sum"):
        check_against_oracle(table, ids, ragged_offsets(rng, 11, 31), cotangent, mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_long_bags_and_hot_rows_are_pooled_in_pieces(isa, rng, mode, dtype):
    offsets = np.cumsum([0, 3, 1024, 1025, 0, 5000, 2, 2048, 2100, 1100] + [1] * 1500)
    ids = np.where(rng.random(offsets[-1]) < 0.5, 1, rng.integers(4000, size=offsets[-1]))
    ids[offsets[4] : offsets[4] + 2500] = 0  # whole pieces of padding, which must not offer zeros
    ids[offsets[7] : offsets[8]] = 0
    ids[offsets[8] + 1050] = -1
    table = small_integers(rng, (4000, 70), dtype) - jnp.dtype(dtype).type(9)
    ids[offsets[5] - 1], table[3999, 0] = 3999, 0  # a maximum in the last piece
    cotangent = small_integers(rng, (len(offsets) - 1, 70))
    # Dividing makes the terms inexact, and a piece is a chain of 1024 additions.
    compare = (
        assert_rounded_once if mode in ("sum", "max") else partial(assert_close, additions=1024)
    )
    out = check_against_oracle(
        table, ids, offsets, cotangent, compare=compare, mode=mode, padding_idx=0
    )
    assert np.flatnonzero(jnp.isnan(out[:, 0])).tolist() == [8]


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        pytest.param(10, 13, "float32", id="copies"),
        pytest.param(10, 13, "float64", id="copies of float64"),
        pytest.param(5000, 13, "float16", id="one copy to round from"),
        pytest.param(10, 131, "bfloat16", id="copies of wide rows"),
        pytest.param(30_000, 23, "float32", id="in place"),
        pytest.param(1500, 131, "float32", id="one sorting pass"),
        pytest.param(200_000, 23, "bfloat16", id="two sorting passes"),
        pytest.param(200_000, 27, "float32", id="page by page"),
        pytest.param(17_000_000, 1, "float32", id="three sorting passes"),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_each_way_to_the_tables_gradient(isa, rng, rows, width, dtype, weighted):
    count = 20_000
    ids = rng.integers(-1, rows + 1, count)
    ids[100:3000], ids[5000:5050], ids[-1] = 2, -1, rows - 1
    offsets = ragged_offsets(rng, 500, count) if weighted else np.arange(count + 1)
    weights = small_integers(rng, count, dtype) if weighted else None
    cotangent = small_integers(rng, (len(offsets) - 1, width), dtype)

    terms = np.repeat(cotangent.astype(float), np.diff(offsets), axis=0)
    terms *= weights.astype(float)[:, None] if weighted else 1
    want, inside = np.zeros((rows, width)), (ids >= 0) & (ids < rows)
    np.add.at(want, ids[inside], terms[inside])
    bags = (ids, offsets) if weighted else (ids[:, None], None)
    with x64_for(dtype):
        table = jnp.zeros((rows, width), dtype)
        _, got, _ = bag_and_gradients(table, *bags, cotangent, weights, mode="sum")
    assert_equal(got, want.astype(got.dtype))


@pytest.mark.parametrize(("rows", "width"), [(8000, 301), (5, 700_001)])
def test_rows_across_the_borders_of_pages(isa, rng, rows, width):
    cotangent = small_integers(rng, (rows, width))
    _, got, _ = bag_and_gradients(cotangent, np.arange(rows)[:, None], None, cotangent, mode="max")
    assert_equal(got, cotangent)


def test_a_sort_on_several_threads(rng):
    ids = rng.integers(5000, size=(2000, 100))
    gradient = je.sparse_grad(lambda t: je.embedding_bag(t, ids, mode="sum")[:, 0] @ ids[:, 0])
    want = np.bincount(ids.ravel(), np.repeat(ids[:, 0], 100), 5000)
    assert_equal(gradient(jnp.zeros((5000, 1))).todense()[:, 0], want)


def test_wide_rows_in_bags_of_every_length(isa, rng):
    table, cotangent = small_integers(rng, (2, 20, 263))
    ids, offsets = rng.integers(20, size=190), np.append(0, np.cumsum(np.arange(20)))
    ids[100] = -1
    check_against_oracle(table, ids, offsets, cotangent, mode="mean", padding_idx=3)


def test_row_dots_split_across_tasks(isa, rng):
    table, cotangent = small_integers(rng, (9000, 40)), small_integers(rng, (300, 40))
    ids, offsets = rng.integers(9000, size=30_000), ragged_offsets(rng, 300, 29_000)
    _, _, got = bag_and_gradients(table, ids, offsets, cotangent, np.ones(30_000, "f"), mode="sum")
    want = (table[ids[:29_000]] * np.repeat(cotangent, np.diff(offsets), axis=0)).sum(axis=1)
    assert_equal(got, np.pad(want, (0, 1000)))


@pytest.mark.skipif(bool(emulated.LIBRARY), reason="too slow; a million ids are tested instead")
def test_a_count_past_float32s_integers(isa):
    ids = jnp.zeros(2**24 + 2**20, np.int32)
    total, gradient = jax.value_and_grad(lambda t: je.embedding_bag(t, ids, mode="sum")[0])(
        jnp.ones((1, 1))
    )
    assert total == gradient[0, 0] == ids.size


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 2, 4, 8, 64])
def test_conversions_of_every_16_bit_value(isa, dtype, width):
    def through_a_sum(values, out_dtype):
        table = values.reshape(-1, width)
        return je.embedding(table, np.arange(len(table)), out_dtype=out_dtype).ravel()

    def normal(values):  # On the CPU, XLA flushes what is subnormal in float32.
        return np.where(np.abs(values) < np.finfo(np.float32).tiny * (not ON_CUDA), 0, values)

    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
        wide = every.astype(np.float32)
        assert_equal(through_a_sum(every, "float32"), normal(wide))
        halfway = wide / 2 + np.roll(wide, -1) / 2
        halfway[np.abs(wide) == jnp.finfo(dtype).max] = 65520 if dtype == "float16" else 3.4e38
        for values in (wide, halfway, np.nextafter(halfway, 0), np.nextafter(halfway, np.inf)):
            assert_equal(through_a_sum(normal(values), dtype), normal(values).astype(every.dtype))


@pytest.mark.parametrize(("dtype", "unit"), [("float16", 2.0**-10), ("bfloat16", 2.0**-7)])
def test_float64_sums_are_rounded_once(isa, x64, dtype, unit):
    table = np.array([[1 + unit / 2 + 2.0**-40], [1 + unit / 2], [-1 - 1.5 * unit + 2.0**-40]])
    assert_equal(je.embedding(table, [0, 1, 2], out_dtype=dtype), [[1 + unit], [1], [-1 - unit]])
