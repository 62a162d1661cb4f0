"""`migrate_tables`: walks a saved tree and a fresh one, and finds each saved value's place."""

from collections.abc import Iterable, Sequence
from typing import NoReturn, TypeAlias

import numpy as np

from jax_embag._base import compat
from jax_embag._base.types import PyTree
from jax_embag._checkpoints import key_changes, move_rows, nested_dicts, vocabulary_changes
from jax_embag._checkpoints.find_tables import Tables, TableSpecs, as_collections
from jax_embag._checkpoints.move_rows import Part
from jax_embag._checkpoints.nested_dicts import Held, Node, Path, Slot, VocabularySlots, show
from jax_embag._checkpoints.vocabulary_changes import table_path
from jax_embag._formats.stack_names import table_heights, without_digest

Children: TypeAlias = dict[str, Node]


def migrate_tables(
    saved: PyTree,
    fresh: PyTree,
    *,
    old: TableSpecs | Sequence[TableSpecs] | None = None,
    new: TableSpecs | Sequence[TableSpecs] | None = None,
    drop: Iterable[str] = (),
) -> PyTree:
    """Gives `fresh`'s tree with `saved`'s values, for tables that have changed or been stacked.

    Each table's rows and optimizer state move to their new place, and vocabularies grow. The rows
    for unknown keys move to their table's new end. New rows, tables and leaves keep `fresh`'s
    values. It runs on the host.

    Args:
        saved: parameters, optimizer state, vocabularies, or any tree of them. It may be the nested
            dicts that Orbax or `flax.serialization` restore without a target.
        fresh: the same for the new tables, newly initialised. It sets the types and shardings.
        old: the saved tables, as `{name: TableSpec}` or a list of those. A layer gives that dict as
            `layer.tables`. A stack whose tables have changed needs both `old` and `new`, and so
            does a change to a table's keys. If both are left out, a stack that was saved without a
            digest counts as unchanged.
        new: the same for `fresh`.
        drop: the tables, or other leaves, that do not fit and may be left behind. They keep
            `fresh`'s values. A name may start with the keys above it, as in `"head/kernel"`.

    Raises:
        ValueError: if anything else of `saved` would be lost, or would be rounded. That includes
            a hashed table whose height or seed has changed.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jax_embag as je
        >>> old = {"a": je.TableSpec(1, 1), "b": je.TableSpec(1, 1)}
        >>> new = old | {"a": je.TableSpec(2, 1)}
        >>> saved = je.TableStack(old).stack({"a": [[1.0]], "b": [[2.0]]})
        >>> fresh = je.TableStack(new).stack({"a": jnp.zeros((2, 1)), "b": jnp.zeros((1, 1))})
        >>> (stack,) = je.migrate_tables(saved, fresh, old=old, new=new).values()
        >>> stack[:3, 0].tolist()
        [1.0, 0.0, 2.0]
    """
    names = list(drop) if isinstance(drop, Iterable) and not isinstance(drop, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"drop must be a list of names, but got {drop!r}.")
    source, sources = nested_dicts.nested(saved)
    target, targets = nested_dicts.nested(fresh)
    before, after = as_collections(old, "old"), as_collections(new, "new")
    if not (before and after) and any(x.keys for tables in before + after for x in tables.values()):
        raise TypeError("Tables with keys need both old and new, but only one of those was given.")
    tables = Tables(before, after, sources), Tables(after, before, targets)
    migration = _Migration(*tables, map(str, names))
    migration.fill(source, target, ())
    migration.fill_vocabularies(target)
    for slot in targets:
        slot.require_values()
    return compat.flatten(fresh)[1].unflatten(slot.value for slot in targets)


