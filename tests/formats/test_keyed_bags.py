import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.support import assert_equal


def test_features_keep_their_order_and_those_without_weights_get_ones():
    columns = {"b": [[7, 9], []], "a": np.array([[1], [2]]), "c": [[], [3]]}
    keyed = je.pack_features(columns, {"c": [[], [0.5]], "a": None}, capacity=6)
    assert keyed.names == ("b", "a", "c")
    assert_equal(keyed.bags.indices[:5], [7, 9, 1, 2, 3])
    assert_equal(keyed.bags.offsets, [0, 2, 2, 3, 4, 4, 5])
    assert_equal(keyed.bags.weights[:5], [1, 1, 1, 1, 0.5])
    assert {(type(x), x.size) for x in (keyed.bags.indices, keyed.bags.weights)} == {
        (np.ndarray, 6)
    }
    assert je.pack_features(columns).bags.weights is None


def test_a_feature_without_ids_does_not_change_the_weights_type():
    weights = {"a": [np.ones(1, "float16")], "b": [[]]}
    assert je.pack_features({"a": [[1]], "b": [[]]}, weights).bags.weights.dtype == "float16"


@pytest.mark.parametrize(
    ("first", "second", "weight", "dtype"),
    [
        (jnp.bfloat16, "int32", 257, "float32"),
        ("float16", "uint16", 65535, "float32"),
        ("int32", "uint32", 3e9, "float32"),
        ("int8", "uint8", 255, "int16"),
        ("bool", jnp.bfloat16, 0.5, jnp.bfloat16),
        (jnp.bfloat16, "float16", 257, "float32"),
    ],
)
def test_weights_of_two_types_keep_their_values(first, second, weight, dtype):
    weights = {"a": [np.ones(1, first)], "b": [np.full(1, weight, second)]}
    packed = je.pack_features({"a": [[0]], "b": [[0]]}, weights, capacity=2).bags.weights
    assert (packed.tolist(), packed.dtype) == ([1, weight], dtype)


def test_signed_and_unsigned_features_keep_all_their_bits():
    columns = {"a": np.int64([-(2**60) - 1]), "b": np.uint64([2**63 + 1])}
    keys = je.pack_features(columns, raw=True, capacity=2).bags.indices
    assert_equal(keys.words, je.raw_ids([-(2**60) - 1, 2**63 + 1]).words)


def test_batches_of_about_one_size_share_a_program():
    traces = []
    count = jax.jit(lambda keyed: traces.append(keyed.names) or keyed.bags.offsets[-1])
    for size in (17, 24):
        assert count(je.pack_features({"a": [range(size)], "b": [[]]})) == size
    assert traces == [("a", "b")]


def test_it_survives_pickling_and_maps():
    keyed = je.pack_features({"b": [[7]], "a": [[1]]})
    for copy in (pickle.loads(pickle.dumps(keyed)), jax.device_put(keyed)):
        assert copy.names == keyed.names
        jax.tree.map(assert_equal, copy, keyed)


BAGS = je.Bags([0], [0, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: je.KeyedBags("ab", BAGS), TypeError, "a list of one or more strings"),
        (lambda: je.KeyedBags({"a", "b"}, BAGS), TypeError, "a list of one or more strings"),
        (lambda: je.KeyedBags(["a", "a"], BAGS), ValueError, "'a' is named 2 times"),
        (lambda: je.KeyedBags(["a"], {"a": [[0]]}), TypeError, "use pack_features"),
        (lambda: je.pack_features({}), TypeError, "one or more strings"),
        (lambda: je.pack_features([[0]]), TypeError, "columns must be a dict"),
        (lambda: je.pack_features({"a": [[0]]}, {"b": [[1]]}), ValueError, r"features \['b'\]"),
        (
            lambda: je.pack_features({"a": [[0]], "b": []}),
            ValueError,
            "'b' has 0 bags, but 'a' has",
        ),
        (lambda: je.pack_features({"a": [[0.5]]}), TypeError, "In the feature 'a'"),
        (lambda: je.pack_features({"a": [[0]]}, {"a": [[1, 2]]}), ValueError, "In the feature 'a'"),
        (lambda: je.pack_features({"a": [[0]], "b": [[0]]}, capacity=1), ValueError, "capacity"),
    ],
)
def test_bad_input_says_why(call, error, message):
    with pytest.raises(error, match=message):
        call()
