"""The tables and their optimizer's state on the host, read and written a batch's rows at a time.

NumPy moves the rows. The CPU kernels cannot write into memory that XLA does not own, and they would
copy a whole table that is not aligned as XLA's are.
"""

import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jax_embag._base.types import HostArray
from jax_embag._host import state_layout
from jax_embag._host.directory import Directory
from jax_embag._host.state_layout import Optimizer, Tables

Rows = Mapping[str, HostArray]
_SAMPLE_ROWS = 64  # A directory knows its tables by about this many of their rows.
# Rows that are on disk arrive five times as fast when this many threads wait for them.
_READERS, _ROWS_FOR_A_READER = 8, 1024


class RowStore:
    """Holds an array for each leaf of `(tables, state)`.

    Attributes:
        steps: the number of steps that have been written.
    """

    def __init__(
        self, tables: Tables, tx: Optimizer, directory: str | os.PathLike[str] | None
    ) -> None:
        self.leaves, self.tree = state_layout.layout_of(tx, tables)
        modes = [x.mode for x in _owners(tables.values()) if isinstance(x, np.memmap)]
        if directory is not None and "c" in modes:
            raise ValueError(
                'A table is mapped with the mode "c", so its steps would not reach its file, and '
                'the directory could not resume. Use the mode "r+".'
            )
        self._files = None if directory is None else Directory(directory, tables, self.leaves)
        self.steps, self._samples = (0, {}) if self._files is None else self._files.progress
        self._is_saved, self._is_torn = True, False
        self._readers = ThreadPoolExecutor(_READERS - 1, "jax_embag_host_reader")
        of_state, files = self.leaves[len(tables) :], self._files
        state = [
            files.array(i, leaf) if files else np.zeros(leaf.shape, leaf.dtype)
            for i, leaf in enumerate(of_state)
        ]
        self.arrays = [*(tables[name] for name in sorted(tables)), *state]
        self._mappings = [x for x in _owners(self.arrays) if isinstance(x, mmap.mmap)]
        if files is None or files.is_new:
            state_layout.initialize(tx, tables, [*zip(of_state, state, strict=True)])
            self._flush()
        for mapping in self._mappings:  # Linux would otherwise read far around each row.
            mapping.madvise(mmap.MADV_RANDOM)

    def read(self, rows: Rows, lengths: Mapping[str, int]) -> list[HostArray]:
        """Copies these rows into arrays of these lengths, and the shared leaves whole."""
        copies, jobs = [], []
        for i, (leaf, array) in enumerate(zip(self.leaves, self.arrays, strict=True)):
            if leaf.table is None:
                copies.append(array.copy())
                continue
            own = rows[leaf.table]
            copies.append(copy := np.empty((lengths[leaf.table], *leaf.shape[1:]), leaf.dtype))
            jobs.append((array, own, copy))
            # Spare rows are zeros, with a real row's state, so that a dense step stays finite.
            copy[len(own) :] = 0 if i < len(rows) else array[0]
        parts = min(_READERS, 1 + sum(map(len, rows.values())) // _ROWS_FOR_A_READER)

        def read_part(part: int) -> None:
            for array, own, copy in jobs:
                span = slice(len(own) * part // parts, len(own) * (part + 1) // parts)
                array.take(own[span], 0, copy[span], "clip")  # To check rows, it would buffer them.

        others = self._readers.map(read_part, range(1, parts))
        read_part(0)
        list(others)
        return copies

    def write(self, rows: Rows, values: Sequence[HostArray]) -> None:
        """Stores what `read` gave for these rows, as a step has changed it."""
        if self._is_saved and self._files:
            self._files.start_writing(self.steps)
        self._is_saved, self._is_torn = False, True
        for leaf, array, new in zip(self.leaves, self.arrays, values, strict=True):
            if leaf.table is None:
                array[...] = new
            elif array.size:
                own = rows[leaf.table]
                _whole_rows(array).put(own, _whole_rows(np.ascontiguousarray(new))[: len(own)])
        for name, own in rows.items():
            if len(own):
                self._samples[name] = own[:: -(-len(own) // _SAMPLE_ROWS)].tolist()
        self.steps, self._is_torn = self.steps + 1, False

    def save(self) -> None:
        """Brings the files up to date on disk, unless a write has failed halfway."""
        if not (self._is_saved or self._is_torn):
            self._flush()
            self._is_saved = True

    def _flush(self) -> None:
        for mapping in self._mappings:
            mapping.flush()
        if self._files:
            self._files.finish_writing(self.steps, self._samples)


def _whole_rows(array: HostArray) -> HostArray:
    """A view with one element for each row, which NumPy writes in half the time of a row."""
    flat = array.reshape(len(array), -1)
    return flat.view(f"V{flat[0].nbytes}")[:, 0]


def _owners(arrays: Iterable[Any]) -> Iterator[Any]:
    """The arrays, and everything whose memory they view."""
    for array in arrays:
        yield array
        if isinstance(array, np.ndarray | memoryview):
            yield from _owners([array.base if isinstance(array, np.ndarray) else array.obj])
