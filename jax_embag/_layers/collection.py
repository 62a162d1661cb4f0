"""What a `TableStack` and the Flax collections do with their tables: look up, and insert keys."""

from collections.abc import Collection, Mapping
from typing import Any

from jax_embag._base.types import AnyArray
from jax_embag._layers import key_insertion, key_lookup, specs
from jax_embag._layers.key_insertion import Inserted
from jax_embag._layers.key_specs import VocabularyKeys
from jax_embag._layers.specs import TableSpec
from jax_embag._ops.feature_lookup import (
    Features,
    FeatureTable,
    Place,
    Pooled,
    feature_names,
    look_up_features,
)
from jax_embag._raw.vocabulary import Vocabulary
from jax_embag._validation.error_context import naming

Vocabularies = Mapping[str, Vocabulary]


def with_vocabulary(tables: Mapping[str, TableSpec]) -> dict[str, tuple[int, VocabularyKeys]]:
    """The tables that have a vocabulary, each with the vocabulary's rows and its options."""
    return {
        name: (spec.num_embeddings - spec.keys.oov_rows, spec.keys)
        for name, spec in sorted(tables.items())
        if isinstance(spec.keys, VocabularyKeys)
    }


def empty_vocabulary(num_rows: int, keys: VocabularyKeys) -> Vocabulary:
    return Vocabulary.empty(num_rows, min_count=keys.min_count, evict=keys.evict)


def empty_vocabularies(tables: Mapping[str, TableSpec]) -> dict[str, Vocabulary]:
    return {name: empty_vocabulary(*x) for name, x in with_vocabulary(tables).items()}


def look_up(
    params: Mapping[str, AnyArray],
    places: Mapping[str, Place],
    tables: Mapping[str, TableSpec],
    vocabularies: Vocabularies | None,
    features: Features,
    **options: Any,
) -> Pooled:
    """Looks the features up. `options` are those of `look_up_features`."""
    owners = specs.tables_of_features(tables)
    used = {x: (owners[x], tables[owners[x]]) for x in feature_names(features, owners)}
    for name, spec in used.values():
        if spec.keys is not None and places[name].height != spec.num_embeddings:
            raise ValueError(
                f"The table {name!r} has {places[name].height} rows, but its keys are for "
                f"{spec.num_embeddings}. To resize it, change its spec and call migrate_tables."
            )
    specs.check_padding(tables, options.get("padding_idx"))
    checked = _checked(vocabularies, tables, {name for name, _ in used.values()})
    rows = key_lookup.to_rows(features, used, checked, options.get("out_of_range") != "skip")
    served = {
        feature: FeatureTable(places[name], spec.mode, spec.max_length, key_lookup.skips_keys(spec))
        for feature, (name, spec) in used.items()
    }
    return look_up_features(params, served, rows, **options)


def insert(
    places: Mapping[str, Place],
    tables: Mapping[str, TableSpec],
    vocabularies: Vocabularies,
    raw: Features,
    *,
    allows_others: bool = False,
) -> Inserted:
    """As `TableStack.insert`. With `allows_others`, it ignores features that no table serves."""
    owners, wanted = specs.tables_of_features(tables), with_vocabulary(tables)
    names = feature_names(raw, None if allows_others else owners)
    owners = {name: owners[name] for name in names if owners.get(name) in wanted}
    checked = _checked(vocabularies, tables, set(owners.values()))
    for name, vocabulary in checked.items():
        _, keys = wanted[name]
        if (vocabulary.min_count, vocabulary.evict) != (keys.min_count, keys.evict):
            raise ValueError(
                f"The table {name!r} has {keys}, but got {vocabulary}. Make the vocabulary with "
                "the same min_count and evict."
            )
    changed, new_rows = key_insertion.insert(checked, raw, owners, places)
    return {**vocabularies, **changed}, new_rows


def _checked(
    vocabularies: Vocabularies | None, tables: Mapping[str, TableSpec], used: Collection[str]
) -> dict[str, Vocabulary]:
    """Returns the vocabularies of the tables that are `used`, and refuses those of other sizes."""
    if not isinstance(vocabularies, Mapping | None):
        raise TypeError(f"vocabularies must be a dict by table, but got {vocabularies!r}.")
    checked = {}
    for name, (num_rows, _) in with_vocabulary({x: tables[x] for x in used}).items():
        with naming(f"the table {name!r}"):
            if not isinstance(vocabulary := (vocabularies or {}).get(name), Vocabulary):
                raise TypeError(
                    f"its keys need a Vocabulary, but got {vocabulary!r:.80}. A TableStack takes "
                    "vocabularies=stack.vocabularies(). Restore a checkpoint into a target that "
                    "has vocabularies, or pass it through migrate_tables."
                )
            if vocabulary.num_rows != num_rows:
                raise ValueError(
                    f"its keys need a vocabulary of {num_rows} rows, but got {vocabulary}. After "
                    "changing a TableSpec, call migrate_tables."
                )
            vocabulary._checked()
        checked[name] = vocabulary
    return checked