class _Migration:
    def __init__(self, old: Tables, new: Tables, drop: Iterable[str]) -> None:
        self._old, self._new = old, new
        self._drop = [tuple(name.split("/")) for name in drop]
        # A vocabulary waits for the tables, because it stays if its table does.
        self._vocabularies: dict[Path, tuple[VocabularySlots, VocabularySlots]] = {}
        # The `table_path` of each table that keeps its saved rows, or of a layer whose tables all
        # do. For a table without specs, the value is the number of rows that it has gained.
        self._kept: dict[Path, int | None] = {}

    def fill(self, saved: Node, fresh: Node | None, path: Path) -> None:
        """Stores the saved node's values in the slots of the fresh one, which may be missing."""
        if fresh is None and self._is_dropped(path):
            return
        if isinstance(saved, dict) and isinstance(fresh, dict | None):
            self._fill_children(dict(saved), dict(fresh or {}), path)
        elif isinstance(saved, VocabularySlots) and isinstance(fresh, VocabularySlots):
            self._vocabularies[path] = saved, fresh
        elif _fits(saved, fresh):
            _copy(saved, fresh)
        elif (
            isinstance(saved, Held)
            and isinstance(fresh, Held)
            and (height := self._common_height(saved, fresh))
        ):
            name = "".join(path[-1:])  # The two `HeldRows` differ only in their max_ids.
            move_rows.move([(Part(name, saved, height, height), Part(name, fresh, height, height))])
        elif not self._is_dropped(path):
            _refuse(saved, fresh, path)

    def fill_vocabularies(self, fresh: Node) -> None:
        """Fills the vocabularies that `fill` has met. `fresh` is the whole tree."""
        for path in vocabulary_changes.of_layers(fresh):
            if path not in self._vocabularies and self._needs_saved_keys(path):
                raise ValueError(
                    f"saved has the table {path[-1]!r} but not its vocabulary, so no key finds "
                    "its row. Save all of the model's variables, and not only its parameters. To "
                    f"start with no keys, pass drop=[{show(path)}]."
                )
        for path, (old, new) in self._vocabularies.items():
            if self._needs_saved_keys(path) or not self._is_dropped(path):
                growth = self._kept.get(table_path(path))
                state = vocabulary_changes.grown(old.arrays, new.arrays, path, growth)
                for name, array in state._asdict().items():
                    self.fill(Slot((*path, name), array), new.arrays[name], (*path, name))

    def _needs_saved_keys(self, path: Path) -> bool:
        """Whether a vocabulary's table keeps its rows, and `drop` does not single it out."""
        table = table_path(path)
        is_named = any("vocabularies" in x and path[-len(x) :] == x for x in self._drop)
        is_kept = table in self._kept or table[:-1] in self._kept
        return "vocabularies" in path and is_kept and not is_named

    def _is_dropped(self, path: Path) -> bool:
        # A table's name also stands for its vocabulary, which an NNX layer holds one level down.
        paths = [path, path[:-2] + path[-1:]] if path[-2:-1] == ("vocabularies",) else [path]
        return any(x[-len(name) :] == name for name in self._drop for x in paths)

    def _common_height(self, saved: Held, fresh: Held) -> int | None:
        """The height of the table that both hold gradients for, if it is known and unchanged."""
        height = self._new.height_of(fresh.ids.path[:-1])
        return height if height == self._old.height_of(saved.ids.path[:-1]) else None

    def _fill_children(self, saved: Children, fresh: Children, path: Path) -> None:
        """Moves unchanged stacks first, then the other tables one by one, then all other nodes."""
        for key in [*filter(without_digest, saved)]:
            if (same := self._same_stack(key, fresh)) or self._is_dropped((*path, key)):
                if same and same != key and not self._old.stacks:
                    _check_end(saved[key], fresh[same])
                self.fill(saved.pop(key), fresh.pop(same) if same else None, (*path, key))
                if same:
                    self._keep_stack(same, fresh, path)
        targets = self._new.take(fresh, path)
        moves: dict[int, list[move_rows.Move]] = {}
        for name, old in self._old.take(saved, path, targets).items():
            if (new := self._destination(old, targets.get(name), fresh, path)) is not None:
                moves.setdefault(id(new.node), []).append((old, new))
                growth = None if new.keys else (new.rows or 0) - (old.rows or 0)
                self._kept[table_path((*path, name))] = growth
        for into_one_leaf in moves.values():
            (old, new), *others = into_one_leaf
            if not (others or old.members or new.members) and _is_unchanged(old, new):
                _copy(old.node, new.node)
            else:
                move_rows.move(into_one_leaf)
        for key, node in saved.items():
            if without_digest(key):
                _refuse_stack((*path, key), "old", self._old)
            self.fill(node, fresh.get(key), (*path, key))

    def _keep_stack(self, key: str, left: Children, path: Path) -> None:
        """Records an unchanged stack's tables. `left` has the layer's nodes that are not filled."""
        if layout := self._new.stacks.get(key):
            self._kept |= {table_path((*path, name)): None for name in layout.members[key]}
        elif not any(map(without_digest, left)):
            self._kept[table_path(path)] = None

    def _same_stack(self, key: str, fresh: Children) -> str | None:
        """The key of the fresh stack that has the same tables as the saved stack `key`, or None.

        A key without a digest does not identify its tables. It matches the fresh stack of its width
        if `old` and `new` describe the same stacks, or are both left out.
        """
        if key in fresh:
            return key
        old, new = list(self._old.stacks), list(self._new.stacks)
        alike = [x for x in fresh if without_digest(x) == key and (x in new or not new)]
        return alike[0] if len(alike) == 1 and old == new else None

    def _destination(self, old: Part, new: Part | None, fresh: Children, path: Path) -> Part | None:
        """Returns the table's new part, or None if `drop` names it. Raises if it would be lost."""
        where = f"The table {old.name!r} of {show(old.slot.path)}"
        has_room = new is not None and (new.rows is None or (old.rows or 0) <= new.rows)
        conflict = key_changes.conflict(old, new) if new and has_room else None
        fits = has_room and not conflict
        if self._is_dropped((*path, old.name)):
            is_table = isinstance(old.node, Slot) and len(old.slot.shape) == 2
            if new and fits and is_table and new.slot.takes_rows_of(old.slot):
                raise ValueError(
                    f"{where} is named in drop, but has its place in fresh. Leave it out, or say "
                    f"which layer's table is meant, as in 'layer/{old.name}'."
                )
            return None
        if fits:
            return new
        if new is not None:
            raise ValueError(
                f"{where} {conflict or 'has lost rows'}. To start it afresh, pass "
                f"drop=[{old.name!r}]."
            )
        if unknown := [*filter(without_digest, fresh)]:
            _refuse_stack((*path, unknown[0]), "new", self._new)
        raise ValueError(
            f"{where} is not in fresh, or has another height than new says. To leave it behind, "
            f"pass drop=[{old.name!r}]."
        )


