"""Finds the tables among the children of a node, by their keys and by the caller's specs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from jax_embag._checkpoints.move_rows import Part
from jax_embag._checkpoints.nested_dicts import Held, Node, Path, Slot, show
from jax_embag._formats.stack_names import without_digest
from jax_embag._layers import specs
from jax_embag._layers.key_specs import Keys
from jax_embag._layers.specs import SINGLE, TableSpec, parameter_name
from jax_embag._layers.stack_layout import Stacks
from jax_embag._validation.error_context import naming

TableSpecs: TypeAlias = Mapping[str, TableSpec]


def as_collections(given: Any, name: str) -> list[TableSpecs]:
    """Checks the argument `old` or `new`, and returns it as a list of `{name: TableSpec}`."""
    if given is None:
        return []
    listed = given if isinstance(given, list | tuple) else [given]
    with naming(name):
        for tables in listed:
            specs.tables_of_features(tables)
    return list(listed)


class Tables:
    """Recognises the tables of one tree, which is either the saved or the fresh one.

    Args:
        given: the `{name: TableSpec}` dicts that the caller gave for this tree.
        fallback: the dicts for the other tree. If `given` is empty, they serve to recognise the
            tables that are not stacked.
        slots: this tree's leaves.

    Attributes:
        stacks: for each stack that `given` describes, its layout by its name.
    """

    def __init__(
        self, given: Sequence[TableSpecs], fallback: Sequence[TableSpecs], slots: Sequence[Slot]
    ) -> None:
        layouts = [Stacks(tables) for tables in given]
        self.stacks = {name: layout for layout in layouts for name in layout.shapes}
        self._matrices = [(slot.path, slot.shape[0]) for slot in slots if len(slot.shape) == 2]
        # `{key: {height: table name}}` for tables that are not stacked. Tables of different layers
        # may have the same key, and then their heights tell them apart.
        self._separate: dict[str, dict[int, str]] = {}
        self._separate_keys: dict[tuple[str, int | None], set[Keys]] = {}
        for tables in given or fallback:
            are_fields = sorted(tables) == specs.field_names(len(tables))
            for name, spec in tables.items():
                field = int(name) if are_fields else name
                for key in name, parameter_name(name), parameter_name(field):
                    self._separate.setdefault(key, {})[spec.num_embeddings] = name
                    self._separate_keys.setdefault((key, spec.num_embeddings), set()).add(spec.keys)

    def take(
        self, children: dict[str, Node], path: Path, expected: Collection[str] = ()
    ) -> dict[str, Part]:
        """Removes from `children` the leaves that hold known tables. Returns `{table name: Part}`.

        A stack without a digest may match several known stacks. The match that has a table named in
        `expected` is then taken.
        """
        found: dict[str, Part] = {}
        # Visit the keys "embedding..." first. A key such as "user" may be a dense leaf that only
        # shares its name with a stacked table, and is then left alone.
        for key in sorted(children, key=lambda key: not key.startswith(SINGLE)):
            if not isinstance(node := children[key], Slot | Held):
                continue
            if without_digest(key):
                parts = self._stacked(key, node, expected)
            else:
                parts = self._apart((*path, key), node)
            twice = [part.name for part in parts if part.name in found]
            if twice and key.startswith(SINGLE):
                raise ValueError(
                    f"The table {twice[0]!r} lies both in {show(found[twice[0]].slot.path)} and in "
                    f"{show((*path, key))}. Remove one, or migrate them in separate calls."
                )
            if parts and not twice:
                found |= {part.name: part for part in parts}
                del children[key]
        return found

    def height_of(self, held: Path) -> int | None:
        """The height of the table that the `HeldRows` at this path has gradients for, or None.

        A `HeldRows` does not record it. It comes from a stack's layout, from the matrices whose
        paths end as the table's does, or from the specs.
        """
        table = held[held.index("acc_grads") + 1 :] if "acc_grads" in held else held
        if table and table[-1] in self.stacks:
            return self.stacks[table[-1]].shapes[table[-1]][0]
        in_tree = {rows for path, rows in self._matrices if path[-len(table) :] == table}
        in_specs = self._separate.get(table[-1], {}) if table else {}
        return next((min(x) for x in (in_tree, set(in_specs)) if len(x) == 1), None)

    def _stacked(self, key: str, node: Slot | Held, expected: Collection[str]) -> list[Part]:
        """A part for each table of the stack under this key, or none if the stack is unknown."""
        names = [x for x in self.stacks if key in (x, without_digest(x))]
        if len(names) > 1:
            names = [x for x in names if not self.stacks[x].places.keys().isdisjoint(expected)]
        if len(names) != 1:
            return []
        stacks = self.stacks[names[0]]
        members, height = stacks.members[names[0]], stacks.shapes[names[0]][0]
        places = [stacks.places[table] for table in members]
        keys = [frozenset([stacks.tables[table].keys]) for table in members]
        return [
            Part(table, node, height, rows, start, members, own_keys)
            for table, (_, start, rows), own_keys in zip(members, places, keys, strict=True)
        ]

    def _apart(self, path: Path, node: Slot | Held) -> list[Part]:
        """The part for a leaf that is one table, or none if the leaf is not known to be a table.

        A table has a spec or a key "embedding...". Other matrices do not count, because a dense
        kernel that grows may not get its new rows at the end.
        """
        key, prefix = path[-1], parameter_name("")
        height = self.height_of(path) if isinstance(node, Held) else next(iter(node.shape), None)
        if known := self._separate.get(key):
            name = min(known.values()) if height is None else known.get(height)
        else:
            name = key.removeprefix(prefix) if key == SINGLE or key.startswith(prefix) else None
        keys = frozenset(self._separate_keys.get((key, height), ()))
        return [] if name is None else [Part(name, node, height, rows=height, keys=keys)]
