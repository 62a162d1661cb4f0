"""Finds the tables among the children of a node, by their keys and by the caller's specs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from jax_embag._checkpoints.move_rows import Part
from jax_embag._checkpoints.nested_dicts import Held, Node, Path, Slot, show
from jax_embag._formats.stack_names import without_digest
from jax_embag._layers import specs
from jax_embag._layers.specs import SINGLE, TableSpec, parameter_name
from jax_embag._layers.stack_layout import Stacks
from jax_embag._validation.error_context import naming

TableSpecs: TypeAlias = Mapping[str, TableSpec]


def as_collections(given: Any, name: str) -> list[TableSpecs]:
    if given is None:
        return []
    listed = given if isinstance(given, list | tuple) else [given]
    with naming(name):
        for tables in listed:
            specs.tables_of_features(tables)
    return list(listed)


class Tables:
    """What is known about the tables of one tree.

    Args:
        own: its collections.
        other: those of the other tree. Without any of its own, they name its separate tables.
        slots: its leaves.

    Attributes:
        stacks: the layout of each stack of `own`, by its name.
    """

    def __init__(
        self, own: Sequence[TableSpecs], other: Sequence[TableSpecs], slots: Sequence[Slot]
    ) -> None:
        layouts = [Stacks(specs.shapes_of(tables)) for tables in own]
        self.stacks = {name: layout for layout in layouts for name in layout.shapes}
        self._matrices = [(slot.path, slot.shape[0]) for slot in slots if len(slot.shape) == 2]
        # For the key of a separate table, the name that goes with each height that it may have.
        self._separate: dict[str, dict[int, str]] = {}
        for tables in own or other:
            are_fields = sorted(tables) == specs.field_names(len(tables))
            for name, spec in tables.items():
                field = int(name) if are_fields else name
                for key in name, parameter_name(name), parameter_name(field):
                    self._separate.setdefault(key, {})[spec.num_embeddings] = name

    def take(
        self, children: dict[str, Node], path: Path, expected: Collection[str] = ()
    ) -> dict[str, Part]:
        """Removes the children that hold known tables, and gives each table's part by its name.

        The `expected` names help to tell which collection a stack without a digest belongs to.
        """
        found: dict[str, Part] = {}
        # Tables under bare names go last, since a dense leaf may have the name of a stacked table.
        for key in sorted(children, key=lambda key: not key.startswith(SINGLE)):
            if not isinstance(node := children[key], Slot | Held):
                continue
            stacked = without_digest(key)
            own = self._stacked(key, node, expected) if stacked else self._apart((*path, key), node)
            twice = [part.name for part in own if part.name in found]
            if twice and key.startswith(SINGLE):
                raise ValueError(
                    f"The table {twice[0]!r} lies both in {show(found[twice[0]].slot.path)} and in "
                    f"{show((*path, key))}. Remove one, or migrate them in separate calls."
                )
            if own and not twice:
                found |= {part.name: part for part in own}
                del children[key]
        return found

    def height_of(self, held: Path) -> int | None:
        """A `HeldRows` does not show its parameter's height, but the rest of the tree may."""
        own = held[held.index("acc_grads") + 1 :] if "acc_grads" in held else held
        if own and own[-1] in self.stacks:
            return self.stacks[own[-1]].shapes[own[-1]][0]
        in_tree = {rows for path, rows in self._matrices if path[-len(own) :] == own}
        in_specs = self._separate.get(own[-1], {}) if own else {}
        return next((min(x) for x in (in_tree, set(in_specs)) if len(x) == 1), None)

    def _stacked(self, key: str, node: Slot | Held, expected: Collection[str]) -> list[Part]:
        names = [x for x in self.stacks if key in (x, without_digest(x))]
        if len(names) > 1:
            names = [x for x in names if not self.stacks[x].places.keys().isdisjoint(expected)]
        if len(names) != 1:
            return []
        stacks = self.stacks[names[0]]
        members, height = stacks.members[names[0]], stacks.shapes[names[0]][0]
        places = [stacks.places[table] for table in members]
        return [
            Part(table, node, height, rows, start, members)
            for table, (_, start, rows) in zip(members, places, strict=True)
        ]

    def _apart(self, path: Path, node: Slot | Held) -> list[Part]:
        """A table has a spec, or a layer's key. A dense kernel's new rows need not be its last."""
        key, prefix = path[-1], parameter_name("")
        height = self.height_of(path) if isinstance(node, Held) else next(iter(node.shape), None)
        if known := self._separate.get(key):
            name = min(known.values()) if height is None else known.get(height)
        else:
            name = key.removeprefix(prefix) if key == SINGLE or key.startswith(prefix) else None
        return [] if name is None else [Part(name, node, height, rows=height)]