def _check_end(saved: Node, fresh: Node) -> None:
    """Refuses a saved stack without a digest if its tables seem to end at another row.

    A stack is filled out with rows of zeros. Where they start is its only trace of its tables.
    """
    if not (isinstance(saved, Slot) and isinstance(fresh, Slot) and saved.shape == fresh.shape):
        return
    end = sum(table_heights(fresh.path[-1]) or ())
    old, new = (x.rows_in_use_from(end - 1) for x in (saved, fresh))
    if new == 1 and old not in (None, 1):
        raise ValueError(
            f"{saved} seems to hold other tables than fresh: its rows of zeros start elsewhere. "
            "Pass the saved tables as old and the present ones as new, even if they are the same."
        )


def _is_unchanged(old: Part, new: Part) -> bool:
    """Whether a plain copy will do. The layout of a `HeldRows` depends on its table's height."""
    if isinstance(new.node, Held) and new.height not in (None, old.height):
        return False
    return _fits(old.node, new.node)


def _fits(saved: Node, fresh: Node | None) -> bool:
    """Whether `_copy` can store the saved node in the fresh one."""
    if isinstance(saved, Held) and isinstance(fresh, Held):
        return all(map(_fits, saved, fresh))
    if not (isinstance(saved, Slot) and isinstance(fresh, Slot)):
        return False
    # Release 0.2.0 saved one Wngrad accumulator for a whole stack. `_copy` gives it to each table.
    if not saved.shape and move_rows.is_wngrad_vector(fresh) and without_digest(fresh.path[-1]):
        return True
    return saved.shape == fresh.shape and fresh.takes_rows_of(saved)


def _copy(saved: PyTree, fresh: PyTree) -> None:
    pairs = zip(saved, fresh, strict=True) if isinstance(saved, Held) else [(saved, fresh)]
    for old, new in pairs:
        new.store(old.value if old.shape == new.shape else np.full(new.shape, old.on_host()))


def _refuse(saved: Node, fresh: Node | None, path: Path) -> NoReturn:
    old, new = (x.values if isinstance(x, Held) else x for x in (saved, fresh))
    found = "nothing" if new is None else "another kind of node"
    found = str(new) if isinstance(new, Slot) else found
    raise ValueError(
        f"saved has {old if isinstance(old, Slot) else show(path)}, but fresh has {found} in its "
        "place. If its table has another height, pass the tables as old and new. Any other change "
        "needs its name in drop, which leaves it behind."
    )


def _refuse_stack(path: Path, argument: str, tables: Tables) -> NoReturn:
    hint = ""
    if tables.stacks:
        hint = (
            f" Exactly one of the stacks of {argument}, {list(tables.stacks)}, must be this one. "
            "If several could be, migrate each layer by itself."
        )
    raise ValueError(
        f"The stack {show(path)} is in only one of the trees. Pass the saved tables as old and "
        f"the present ones as new; each layer has them as `tables`.{hint}"
    )
