"""`max_length` and `keep` pack what slicing each list would."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jax_embag as je
from tests.formats.support import assert_same

IDS = [[4, None, 1, 7, 2], None, [3], [None, 5, 6, None], [0, 8, 9]]
WEIGHTS = [[1.0, None, 2.0, 3.0, 4.0], None, [5.0], [0.0, 6.0, 7.0, None], [8.0, 9.0, 10.0]]
KEPT = {
    "first": ([[4, 1], [], [3], [5, 6], [0, 8]], [[1, 2], [], [5], [6, 7], [8, 9]]),
    "last": ([[7, 2], [], [3], [5, 6], [8, 9]], [[3, 4], [], [5], [6, 7], [9, 10]]),
}


def spelled(lists):
    return [bag and [None if x is None else f"id {x}" for x in bag] for bag in lists]


@pytest.mark.parametrize("hold", [list, pa.array, pd.Series, pl.Series])
@pytest.mark.parametrize("keep", KEPT)
def test_a_long_bag_keeps_one_end_and_nulls_do_not_count(hold, keep):
    ids, weights = KEPT[keep]
    options = {"max_length": 2, "keep": keep}
    assert_same(je.pack_bags(hold(IDS), hold(WEIGHTS), **options), je.pack_bags(ids, weights))
    strings = je.pack_bags(hold(spelled(IDS)), raw=True, **options)
    assert_same(strings, je.pack_bags(spelled(ids), raw=True))


def test_each_feature_may_have_a_length():
    columns = {"a": IDS, "b": IDS, "c": IDS, "user": [1, 2, None, 4, 5]}
    options = {"keep": "last", "shards": 2, "num_bags": 6}
    got = je.pack_features(columns, max_length={"a": 2, "b": None, "user": 1}, **options)
    assert_same(got, je.pack_features(columns | {"a": KEPT["last"][0]}, **options))
    want = columns | dict.fromkeys("abc", KEPT["first"][0])
    assert_same(je.pack_features(pa.table(columns), max_length=2), je.pack_features(want))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "max_length must be at least 1"),
        ({"max_length": {"a": 2.0}}, "'a': max_length must be an integer"),
        ({"max_length": {"b": 2}}, r"max_length has the features \['b'\]"),
        ({"keep": "middle"}, "keep must be one of 'first', 'last'"),
        ({"max_length": 1, "keep": "last"}, r"'a': column must .* column\[1\]\[3\] is 2.5"),
    ],
)
def test_an_error_names_the_feature_and_the_place_before_cutting(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.pack_features(pa.table({"a": [[1.0, 2.0], [3.0, None, 4.0, 2.5]]}), **options)


def test_one_long_bag_or_string_costs_only_its_length():
    long = "x" * 10**6
    repeated = pa.DictionaryArray.from_arrays(np.zeros(1000, "i4"), [long])
    frame = pa.table({"bags": [[0] * 10**5] + [[1]] * 999, "text": repeated})
    tracemalloc.start()
    try:
        keyed = je.pack_features(frame, raw=True, max_length=10**4)
        assert tracemalloc.get_traced_memory()[1] < 3 * 10**6
    finally:
        tracemalloc.stop()
    assert_same(keyed["text"].indices[999], je.raw_ids(long))
