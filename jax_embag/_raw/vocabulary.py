"""`Vocabulary`: a map from raw ids to rows that changes while a model trains."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, ArrayInput, HostArray
from jax_embag._formats import segments
from jax_embag._formats.export_registry import exportable
from jax_embag._formats.raw_ids import raw_ids, to_keys
from jax_embag._primitives.insert_keys import MAX_COUNT, VocabularyArrays, insert_keys
from jax_embag._primitives.key_index import MAX_VOCABULARY_ROWS, find_keys
from jax_embag._raw import build_vocabulary, key_batches
from jax_embag._raw.key_batches import Batch, Raw
from jax_embag._sharding import mesh as meshes
from jax_embag._validation.arrays import as_integers, describe, is_traced, require_vector
from jax_embag._validation.scalars import integer


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """Gives each key a row of its own, and takes rows back from keys that have long been unused.

    It is a pytree of arrays, which `jit` can donate and a checkpoint can hold. Make one with
    `empty` or `from_items`. A key without a row gets -1, which `out_of_range="skip"` passes over.

    Examples:
        >>> import jax_embag as je
        >>> vocabulary = je.Vocabulary.empty(2)
        >>> vocabulary, ids, new_rows = vocabulary.insert(je.raw_ids(["ada", "bo", "ada"]))
        >>> print(ids, new_rows)
        [0 1 0] [ 0  1 -1]
        >>> vocabulary, ids, new_rows = vocabulary.insert(je.raw_ids(["cy", "ada"]))
        >>> print(new_rows, vocabulary.lookup(je.raw_ids(["ada", "bo", "cy"])))
        [ 1 -1] [ 0 -1  1]
    """

    state: VocabularyArrays
    min_count: int = jax.tree.static()
    evict: str | None = jax.tree.static()

    @classmethod
    def empty(cls, num_rows: int, *, min_count: int = 1, evict: str | None = "lru") -> Self:
        """A vocabulary in which every row is free.

        Args:
            num_rows: the table's height; at most 2³⁰.
            min_count: a key gets a row once it has been seen this often; at most 65,535. Repeats in
                a call count. Counts fade as other keys are counted.
            evict: with "lru", a full vocabulary gives a new key the row of one that has long been
                unused. With None, it gives new keys -1.
        """
        num_rows = integer(num_rows, "num_rows", least=1, most=MAX_VOCABULARY_ROWS)
        min_count, evict = checked_options(min_count, evict)
        return cls(VocabularyArrays.empty(num_rows, min_count), min_count, evict)

    @classmethod
    def from_items(cls, keys: object, rows: ArrayInput, num_rows: int, **options: Any) -> Self:
        """A vocabulary in which `keys[i]` has the row `rows[i]`. It is built on the host.

        Args:
            keys: what `raw_ids` takes or gives, with one axis. Each appears once.
            rows: in `[0, num_rows)`. Each appears once, and the others are free.
            num_rows: the table's height.
            **options: those of `empty`.
        """
        ids = np.asarray(require_vector(as_integers(rows, "rows"), "rows"))
        integer(len(ids), "The length of rows", most=MAX_VOCABULARY_ROWS)
        words = np.asarray(require_vector(raw_ids(keys), "keys").words)
        empty = cls.empty(num_rows, **options)
        if len(ids) != len(words):
            raise ValueError(
                f"There are {len(words)} keys, but {len(ids)} rows. Give one for each."
            )
        if (outside := np.flatnonzero((ids < 0) | (ids >= num_rows))).size:
            raise IndexError(
                f"rows[{outside[0]}] is {ids[outside[0]]}, but num_rows is {num_rows}."
            )
        _require_distinct(to_keys(words), "keys")
        _require_distinct(ids, "rows")
        state = build_vocabulary.holding(words, ids.astype(np.int32), empty.state)
        return dataclasses.replace(empty, state=state)

    @property
    def num_rows(self) -> int:
        """The height of the table that it serves, which is the most keys that it can hold."""
        return self.state.keys.shape[0]

    def insert(self, raw: Raw) -> tuple[Self, Any, Array]:
        """Looks the keys up, and gives rows to new ones. Under `jit`, donate the vocabulary.

        Free rows go first. No key of the same call is evicted, so if the call has more keys than
        there are rows, the later new ones get -1.

        Args:
            raw: `RawIds`, or `Bags` or `KeyedBags` of them, whose unused tail is ignored.

        Returns:
            The new vocabulary; the int32 ids, in the form of `raw`; and `new_rows`. That vector has
            an entry for each raw id. It holds each row that got a new key once, and -1 elsewhere.
            Pass it to `optim.reset_rows`, so that the new keys inherit nothing.
        """
        state, rows, new_rows = _insert(
            self._checked(), key_batches.check(raw), self.min_count, self.evict is not None
        )
        return dataclasses.replace(self, state=state), key_batches.with_rows(raw, rows), new_rows

    def lookup(self, raw: Raw) -> Any:
        """The keys' int32 ids, in the form of `raw`. It neither inserts nor counts as a use."""
        state = self._checked()
        rows = _lookup(state.keys, state.key_index, key_batches.check(raw))
        return key_batches.with_rows(raw, rows)

    def items(self) -> tuple[HostArray, HostArray]:
        """The uint64 keys and their int32 rows, on the host, in the order of the rows."""
        state = self._on_host("items")
        in_use = np.ones(self.num_rows, bool)
        in_use[state.free_rows[: state.num_free]] = False
        return to_keys(state.keys)[in_use], np.flatnonzero(in_use).astype(np.int32)

    def grow(self, num_rows: int) -> Self:
        """Adds free rows at the end, on the host. Every key keeps its row, age and count."""
        num_rows = integer(num_rows, "num_rows", least=self.num_rows)
        old = self._on_host("grow")
        empty = self.empty(num_rows, min_count=self.min_count, evict=self.evict).state
        _, rows = self.items()
        state = build_vocabulary.holding(np.asarray(old.keys)[rows], rows, empty)._replace(
            last_used=jnp.asarray(np.pad(old.last_used, (0, num_rows - self.num_rows))),
            counts=jnp.asarray(np.tile(old.counts, (len(empty.counts) // len(old.counts), 1))),
            clock=jnp.asarray(old.clock),
        )
        if getattr(self.state.clock, "committed", False):
            state = jax.device_put(state, self.state.clock.sharding)
        return dataclasses.replace(self, state=state)

    def __repr__(self) -> str:
        rows = getattr(self.state.keys, "shape", ["?"])[0]
        return f"Vocabulary(num_rows={rows}, min_count={self.min_count}, evict={self.evict!r})"

    def _checked(self) -> VocabularyArrays:
        """Returns the state, after checking that no checkpoint has given it the wrong shapes."""
        wanted = _types_of_empty(self.num_rows, self.min_count)
        for name, got, expected in zip(wanted._fields, self.state, wanted, strict=True):
            if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                raise ValueError(
                    f"The vocabulary's {name} is {describe(got)}, but {self!r} needs "
                    f"{describe(expected)}. Restore it with the num_rows and min_count that it had."
                )
        return self.state

    def _on_host(self, method: str) -> VocabularyArrays:
        if any(map(is_traced, self.state)):
            raise TypeError(f"Vocabulary.{method} runs on the host. Call it outside jit.")
        state: VocabularyArrays = jax.device_get(self._checked())
        return state


jax.export.register_namedtuple_serialization(
    VocabularyArrays, serialized_name="jax_embag.VocabularyArrays"
)


def checked_options(min_count: int, evict: str | None) -> tuple[int, str | None]:
    if not (evict is None or (isinstance(evict, str) and evict == "lru")):
        raise ValueError(f"evict must be 'lru' or None, but got {evict!r}.")
    return integer(min_count, "min_count", least=1, most=MAX_COUNT), evict and "lru"


@functools.cache
def _types_of_empty(num_rows: int, min_count: int) -> VocabularyArrays:
    types: VocabularyArrays = jax.eval_shape(lambda: VocabularyArrays.empty(num_rows, min_count))
    return types


def _require_distinct(values: HostArray, name: str) -> None:
    ordered = np.sort(values)
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        first, second = np.flatnonzero(values == repeated[0])[:2]
        raise ValueError(f"{name}[{first}] and {name}[{second}] are equal. Give each only once.")


@always_jit(2, 3)
def _insert(
    state: VocabularyArrays, batch: Batch, min_count: int, evicts: bool
) -> tuple[VocabularyArrays, Array, Array]:
    words = jnp.asarray(batch.words)
    mesh = meshes.explicit_mesh([words, *state])
    keys, used = meshes.replicate((words, batch.used()))
    keys, used = keys.reshape(used.size, 2), used.ravel()
    # The kernel needs all used keys at the front. A batch in parts has unused keys after each part,
    # so its used keys move to `places`, and their rows are fetched back from there.
    in_parts = batch.offsets is not None and batch.offsets.ndim > 1
    places = jnp.where(used, jnp.cumsum(used, dtype=np.int32) - 1, used.size)
    keys = jnp.zeros_like(keys).at[places].set(keys, mode="drop") if in_parts else keys
    operands = keys, used.sum(dtype=np.int32), state
    operands = jax.tree.map(lambda x: meshes.reshard(x, mesh), operands)
    *new, rows, new_rows = insert_keys(*operands, min_count=min_count, evicts=evicts)
    rows = jnp.where(used, segments.take(rows, places), -1) if in_parts else rows
    rows = meshes.reshard(rows.reshape(words.shape[:-1]), mesh, meshes.spec_of(words)[:-1])
    return VocabularyArrays(*new), rows, new_rows


@always_jit()
def _lookup(keys: Array, index: Array, batch: Batch) -> Array:
    mesh = meshes.explicit_mesh([batch.words, keys])
    rows = find_keys(meshes.reshard(keys, mesh), index, jnp.asarray(batch.words))
    return rows if batch.offsets is None else jnp.where(batch.used(), rows, -1)
