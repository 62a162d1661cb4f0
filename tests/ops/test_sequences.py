"""Ragged bags that are not pooled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.formats.support import assert_same
from tests.support import T, assert_close, assert_equal

LISTS = [[4, 1, 1], [], [3], [0, 2, 4, 1]]
WEIGHTS = [[0.5, 2.0, 1.0], [], [3.0], [1.0, 2.0, 4.0, 8.0]]
FLAT = [x for bag in LISTS for x in bag]
BAD_OFFSETS = je.Bags(np.arange(4), np.array([0, 3, 2, 4]))


def padded(lists, length, fill=0):
    return np.array([[*bag, *[fill] * length][:length] for bag in lists])


def test_each_id_gives_a_row_and_the_tail_touches_none(path):
    bags = je.Bags([*FLAT, 0, 99, -5], [0, 3, 3, 4, 8])
    bags.indices[FLAT.index(0)] = 1  # Now only the tail names row 0.
    want = np.vstack([T[bags.indices[:8]], np.zeros((3, 2))])
    assert_equal(je.embedding(T, bags), want)
    loss = jax.jit(je.sparse_value_and_grad(lambda t, bags: je.embedding(t, bags).sum()))
    value, gradient = loss(T, bags)
    assert value == want.sum()
    assert gradient.rows()[0][:5].tolist() == [1, 2, 3, 4, 5]
    assert_equal(gradient.todense()[:, 0], [0, 4, 1, 1, 2])


@pytest.mark.parametrize(
    "options", [{"padding_idx": 0}, {"max_norm": 25.0}, {"scale_grad_by_freq": True}]
)
def test_bags_take_the_options_as_plain_ids_do(options):
    bags = je.pack_bags(LISTS, WEIGHTS, capacity=10)

    def of_bags(table, weights):
        rows = je.embedding(table, je.Bags(bags.indices, bags.offsets, weights), **options)
        return (rows**2).sum(), rows

    def of_ids(table, weights):
        rows = je.embedding(table, FLAT, **options) * weights[:8, None]
        return (rows**2).sum(), jnp.pad(rows, [(0, 2), (0, 0)])

    got, want = (jax.grad(f, (0, 1), has_aux=True)(T, bags.weights) for f in (of_bags, of_ids))
    jax.tree.map(assert_close, got, want)


def test_bad_bags_raise_or_give_nan():
    bad_id = je.pack_bags([[1, 5]], capacity=3)
    with pytest.raises(IndexError, match=r"indices\[1\] is 5"):
        je.embedding(T, bad_id)
    assert np.isnan(jax.jit(je.embedding)(T, bad_id)[:, 0]).tolist() == [False, True, False]
    assert_equal(je.embedding(T, bad_id, out_of_range="skip")[:, 0], [2, 0, 0])
    assert np.isnan(jax.jit(je.embedding)(T, BAD_OFFSETS)).all()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize("raw", [False, True])
def test_positions_and_padding(transform, raw):
    bags = je.pack_bags(LISTS, capacity=10, raw=raw)
    places = np.int32([0, 1, 2, 0, 0, 1, 2, 3, 0, 0])
    assert_same(transform(je.Bags.positions)(bags), places)
    for keep, kept in {"first": LISTS, "last": [bag[-2:] for bag in LISTS]}.items():
        ids, mask = transform(lambda bags, keep=keep: bags.to_padded(2, keep=keep))(bags)
        assert_same(ids, je.raw_ids(padded(kept, 2)) if raw else padded(kept, 2).astype("i4"))
        assert_same(mask, padded(kept, 2, -1) >= 0)


def test_batches_in_parts_and_without_ids():
    parts = je.pack_bags(LISTS, shards=2, capacity=6)
    assert_same(parts.to_padded(5), je.pack_bags(LISTS).to_padded(5))
    assert parts.positions().tolist() == [[0, 1, 2, 0, 0, 0], [0, 0, 1, 2, 3, 0]]
    assert_equal(je.embedding(T, parts)[..., 0], [[5, 2, 2, 0, 0, 0], [4, 1, 3, 5, 2, 0]])
    for lists in [], [[], []]:
        empty = je.pack_bags(lists, capacity=0)
        assert (empty.positions().shape, je.embedding(T, empty).shape) == ((0,), (0, 2))
        assert_same(empty.to_padded(3)[1], np.zeros((len(lists), 3), bool))


def test_bad_offsets_raise_or_give_bad_ids():
    keyed = je.KeyedBags(["a", "b", "c"], BAD_OFFSETS)
    for call in BAD_OFFSETS.positions, lambda: BAD_OFFSETS.to_padded(2), lambda: keyed["a"]:
        with pytest.raises(ValueError, match=r"offsets\[2\] is 2, less than"):
            call()
    assert (jax.jit(je.Bags.positions)(BAD_OFFSETS) == -1).all()
    assert (jax.jit(lambda bags: bags.to_padded(2)[0])(BAD_OFFSETS) == -1).all()
    assert np.isnan(jax.jit(lambda keyed: je.embedding_bag(T, keyed["a"]))(keyed)).all()


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"shards": 2}])
def test_a_keyed_batch_gives_each_features_bags(options):
    keyed = je.pack_features({"user": [1, 2, 3, 4], "seen": LISTS}, {"seen": WEIGHTS}, **options)
    want = je.pack_bags(LISTS, WEIGHTS, **options)
    for got in keyed["seen"], jax.jit(lambda keyed: keyed["seen"])(keyed):
        assert_same(got.offsets, want.offsets)
        assert_same(got.to_padded(4), want.to_padded(4))
        assert_same(got.weights[..., :3], want.weights[..., :3])
    with pytest.raises(KeyError, match=r"no feature 'sen'; the features are \['user', 'seen'\]"):
        keyed["sen"]
    with pytest.raises(TypeError, match="not iterable"):
        list(keyed)


TABLES = {
    "genre": je.TableSpec(5, 2, "mean"),
    "item": je.TableSpec(5, 2, None, ["seen", "then"], max_length=3),
}
STACK = je.TableStack(TABLES)
COLUMNS = {"then": LISTS[::-1], "genre": LISTS, "seen": LISTS}


def by_hand(tables, weights):
    def sequences(lists):
        return je.embedding(tables["item"], padded(lists, 3, -1), out_of_range="skip")

    genre = je.embedding_bag(tables["genre"], je.pack_bags(LISTS))
    seen = sequences(LISTS) * weights[..., None]
    return {"genre": genre, "seen": seen, "then": sequences(LISTS[::-1])}


@pytest.mark.parametrize("form", ["dict", "keyed", "parts"])
@pytest.mark.parametrize("concatenate", [False, True])
def test_unpooled_features_lie_beside_pooled_ones(form, concatenate, path):
    tables = {"genre": -T, "item": T}
    if form == "dict":
        batch = {x: je.pack_bags(y, WEIGHTS if x == "seen" else None) for x, y in COLUMNS.items()}
    else:
        batch = je.pack_features(COLUMNS, {"seen": WEIGHTS}, shards=2 if form == "parts" else None)

    def with_loss(rows):
        if concatenate and isinstance(rows, dict):
            rows = jnp.hstack([rows[name].reshape(4, -1) for name in sorted(rows)])
        return sum((x**2).sum() for x in jax.tree.leaves(rows)), rows

    def loss(params, batch):
        return with_loss(STACK.lookup(params, batch, concatenate=concatenate))

    gradient, got = jax.jit(je.sparse_grad(loss, has_aux=True, sparse=True))(
        STACK.stack(tables), batch
    )
    weights = padded(WEIGHTS, 3).astype("f4")
    want = jax.grad(lambda x: with_loss(by_hand(x, weights)), has_aux=True)(tables)
    dense = STACK.unstack({name: x.todense() for name, x in gradient.items()})
    jax.tree.map(assert_close, (dense, got), want)


def test_the_weights_of_a_sequence_have_gradients():
    params, bags = STACK.stack({"genre": T, "item": T}), je.pack_bags(LISTS, capacity=9)

    def loss(weights):
        return STACK.lookup(params, {"seen": je.Bags(bags.indices, bags.offsets, weights)})["seen"]

    gradient = je.sparse_grad(lambda weights: loss(weights).sum())(np.ones(9, "f4"))
    assert_equal(gradient, [55, 22, 22, 44, 11, 33, 55, 0, 0])


def test_ids_of_one_length_need_no_max_length():
    stack = je.TableStack({"item": je.TableSpec(5, 2, mode=None)})
    params, ids = stack.stack({"item": T}), np.array([[4, 1, 0], [2, 2, 3]])
    assert_equal(stack.lookup(params, {"item": ids})["item"], T[ids])
    assert_equal(stack.lookup(params, {"item": ids}, concatenate=True), T[ids].reshape(2, 6))
    assert_equal(stack.lookup(params, {"item": ids}, padding_idx=2)["item"][1, :, 0], [0, 0, 4])
    for ragged in {"item": je.pack_bags(LISTS)}, je.pack_features({"item": LISTS}):
        with pytest.raises(ValueError, match=r"'item': .* Give the TableSpec a max_length"):
            stack.lookup(params, ragged)


def test_a_bad_id_in_a_sequence_never_reads_the_next_table():
    stack = je.TableStack({"a": je.TableSpec(5, 2, None, max_length=2), "b": je.TableSpec(5, 2)})
    params, lookup = stack.stack({"a": T, "b": T}), jax.jit(stack.lookup)
    rows = lookup(params, {"a": je.pack_bags([[1, 5], [2]])})["a"]
    assert_equal(rows[..., 0], [[2, np.nan], [3, 0]])
    assert np.isnan(lookup(params, {"a": BAD_OFFSETS})["a"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 3}, "max_length is for mode=None"),
        ({"mode": None, "max_length": 0}, "max_length must be at least 1"),
        ({"mode": None, "max_length": 2**31}, "at most 2147483646"),
    ],
)
def test_a_spec_refuses_a_length_that_it_would_not_apply(options, message):
    with pytest.raises(ValueError, match=message):
        je.TableSpec(5, 2, **options)
