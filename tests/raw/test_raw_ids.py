import collections
import tracemalloc
import uuid
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jax_embag as je
from tests.raw.support import MASK, keys_of, mix
from tests.support import T, assert_equal, x64_for


def test_an_integers_key_is_its_64_bits():
    values = [0, -1, 2**63, 2**64 - 1, -(2**63), np.int8(-2)]
    assert keys_of(je.raw_ids(values)).tolist() == [int(x) & MASK for x in values]
    assert keys_of(je.raw_ids(np.array([-1], np.int16))).tolist() == [MASK]


def test_a_strings_key_is_frozen():
    """The first is the value that xxHash publishes for empty input."""
    keys = keys_of(je.raw_ids(["", "a", "né 日本"])).tolist()
    assert keys == [0x2D06800538D394C2, 0xE6C632B61E964E1F, 0x571754838092C107]
    assert keys_of(je.raw_ids("né 日本".encode())) == keys[2]


def test_mixed_values_each_keep_their_own_key():
    keys = keys_of(je.raw_ids([7, "07", "07\0"])).tolist()
    assert keys[0] == 7
    assert len(set(keys)) == 3


NUMBERS, WORDS = [5, 2**62 + 1, 5], ["b", "é", "b"]


@pytest.mark.parametrize("values", [NUMBERS, WORDS], ids=["integers", "strings"])
@pytest.mark.parametrize(
    "hold",
    [
        tuple,
        np.array,
        lambda x: np.array(x, object),
        lambda x: np.array(x[::-1])[::-1],
        lambda x: np.array(x, np.array(x).dtype.newbyteorder(">")),
        np.ma.array,
        pd.Series,
        lambda x: pd.Series(x).convert_dtypes(),
        lambda x: pd.Series(x).convert_dtypes(dtype_backend="pyarrow"),
        lambda x: pd.Series(x, dtype="category"),
        pl.Series,
        lambda x: pa.array([x[0], *x])[1:],
        lambda x: pa.chunked_array([x[:1], x[1:]]),
        lambda x: pa.array(x).dictionary_encode(),
    ],
)
def test_every_way_to_hold_them_gives_the_same_keys(hold, values):
    assert keys_of(je.raw_ids(hold(values))).tolist() == keys_of(je.raw_ids(values)).tolist()


UUID = uuid.UUID(int=2**100)  # Its bytes end in NULs.


@pytest.mark.parametrize(
    ("values", "plain"),
    [
        (pd.Series([4, None, 6]).dropna(), [4, 6]),
        ([2.0**53 - 1, -0.0, -3.0, 2**60 + 1], [2**53 - 1, 0, -3, 2**60 + 1]),
        (np.float32([2**24 - 1, -1]), [2**24 - 1, -1]),
        (np.array([255], jnp.bfloat16), [255]),
        (Decimal(4), 4),
        ([Decimal("4.00"), Decimal(2**64 - 1)], [4, -1]),
        (UUID, UUID.bytes),
        ([UUID, bytearray(b"a"), np.void(b"b\0")], [UUID.bytes, "a", "b\0"]),
        (np.array([UUID.bytes], "V16"), [UUID.bytes]),
        (collections.deque(["a\0", 7]), ["a\0", 7]),
        ([pl.Series(["a\0"]), np.array([7])], [["a\0"], [7]]),
        (pl.Series([["a\0", "a"]], dtype=pl.Array(pl.String, 2)), [["a\0", "a"]]),
        (pd.DataFrame({"a": [2**60 + 1], "b": np.uint64([2**63 + 1])}), [[2**60 + 1, 2**63 + 1]]),
        (pl.DataFrame({"a": [2**60 + 1], "b": [2.0], "c": ["x"]}), [[2**60 + 1, 2, "x"]]),
    ],
)
def test_other_types_have_the_keys_of_their_integers_or_bytes(values, plain):
    assert keys_of(je.raw_ids(values)).tolist() == keys_of(je.raw_ids(plain)).tolist()


def test_one_long_string_does_not_widen_the_others():
    column = pl.Series([*map(str, range(10_000)), "x" * 5000])
    tracemalloc.start()
    try:
        je.raw_ids(column)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


