"""Finds the vocabularies that belong to tables, and fits saved ones to their fresh size."""

from collections.abc import Iterator

from jax_embag._checkpoints.nested_dicts import Node, Path, Slot, VocabularySlots, show
from jax_embag._primitives.insert_keys import VocabularyArrays
from jax_embag._raw.vocabulary import Vocabulary


def table_path(path: Path) -> Path:
    """The path without Flax's collections, so that a table and its vocabulary have the same one."""
    return tuple(key for key in path if key not in ("params", "vocabularies"))


def of_layers(node: Node, path: Path = ()) -> Iterator[Path]:
    """The paths of the vocabularies that belong to Flax layers."""
    if isinstance(node, VocabularySlots) and "vocabularies" in path:
        yield path
    for key, child in node.items() if isinstance(node, dict) else ():
        yield from of_layers(child, (*path, key))


def grown(
    saved: dict[str, Slot], fresh: dict[str, Slot], path: Path, table_growth: int | None
) -> VocabularyArrays:
    """Returns the saved vocabulary's arrays, with as many rows as the fresh one has.

    `table_growth` is the number of rows that its table has gained, if no specs describe that table.
    """
    rows = fresh["keys"].shape[0]
    growth = rows - saved["keys"].shape[0]
    had_counts, has_counts = (x["counts"].shape[0] > 1 for x in (saved, fresh))
    if growth < 0 or had_counts != has_counts:
        raise ValueError(
            f"The vocabulary at {show(path)} has lost rows, or its min_count has changed to or "
            f"from 1. To start it afresh, pass drop=[{show(path)}]."
        )
    if table_growth not in (None, growth):
        raise ValueError(
            f"The vocabulary at {show(path)} has gained {growth} rows, and its table "
            f"{table_growth}, so its oov_rows have changed. Pass the tables as old and new."
        )
    state = VocabularyArrays(**{name: slot.value for name, slot in saved.items()})
    if growth:
        state = Vocabulary(state, min_count=2 if had_counts else 1, evict=None).grow(rows).state
    return state
