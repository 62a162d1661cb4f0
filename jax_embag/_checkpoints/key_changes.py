"""Decides whether a table's rows still belong to the same keys after a migration."""

from jax_embag._checkpoints.move_rows import Part
from jax_embag._layers.key_specs import VocabularyKeys
from jax_embag._layers.specs import HASHING_PARAMETERS


def conflict(old: Part, new: Part) -> str | None:
    """Says why the old table's rows would serve other keys in the new table, if they would."""
    if old.rows is None or new.rows is None or (old.rows, old.keys) == (new.rows, new.keys):
        return None
    if not (old.keys and new.keys):
        if old.rows == new.rows or (new.slot.path[-1], new.rows) not in HASHING_PARAMETERS:
            return None
        return (
            "has another height, and a layer hashes keys into a table of that name and height. "
            "Pass the tables as old and new, which tell whether its keys keep their rows"
        )
    if len(old.keys) > 1 or len(new.keys) > 1:
        return "fits the specs of several layers, whose keys differ. Migrate each layer by itself"
    (before,), (after,) = old.keys, new.keys
    if before is None and after is None:
        return None
    if isinstance(before, VocabularyKeys) and isinstance(after, VocabularyKeys):
        has_room = old.rows - before.oov_rows <= new.rows - after.oov_rows
        if has_room and before.oov_rows in (0, after.oov_rows):
            return None
    return (
        f"had {old.rows} rows and the keys {before}, and now has {new.rows} and {after}. "
        "Its ids would get other rows, or lose them"
    )
