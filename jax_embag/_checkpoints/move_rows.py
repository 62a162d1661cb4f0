"""Copies tables' rows and optimizer state from saved leaves into a fresh leaf, on the host."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from jax_embag._base.types import HostArray
from jax_embag._checkpoints.nested_dicts import Held, Slot
from jax_embag._formats.bag_csr import NO_ROW
from jax_embag._layers.key_specs import Keys, VocabularyKeys


class Part(NamedTuple):
    """One table's share of a parameter, or of that parameter's optimizer state.

    Attributes:
        name: the table's name.
        node: the parameter, or a leaf of its optimizer state.
        height: the parameter's height, or None if it is not known.
        rows: the table's height. It differs from `height` only in a stack.
        start: the table's first row in the parameter.
        members: if the parameter is a stack, the names of all its tables, in order.
        keys: the keys in the table's spec. There are several if specs of different layers fit the
            leaf, and none if no spec does.
    """

    name: str
    node: Slot | Held
    height: int | None
    rows: int | None
    start: int = 0
    members: Sequence[str] = ()
    keys: frozenset[Keys] = frozenset()

    @property
    def oov_rows(self) -> int:
        return max((x.oov_rows for x in self.keys if isinstance(x, VocabularyKeys)), default=0)

    @property
    def slot(self) -> Slot:
        return self.node.values if isinstance(self.node, Held) else self.node

    def by_row(self) -> slice | None:
        """The table's rows in the leaf, or None unless the leaf has an entry for each row."""
        if self.rows is None or self.slot.shape[:1] != (self.height,):
            return None
        return slice(self.start, self.start + self.rows)

    def by_table(self) -> int | None:
        """The table's index in the leaf, or None unless the leaf is Wngrad's state of a stack."""
        if self.members and is_wngrad_vector(self.slot) and self.slot.shape[0] == len(self.members):
            return self.members.index(self.name)
        return None


Move: TypeAlias = tuple[Part, Part]


def is_wngrad_vector(slot: Slot) -> bool:
    """Whether the leaf is a vector in Wngrad's field `b`, which has an entry for each table."""
    return "b" in slot.path[:-1] and len(slot.shape) == 1


def move(moves: Sequence[Move]) -> None:
    """Fills one fresh node from (saved part, fresh part) pairs, which must all lead to it."""
    target = moves[0][1].node
    for old, new in moves:
        if isinstance(old.node, Held) != isinstance(target, Held):
            _refuse(old, new)
    if isinstance(target, Held):
        _move_held(moves, target)
    else:
        _move_arrays(moves, target)


def _refuse(old: Part, new: Part) -> NoReturn:
    raise ValueError(
        f"The table {old.name!r} cannot move from {old.slot} to {new.slot}. Its width, bits and "
        "optimizer must stay the same, old and new must give its height, and a stack's state must "
        f"be kept by row. To start it afresh, pass drop=[{old.name!r}]."
    )


def _move_arrays(moves: Sequence[Move], target: Slot) -> None:
    array = np.array(target.on_host())
    is_filled = False
    for old, new in moves:
        values, old_rows, new_rows = old.slot.on_host(), old.by_row(), new.by_row()
        if old_rows and new_rows and target.takes_rows_of(old.slot):
            rows, table = target.converted(values[old_rows]), array[new_rows]
            known = len(rows) - old.oov_rows  # The rows for unknown keys move to the new end.
            table[:known], table[len(table) - old.oov_rows :] = rows[:known], rows[known:]
            continue
        index = old.by_table()
        values = target.converted(np.asarray(values if index is None else values[index]))
        if (index := new.by_table()) is not None and not values.shape:
            array[index] = values
            continue
        # Any other state is one value for the whole parameter, so all its tables must agree on it.
        fits = not (old_rows or new_rows) and values.shape == array.shape
        if not fits or (is_filled and (values != array).any()):
            _refuse(old, new)
        array, is_filled = values, True
    target.store(array)


def _move_held(moves: Sequence[Move], target: Held) -> None:
    """Renumbers the rows that `multi_steps` holds, and lays them out for the new height."""
    pairs = [_held_gradients(*x) for x in moves]
    ids, values = (np.concatenate(x) for x in zip(*pairs, strict=True))
    new_ids = np.full(target.ids.shape, NO_ROW, target.ids.value.dtype)
    new_values = np.zeros(target.values.shape, values.dtype)
    height = moves[0][1].height
    if ids.size and height is None:
        raise ValueError(
            f"{target.values} holds gradients of multi_steps, whose layout depends on the table's "
            "height. Pass old and new, or migrate the parameters in the same call."
        )
    if len(new_ids) == height:  # There is an entry for each row of the table.
        new_ids[ids] = ids
        np.add.at(new_values, ids, values)
    elif len(ids) <= len(new_ids):  # At the front, the next micro-batch cannot overwrite them.
        new_ids[: len(ids)], new_values[: len(ids)] = ids, values
    else:
        raise ValueError(
            f"multi_steps holds {len(ids)} rows for {target.values}, which has no room for them. "
            "Raise its max_ids."
        )
    target.ids.store(new_ids)
    target.values.store(new_values)


def _held_gradients(old: Part, new: Part) -> tuple[HostArray, HostArray]:
    """The ids and gradients that `multi_steps` holds for one table. The ids are renumbered."""
    assert isinstance(old.node, Held)
    ids = old.node.ids.on_host().astype(np.int64) - old.start
    in_table = (ids >= 0) & (ids < old.rows) if old.members and old.rows else ids >= 0
    if not new.slot.takes_rows_of(old.slot) or (new.rows and (ids[in_table] >= new.rows).any()):
        _refuse(old, new)
    if old.rows and new.rows:
        ids = np.where(ids < old.rows - old.oov_rows, ids, ids + new.rows - old.rows)
    return ids[in_table] + new.start, new.slot.converted(old.slot.on_host()[in_table])