ENCODED = pa.table({"c": pa.array(["red", None, "blue"]).dictionary_encode()})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2.5], r"values\[1\] is 2.5"),
        (np.array([[1.0, 0.5]]), r"values\[0, 1\] is 0.5"),
        ([Decimal("4.5")], r"values\[0\] is Decimal\('4.5'\)"),
        ([5, True], r"values\[1\] is True"),
        (np.array([1], "m8[ns]"), r"values\[0\] is np.timedelta64"),
        (["a", "\ud800"], r"values\[1\] is .*no UTF-8 form"),
        ([5, 2**64 + 5], r"values\[1\] is 18446744073709551621, which does not fit in 64 bits"),
        ([-(2**63) - 1], r"values\[0\] .* does not fit in 64 bits"),
        ([Decimal("1e999999999")], r"values\[0\] .* does not fit in 64 bits"),
        (pl.Series([5, 2**64], dtype=pl.Int128), r"values\[1\] .* does not fit in 64 bits"),
        ([1, 2.0**53], r"values\[1\] .* several integers"),
        (np.array([1, -np.inf]), r"values\[1\] .* several integers"),
        (pl.Series([1, 2**24 + 1], dtype=pl.Float32), r"values\[1\] .* several integers"),
        ([np.ones(1), np.float32([2**24 + 1])], r"values\[1, 0\] .* several integers"),
        ([42, "x", "42"], r"values\[0\] is 42 and values\[2\] is '42'"),
        (pd.Series([b"-1", -1.0]), r"values\[1\] is -1 and values\[0\] is '-1'"),
        (ENCODED, r"values\[1, 0\] is null"),
        ([ENCODED["c"]], r"values\[0, 1\] is null"),
        (["a", None], r"values\[1\] is null"),
        ([1, Decimal("NaN")], r"values\[1\] is null"),
        (np.array([1, np.nan]), r"values\[1\] is null"),
        (pl.Series([[1, None]], dtype=pl.Array(pl.Int64, 2)), r"values\[0, 1\] is null"),
        (np.ma.masked_equal([1, 0], 0), "masked elements"),
        ([np.ma.masked_equal([1, 0], 0)], "masked elements"),
        ([[1, 2], [3]], "use pack_bags"),
        (pa.array([[1, 2], [3]]), "use pack_bags"),
    ],
)
def test_what_has_no_key_of_its_own_is_refused(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.raw_ids(values)


def test_a_vocabulary_reads_its_keys_by_the_same_rules():
    vocabulary = je.Vocabulary.from_items(pl.Series(["a\0", "a"]), pa.array([1, 0]), 2)
    assert vocabulary.lookup(je.raw_ids(["a", "a\0"])).tolist() == [0, 1]
    with pytest.raises(TypeError, match=r"\[1\] is null"):
        je.Vocabulary.from_items(ENCODED["c"], [0, 1, 2], 3)


def test_they_are_an_array_of_any_shape_that_jit_keeps_whole():
    keys = np.arange(6).reshape(2, 3) << 40
    raw = je.raw_ids(keys)
    keys[0, 0] = 9  # They were copied.
    assert (raw.shape, len(raw), je.raw_ids(3).shape, je.raw_ids([]).shape) == ((2, 3), 2, (), (0,))
    picked = jax.jit(lambda raw: [x[..., None][::2] for x in raw])(raw)
    assert [(keys_of(x) >> 40).tolist() for x in picked] == [[[0], [2]], [[3], [5]]]


def test_raw_ids_and_rows_are_not_taken_for_each_other():
    with pytest.raises(TypeError, match="Map them to rows first"):
        je.embedding(T, je.raw_ids([1]))
    with pytest.raises(TypeError, match="Map them to rows first"):
        je.embedding_bag(T, je.pack_bags([[1]], raw=True))
    with pytest.raises(TypeError, match="Map them to rows first"):
        je.pack_bags(je.raw_ids([[1]]))
    with pytest.raises(TypeError, match="must be raw ids, but got Bags of rows"):
        je.hash_ids(je.pack_bags([[1]]), 5)
    with pytest.raises(TypeError, match="already have cut it to 32 bits"):
        jax.jit(je.raw_ids)(np.arange(3))


def rule(keys, num_rows, seed=0):
    state = mix(seed + 0x9E3779B97F4A7C15 & MASK)
    for key in keys:
        state = mix(state ^ key)
    return state * num_rows >> 64


def test_the_hash_is_frozen():
    assert mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # SplitMix64's first output from 0
    raw = je.raw_ids([0, 1, 2**63, "a"])
    assert je.hash_ids(raw, 10**9).tolist() == [281761297, 617208490, 261599694, 287586342]
    assert je.hash_ids((raw, raw[::-1]), 10**9, seed=7).tolist() == [
        371705330,
        472260394,
        262268324,
        279564730,
    ]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("num_rows", "seed"), [(1, 0), (1000, -1), (2**31 - 1, 2**40)])
