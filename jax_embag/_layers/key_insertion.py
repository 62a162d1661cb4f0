"""Inserts a batch's keys in the vocabularies of a collection's tables."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import MAX_IDS, check_limits
from jax_embag._base.types import Array
from jax_embag._formats.keyed_bags import KeyedBags, bags_per_feature
from jax_embag._layers.key_specs import WITH_KEYS
from jax_embag._ops.feature_lookup import Features, Place
from jax_embag._primitives.insert_keys import VocabularyArrays
from jax_embag._primitives.key_spans import insert_spans
from jax_embag._raw import key_batches
from jax_embag._raw.key_batches import Batch
from jax_embag._raw.vocabulary import Vocabulary
from jax_embag._sharding import mesh as meshes
from jax_embag._validation.error_context import naming_feature
from jax_embag._validation.scalars import integer

Inserted = tuple[dict[str, Vocabulary], dict[str, Array]]


class _Insertion(NamedTuple):
    """One table's share of the work.

    Attributes:
        features: the positions of the table's features: in a `KeyedBags`, or among the batches.
    """

    table: str
    place: Place
    features: tuple[int, ...]


def insert(
    vocabularies: Mapping[str, Vocabulary],
    raw: Features,
    owners: Mapping[str, str],
    places: Mapping[str, Place],
) -> Inserted:
    """Returns the vocabularies that have changed, and the new keys' rows in each parameter.

    `owners` has the table of each feature that is to be inserted. A table takes its features in the
    order of their names, so that its rows do not depend on how the batch is laid out.
    """
    if not (names := sorted(owners)):
        return {}, {}
    given: list[Any] = [raw] if isinstance(raw, KeyedBags) else [raw[name] for name in names]
    batches = []
    for name, keys in zip(names, given, strict=False):
        with naming_feature(name):
            batches.append(key_batches.check(keys, WITH_KEYS))
    order: Sequence[str] = names
    if isinstance(raw, KeyedBags):
        order = raw.names
        bags_per_feature(raw)
    insertions = []
    for table, features in itertools.groupby(sorted(names, key=owners.__getitem__), owners.get):
        assert table is not None
        place = places[table]
        integer(place.first_row + place.height, f"The last row of {table!r}", most=MAX_IDS)
        insertions.append(_Insertion(table, place, tuple(map(order.index, features))))
    changed = {x.table: vocabularies[x.table] for x in insertions}
    return _insert(changed, batches, len(order) // len(batches), tuple(insertions))


@always_jit(2, 3)
def _insert(
    vocabularies: Mapping[str, Vocabulary],
    batches: list[Batch],
    features_in_each: int,
    insertions: Sequence[_Insertion],
) -> Inserted:
    """The batches are one `KeyedBags`, or else one for each feature."""
    mesh = meshes.explicit_mesh(jax.tree.leaves([vocabularies, batches]))
    vocabularies, batches = jax.tree.map(lambda x: meshes.reshard(x, mesh), (vocabularies, batches))
    keyed = _joined(batches, features_in_each) if features_in_each > 1 else None
    changed, new_rows = {}, {}
    for parameter in dict.fromkeys(x.place.parameter for x in insertions):
        tables = [x for x in insertions if x.place.parameter == parameter]
        read = batches if keyed else [batches[i] for x in tables for i in x.features]
        size = jax.core.min_dim(sum(x.size for x in read), sum(x.place.height for x in tables))
        lists = [meshes.reshard(x, mesh) for x in (jnp.full(size, -1, np.int32), jnp.int32(0))]
        for table, place, features in tables:
            words, spans = keyed or _joined([batches[i] for i in features], 1)
            own = jnp.concatenate([spans[i] for i in features] if keyed else spans)
            old = vocabularies[table]
            options = {"min_count": old.min_count, "evicts": old.evict is not None}
            results = insert_spans(
                words, own, old.state, *lists, first_row=place.first_row, **options
            )
            changed[table] = dataclasses.replace(old, state=VocabularyArrays(*results[:-2]))
            lists = [*results[-2:]]
        new_rows[parameter] = lists[0]
    return changed, new_rows


def _joined(batches: list[Batch], features_in_each: int) -> tuple[Array, list[Array]]:
    """Lays the batches' parts end to end. Returns the keys, and each feature's spans in them."""
    spans: list[Array] = []
    start = 0
    for batch in batches:
        in_parts = batch.spans(features_in_each)
        parts = jnp.arange(len(in_parts), dtype=np.int32)[:, None, None]
        spans += jnp.unstack(in_parts + start + parts * (batch.size // len(in_parts)), axis=1)
        start += batch.size
    check_limits(num_ids=start, context=" for one vocabulary")
    return jnp.concatenate([x.words.reshape(x.size, 2) for x in batches]), spans
