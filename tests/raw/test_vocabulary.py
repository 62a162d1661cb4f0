import collections
import pickle
import re

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import PartitionSpec as P

import jax_embag as je
from tests import kernels
from tests.raw.support import colliding_keys
from tests.sharding.support import Placement
from tests.support import assert_equal, compiled, kernels_called, needs_kernels

Vocabulary = je.Vocabulary


def insert(vocabulary, keys):
    vocabulary, ids, new_rows = vocabulary.insert(je.raw_ids(keys))
    return vocabulary, np.asarray(ids), np.asarray(new_rows)


def lookup(vocabulary, keys):
    return np.asarray(vocabulary.lookup(je.raw_ids(keys)))


def as_dict(vocabulary):
    return dict(zip(*(x.tolist() for x in vocabulary.items()), strict=True))


def drifting(rng, calls, size, spread):
    """Skewed keys that differ only in their high word, and of which the popular ones change."""
    for call in range(calls):
        yield ((rng.zipf(1.1, size) % spread + call * spread // 10) << 32).astype(np.uint64)


CHURN = [(1, 1, "lru"), (37, 1, "lru"), (37, 3, None), (64, 2, "lru"), (4100, 1, "lru")]


@pytest.mark.parametrize(("num_rows", "min_count", "evict"), CHURN)
def test_churn_against_a_dict(num_rows, min_count, evict, rng):
    vocabulary = Vocabulary.empty(num_rows, min_count=min_count, evict=evict)
    rows, seen = {}, collections.Counter()
    for keys in drifting(rng, 150, 120, 4 * num_rows):
        vocabulary, ids, new_rows = insert(vocabulary, keys)
        keys, owners = keys.tolist(), {row: key for key, row in rows.items()}
        seen.update(keys)
        given = [(keys[i], int(new_rows[i])) for i in np.flatnonzero(new_rows >= 0)]
        evicted = {owners[row] for _, row in given if row in owners}
        assert all(key not in rows and seen[key] >= min_count for key, _ in given)
        rows = {key: row for key, row in rows.items() if key not in evicted} | dict(given)

        assert not evicted or (evict and len(rows) == num_rows and evicted.isdisjoint(keys))
        assert len(set(rows.values())) == len(rows)
        assert ids.tolist() == [rows.get(key, -1) for key in keys]
        if any(key not in rows and seen[key] >= min_count for key in keys):
            assert len(rows) == num_rows
            assert not evict or rows.keys() <= set(keys)
    assert as_dict(vocabulary) == rows
    assert sorted(rows.values()) == list(range(num_rows))
    assert lookup(vocabulary, list(seen)).tolist() == [rows.get(key, -1) for key in seen]


@needs_kernels
@pytest.mark.parametrize(("num_rows", "min_count", "evict"), CHURN)
def test_the_pure_path_leaves_the_same_bits(num_rows, min_count, evict, rng):
    stream = []
    for keys in drifting(rng, 60, 300, 8 * num_rows):
        keys[:40] = rng.choice(colliding_keys(50), 40)
        stream.append(je.Bags(je.raw_ids(keys), [0, int(rng.integers(250, 301))]))

    def run():
        vocabulary, results = Vocabulary.empty(num_rows, min_count=min_count, evict=evict), []
        for raw in stream:
            vocabulary, ids, new_rows = vocabulary.insert(raw)
            results.append((vocabulary, ids, new_rows, vocabulary.lookup(stream[0])))
        return jax.device_get(jax.tree.leaves(results))

    native = run()
    with kernels.using("jax"):
        assert all(map(np.array_equal, native, run()))


def test_a_small_vocabulary_evicts_in_the_exact_order_of_use(path):
    vocabulary = Vocabulary.empty(4)
    for keys in [1, 2], [3, 4], [1, 4], [1, 1]:
        vocabulary, _, _ = insert(vocabulary, keys)
    lookup(vocabulary, [2, 2])  # This is no use.
    vocabulary, ids, new_rows = insert(vocabulary, [5, 5])
    assert (ids.tolist(), new_rows.tolist()) == ([1, 1], [1, -1])
    assert as_dict(insert(vocabulary, [6, 7])[0]) == {1: 0, 5: 1, 6: 2, 7: 3}


def test_keys_in_steady_use_outlast_a_flood():
    """They came first, so they fill the first half of the rows."""
    vocabulary, steady = Vocabulary.empty(100_000), np.arange(50_000)
    vocabulary, rows, _ = insert(vocabulary, steady)
    for call in range(200):
        keys = np.append(steady[call % 10 :: 10], 10**6 + 1000 * call + np.arange(1000))
        vocabulary, ids, _ = insert(vocabulary, keys)
        assert ids.min() >= 0
    assert_equal(lookup(vocabulary, steady), rows)


@pytest.mark.parametrize("num_rows", [1, 8, 64, 5000])
def test_one_call_can_replace_every_key(num_rows):
    vocabulary = Vocabulary.empty(num_rows)
    for first in 0, num_rows:
        vocabulary, ids, _ = insert(vocabulary, first + np.arange(num_rows))
        assert sorted(ids) == list(range(num_rows))


@needs_kernels
@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    ("num_rows", "share", "most"),
    [(2**18, 1 / 16, 1e-4), (2**18, 1 / 2, 2e-2), (2**17, 1 / 2, 1e-5)],
)
def test_the_share_of_new_keys_that_find_no_room_is_as_documented(num_rows, share, most):
    vocabulary, _, _ = insert(Vocabulary.empty(num_rows), np.arange(num_rows))
    refused = []
    for keys in np.arange(num_rows, 5 * num_rows).reshape(-1, int(num_rows * share)):
        vocabulary, ids, _ = insert(vocabulary, keys)
        refused.append(ids < 0)
    assert np.mean(refused) < most


def test_more_new_keys_than_rows(path):
    vocabulary, _, _ = insert(Vocabulary.empty(100), np.arange(60))
    vocabulary, ids, _ = insert(vocabulary, np.arange(5000)[::-1] + 30)
    assert ids[-30:].tolist() == list(range(59, 29, -1))  # The call's old keys stay.
    assert sorted(ids[ids >= 0]) == list(range(100))
    assert_equal(lookup(vocabulary, np.arange(5000)[::-1] + 30), ids)


def test_keys_that_share_a_bucket_get_no_row_and_evict_nothing(path):
    vocabulary, _, _ = insert(Vocabulary.empty(1000), np.arange(1, 1001))
    vocabulary, ids, _ = insert(vocabulary, colliding_keys(5000))
    placed = ids[ids >= 0]
    assert 16 <= len(set(placed)) == len(placed) <= 32
    assert len(as_dict(vocabulary)) == 1000
    assert_equal(lookup(vocabulary, colliding_keys(5000)), ids)
    assert_equal(lookup(vocabulary.grow(3000), colliding_keys(5000)), ids)


def test_a_key_waits_until_it_has_been_seen_often_enough(path):
    vocabulary, ids, _ = insert(Vocabulary.empty(10, min_count=3), [1, 2, 2, 3, 3, 3])
    assert ids.tolist() == [-1, -1, -1, 0, 0, 0]
    vocabulary, ids, new_rows = insert(vocabulary, [1, 2, 3, 3, 3, 4])
    assert (ids.tolist(), new_rows.tolist()) == ([-1, 1, 0, 0, 0, -1], [-1, 1, -1, -1, -1, -1])


def test_counts_fade_so_that_rare_keys_stay_out():
    vocabulary, _, _ = insert(Vocabulary.empty(1000, min_count=2), np.arange(1000))
    for call in range(1, 201):
        vocabulary, _, _ = insert(vocabulary, 1000 * call + np.arange(1000))
    assert len(as_dict(vocabulary)) < 100  # of 201,000 keys, each seen once
    assert (insert(vocabulary, np.arange(1000))[1] >= 0).sum() < 5
    assert (insert(vocabulary, 199_000 + np.arange(1000))[1] >= 0).sum() > 900


def test_bags_keep_their_form_and_their_tail_is_ignored(path):
    raw = je.pack_features({"a": [["x"], []], "b": [["y", "x"], []]}, capacity=5, raw=True)
    vocabulary, keyed, new_rows = jax.jit(Vocabulary.insert)(Vocabulary.empty(9), raw)
    assert (keyed.names, keyed.bags.indices.tolist()) == (("a", "b"), [0, 1, 0, -1, -1])
    assert new_rows.tolist() == [0, 1, -1, -1, -1]
    vocabulary, _, _ = insert(vocabulary, [0])  # the key that pads the tail
    assert vocabulary.lookup(raw.bags).indices.tolist() == [0, 1, 0, -1, -1]

    bad = je.Bags(raw.bags.indices, np.array([0, 3, 2]))
    assert jax.jit(Vocabulary.insert)(Vocabulary.empty(9), bad)[2].max() == -1
    with pytest.raises(ValueError, match="Offsets must not decrease"):
        vocabulary.insert(bad)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_any_shape(shape, path):
    keys = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        vocabulary, ids, new_rows = insert(Vocabulary.empty(9, min_count=1), keys)
        assert_equal(lookup(vocabulary, keys), keys)
    assert_equal(ids, keys)
    assert (ids.dtype, new_rows.shape) == (np.int32, (keys.size,))


def test_from_items_leaves_the_other_rows_free():
    vocabulary = Vocabulary.from_items(["a", 2**63], [3, 1], 4, evict=None)
    assert lookup(vocabulary, [2**63, "a", "b"]).tolist() == [1, 3, -1]
    assert insert(vocabulary, [5, 6, 7])[1].tolist() == [0, 2, -1]
    assert as_dict(Vocabulary.from_items([], [], 3)) == {}


def test_from_items_places_every_key_of_a_full_index(rng):
    keys, rows = rng.integers(0, 2**64, 2**19, np.uint64), rng.permutation(2**19)
    keys[:32] = colliding_keys(64)[::2]  # They need both their buckets whole.
    vocabulary = Vocabulary.from_items(keys, rows, 2**19)
    assert_equal(lookup(vocabulary, keys), rows)
    assert np.array_equal(vocabulary.items()[0][rows], keys)


def test_growing_keeps_rows_ages_and_counts():
    vocabulary = Vocabulary.empty(3, min_count=2)
    for keys in [1, 1, 2, 2], [3, 3, 1, 9]:
        vocabulary, _, _ = insert(vocabulary, keys)
    assert insert(vocabulary.grow(10**5), [9, 8, 3, 1])[1].tolist() == [3, -1, 2, 0]
    assert insert(vocabulary.grow(4), [7, 7, 8, 8])[1].tolist() == [3, 3, 1, 1]


@pytest.mark.parametrize("store", ["orbax", "pickle"])
def test_a_checkpoint_resumes_to_the_same_rows(store, rng, tmp_path):
    vocabulary, stream = Vocabulary.empty(64, min_count=2), list(drifting(rng, 20, 120, 300))
    for keys in stream[:10]:
        vocabulary, _, _ = insert(vocabulary, keys)
    if store == "pickle":
        restored = pickle.loads(pickle.dumps(vocabulary))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", vocabulary)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(tmp_path / "saved", Vocabulary.empty(64, min_count=2))
    for keys in stream[10:]:
        (vocabulary, want, _), (restored, got, _) = insert(vocabulary, keys), insert(restored, keys)
        assert_equal(got, want)


def test_the_stored_format_is_frozen():
    """Checkpoints hold these arrays. Change none of the figures."""
    vocabulary, _, _ = insert(Vocabulary.empty(3, min_count=2), [5, 5, 2**40, 2**40, 9])
    stored = {
        jax.tree_util.keystr(path): (
            f"{x.dtype}{list(x.shape)}",
            {i: v for i, v in enumerate(x.ravel().tolist()) if v},
        )
        for path, x in jax.tree.leaves_with_path(vocabulary)
    }
    assert stored == {
        ".state.keys": ("uint32[3, 2]", {0: 5, 3: 256}),
        ".state.key_index": ("uint32[2, 16]", {0: 3065995581, 1: 11226542}),
        ".state.last_used": ("uint32[3]", {0: 1, 1: 1}),
        ".state.free_rows": ("int32[3]", {0: 2, 1: 1}),
        ".state.counts": ("uint32[256, 16]", {3440: 2188115969, 3520: 3065970690, 3968: 11206658}),
        ".state.clock": ("uint32[]", {0: 1}),
        ".state.hand": ("uint32[]", {}),
        ".state.num_free": ("uint32[]", {0: 1}),
    }
    heights = 9, 2**17, 2**18, 2**18 + 1, 10**6
    sizes = [
        jax.eval_shape(lambda n=n: Vocabulary.empty(n)).state.key_index.shape[0] for n in heights
    ]
    assert sizes == [4, 2**15, 2**15, 2**16, 2**17]


@pytest.mark.inspects
@pytest.mark.parametrize("min_count", [1, 2])
def test_a_donated_vocabulary_is_changed_in_place(min_count, path):
    vocabulary = jax.eval_shape(lambda: Vocabulary.empty(4_000_000, min_count=min_count))
    program = compiled(
        lambda v, raw: v.insert(raw), vocabulary, je.raw_ids(np.arange(500)), donate_argnums=0
    )
    assert not re.search(r"\[(4000000|524288)[^ ]* copy\(", program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < 2**20


def test_vmap_and_scan(path):
    raw = je.raw_ids([[1, 2], [2, 3], [4, 1]])
    vocabulary, ids = jax.lax.scan(lambda v, x: v.insert(x)[:2], Vocabulary.empty(3), raw)
    assert ids.tolist() == [[0, 1], [1, 2], [1, 0]]
    assert jax.vmap(vocabulary.lookup, 1)(raw).tolist() == [[0, -1, 1], [-1, 2, 0]]
    several, ids, _ = jax.vmap(Vocabulary.empty(3).insert)(raw)
    assert jax.vmap(Vocabulary.lookup)(several, raw).tolist() == ids.tolist() == [[0, 1]] * 3


@needs_kernels
@pytest.mark.cpu_kernels
def test_the_kernels_serve_a_mapped_lookup():
    """The pure-JAX path gives the same values, so only the program shows a fall back to it."""

    def both(vocabulary, raw):
        return jax.vmap(vocabulary.insert(raw)[0].lookup)(raw)

    called = kernels_called(both, Vocabulary.empty(9), je.raw_ids([[1], [2]]))
    assert called == ["find_keys", "insert_keys"]


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_a_batch_that_is_split_over_devices(kind):
    place, keys = Placement("batch", kind), np.arange(16).reshape(8, 2) % 11
    with jax.set_mesh(place.mesh):
        raw, vocabulary = place.batch(je.raw_ids(keys)), place.table(Vocabulary.empty(20))
        vocabulary, ids, _ = jax.jit(Vocabulary.insert)(vocabulary, raw)
        found, hashed = vocabulary.grow(30).lookup(raw), je.hash_ids(raw, 50)
    assert ids.tolist() == found.tolist() == keys.tolist()
    assert hashed.tolist() == je.hash_ids(je.raw_ids(keys), 50).tolist()
    assert kind == "auto" or ids.sharding.spec == found.sharding.spec == P("x", None)


def test_an_exported_lookup_takes_any_number_of_ids():
    vocabulary = Vocabulary.from_items([7, 9], [1, 0], 2)
    raw = je.RawIds(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.uint32))
    export = jax.export.export(jax.jit(Vocabulary.lookup), disabled_checks=je.export_checks())
    served = jax.export.deserialize(export(vocabulary, raw).serialize())
    assert served.call(vocabulary, je.raw_ids([9, 8, 7])).tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Vocabulary.empty(0), "num_rows must be at least 1"),
        (lambda: Vocabulary.empty(2**30 + 1), "at most 1073741824"),
        (lambda: Vocabulary.empty(5, min_count=2**16), "at most 65535"),
        (lambda: Vocabulary.empty(5, evict="lfu"), "evict must be 'lru' or None"),
        (lambda: Vocabulary.empty(5).grow(4), "num_rows must be at least 5"),
        (lambda: Vocabulary.empty(5).insert(np.arange(3)), "must be raw ids"),
        (lambda: jax.jit(Vocabulary.items)(Vocabulary.empty(5)), "runs on the host"),
        (lambda: Vocabulary.from_items([1, 2, 1], [0, 1, 2], 5), r"keys\[0\] and keys\[2\]"),
        (lambda: Vocabulary.from_items([1, 2], [1, 1], 5), r"rows\[0\] and rows\[1\]"),
        (lambda: Vocabulary.from_items([1, 2], [1, 5], 5), r"rows\[1\] is 5"),
        (lambda: Vocabulary.from_items([1, 2], [1], 5), "2 keys, but 1 rows"),
        (lambda: Vocabulary.from_items(colliding_keys(33), range(33), 99), "finds no room"),
        (lambda: Vocabulary(Vocabulary.empty(5).state, 2, None).items(), "min_count that it had"),
    ],
)
def test_bad_input_says_why(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call()
