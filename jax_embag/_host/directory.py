"""The files in which `HostTables` keeps an optimizer's state. A later process resumes from them.

    state_<i>.npy   the state's leaves, in order
    state.json      their types, the number of steps, and a hash of some trained rows of each table
    unfinished      is there from before the first write until everything is on disk

Users keep these, so a later release must read them.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from jax_embag._base.types import HostArray
from jax_embag._host.state_layout import Leaf, Tables
from jax_embag._validation.error_context import naming

_FORMAT = 1


class Directory:
    """Checks that the directory's state, if it has one, is whole and belongs to these tables.

    Attributes:
        is_new: whether it has no state yet.
        progress: the number of steps in its state, and for each table a sample of the rows that
            were last written.
    """

    def __init__(
        self, path: str | os.PathLike[str], tables: Tables, leaves: Sequence[Leaf]
    ) -> None:
        self._path, self._tables = Path(path).absolute(), tables
        self._record, self._marker = self._path / "state.json", self._path / "unfinished"
        self._layout = [f"{x.name}: {x.dtype.name}{list(x.shape)}" for x in leaves]
        self._path.mkdir(parents=True, exist_ok=True)
        if self._marker.exists():
            raise self._torn()
        self.is_new = not self._record.exists()
        self.progress: tuple[int, dict[str, list[int]]] = (
            (0, {}) if self.is_new else self._resumed()
        )

    def array(self, number: int, leaf: Leaf) -> HostArray:
        """Maps a leaf of the state. A new one holds zeros."""
        path, mode = self._path / f"state_{number}.npy", "w+" if self.is_new else "r+"
        if not self.is_new:
            with naming(f"{path}, which is damaged"):
                np.load(path, mmap_mode="r")  # The mode "r+" would fill a short file with zeros.
        # The format has no name for bfloat16, and gives it back as bare bytes.
        mapped = np.lib.format.open_memmap(path, mode, leaf.dtype, leaf.shape)
        return np.asarray(mapped).view(leaf.dtype)

    def start_writing(self, steps: int) -> None:
        """Marks the state as unfinished. It must still be the one that has this many steps."""
        if json.loads(self._record.read_text("utf-8"))["steps"] != steps:
            raise ValueError(f"Another HostTables has trained in {self._path}. Open it again.")
        try:
            self._marker.touch(exist_ok=False)
        except FileExistsError:
            raise self._torn() from None
        _sync(self._path)

    def finish_writing(self, steps: int, samples: Mapping[str, list[int]]) -> None:
        """Records the state as whole. The arrays must be on disk already."""
        record = {"format": _FORMAT, "leaves": self._layout, "steps": steps, "samples": samples}
        draft = self._record.with_suffix(".draft")
        draft.write_text(json.dumps(record | {"hashes": self._hashes(samples)}), "utf-8")
        _sync(draft)
        draft.replace(self._record)
        _sync(self._path)
        self._marker.unlink(missing_ok=True)
        _sync(self._path)

    def _resumed(self) -> tuple[int, dict[str, list[int]]]:
        record = json.loads(self._record.read_text("utf-8"))
        if (record.get("format"), record.get("leaves")) != (_FORMAT, self._layout):
            raise ValueError(
                f"{self._path} holds {record.get('leaves')}, but these tables and this optimizer "
                f"need {self._layout}. Pass the ones that it was made for, or another directory."
            )
        steps, hashes = record["steps"], self._hashes(record["samples"])
        if changed := [name for name in hashes if hashes[name] != record["hashes"][name]]:
            raise ValueError(
                f"The tables {changed} are not as they were after the {steps} steps whose "
                f"state is in {self._path}. Pass the trained tables, or another directory."
            )
        return steps, record["samples"]

    def _hashes(self, samples: Mapping[str, list[int]]) -> dict[str, str]:
        return {
            name: xxhash.xxh3_64_hexdigest(self._tables[name][rows].tobytes())
            for name, rows in samples.items()
        }

    def _torn(self) -> ValueError:
        return ValueError(
            f"{self._path} is being written, or its process was killed while it trained. The "
            "tables and the state may then hold parts of different steps. Restore a copy of both. "
            "To go on with the tables as they are and a new state, pass an empty directory."
        )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
