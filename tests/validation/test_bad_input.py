"""Bad arguments get an error that names the cause. Bad traced values give NaN, and no harm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jax_embag as je
from tests.support import MODES, T, assert_equal, bag_and_gradients, check_against_oracle

IDS = np.array([0, 1, 2])

# Each takes a table and ids, and those options that it has.
LOOKUPS = {
    "embedding_bag": je.embedding_bag,
    "embedding": je.embedding,
    "multi_embedding": lambda table, ids, **options: je.multi_embedding([table], ids, **options),
    "renorm_rows": lambda table, ids, max_norm=1, **more: je.renorm_rows(
        table, ids, max_norm, **more
    ),
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize(
    ("table", "ids", "error", "message"),
    [
        (IDS, T, TypeError, "table.* must be float32.*got int.*swapped"),
        (T.astype(np.complex64), IDS, TypeError, "table.* must be float32.*complex64"),
        (je.Bags(IDS, [0, 3]), T, TypeError, "table.* but got Bags.*the table comes first"),
        (T[0], IDS, ValueError, r"table.* must have two axes.*float32\[2\]"),
        (T, IDS * 1.0, TypeError, "indices must hold integers, but got float64"),
        (T, IDS > 0, TypeError, "indices must hold integers, but got bool"),
        (T, None, TypeError, "indices must be an array or a list, but got NoneType"),
        (T, [[0, 1], [2]], ValueError, "indices is not rectangular.*pack_bags"),
        (T, [2**70], ValueError, "indices holds an integer that does not fit"),
        (
            T,
            [0, 5],
            IndexError,
            r'indices\[1\] is 5, but the table has 5 rows.*out_of_range="skip"',
        ),
        (T, jnp.array([[0], [-1]]), IndexError, r"indices\[1, 0\] is -1, but the table has 5 rows"),
    ],
)
def test_bad_tables_and_ids(name, table, ids, error, message):
    with pytest.raises(error, match=message):
        LOOKUPS[name](table, ids)
    with pytest.raises(error, match=message):
        jax.jit(lambda table: LOOKUPS[name](table, ids))(table)


BAD_OPTIONS = [
    ("mode", "avg", ValueError),
    ("out_of_range", "clip", ValueError),
    ("padding_idx", 5, ValueError),
    ("padding_idx", -6, ValueError),
    ("padding_idx", 1.0, TypeError),
    ("padding_idx", True, TypeError),
    ("max_norm", 0, ValueError),
    ("max_norm", np.nan, ValueError),
    ("max_norm", "1", TypeError),
    ("norm_type", -1, ValueError),
    ("norm_type", None, TypeError),
    ("scale_grad_by_freq", "yes", TypeError),
    ("include_last_offset", None, TypeError),
    ("forward_mode", 2, TypeError),
    ("out_dtype", np.int32, TypeError),
    ("out_dtype", "nonsense", TypeError),
]
COMMON = {"out_of_range", "out_dtype", "forward_mode"}
OPTIONS_OF = {
    "embedding_bag": {option for option, *_ in BAD_OPTIONS},
    "embedding": COMMON | {"padding_idx", "max_norm", "norm_type", "scale_grad_by_freq"},
    "multi_embedding": COMMON,
    "renorm_rows": {"out_of_range", "max_norm", "norm_type"},
}


@pytest.mark.parametrize(
    ("name", "option", "value", "error"),
    [(name, *bad) for name in LOOKUPS for bad in BAD_OPTIONS if bad[0] in OPTIONS_OF[name]],
)
def test_bad_options(name, option, value, error):
    with pytest.raises(error, match=f"^{option} .*{value}"):
        LOOKUPS[name](T, IDS, **{option: value})


def test_a_traced_option():
    with pytest.raises(TypeError, match=r"max_norm must be a number, but got a traced.*static"):
        jax.jit(lambda limit: je.embedding_bag(T, IDS, max_norm=limit))(1.0)


BAGS = je.Bags(IDS, [0, 3], [1.0, 1.0, 1.0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"indices": 1}, ValueError, "indices is a scalar"),
        ({"indices": [IDS], "offsets": [0]}, ValueError, "indices must have one axis"),
        ({"offsets": [[0]]}, ValueError, "offsets must have one axis"),
        ({"offsets": [0.0]}, TypeError, "offsets must hold integers"),
        ({"offsets": [], "include_last_offset": True}, ValueError, "needs a closing offset"),
        ({"offsets": [1, 2]}, ValueError, r"offsets\[0\] is 1"),
        ({"offsets": np.array([0, 2, 1], np.uint8)}, ValueError, r"offsets\[2\] is 1, less than"),
        ({"offsets": [0, 4]}, ValueError, r"offsets\[1\] is 4, but there are only 3 ids"),
        ({"offsets": [0, 2**32]}, ValueError, r"offsets\[1\] is 4294967296"),
        ({"indices": je.Bags(IDS, [0, 4])}, ValueError, r"offsets\[1\] is 4"),
        ({"indices": je.Bags(IDS, None)}, TypeError, "offsets must be an array"),
        ({"indices": je.Bags(IDS, [0, 3], [1.0])}, ValueError, "Bags.weights has shape"),
        ({"indices": BAGS, "offsets": [0]}, ValueError, "offsets was given beside a Bags"),
        ({"indices": BAGS, "per_sample_weights": IDS}, ValueError, "only once"),
        ({"indices": BAGS, "mode": "max"}, ValueError, 'Bags.weights.*mode="max"'),
        ({"per_sample_weights": IDS, "mode": "max"}, ValueError, 'per_sample_weights.*"max"'),
        ({"scale_grad_by_freq": True, "mode": "max"}, ValueError, 'scale_grad_by_freq.*"max"'),
        (
            {"per_sample_weights": [1.0]},
            ValueError,
            r"has shape \(1,\), but indices has shape \(3,\)",
        ),
        ({"per_sample_weights": IDS * 1j}, TypeError, "per_sample_weights must hold floats"),
    ],
)
def test_bad_bags(arguments, error, message):
    arguments = {"indices": IDS, **arguments}
    with pytest.raises(error, match=message):
        je.embedding_bag(T, **arguments)
    with pytest.raises(error, match=message):
        jax.jit(lambda table: je.embedding_bag(table, **arguments))(T)


@pytest.mark.parametrize(
    ("rows", "num_ids", "wide", "message"),
    [
        (5, 2**31, False, "2147483648 ids, but at most"),
        (2**31, 1, False, "more than 32-bit ids can name"),
        (2**32, 1, True, "4294967296 rows, but at most"),
    ],
)
@pytest.mark.parametrize("name", LOOKUPS)
def test_sizes_past_the_limits(name, rows, num_ids, wide, message):
    shapes = jax.ShapeDtypeStruct((rows, 1), "float32"), jax.ShapeDtypeStruct((num_ids,), "int32")
    with jax.enable_x64(wide), pytest.raises(ValueError, match=message):
        jax.eval_shape(LOOKUPS[name], *shapes)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2**31, 1), "more than 32-bit ids can name"), ((1, 2**16, 2**15), "A row has 2147483648")],
)
def test_sparse_wngrad_update_has_the_same_limits(shape, message):
    def update(param, grad):
        return je.optim.sparse_wngrad_update(param, 1.0, [0], grad, -1.0)

    shapes = (jax.ShapeDtypeStruct(x, "float32") for x in (shape, (1, *shape[1:])))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(update, *shapes)


def unstored(*shape, dtype="int32"):
    return np.broadcast_to(np.zeros((), dtype), shape)


HUGE, WIDE = unstored(2**40), unstored(0, 2**31, dtype="float32")
KEYS = je.RawIds(unstored(2**20, 2, dtype="uint32"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda f=f: f(WIDE, [0]), "A row has 2147483648 elements") for f in LOOKUPS.values()),
        (lambda: je.multi_embedding([WIDE[:, 1:]] * 2, [0, 0]), "A row has 4294967294 elements"),
        (lambda: je.SparseRows.from_rows([], WIDE, (1, 2**31)), "A row has 2147483648 elements"),
        (lambda: je.TableSpec(1, 2**31), "A row has 2147483648 elements"),
        (lambda: je.embedding(T, range(2**40)), "1099511627776 ids"),
        (lambda: je.embedding_bag(T, HUGE, per_sample_weights=HUGE), "1099511627776 ids"),
        (lambda: je.Bags.from_lengths([0], HUGE), "1099511627776 bags"),
        (lambda: je.pack_bags([HUGE, [1]]), "1099511627777 ids"),
        (lambda: je.embedding(T, [range(2**40)]), "1099511627776 ids"),
        (lambda: je.embedding(T, [[0] * 2**20] * 2**20), "1099511627776 ids"),
        (lambda: je.embedding(T, unstored(2**40, dtype=object)), "1099511627776 ids"),
        (lambda: je.Bags(unstored(2**40, dtype="int64"), [0, 1]), "1099511627776 ids"),
        (lambda: je.Bags([0], unstored(2**40 + 1, dtype="int64")), "1099511627776 bags"),
        (lambda: je.Bags([0], [0, 1], range(2**40)), "1099511627776 ids"),
        (lambda: je.raw_ids(range(2**70)), f"{2**70} ids"),
        (lambda: je.raw_ids([HUGE]), "1099511627776 ids"),
        (lambda: je.hash_ids((KEYS[:, None], KEYS), 10), "1099511627776 ids"),
        (lambda: je.pack_bags(range(2**40)), "1099511627776 bags"),
        (lambda: je.pack_bags([range(2**70)]), f"{2**70} ids"),
        (lambda: je.pack_bags([[0]], range(2**40)), "1099511627776 bags"),
        (lambda: je.pack_bags(scipy.sparse.coo_array((2**40, 5))), "1099511627776 bags"),
        (lambda: je.pack_bags([], shards=2**40), "1099511627776 bags"),
        (lambda: je.pack_bags([], capacity=2**20, shards=2**20), "1099511627776 ids"),
        (
            lambda: je.pack_features({"a": [[0]]}, num_bags=2**40, shards=2**40),
            "1099511627776 bags",
        ),
        (lambda: je.pack_features(dict.fromkeys("ab", unstored(1, 2**30))), "2147483648 ids"),
        (
            lambda: jax.eval_shape(
                jax.vmap(lambda ids: je.embedding_bag(T, ids)), unstored(2**16, 2**16, 0)
            ),
            "4294967296 bags under vmap",
        ),
    ],
)
def test_sizes_past_the_limits_are_refused_before_anything_is_stored(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("dtype", "bad"),
    [
        ("int32", [-1, 5, -(2**31), 2**31 - 1]),
        ("uint32", [5, 2**31, 2**32 - 1, 2**32 - 5]),
        ("int64", [-1, 2**32 + 1, -(2**63), 2**63 - 1]),
    ],
)
def test_a_bad_traced_id_spoils_only_its_bag(backend, mode, dtype, bad):
    ids = np.array([[0, 1], *([2, i] for i in bad), [bad[0]] * 2, [3, 0]], dtype)
    weights = None if mode == "max" else np.full(ids.shape, 2, np.float32)
    with jax.enable_x64(dtype == "int64"):
        out = check_against_oracle(T, ids, None, np.ones((7, 2)), weights, mode=mode, max_norm=25.0)
    assert np.isnan(out).all(axis=1).tolist() == [False, *[True] * 5, False]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_bad_traced_offsets_give_nan_and_no_gradient(backend, mode, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    faults = [[1, 2, 3], [-1, 2, 3], [0, 2, 1], [0, 2, 4], [0, high, 3], [0, low, 3], [0, 1, high]]
    faults += [[0, 1, 2**32 + 2]] if dtype == "int64" else []
    weights = None if mode == "max" else np.ones(3, np.float32)
    options = {"max_norm": 1.0, "scale_grad_by_freq": mode != "max", "out_of_range": "skip"}
    with jax.enable_x64(dtype == "int64"):
        for offsets in faults:
            out, table_gradient, weight_gradient = bag_and_gradients(
                T, IDS, np.array(offsets, dtype), np.ones((2, 2)), weights, mode=mode, **options
            )
            assert np.isnan(out).all()
            assert_equal(table_gradient, np.zeros_like(T))
            assert weights is None or not weight_gradient.any()


def test_known_ids_beside_a_traced_closing_offset():
    def pool(ids):
        return jax.jit(lambda offsets: je.embedding_bag(T, je.Bags(ids, offsets)))(np.array([0, 1]))

    assert_equal(pool([1, 99]), [[2, 20]])
    with pytest.raises(ValueError, match="would wrap"):
        pool([2**32 + 1, 0])
