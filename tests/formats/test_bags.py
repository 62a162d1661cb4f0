import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.support import T, assert_equal


def test_pack_bags_pads_with_zeros():
    bags = je.pack_bags([[4, 1], [], np.array([3], np.uint8)], [[0.5, 2], [], [1]], capacity=5)
    assert bags.indices.tolist() == [4, 1, 3, 0, 0]
    assert bags.offsets.tolist() == [0, 2, 2, 3]
    assert bags.weights.tolist() == [0.5, 2, 1, 0, 0]
    assert [x.dtype for x in jax.tree.leaves(bags)] == [np.int32, np.int32, np.float32]


def test_the_default_capacities_are_few_and_waste_little():
    capacities = {n: je.pack_bags([np.zeros(n, int)]).indices.size for n in range(1000)}
    assert sorted(set(capacities.values()))[:6] == [16, 24, 32, 48, 64, 96]
    assert all(n <= capacity <= max(16, 1.5 * n) for n, capacity in capacities.items())
    assert len(set(capacities.values())) == 13


def test_no_bags_and_generators():
    assert je.embedding_bag(T, je.pack_bags([])).shape == (0, 2)
    assert_equal(je.embedding_bag(T, je.pack_bags(range(n) for n in (1, 3))), [[1, 10], [2, 20]])


def test_weights_keep_their_type():
    assert je.pack_bags([[], [1]], [[], np.ones(1, jnp.bfloat16)]).weights.dtype == jnp.bfloat16


def test_the_weights_type_does_not_depend_on_the_batch():
    assert je.pack_bags([np.array([])], [np.ones(0, jnp.bfloat16)]).weights.dtype == jnp.bfloat16
    assert je.pack_bags([[1]], [[2]]).weights.dtype == np.float32


def test_negative_and_wide_ids_survive(x64):
    assert je.pack_bags([[-1]]).indices.dtype == np.int32
    assert je.pack_bags([[-1], [2**40]]).indices[:2].tolist() == [-1, 2**40]
    with pytest.raises(ValueError, match="would wrap in int64"):
        je.pack_bags([np.array([2**64 - 1], np.uint64)])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"capacity": 2}, ValueError, "hold 3 ids, but capacity is 2"),
        ({"capacity": 4.0}, TypeError, "capacity must be an integer"),
        ({"lists_of_ids": 3}, TypeError, "must hold a list for each bag"),
        ({"lists_of_ids": [1, 2]}, ValueError, r"lists_of_ids\[0\] must be a list"),
        ({"lists_of_ids": [[1], [2.5]]}, TypeError, r"integers, but lists_of_ids\[1\]\[0\] is 2.5"),
        ({"lists_of_ids": [[1], [0, 2**31]]}, ValueError, r"lists_of_ids\[1\]\[1\] is 2147483648"),
        ({"weights": [[1, 1]]}, ValueError, "weights has 1 lists, but lists_of_ids has 2"),
        ({"weights": [[1], [1, 1]]}, ValueError, r"weights\[0\] has 1 entries"),
        ({"weights": [[1, 1], ["a"]]}, TypeError, r"bools, but weights\[1\]\[0\] is 'a'"),
        ({"weights": [np.array([1, 1]), np.array([2**40])]}, ValueError, "would wrap in int32"),
    ],
)
def test_pack_bags_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        je.pack_bags(**{"lists_of_ids": [[1, 2], [3]], **arguments})


def test_pack_bags_refuses_traced_ids():
    with pytest.raises(TypeError, match="runs on the host"):
        jax.jit(lambda ids: je.pack_bags([ids]))(np.arange(3))


@pytest.mark.parametrize("build", [je.Bags.from_lengths, jax.jit(je.Bags.from_lengths)])
def test_from_lengths(build):
    bags = build(np.zeros(310, int), np.array([100, 0, 100, 100], np.int8), np.ones(310))
    assert bags.offsets.tolist() == [0, 100, 100, 200, 300]
    assert bags.weights.shape == (310,)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([2, -1], r"lengths\[1\] is -1"),
        ([2, 2], r"add up to 4 at lengths\[1\], but there are only 3"),
        ([2**32 + 1, 1], r"add up to 4294967297 at lengths\[0\]"),
    ],
)
def test_bad_lengths(x64, lengths, message):
    def pool(lengths):
        return je.embedding_bag(T, je.Bags.from_lengths([0, 1, 2], lengths))

    with pytest.raises(ValueError, match=message):
        pool(lengths)
    assert np.isnan(jax.jit(pool)(np.array(lengths))).all()


def test_bags_is_a_pytree():
    bags = je.Bags([0, 1, 2], [0, 1, 3], [1.0, 1.0, 3.0])
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(bags)]
    assert paths == [".indices", ".offsets", ".weights"]
    assert jax.tree.map(np.shape, bags).offsets == (3,)

    stacked = je.Bags(np.array([[0, 1, 2], [2, 3, 4]]), bags.offsets)
    out = jax.vmap(je.embedding_bag, (None, je.Bags(0, None)))(T, stacked)
    assert_equal(out[..., 0], [[1, 2.5], [3, 4.5]])


def test_the_gradient_of_a_bags():
    bags = jax.tree.map(jnp.asarray, je.pack_bags([[1, 3]], [[0.5, 2.0]], capacity=3))
    gradient = jax.grad(lambda b: je.embedding_bag(T, b, mode="sum").sum(), allow_int=True)(bags)
    assert_equal(gradient.weights, [22, 44, 0])
