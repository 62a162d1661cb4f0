"""Tables that take raw ids, without Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.layers import keyed
from tests.support import assert_equal, assert_trees_close, needs_kernels, temporary_bytes

STACK, ARRAYS = je.TableStack(keyed.TABLES), keyed.arrays()
FORMS = "dict", "keyed", "parts"


@pytest.mark.parametrize("form", FORMS)
def test_insert_is_each_vocabularys_own(form, path):
    got = want = STACK.vocabularies()
    insert = jax.jit(lambda *arguments: STACK.insert(*arguments))
    for seed in range(6):  # The keys are many enough to fill every vocabulary.
        given = keyed.columns(seed, keys=14 if seed < 2 else 90)
        got, new_rows = insert(got, keyed.batch(form, given))
        want, rows = keyed.inserted_by_hand(want, given)
        jax.tree.map(assert_equal, got, want)
        listed = {}
        for table, own in rows.items():
            parameter, first_row = STACK.locate(table)
            listed.setdefault(parameter, []).extend(first_row + row for row in own)
        assert new_rows.keys() == listed.keys()
        for name, vector in new_rows.items():
            assert vector.tolist() == listed[name] + [-1] * (len(vector) - len(listed[name]))
    assert len(got["item"].items()[0]) == 40


@pytest.mark.parametrize("form", FORMS)
def test_a_lookup_and_its_gradient_are_those_of_the_mapped_ids(form, path):
    vocabularies, _ = keyed.inserted_by_hand(STACK.vocabularies(), keyed.columns(0))
    given = keyed.columns(1)

    def with_loss(pooled):
        return sum((x**2).sum() for x in pooled.values()), pooled

    def loss(params, raw):
        return with_loss(STACK.lookup(params, raw, vocabularies=vocabularies))

    def by_hand(arrays):
        return with_loss(keyed.looked_up_by_hand(arrays, vocabularies, given))

    params, raw = STACK.stack(ARRAYS), keyed.batch(form, given)
    gradient, pooled = jax.jit(je.sparse_grad(loss, has_aux=True, sparse=True))(params, raw)
    dense = STACK.unstack({name: x.todense() for name, x in gradient.items()})
    assert_trees_close((dense, pooled), jax.grad(by_hand, has_aux=True)(ARRAYS))
    assert_trees_close(loss(params, raw)[1], pooled)


def test_raw_ids_of_one_length():
    raw = {"next": je.raw_ids([["a", "b", "c"]]), "age": [[3]], "zone": je.raw_ids([[5, 5]])}
    vocabularies, _ = STACK.insert(STACK.vocabularies(), {"next": je.raw_ids(["c", "a"])})
    pooled = STACK.lookup(STACK.stack(ARRAYS), raw, vocabularies=vocabularies)
    assert_equal(pooled["next"][0], [ARRAYS["next"][1], [0, 0], ARRAYS["next"][0]])
    assert_equal(pooled["zone"][0], 2 * ARRAYS["zone"][je.hash_ids(je.raw_ids(5), 11)])
    assert_equal(pooled["age"], ARRAYS["age"][3:4])


def test_a_table_that_fills_its_stack_to_the_last_row():
    keys = je.VocabularyKeys()
    stack = je.TableStack({"a": je.TableSpec(1, 1), "b": je.TableSpec(127, 1, keys=keys)})
    params = stack.stack({"a": [[1.0]], "b": 2 + jnp.arange(127.0)[:, None]})
    vocabularies, _ = stack.insert(stack.vocabularies(), {"b": je.raw_ids([7])})
    rows = stack.lookup(params, {"b": je.raw_ids([[7], [8]])}, vocabularies=vocabularies)
    assert rows["b"].tolist() == [[2], [0]]


@pytest.mark.parametrize("bad", [9, -1, 2**32 + 1, 2**31, -(2**32), "1"])
@pytest.mark.parametrize("form", ["dict", "keyed"])
def test_a_table_without_keys_checks_its_row_numbers(bad, form):
    params = STACK.stack(ARRAYS)
    raw = keyed.batch(form, {"zone": [[bad], []], "age": [[2], [bad]]})
    value = "-?[0-9]+" if bad == "1" else bad
    with pytest.raises(IndexError, match=rf"'age': indices\[1\] is {value}, but the table has 9"):
        STACK.lookup(params, raw)
    pooled = jax.jit(STACK.lookup)(params, raw)
    assert np.isnan(pooled["age"][:, 0]).tolist() == [False, True]
    assert np.isfinite(pooled["zone"]).all()
    assert not STACK.lookup(params, raw, out_of_range="skip")["age"][1].any()


def test_bad_offsets_insert_nothing(path):
    raw = je.KeyedBags(["seen", "user"], je.Bags(je.raw_ids([1, 1, 1]), np.array([0, 2, 1])))
    vocabularies, new_rows = jax.jit(lambda raw: STACK.insert(STACK.vocabularies(), raw))(raw)
    assert not any(len(x.items()[0]) for x in vocabularies.values())
    assert all((x == -1).all() for x in new_rows.values())


@pytest.mark.parametrize("lists", [[], [[], []]])
def test_a_batch_without_ids(lists, path):
    raw = je.pack_features(dict.fromkeys(keyed.OWNERS, lists), raw=True, capacity=0)
    vocabularies, _ = STACK.insert(STACK.vocabularies(), raw)
    rows = STACK.lookup(STACK.stack(ARRAYS), raw, vocabularies=vocabularies, concatenate=True)
    assert_equal(rows, np.zeros((len(lists), 26)))


def test_under_x64_and_strict_promotion(x64, path):
    raw = keyed.batch("keyed", given := keyed.columns(0))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        vocabularies, _ = STACK.insert(STACK.vocabularies(), raw)
        pooled = STACK.lookup(STACK.stack(ARRAYS), raw, vocabularies=vocabularies)
    assert_trees_close(pooled, keyed.looked_up_by_hand(ARRAYS, vocabularies, given))


def test_a_program_with_open_sizes_serves_raw_ids():
    raw, params = keyed.batch("keyed", keyed.columns(0)), STACK.stack(ARRAYS)
    vocabularies, _ = STACK.insert(STACK.vocabularies(), raw)

    def serve(params, vocabularies, raw):
        return STACK.lookup(params, raw, vocabularies=vocabularies, concatenate=True)

    ids, samples = jax.export.symbolic_shape("ids, samples")
    words = je.RawIds(jax.ShapeDtypeStruct((ids, 2), np.uint32))
    bags = je.Bags(words, jax.ShapeDtypeStruct((7 * samples + 1,), np.int32))
    export = jax.export.export(jax.jit(serve), disabled_checks=je.export_checks())
    stored = export(params, vocabularies, je.KeyedBags(raw.names, bags)).serialize()
    got = jax.export.deserialize(stored).call(params, vocabularies, raw)
    assert_trees_close(got, serve(params, vocabularies, raw))


@needs_kernels
@pytest.mark.cpu_kernels
def test_memory_does_not_grow_with_the_number_of_vocabularies():
    def scratch(count):
        spec = je.TableSpec(10**5, 4, keys=je.VocabularyKeys())
        stack = je.TableStack({str(i): spec for i in range(count)})
        raw = je.pack_features({str(i): range(2**16 // count) for i in range(count)}, raw=True)
        vocabularies = jax.eval_shape(stack.vocabularies)
        return temporary_bytes(stack.insert, vocabularies, raw, donate_argnums=0)

    assert scratch(32) < scratch(2) + 2**16


def test_the_digest_of_keys_is_frozen():
    def name(keys):
        return je.TableStack({"a": je.TableSpec(100, 4, keys=keys)}).locate("a")[0]

    assert name(je.HashedKeys(-1)) == name(je.HashedKeys(np.uint64(2**64 - 1)))
    assert name(je.HashedKeys(7)) == "embedding_stack_4_91825269"
    assert name(je.VocabularyKeys(2, None, 3)) == "embedding_stack_4_c82d3504"


RAW = je.pack_features({"seen": ["a"]}, raw=True)
OTHER = {"item": je.Vocabulary.empty(40, evict=None)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: STACK.lookup(p, RAW), "'item': its keys need a Vocabulary, but got None"),
        (lambda p: STACK.lookup(p, {"zone": [[1]]}), "'zone': .* must be raw ids, but got list"),
        (lambda p: STACK.lookup(p, je.pack_features({"age": [1], "tag": [1]})), "'tag'.*raw=True"),
        (lambda p: STACK.lookup(p, {"age": [[1]]}, padding_idx=0), "'item' has keys"),
        (
            lambda p: STACK.lookup(p, RAW, vocabularies={"item": je.Vocabulary.empty(39)}),
            "need a vocabulary of 40 rows",
        ),
        (lambda p: STACK.insert(OTHER, RAW), "the same min_count and evict"),
        (lambda p: STACK.insert(OTHER["item"], RAW), "must be a dict by table"),
        (lambda p: STACK.insert(OTHER, {"sen": RAW["seen"]}), "No table serves the feature 'sen'"),
        (lambda p: je.TableSpec(3, 1, keys=je.HashedKeys), r"keys must be HashedKeys\(\)"),
        (lambda p: je.TableSpec(3, 1, keys=je.VocabularyKeys(oov_rows=3)), "less oov_rows must"),
        (lambda p: je.TableSpec(2**30 + 1, 1, keys=je.VocabularyKeys()), "at most 1073741824"),
        (lambda p: je.VocabularyKeys(evict="lfu"), "evict must be 'lru' or None"),
        (lambda p: je.HashedKeys("a"), "seed must be an integer"),
    ],
)
def test_a_mistake_says_what_to_do(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(STACK.stack(ARRAYS))
