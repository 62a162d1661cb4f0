"""64-bit keys, held as pairs of 32-bit words so that `jit` does not cut them while x64 is off."""

import contextlib
import dataclasses
import decimal
import uuid
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jax_embag._base.jit import always_jit
from jax_embag._base.types import AnyArray, Array, HostArray, Shape
from jax_embag._formats import string_keys
from jax_embag._formats.export_registry import exportable
from jax_embag._validation import data_frames, known_values, python_objects
from jax_embag._validation.arrays import as_exact_array, check_size
from jax_embag._validation.data_frames import Strings
from jax_embag._validation.python_objects import Locate


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RawIds:
    """An array of 64-bit keys, as `raw_ids` makes it. It is a pytree, and indexes as an array does.

    Attributes:
        words: uint32 `[*shape, 2]`: each key's low word, and then its high word.
    """

    words: AnyArray

    @property
    def shape(self) -> Shape:
        """The shape of the array of keys."""
        return self.words.shape[:-1]

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return self.words.ndim - 1

    @property
    def size(self) -> int:
        """The number of keys."""
        return self.words.size // 2

    def __len__(self) -> int:
        return len(self.words[..., 0])

    def __getitem__(self, index: Any) -> "RawIds":
        return RawIds(self.words[*(index if isinstance(index, tuple) else [index]), :])

    def __iter__(self) -> Any:
        # Python's default would never stop, since JAX raises no IndexError past an array's end.
        return (self[i] for i in range(len(self)))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "These are raw ids, which are keys and not rows. Map them to rows first, with hash_ids "
            "or a Vocabulary."
        )


def raw_ids(values: object) -> RawIds:
    """Turns integers or strings into 64-bit keys, on the host, for `hash_ids` and `Vocabulary`.

    An integer's key is its 64 bits, signed or not. A string's is the XXH3-64 of its UTF-8 bytes,
    and bytes and UUIDs are hashed likewise. A float or a decimal that is a whole number counts as
    that integer. These rules never change.

    Args:
        values: of any shape: a list, a NumPy or PyTorch array, or a column of Arrow, pandas or
            Polars. For a list of ids in each bag, use `pack_bags` with `raw=True`.

    Raises:
        TypeError: for nulls, fractions, bools and other types.
        ValueError: for an integer past 64 bits, a float too large to be exact, or an integer
            beside its own spelling, such as `7` and `"7"`.

    Examples:
        >>> import jax_embag as je
        >>> je.raw_ids([7, 2**40, "seven"]).shape
        (3,)
    """
    if isinstance(values, RawIds):
        return values
    if isinstance(values, int | str | bytes | uuid.UUID | decimal.Decimal):
        values = np.array(values, object)
    check_size(values)
    if data_frames.is_column(values) and data_frames.is_arrow(flat := data_frames.to_arrow(values)):
        strings, present = data_frames.read(flat)
        if data_frames.is_arrow(strings) and present is None:
            return from_keys(string_keys.of_column(strings))
    array = known_values.on_host(as_exact_array(values, "values", keep_objects=True))
    if array is None:
        raise TypeError(
            "values is traced, and jit may already have cut it to 32 bits. Call raw_ids outside "
            "jit, and pass its result in."
        )
    keys = keys_of(array, "values", python_objects.locate_in("values", array.shape))
    return from_keys(keys.astype(np.uint64, order="C"))


def keys_of(values: HostArray | Strings, name: str, locate: Locate) -> HostArray:
    """Each value's key, as an integer to be cast to uint64. It may share the values' memory."""
    demand = f"{name} must hold integers or strings"
    if data_frames.is_arrow(values):
        return string_keys.of_column(values)
    if values.size == 0:
        return np.zeros(values.shape, np.uint64)
    if values.dtype.kind not in "OSTU" and values.dtype.type is not np.void:
        return python_objects.whole_numbers(values, demand, locate)
    return _keys_of_objects(values.ravel().tolist(), demand, locate).reshape(values.shape)


def _keys_of_objects(values: list[Any], demand: str, locate: Locate) -> HostArray:
    kinds = set(map(type, values))
    if kinds == {int} and (numbers := python_objects.numbers_of(values, np.int64)) is not None:
        return numbers
    if kinds in ({str}, {bytes}):
        with contextlib.suppress(UnicodeEncodeError):  # The slow path below names the string.
            encoded = map(str.encode, values) if kinds == {str} else values
            return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(values))
    plain = [_integer_or_bytes(value, demand, locate, i) for i, value in enumerate(values)]
    _check_spellings(plain, locate)
    keys = (x % 2**64 if isinstance(x, int) else xxhash.xxh3_64_intdigest(x) for x in plain)
    return np.fromiter(keys, np.uint64, len(plain))


def _integer_or_bytes(value: object, demand: str, locate: Locate, position: int) -> int | bytes:
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{locate(position)} is {value!r}, which has no UTF-8 form. Pass its bytes."
            ) from error
    value = value.item() if isinstance(value, np.void) else value
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, uuid.UUID):
        return value.bytes
    return python_objects.whole_number(value, demand, locate, position)


def _check_spellings(values: list[int | bytes], locate: Locate) -> None:
    """Refuses 7 beside "7", which are probably one id but would get two keys."""
    strings = {x for x in values if isinstance(x, bytes)}
    for position, value in enumerate(values if strings else ()):
        if isinstance(value, int) and (spelling := b"%d" % value) in strings:
            raise ValueError(
                f"{locate(position)} is {value} and {locate(values.index(spelling))} is '{value}', "
                "which would be two keys. A CSV reader that guesses types leaves such a mix. Read "
                "the column again with one type, such as dtype=str."
            )


def from_integers(values: AnyArray) -> RawIds:
    """The keys that `raw_ids` gives these integers. A JAX array stays on its devices."""
    return RawIds(_words_of(values)) if isinstance(values, Array) else raw_ids(values)


@always_jit()
def _words_of(values: Array) -> Array:
    if values.dtype.itemsize == 8:
        high = values >> 32
    else:  # The sign fills the high word.
        high = jnp.where(values < 0, np.int32(-1), np.int32(0))
    return jnp.stack([values.astype(np.uint32), high.astype(np.uint32)], -1)


def from_keys(keys: HostArray) -> RawIds:
    """Views uint64 keys as `RawIds`, which share their memory."""
    return RawIds(np.asarray(keys, "<u8", order="C")[..., None].view("<u4"))


def to_keys(words: AnyArray) -> HostArray:
    """Views the words `[..., 2]` of `RawIds` as uint64 keys, on the host."""
    return np.ascontiguousarray(words, "<u4").view("<u8")[..., 0]
