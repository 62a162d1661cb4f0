"""A collection with every kind of keys, and its results worked out table by table."""

import jax.numpy as jnp
import numpy as np

import jax_embag as je

TABLES = {
    "age": je.TableSpec(9, 4),
    "item": je.TableSpec(40, 4, "mean", ["seen", "bought"], keys=je.VocabularyKeys()),
    "next": je.TableSpec(12, 2, None, keys=je.VocabularyKeys(evict=None), max_length=2),
    "tag": je.TableSpec(30, 4, "max", keys=je.HashedKeys(7)),
    "user": je.TableSpec(20, 4, keys=je.VocabularyKeys(min_count=2, oov_rows=3)),
    "zone": je.TableSpec(11, 2, keys=je.HashedKeys()),
}
OWNERS = {x: name for name, spec in TABLES.items() for x in spec.feature_names or [name]}


def columns(seed, keys=14):
    rng = np.random.default_rng(seed)

    def lists(spell):
        return [[spell(x) for x in rng.integers(keys, size=rng.integers(4))] for _ in range(8)]

    return {
        "seen": lists("item {}".format),
        "user": [[2**40 + x] for x in rng.integers(keys, size=8).tolist()],
        "age": lists(lambda x: int(x) % 9),
        "zone": lists(int),
        "next": lists(int),
        "tag": lists("tag {}".format),
        "bought": lists("item {}".format),
    }


def batch(form, given):
    if form == "dict":
        return {name: je.pack_bags(lists, raw=True, capacity=24) for name, lists in given.items()}
    return je.pack_features(given, raw=True, capacity=160, shards=4 if form == "parts" else None)


def inserted_by_hand(vocabularies, given):
    """Returns the vocabularies, and the rows that each gave out."""
    new, rows = {}, {}
    for table, vocabulary in vocabularies.items():
        names = sorted(x for x in given if OWNERS[x] == table)
        keys = [key for name in names for bag in given[name] for key in bag]
        new[table], _, given_out = vocabulary.insert(je.pack_bags([keys], raw=True, capacity=48))
        rows[table] = [x for x in given_out.tolist() if x >= 0]
    return new, rows


def looked_up_by_hand(arrays, vocabularies, given):
    pooled = {}
    for name, lists in given.items():
        spec, raw = TABLES[table := OWNERS[name]], je.pack_bags(lists, raw=True, capacity=24)
        if spec.keys is None:
            bags = je.pack_bags(lists, capacity=24)
        elif isinstance(spec.keys, je.HashedKeys):
            bags = je.hash_ids(raw, spec.num_embeddings, seed=spec.keys.seed)
        else:
            ids = vocabularies[table].lookup(raw).indices
            if count := spec.keys.oov_rows:
                unknown = spec.num_embeddings - count + je.hash_ids(raw, count).indices
                ids = jnp.where(ids < 0, unknown, ids)
            bags = je.Bags(ids, raw.offsets)
        if spec.mode is None:
            ids, mask = bags.to_padded(spec.max_length)
            pooled[name] = je.embedding(
                arrays[table], jnp.where(mask, ids, -1), out_of_range="skip"
            )
        else:
            pooled[name] = je.embedding_bag(
                arrays[table], bags, mode=spec.mode, out_of_range="skip"
            )
    return pooled


def arrays():
    rng = np.random.default_rng(0)
    shapes = {name: (spec.num_embeddings, spec.features) for name, spec in TABLES.items()}
    return {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
