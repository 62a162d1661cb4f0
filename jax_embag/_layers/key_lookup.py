"""Turns a collection's raw ids into rows of its tables, as their specs' `keys` say."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import fits_int32
from jax_embag._base.types import Array, HostArray
from jax_embag._formats.bags import Bags
from jax_embag._formats.keyed_bags import KeyedBags, bags_per_feature
from jax_embag._formats.raw_ids import RawIds, to_keys
from jax_embag._layers.key_specs import WITH_KEYS, HashedKeys, VocabularyKeys, hashed_rows
from jax_embag._layers.specs import TableSpec
from jax_embag._ops.feature_lookup import Features
from jax_embag._primitives.key_index import find_keys
from jax_embag._primitives.key_spans import find_in_spans
from jax_embag._raw import key_batches
from jax_embag._raw.hash_ids import hash_to_rows
from jax_embag._raw.key_batches import Batch
from jax_embag._raw.vocabulary import Vocabulary
from jax_embag._sharding import mesh as meshes
from jax_embag._validation import known_values
from jax_embag._validation.bag_arguments import in_each_part
from jax_embag._validation.error_context import naming_feature

# The name and the spec of the table that serves a feature.
Owner: TypeAlias = tuple[str, TableSpec]


def to_rows(
    features: Features,
    owners: Mapping[str, Owner],
    vocabularies: Mapping[str, Vocabulary],
    checks_ids: bool,
) -> Features:
    """Returns the features with rows in place of raw ids.

    A key that is to be skipped gets its table's height as its id. With `checks_ids`, a known raw id
    that should be a row number, and is not, raises.
    """

    def converted(raw: Any, names: Sequence[str]) -> Any:
        tables = tuple(owners[name] for name in names)
        keyed = [name for name in names if owners[name][1].keys is not None]
        if not keyed and not _is_raw(raw):
            return raw
        with naming_feature((keyed or names)[0]):
            batch = key_batches.check(raw, WITH_KEYS)
        if isinstance(raw, KeyedBags):
            bags_per_feature(raw)
        if checks_ids and len(keyed) < len(names):
            _check_row_numbers(batch, {name: owners[name][1] for name in names})
        states = {x: vocabularies[x].state[:2] for x, _ in tables if x in vocabularies}
        return key_batches.with_rows(raw, _rows(batch, states, tables))

    if isinstance(features, KeyedBags):
        keyed: KeyedBags = converted(features, features.names)
        return keyed
    return {name: converted(raw, [name]) for name, raw in features.items()}


def _is_raw(value: object) -> bool:
    bags = value.bags if isinstance(value, KeyedBags) else value
    return isinstance(bags.indices if isinstance(bags, Bags) else bags, RawIds)


def _check_row_numbers(batch: Batch, tables: Mapping[str, TableSpec]) -> None:
    """Checks the known ids of the features whose tables have no keys, while they have 64 bits."""

    def check(offsets: HostArray | None, words: HostArray | None) -> None:
        if offsets is None or words is None:
            return
        ids, bags = to_keys(words).view(np.int64), (len(offsets) - 1) // len(tables)
        for i, (name, spec) in enumerate(tables.items()):
            if spec.keys is None:
                own = ids if not bags else ids[offsets[i * bags] : offsets[(i + 1) * bags]]
                with naming_feature(name):
                    known_values.check_in_table(own, spec.num_embeddings, _NO_KEYS)

    if batch.offsets is None:
        check(np.zeros(1), known_values.on_host(batch.words))
    elif batch.offsets.shape[-1] > 1:
        in_each_part(check, batch.offsets, batch.words)


_NO_KEYS = " If it is a key, or a string's hash, give the table's TableSpec keys."


@always_jit(2)
def _rows(batch: Batch, states: Mapping[str, Sequence[Array]], tables: Sequence[Owner]) -> Array:
    """The batch's rows. `tables` has each feature's table, and `states` the keys and indexes."""
    specs = [spec for _, spec in tables]
    # Every key first gets the row that it has without a vocabulary's help: one of the hashed rows
    # at its table's end, or else the row just past the table.
    counts = [hashed_rows(x.keys, x.num_embeddings) for x in specs]
    firsts = [x.num_embeddings - n if x.keys else 0 for x, n in zip(specs, counts, strict=True)]
    words = jnp.asarray(batch.words)
    rows = jnp.zeros_like(words[..., 0], np.int32) + batch.by_feature(np.array(firsts, np.int32))
    if any(counts):
        seeds = tuple(x.keys.seed if isinstance(x.keys, HashedKeys) else 0 for x in specs)
        rows += hash_to_rows([batch], tuple(counts), seeds)
    if states:
        rows = _where_found(batch, states, [name for name, _ in tables], rows)
    if heights := [x.num_embeddings for x in specs if x.keys is None]:
        numbers = _as_row_numbers(words, max(heights))
        has_keys = batch.by_feature(np.array([x.keys is not None for x in specs]))
        rows = jnp.where(has_keys, rows.astype(numbers.dtype), numbers)
    return rows


def _where_found(
    batch: Batch, states: Mapping[str, Sequence[Array]], tables: list[str], rows: Array
) -> Array:
    """Replaces the rows of the keys that their vocabularies hold."""
    mesh = meshes.explicit_mesh([rows, *(keys for keys, _ in states.values())])
    states = {name: [meshes.reshard(x, mesh) for x in state] for name, state in states.items()}
    if len(tables) == 1:
        found = find_keys(*states[tables[0]], batch.words)
        return jnp.where(found < 0, rows, found)
    shape, spans = rows.shape, batch.spans(len(tables))
    words, rows = (x if len(shape) > 1 else x[None] for x in (jnp.asarray(batch.words), rows))
    words, spans, rows = meshes.shard_leading((words, spans, rows), meshes.spec_of(rows)[0])
    for name, state in states.items():
        own = jnp.stack([spans[:, i] for i, table in enumerate(tables) if table == name], 1)
        rows = find_in_spans(*state, words, own, rows)
    return rows if len(shape) > 1 else rows[0]


def _as_row_numbers(words: Array, height: int) -> Array:
    """The keys as integers. One that 32 bits cannot hold becomes an id that is past every table."""
    low, high = (words[..., i].astype(np.int32) for i in range(2))
    if not fits_int32(height):
        return high.astype(np.int64) << 32 | words[..., 0].astype(np.int64)
    return jnp.where(high == low >> 31, low, np.iinfo(np.int32).max)


def skips_keys(spec: TableSpec) -> bool:
    """Whether `to_rows` can give an id that is to be skipped."""
    return isinstance(spec.keys, VocabularyKeys) and not spec.keys.oov_rows
