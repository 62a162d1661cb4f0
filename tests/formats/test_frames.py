"""A column gives the same keys whichever library holds it, and however that encodes it."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import jax_embag as je
from tests.formats.support import assert_same
from tests.support import output_of

# Each is a value, a null and another value.
NUMBERS, WORDS = [2**62 + 1, None, 4], ["a\0", None, "a"]
UUIDS = [uuid.UUID(int=2**100).bytes, None, uuid.UUID(int=1).bytes]
VIEWS = pa.array(WORDS, pa.string_view())

COLUMNS = {
    "int64": (pa.array(NUMBERS), NUMBERS),
    "float16": (pa.array([6.0, None, 4.0]).cast(pa.float16()), [6, None, 4]),
    "decimal": (pa.array([Decimal("4611686018427387905.0"), None, Decimal(4)]), NUMBERS),
    "string": (pa.array(WORDS), WORDS),
    "string view": (VIEWS, WORDS),
    "large binary": (pa.array(WORDS, pa.large_binary()), WORDS),
    "fixed-size binary": (pa.array(UUIDS, pa.binary(16)), UUIDS),
    "uuid": (pa.array(UUIDS, pa.uuid()), UUIDS),
    "dictionary": (pa.array(WORDS).dictionary_encode(), WORDS),
    "dictionary of integers": (pa.array(NUMBERS).dictionary_encode(), NUMBERS),
    "dictionary with a null": (pa.DictionaryArray.from_arrays([0, 1, 2], NUMBERS), NUMBERS),
    "dictionary of views": (pa.DictionaryArray.from_arrays([0, None, 2], VIEWS), WORDS),
    "runs": (pc.run_end_encode(pa.array(NUMBERS)), NUMBERS),
}
HOLDERS = {
    "arrow": lambda x: x,
    "chunked": lambda x: pa.chunked_array([x[:1], x[1:]]),
    "pandas": lambda x: pd.Series(pd.arrays.ArrowExtensionArray(x)),
    "polars": pl.from_arrow,
}
CASES = {
    f"{kind} in {holder}": (column, plain, hold)
    for kind, (column, plain) in COLUMNS.items()
    for holder, hold in HOLDERS.items()
    if (kind, holder) != ("runs", "polars")  # Polars cannot hold them.
}


def check_scalars(column, plain):
    want = je.pack_bags([[x] for x in plain], raw=True)
    assert_same(je.pack_bags(column, raw=True), want)
    assert_same(je.pack_features({"x": column}, raw=True).bags, want)
    with pytest.raises(TypeError, match=r"values\[1\] is null"):
        je.raw_ids(column)


@pytest.mark.parametrize(("column", "plain", "hold"), CASES.values(), ids=CASES)
def test_every_type_gives_the_keys_of_its_plain_values(column, plain, hold):
    check_scalars(hold(column), plain)
    assert_same(je.raw_ids(hold(column[:1])), je.raw_ids(plain[:1]))
    lists = hold(pa.ListArray.from_arrays([0, 2, 2, 3], column))
    assert_same(je.pack_bags(lists, raw=True), je.pack_bags([plain[:1], [], plain[2:]], raw=True))


@pytest.mark.parametrize(
    ("column", "plain"),
    [
        (pd.Series(NUMBERS, dtype="Int64"), NUMBERS),
        (pd.Series(NUMBERS, dtype=object), NUMBERS),
        (pd.Categorical.from_codes([0, -1, 1], NUMBERS[::2]), NUMBERS),
        (pd.Index(WORDS), WORDS),
        (pd.Series([6, None, 4]), [6, None, 4]),
        (pl.Series(NUMBERS, dtype=pl.Int128), NUMBERS),
        (pl.Series(WORDS, dtype=pl.Enum(WORDS[::2])), WORDS),
    ],
)
def test_the_types_that_only_pandas_or_polars_has(column, plain):
    check_scalars(column, plain)


def test_polars_lists_of_128_bit_integers():
    column = pl.Series([[4, None], [], [6]], dtype=pl.List(pl.Int128))
    assert_same(je.pack_bags(column), je.pack_bags([[4], [], [6]]))


@pytest.mark.parametrize("make", [dict, pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame])
def test_a_frame_gives_all_its_features(make):
    columns = {"user": [4, None, 6], "seen": [[7, 9], None, [1]], "none": [None] * 3}
    weights = {"user": [0.5, None, 2.0], "none": [1.0, 1.0, 1.0]}
    lists = {"user": [[4], [], [6]], "seen": [[7, 9], [], [1]], "none": [[], [], []]}
    want = je.pack_features(lists, {"user": [[0.5], [], [2.0]]})
    assert_same(je.pack_features(make(columns), make(weights)), want)


@pytest.mark.parametrize(
    "column",
    [
        np.ma.masked_equal([4, 0, 6], 0),
        np.array([4, np.nan, 6]),
        np.array([4, None, 6], object),
        (4, np.nan, Decimal(6)),
    ],
)
def test_an_array_of_scalars_gives_bags_of_one_id(column):
    assert_same(je.pack_features({"x": column}).bags, je.pack_bags([[4], [], [6]]))


def test_a_frame_that_names_a_feature_twice_is_refused():
    with pytest.raises(ValueError, match="'a' is named 2 times"):
        je.pack_features(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_a_frame_as_a_matrix_keeps_its_nulls_and_its_bits():
    table = pa.table({"a": pa.array(NUMBERS).dictionary_encode(), "b": [1.0, 2.0, None]})
    want = je.pack_bags([[NUMBERS[0], 1], [2], [4]], raw=True)
    for frame in table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype):
        assert_same(je.pack_bags(frame, raw=True), want)


def test_encoded_columns_past_the_limits_are_refused_before_they_are_decoded():
    starts = np.zeros(2**20, "i4")
    with pytest.raises(ValueError, match="1099511627776 ids"):
        je.pack_bags(pa.ListViewArray.from_arrays(starts, starts + 2**20, starts))
    with pytest.raises(ValueError, match="1099511627776 ids"):
        je.raw_ids(pa.RunEndEncodedArray.from_arrays([2**40], [1]))


def test_polars_objects_are_read_as_objects_and_not_as_their_addresses():
    first, second = uuid.UUID(int=2**100), uuid.UUID(int=1)
    check_scalars(pl.Series([first, None, second], dtype=pl.Object), UUIDS)


@pytest.mark.parametrize("dtype", ["category", "string[python]", "Sparse[object]"])
def test_pandas_strings_of_every_kind(dtype):
    check_scalars(pd.Series(["b", None, "é"], dtype=object).astype(dtype), ["b", None, "é"])


def test_categories_of_mixed_types_are_not_given_one_type():
    check_scalars(pd.Categorical([2**62 + 1, None, "a"]), [2**62 + 1, None, "a"])
    with pytest.raises(ValueError, match=r"column\[0\] is 7 and column\[1\] is '7'"):
        je.pack_features({"x": pd.Categorical([7, "7"])}, raw=True)


def test_a_dictionary_may_be_larger_than_its_column_and_differ_between_chunks():
    words = pa.array([f"word {i}" for i in range(100)])
    chunks = [pa.DictionaryArray.from_arrays([70, 3, 70], x) for x in (words, words[::-1])]
    column = pa.chunked_array([chunks[0], chunks[0][:0], chunks[1][1:]])
    assert_same(je.raw_ids(column), je.raw_ids(column.to_pylist()))


@pytest.mark.parametrize("make", [pa.table, pd.DataFrame, pl.DataFrame])
def test_a_bad_column_names_its_feature_its_position_and_the_cause(make):
    frame = make({"user": [1, 2], "tags": [[], [None, "tea"]], "price": [1.0, 2.5]})
    with pytest.raises(TypeError, match=r"'tags': .* column\[1\]\[1\] is 'tea'.* raw=True"):
        je.pack_features(frame)
    with pytest.raises(TypeError, match=r"'price': .* integers or strings, .*\[1\] is 2.5"):
        je.pack_features(frame, raw=True)
    with pytest.raises(TypeError, match=r"'a': weights must .* weights\[1\]\[1\] is 'tea'"):
        je.pack_features({"a": [[], [None, 1]]}, {"a": frame["tags"]})


def test_lists_and_arrays_pack_without_importing_pyarrow():
    code = "import sys, jax_embag as je; je.pack_features({'a': ['b']}, raw=True); "
    assert output_of("-c", code + "print('pyarrow' in sys.modules)") == "False\n"
