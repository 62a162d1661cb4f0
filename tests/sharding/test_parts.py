"""Bags that were packed with `shards` mean what the same bags mean in one piece."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_embag as je
from tests.sharding.support import Placement, exchanged
from tests.sparse.support import make_step
from tests.support import assert_equal, assert_trees_close

pytestmark = pytest.mark.cpu_kernels
ROWS, WIDTH = 64, 8
LISTS = [[5, 63], [], [7, 7, 1, 32], [0], [], [], [31], [2, 3, 1]]
WEIGHTS = [[1 + x / 8 for x in bag] for bag in LISTS]
TABLE = np.random.default_rng(0).standard_normal((ROWS, WIDTH), "f4")
TX = je.optim.rowwise_adagrad(0.1, 0.1)
SPECS = {
    "a": je.TableSpec(64, 8, "mean"),
    "b": je.TableSpec(70, 8, "mean"),
    "c": je.TableSpec(64, 4, "max"),
}
STACK = je.TableStack(SPECS)
PLACES = [
    (None, None, 4),
    ("batch", "explicit", 4),
    ("batch and columns on one axis", "explicit", 4),
    ("batch and rows on one axis", "explicit", 8),
    ("batch and rows on two axes", "explicit", 2),
    ("batch, rows and columns", "explicit", 4),
    ("batch and rows on one axis", "auto", 4),
]


@contextlib.contextmanager
def placed(layout, kind, params, batch):
    if layout is None:
        yield params, batch
        return
    place = Placement(layout, kind)
    with jax.set_mesh(place.mesh):
        yield place.table(params), place.batch(batch)


def test_each_part_has_its_own_offsets():
    bags = je.pack_bags([[4, 1], [], [3]], [[1, 2], [], [3]], shards=2, num_bags=4, capacity=3)
    assert bags.indices.tolist() == [[4, 1, 0], [3, 0, 0]]
    assert bags.offsets.tolist() == [[0, 2, 2], [0, 1, 1]]
    assert bags.weights.tolist() == [[1, 2, 0], [3, 0, 0]]
    keyed = je.pack_features({"b": [[7, 9], [8]], "a": [[], [2]]}, shards=2, capacity=2)
    assert keyed.bags.indices.tolist() == [[7, 9], [8, 2]]
    assert keyed.bags.offsets.tolist() == [[0, 2, 2], [0, 1, 2]]


def test_parts_packed_apart_are_the_parts_packed_together():
    halves = [je.pack_bags(half, shards=2, capacity=6) for half in (LISTS[:4], LISTS[4:])]
    joined = jax.tree.map(lambda *xs: np.concatenate(xs), *halves)
    jax.tree.map(assert_equal, joined, je.pack_bags(LISTS, shards=4, capacity=6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": 3}, "3 shards cannot share 8 bags equally.* num_bags=9"),
        ({"shards": 4, "capacity": 4}, "fullest part hold 5 ids, but capacity is 4"),
        ({"shards": 0}, "shards"),
    ],
)
def test_packing_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        je.pack_bags(LISTS, **options)


@jax.jit
def every_use(table, bags):
    plain = je.Bags(bags.indices, bags.offsets)

    def pooled(table, weights):
        weighted = je.Bags(bags.indices, bags.offsets, weights)
        return [
            *(je.embedding_bag(table, weighted, mode=x) for x in ("sum", "mean", "sqrtn")),
            je.embedding_bag(table, plain, mode="max", padding_idx=1),
            je.embedding_bag(table, plain, max_norm=2.0, scale_grad_by_freq=True, padding_idx=1),
        ]

    def loss(table, weights):
        rows = pooled(table, weights)
        scores = je.embedding_dot(table, plain, rows[0])
        return sum(jnp.sin(x).sum() for x in [*rows, scores]), (rows, scores)

    (dense, of_weights), (rows, scores) = jax.grad(loss, (0, 1), has_aux=True)(table, bags.weights)
    trained = make_step(lambda t, w: loss(t, w)[0], TX)(table, TX.init(table), bags.weights)
    return (rows, dense, trained), (of_weights, scores)


def in_use(bags, per_id):
    ends = np.asarray(bags.offsets)[..., -1:]
    return np.asarray(per_id)[np.arange(per_id.shape[-1]) < ends]


@pytest.mark.parametrize(("layout", "kind", "shards"), PLACES)
def test_lookups_and_their_gradients(layout, kind, shards):
    whole, parts = je.pack_bags(LISTS, WEIGHTS), je.pack_bags(LISTS, WEIGHTS, shards=shards)
    with placed(layout, kind, TABLE, parts) as args:
        got, per_id = every_use(*args)
    want, want_per_id = every_use(TABLE, whole)
    assert_trees_close(got, want)
    assert_trees_close([in_use(parts, x) for x in per_id], [in_use(whole, x) for x in want_per_id])
    assert per_id[1].shape == parts.indices.shape
    if kind == "explicit":
        assert got[0][0].sharding.spec[0] == args[1].indices.sharding.spec[0]


def test_the_pure_path_takes_parts(path):
    got = every_use(TABLE, je.pack_bags(LISTS, WEIGHTS, shards=2))[0]
    assert_trees_close(got, every_use(TABLE, je.pack_bags(LISTS, WEIGHTS))[0])


def test_a_lookup_in_a_replicated_table_exchanges_nothing():
    with placed("batch", "explicit", TABLE, je.pack_bags(LISTS, WEIGHTS, shards=4)) as args:
        assert not exchanged(jax.jit(je.embedding_bag).lower(*args).compile().as_text())


@pytest.mark.parametrize("form", ["keyed", "dict"])
@pytest.mark.parametrize(("layout", "kind", "shards"), PLACES)
def test_a_stack(rng, layout, kind, shards, form):
    tables = {
        x: rng.standard_normal((y.num_embeddings, y.features), "f4") for x, y in SPECS.items()
    }
    params, columns = STACK.stack(tables), {"c": LISTS[::-1], "a": LISTS, "b": [[69, 1]] * 8}

    def features(**options):
        if form == "keyed":
            return je.pack_features(columns, {"a": WEIGHTS}, **options)
        ragged = {x: je.pack_bags(columns[x], **options) for x in "ac"}
        return ragged | {"b": np.array(columns["b"], "i4")}

    def loss(params, features):
        return jnp.sin(STACK.lookup(params, features, concatenate=True) * jnp.arange(20)).sum()

    @jax.jit
    def run(params, features):
        trained = make_step(loss, TX)(params, TX.init(params), features)
        return STACK.lookup(params, features), trained

    with placed(layout, kind, params, features(shards=shards)) as args:
        got = run(*args)
    assert_trees_close(got, run(params, features()))


@pytest.mark.parametrize(("layout", "kind", "shards"), PLACES[:2])
def test_the_weights_of_keyed_bags_have_gradients(layout, kind, shards):
    params = STACK.stack(
        {x: np.resize(TABLE, (y.num_embeddings, y.features)) for x, y in SPECS.items()}
    )

    @jax.jit
    def gradient(params, keyed):
        def loss(weights):
            bags = je.Bags(keyed.bags.indices, keyed.bags.offsets, weights)
            return jnp.sin(STACK.lookup(params, je.KeyedBags(["a"], bags))["a"]).sum()

        return je.sparse_grad(loss)(keyed.bags.weights)

    pack = functools.partial(je.pack_features, {"a": LISTS}, {"a": WEIGHTS})
    with placed(layout, kind, params, parts := pack(shards=shards)) as args:
        got = in_use(parts.bags, gradient(*args))
    assert_trees_close(got, in_use(pack().bags, gradient(params, pack())))


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize(("layout", "kind", "shards"), [PLACES[0], PLACES[2], PLACES[5]])
def test_bad_traced_input_spoils_only_its_own_part_or_bag(layout, kind, shards, mode):
    bags = je.pack_bags(LISTS, shards=shards)
    want = np.array(je.embedding_bag(TABLE, bags, mode=mode))
    bags.offsets[1, 1], bags.indices[3, 0], want[[2, 3, 6]] = 99, ROWS, np.nan
    with placed(layout, kind, TABLE, bags) as args:
        got = jax.jit(functools.partial(je.embedding_bag, mode=mode))(*args)
    assert_trees_close(got, want)


def test_bad_known_input_names_its_part():
    bags = je.pack_bags(LISTS, shards=2)
    bags.indices[1, 2], bags.indices[0, -1] = ROWS, -7  # The second is never read.
    with pytest.raises(IndexError, match=r"In part 1: indices\[2\] is 64"):
        je.embedding_bag(TABLE, bags)
    params = {
        STACK.locate("a")[0]: np.zeros((256, 8), "f4"),
        STACK.locate("c")[0]: TABLE[:, :4].repeat(2, 0),
    }
    lookup = functools.partial(STACK.lookup, params)
    with pytest.raises(IndexError, match=r"In part 1: In the feature 'a': indices\[2\] is 64"):
        lookup(
            je.KeyedBags(
                ["a", "b"], je.Bags(bags.indices, bags.offsets[:, [0, 3, 4]] * 0 + [0, 3, 4])
            )
        )
    error, _ = jax.jit(checkify.checkify(lookup))(je.KeyedBags(["b", "a"], bags))
    assert "is 64, but the table has 64 rows" in error.get()
    bags.offsets[1, 0] = 1
    with pytest.raises(ValueError, match=r"In part 1: offsets\[0\] is 1"):
        je.embedding_bag(TABLE, bags)
    with pytest.raises(ValueError, match="two with the same number of parts"):
        je.embedding_bag(TABLE, je.Bags(bags.indices[:1], bags.offsets))


def test_vmap_over_batches_in_parts():
    batches = [je.pack_bags(x, shards=2, capacity=8) for x in (LISTS, LISTS[::-1])]
    stacked, tables = jax.tree.map(lambda *xs: np.stack(xs), *batches), np.stack([TABLE, -TABLE])
    want = [je.embedding_bag(*pair) for pair in zip(tables, batches, strict=True)]
    assert_trees_close(jax.vmap(je.embedding_bag)(tables, stacked), np.stack(want))


def test_parts_can_be_made_from_lengths():
    ids, lengths = np.array([[4, 1, 0], [3, 0, 0]]), np.array([[2, 0], [1, 0]])
    assert jax.vmap(je.Bags.from_lengths)(ids, lengths).offsets.tolist() == [[0, 2, 2], [0, 1, 1]]


@pytest.mark.parametrize(("layout", "kind", "shards"), PLACES[:2])
def test_raw_ids(layout, kind, shards):
    @jax.jit
    def rows(vocabulary, raw):
        vocabulary, inserted, _ = vocabulary.insert(raw)
        return je.hash_ids(raw, {"a": 10, "b": 2**30}), inserted, vocabulary.lookup(raw), vocabulary

    def by_feature(keyed):
        ids, offsets = (np.atleast_2d(x) for x in (keyed.bags.indices, keyed.bags.offsets))
        bags = [np.split(x, cuts)[1:-1] for x, cuts in zip(ids, offsets, strict=True)]
        return [
            [y.tolist() for x in bags for y in x[i * len(x) // 2 :][: len(x) // 2]] for i in (0, 1)
        ]

    columns, empty = {"a": LISTS, "b": LISTS[::-1]}, je.Vocabulary.empty(32)
    with placed(layout, kind, empty, je.pack_features(columns, raw=True, shards=shards)) as args:
        hashed, inserted, found, vocabulary = rows(*args)
    assert by_feature(hashed) == by_feature(rows(empty, je.pack_features(columns, raw=True))[0])
    row_of = dict(zip(*(x.tolist() for x in vocabulary.items()), strict=True))
    assert set(row_of) == {x for bag in LISTS for x in bag}
    want = [[[row_of[x] for x in bag] for bag in column] for column in columns.values()]
    assert by_feature(inserted) == by_feature(found) == want
