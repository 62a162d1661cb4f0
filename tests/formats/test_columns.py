"""A column as users hold it packs as the clean lists do, or the message names the cause."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import jax_embag as je
from tests.formats.support import assert_same
from tests.support import T, assert_equal

IDS, WEIGHTS = [[4, 1], [], [3], [0, 2, 2]], [[0.5, 2.0], [], [1.0], [3.0, 4.0, 5.0]]
# The same bags, with nulls.
NULLABLE = [[4, None, 1], None, [3, None], [0, 2, 2]]
NULLABLE_WEIGHTS = [[0.5, 9.0, 2.0], None, [1.0, None], [3.0, 4.0, 5.0]]


def through_parquet(lists):
    file = io.BytesIO()
    pq.write_table(pa.table({"x": lists}), file, row_group_size=3)
    return file


def typed(make_type):
    return lambda x: pa.array(x, make_type(pa.array(x).type.value_type))


def with_hidden_values(lists):
    """Arrow lets a null list span values."""
    filled = pa.array([bag or lists[0] for bag in lists])
    mask = pa.array([not bag for bag in lists])
    return pa.ListArray.from_arrays(filled.offsets, filled.values, mask=mask)


HOLDERS = {
    "generator": iter,
    "objects": lambda x: np.array(x, object),
    "arrow": pa.array,
    "sliced": lambda x: pa.array([*x[:3], *x, x[0]]).slice(3, len(x)),
    "chunked": lambda x: pa.chunked_array([pa.array(x)[:1], pa.array(x)[:0], pa.array(x)[1:]]),
    "large": typed(pa.large_list),
    "view": typed(pa.list_view),
    "hidden values": with_hidden_values,
    "parquet": lambda x: pq.read_table(through_parquet(x))["x"],
    "pandas": lambda x: pd.Series(x, index=[7, 5, 3, 1]),
    "pandas with NaN": lambda x: pd.Series(x).where([bool(bag) for bag in x]),
    "pandas on numpy": lambda x: pd.read_parquet(through_parquet(x))["x"],
    "runs": lambda x: pc.run_end_encode(pa.array(x)),
    "dictionary": lambda x: pa.DictionaryArray.from_arrays(range(len(x)), pa.array(x)),
    "pandas on arrow": lambda x: pd.read_parquet(through_parquet(x), dtype_backend="pyarrow")["x"],
    "polars": lambda x: pl.concat([pl.Series(x), pl.Series(x)], rechunk=False)[len(x) :],
    "polars with hidden values": lambda x: pl.from_arrow(with_hidden_values(x)),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("raw", [False, True])
def test_a_column_packs_as_its_lists_do(hold, raw):
    want = je.pack_bags(IDS, WEIGHTS, raw=raw)
    assert_same(je.pack_bags(hold(IDS), hold(WEIGHTS), raw=raw), want)
    assert_same(je.pack_bags(hold(NULLABLE), hold(NULLABLE_WEIGHTS), raw=raw), want)
    assert_same(je.pack_bags(hold(NULLABLE), NULLABLE_WEIGHTS, raw=raw), want)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_strings(hold):
    bags = je.pack_bags(hold([["a", None, "é"], None, [], [""]]), raw=True, capacity=3)
    assert_same(bags, je.Bags(je.raw_ids(["a", "é", ""]), np.array([0, 2, 2, 2, 3], np.int32)))


@pytest.mark.parametrize(
    "column",
    [
        pa.array(IDS, pa.list_(pa.uint64())),
        pa.array(IDS, pa.list_(pa.int8())),
        pa.ListArray.from_arrays([0, 2, 2, 3, 6], pa.array([4, 1, 3, 0, 2, 2]).dictionary_encode()),
        pl.Series(IDS, dtype=pl.List(pl.UInt16)),
        pd.read_parquet(through_parquet(IDS))["x"],
        [np.array(IDS[0], np.uint64), np.array([]), jnp.array(IDS[2]), pd.Series(IDS[3])],
        [np.ma.masked_equal(bag, 9) for bag in ([4, 9, 1], [9], [3], [0, 2, 2])],
        np.ma.masked_equal([[4, 9, 1], [9, 9, 9], [9, 9, 3], [0, 2, 2]], 9),
        np.array([[4, None, 1], [None] * 3, [pd.NA, np.nan, 3], [0, 2, 2]], object),
    ],
)
def test_other_types_of_ids(column):
    assert_same(je.pack_bags(column), je.pack_bags(IDS))


def test_bags_of_one_length():
    ids = [[1, 2], [3, 4]]
    arrow = pa.array([[0, 0], *ids, None], pa.list_(pa.int32(), 2))[1:]
    for column in arrow, pl.from_arrow(arrow):
        assert_same(je.pack_bags(column), je.pack_bags([*ids, []]))
    for column in np.asfortranarray(ids), jnp.array(ids), pd.DataFrame(ids):
        assert_same(je.pack_bags(column), je.pack_bags(ids))
    assert_same(je.pack_bags(je.raw_ids(ids), raw=True), je.pack_bags(ids, raw=True))
    masked = je.pack_bags(np.ma.masked_equal(ids, 2), np.array([[5.0, np.nan], [6, 7]]))
    assert_same(masked, je.pack_bags([[1], [3, 4]], [[5], [6, 7]]))


@pytest.mark.parametrize("hold", [pa.array, pl.Series, pd.Series])
@pytest.mark.parametrize("lists", [[], [None, None], [[], []], [[None], None]])
def test_a_batch_without_ids_has_the_usual_types(hold, lists):
    empty = [[]] * len(lists)
    assert_same(je.pack_bags(hold(lists), hold(lists)), je.pack_bags(empty, empty))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "unsorted"])
def test_a_sparse_matrix_gives_its_product(form):
    matrix = scipy.sparse.csr_array(
        (np.float32([1, 2, 3, 4]), [4, 1, 4, 0], [0, 3, 3, 4]), shape=(3, 5)
    )
    bags = je.pack_bags(matrix if form == "unsorted" else matrix.copy().asformat(form))
    assert_same(bags, je.pack_bags([[1, 4], [], [0]], [[2, 4], [], [4]]))
    assert matrix.indices.tolist() == [4, 1, 4, 0]
    assert_equal(je.embedding_bag(T, bags, mode="sum"), matrix @ T)


def test_a_sparse_matrix_has_no_ids_where_it_stores_zeros():
    zeroed = scipy.sparse.csr_array(np.float32([[1, 5, 3]]))
    zeroed.data[1] = 0
    cancelled = scipy.sparse.coo_array((np.float32([1, 5, -5, 3]), ([0] * 4, [0, 1, 1, 2])))
    for matrix in zeroed, cancelled:
        assert_same(je.pack_bags(matrix), je.pack_bags([[0, 2]], [[1, 3]]))
    assert zeroed.nnz == 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors():
    torch = pytest.importorskip("torch")
    ids = [torch.tensor(bag, dtype=torch.int64) for bag in IDS]
    for layout in torch.jagged, torch.strided:
        nested = (torch.nested.nested_tensor(x, layout=layout) for x in (ids, WEIGHTS))
        assert_same(je.pack_bags(*nested), je.pack_bags(IDS, WEIGHTS))
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    narrowed = torch.nested.narrow(torch.arange(6).view(2, 3), 1, starts, lengths, torch.jagged)
    assert_same(je.pack_bags(narrowed), je.pack_bags([[1, 2], [3]]))


def test_raw_ids_keep_all_their_bits():
    keys = [2**64 - 1, 2**53 + 1]
    for column in pa.array([[*keys, None]], pa.list_(pa.uint64())), [[-1, None, keys[1]]]:
        assert_same(je.pack_bags(column, raw=True, capacity=2).indices, je.raw_ids(keys))


def test_a_short_batch_keeps_the_shapes():
    assert_same(je.pack_bags(IDS[:1], num_bags=3), je.pack_bags([IDS[0], [], []]))
    columns = {"a": pa.array(IDS), "b": scipy.sparse.eye_array(4, dtype="float32")}
    want = {"a": [*IDS, []], "b": [[0], [1], [2], [3], []]}, {"b": [[1]] * 4 + [[]]}
    assert_same(je.pack_features(columns, num_bags=5), je.pack_features(*want))


def test_the_result_does_not_share_the_columns_memory():
    ids = np.arange(16, dtype=np.int32).reshape(4, 4)
    assert not np.shares_memory(je.pack_bags(ids).indices, ids)


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (IDS, {"num_bags": 3}, "There are 4 bags, but num_bags is 3"),
        (IDS, {"num_bags": 2**31}, "at most 2147483646"),
        (np.array([1, 2]), {}, r"lists_of_ids\[0\] must be a list.*pass \[ids\]"),
        (["ab", "c"], {"raw": True}, r"lists_of_ids\[0\] must be a list"),
        ([[1], ["2"]], {}, r"lists_of_ids\[1\]\[0\] is '2'.*raw=True"),
        ([[True]], {}, r"lists_of_ids\[0\]\[0\] is True"),
        ([[[1]]], {}, r"lists_of_ids\[0\]\[0\] is \[1\]"),
        (pa.array([None, [None, 2**40]]), {}, r"lists_of_ids\[1\]\[1\] is 1099511627776.*raw=True"),
        (pa.array([[1.5]]), {"raw": True}, r"lists_of_ids\[0\]\[0\] is 1.5"),
        (pa.array([None, 1.5]), {}, r"lists_of_ids\[1\] is 1.5"),
        (pa.array([[2**53 + 1, None]]).to_pandas(), {"raw": True}, "dtype_backend='pyarrow'"),
        ([np.ones(1), np.float32([2**24])], {}, r"lists_of_ids\[1\]\[0\] .* several integers"),
        ([np.array([7]), np.array(["7"])], {"raw": True}, r"lists_of_ids\[1\]\[0\] is '7'"),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), {}, "structs or maps"),
        (pl.Series([[{"a": 1, "b": 2}]]), {}, "structs or maps"),
        ([[1, 2]], {"weights": pa.array([[1.0, None]]).to_pandas()}, r"weights\[0\]\[1\] is null"),
        ([[1, 2]], {"weights": pa.array([[1.0, None]])}, r"weights\[0\]\[1\] is null, but its id"),
        (scipy.sparse.eye_array(2), {"weights": [[1], [1]]}, "beside a sparse matrix"),
    ],
)
def test_a_column_that_cannot_be_packed_says_why(column, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.pack_bags(column, **options)


def test_lookups_take_ids_from_pandas():
    exploded = pd.Series([[4, 1], [3]]).explode()
    for ids in exploded, exploded.to_numpy(), exploded.astype("Int64"):
        assert_equal(je.embedding(T, ids), T[[4, 1, 3]])
        bags = je.Bags.from_lengths(ids, pd.Series([2, 1]), exploded)
        assert_equal(jax.jit(je.embedding_bag)(T, bags)[1], T[3])
    for ids in pd.Series([[4], []]).explode(), pd.Series([4, None], dtype="Int64"):
        with pytest.raises(TypeError, match=r"indices\[1\] is null"):
            je.embedding(T, ids)
    with pytest.raises(ValueError, match="masked elements"):
        je.embedding_bag(T, np.ma.masked_equal([[1, 0]], 0))


@pytest.mark.parametrize(
    "column",
    [
        pa.chunked_array([pa.array([1, None]).dictionary_encode()]),
        pa.chunked_array([pa.DictionaryArray.from_arrays([0, 1], [1, None])]),
        pc.run_end_encode(pa.array([1.0, None])),
        pd.Series([1, None], dtype="Float32"),
        pd.Series([1, None], dtype="category"),
        pl.Series([1.0, None]),
    ],
)
def test_a_lookup_takes_no_null_for_an_id_or_a_weight(column):
    for call in (
        lambda: je.Bags([0, 1], [0, 2], column),
        lambda: je.embedding_bag(T, [0, 1], per_sample_weights=column),
        lambda: je.embedding_bag(T, [[0, 1]], per_sample_weights=[column]),
        lambda: je.Bags(column, [0, 2]),
        lambda: je.embedding_bag(T, [column]),
    ):
        with pytest.raises(TypeError, match=r"1\] is null"):
            call()


def test_a_lookup_sees_the_masks_inside_a_list():
    with pytest.raises(ValueError, match="masked elements"):
        je.embedding_bag(T, [np.ma.masked_equal([1, 0], 0)])


def test_a_bags_refuses_integers_that_jit_would_wrap():
    wide = np.array([2**32 + 1])
    with pytest.raises(ValueError, match=r"indices\[0\] is 4294967297"):
        je.Bags.from_lengths(wide, [1])
    with pytest.raises(ValueError, match=r"offsets\[1\] is 4294967297"):
        je.Bags([1], np.append(0, wide))
    pool = jax.jit(lambda bags: je.embedding_bag(T, bags, mode="sum"))
    assert_equal(
        pool(je.Bags(np.append(1, wide), jnp.arange(2))), T[1:2]
    )  # The tail is never read.
    assert_equal(pool(je.Bags([0], [0, 1], wide - 1)), 2.0**32 * T[:1])


def test_a_bags_converts_tensors():
    torch = pytest.importorskip("torch")
    weights = torch.tensor([2.0], requires_grad=True)
    bags = je.Bags.from_lengths(torch.tensor([1]), torch.tensor([1]), weights)
    assert_equal(jax.jit(lambda bags: je.embedding_bag(T, bags, mode="sum"))(bags), 2 * T[1:2])
