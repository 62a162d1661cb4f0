"""How a table turns raw ids into rows: `HashedKeys` and `VocabularyKeys`."""

import dataclasses
from typing import TypeAlias

from jax_embag._primitives.key_index import MAX_VOCABULARY_ROWS
from jax_embag._raw.hash_ids import MAX_HASHED_ROWS
from jax_embag._raw.vocabulary import checked_options
from jax_embag._validation.scalars import integer

WITH_KEYS = "the input of a table with keys"  # as error messages name it


@dataclasses.dataclass(frozen=True)
class HashedKeys:
    """Makes a table take raw ids, which get the rows of `hash_ids(raw, num_embeddings, seed=seed)`.

    Different keys may share a row. The table's height and seed cannot change after training.

    Attributes:
        seed: picks another, unrelated hash.

    Examples:
        >>> import jax_embag as je
        >>> je.TableSpec(1000, 16, keys=je.HashedKeys()).keys
        HashedKeys(seed=0)
    """

    seed: int = 0

    def __post_init__(self) -> None:
        vars(self).update(seed=integer(self.seed, "seed") % 2**64)


@dataclasses.dataclass(frozen=True)
class VocabularyKeys:
    """Makes a table take raw ids, each of which a `Vocabulary` gives a row of its own.

    Keys get their rows from `nnx.admit` or `TableStack.insert`. A lookup changes nothing.

    Attributes:
        min_count: a key gets a row once it has been seen this often, as in `Vocabulary.empty`.
        evict: "lru" or None, as in `Vocabulary.empty`.
        oov_rows: keys without a row are hashed to this many rows at the table's end, and the
            vocabulary gives out the other rows. With 0, such keys are skipped.

    Examples:
        >>> import jax_embag as je
        >>> users = je.TableSpec(1000, 16, keys=je.VocabularyKeys(oov_rows=10))
        >>> je.TableStack({"user": users}).vocabularies()
        {'user': Vocabulary(num_rows=990, min_count=1, evict='lru')}
    """

    min_count: int = 1
    evict: str | None = "lru"
    oov_rows: int = 0

    def __post_init__(self) -> None:
        min_count, evict = checked_options(self.min_count, self.evict)
        oov_rows = integer(self.oov_rows, "oov_rows", least=0)
        vars(self).update(min_count=min_count, evict=evict, oov_rows=oov_rows)


Keys: TypeAlias = HashedKeys | VocabularyKeys | None


def check_keys(keys: Keys, num_rows: int) -> None:
    """Checks a `TableSpec`'s keys against its height."""
    if not isinstance(keys, Keys):
        raise TypeError(f"keys must be HashedKeys(), VocabularyKeys() or None, but got {keys!r}.")
    if keys is not None:
        integer(num_rows, "With keys, num_embeddings", most=MAX_HASHED_ROWS - 1)
    if isinstance(keys, VocabularyKeys):
        name = "num_embeddings less oov_rows"
        integer(num_rows - keys.oov_rows, name, least=1, most=MAX_VOCABULARY_ROWS)


def hashed_rows(keys: Keys, num_rows: int) -> int:
    """The number of rows, at the table's end, that keys are hashed to."""
    if isinstance(keys, VocabularyKeys):
        return keys.oov_rows
    return 0 if keys is None else num_rows


def for_digest(keys: Keys) -> tuple[object, ...]:
    """The keys' share of a stack's digest. Checkpoints depend on it, so it must never change."""
    if isinstance(keys, VocabularyKeys):
        return "vocabulary", keys.min_count, keys.evict, keys.oov_rows
    return () if keys is None else ("hashed", keys.seed)
