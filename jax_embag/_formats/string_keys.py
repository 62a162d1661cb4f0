"""Hashes strings to keys. A string that repeats in an Arrow column is hashed only once."""

from collections.abc import Iterable

import numpy as np
import xxhash

from jax_embag._base.types import HostArray
from jax_embag._validation.data_frames import Strings


def of_bytes(strings: Iterable[bytes], count: int) -> HostArray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, strings), np.uint64, count)


def of_column(column: Strings) -> HostArray:
    """Each string's uint64 key."""
    import pyarrow as pa

    if not len(column):
        return np.zeros(0, np.uint64)
    if pa.types.is_dictionary(column.type):
        chunks = getattr(column, "chunks", [column])
    else:  # The chunks of an encoded column share one dictionary.
        encoded = column.dictionary_encode()
        chunks = [encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded]
    return np.concatenate([_of_dictionary(x.dictionary, x.indices) for x in chunks])


def _of_dictionary(strings: Strings, indices: Strings) -> HostArray:
    import pyarrow as pa

    if len(strings) > len(indices):  # A batch keeps the dictionary of the file that it came from.
        used = indices.dictionary_encode()
        strings, indices = strings.take(used.dictionary), used.indices
    as_bytes = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}
    strings = strings.view(as_bytes.get(strings.type, strings.type))
    return of_bytes(np.asarray(strings), len(strings)).take(np.asarray(indices))