def test_the_hash_follows_its_documented_rule(num_rows, seed, x64, rng):
    a, b = rng.integers(0, 2**64, (2, 40), np.uint64)
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        got = je.hash_ids((je.raw_ids(a)[:, None], je.raw_ids(b)), num_rows, seed=seed)
    assert got.dtype == np.int32
    assert got.tolist() == [[rule([x, y], num_rows, seed) for y in b.tolist()] for x in a.tolist()]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "uint16", "int64", "uint64"])
def test_integer_arrays_hash_as_their_raw_ids(dtype):
    limits = np.iinfo(dtype)
    values = np.array(
        [[limits.min, limits.max, 0], [1, limits.max // 2 + 1, limits.min // 2]], dtype
    )

    def hashed(x):
        return je.hash_ids(x, 10**9), je.hash_ids((x, je.raw_ids("a"), x[0]), 999, seed=3)

    want = hashed(je.raw_ids(values))
    jax.tree.map(assert_equal, hashed(values), want)
    with x64_for(dtype), jax.numpy_dtype_promotion("strict"):
        jax.tree.map(assert_equal, jax.jit(hashed)(values), want)
        assert_equal(jax.jit(jax.vmap(lambda x: je.hash_ids(x, 10**9)))(values[0]), want[0][0])
    assert je.hash_ids((-1, [2**63]), 99).tolist() == [rule([2**64 - 1, 2**63], 99)]


@pytest.mark.parametrize("num_rows", [1000, 1024])
def test_keys_with_a_pattern_spread_evenly(num_rows):
    counting = np.arange(2**16, dtype=np.uint64)
    for keys in counting, counting * 1024, counting << 32, counting << 48, counting * (2**32 + 1):
        counts = np.bincount(je.hash_ids(je.raw_ids(keys), num_rows), minlength=num_rows)
        chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        assert abs(chi_squared - num_rows) < 4 * np.sqrt(2 * num_rows)


def test_bags_keep_their_form():
    lists = {"a": [["x", 3], []], "b": [[], [2**50]]}
    bags = jax.jit(lambda raw: je.hash_ids(raw, 99))(
        je.pack_bags(lists["a"], [[1, 2], []], raw=True)
    )
    assert bags.indices[:2].tolist() == je.hash_ids(je.raw_ids(["x", 3]), 99).tolist()
    assert (bags.offsets.tolist(), bags.weights[:2].tolist()) == ([0, 2, 2], [1, 2])

    keyed = je.hash_ids(je.pack_features(lists, raw=True), {"b": 10**6, "a": 99})
    assert keyed.names == ("a", "b")
    assert keyed.bags.indices[:3].tolist() == [*bags.indices[:2].tolist(), rule([2**50], 10**6)]


@pytest.mark.parametrize(
    ("raw", "num_rows", "message"),
    [
        (je.raw_ids([1]), 0, "at least 1"),
        (je.raw_ids([1]), 2**31, "at most 2147483647"),
        ((je.raw_ids([1, 2]), je.raw_ids([1, 2, 3])), 5, "do not broadcast"),
        ((je.pack_bags([[1]], raw=True),), 5, "no bags"),
        (np.array([1.5]), 5, "raw must hold integers"),
        (([1], ["a"]), 5, r"raw\[1\] must hold integers"),
        (je.RawIds(np.zeros((3, 2), np.int32)), 5, r"must hold uint32\[..., 2\]"),
        (je.pack_features({"a": [[1]]}, raw=True), {"b": 5}, r"lacks the features \['a'\]"),
    ],
)
def test_hash_ids_refuses(raw, num_rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.hash_ids(raw, num_rows)
