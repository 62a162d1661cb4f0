"""Hashes an Arrow column of strings to keys. A string that repeats is hashed only once."""

import numpy as np
import xxhash

from jax_embag._base.types import HostArray
from jax_embag._validation.data_frames import Strings

# Strings are hashed in blocks, whose Python objects stay in the cache. On a million distinct
# strings, that is twice as fast.
_BLOCK = 4096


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
    keys = np.empty(len(strings), np.uint64)
    for start in range(0, len(strings), _BLOCK):
        block = np.asarray(strings.slice(start, _BLOCK)).tolist()
        digests = b"".join(map(xxhash.xxh3_64_digest, block))
        keys[start : start + _BLOCK] = np.frombuffer(digests, ">u8")
    return keys.take(np.asarray(indices))
