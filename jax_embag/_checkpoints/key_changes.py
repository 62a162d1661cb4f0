"""Decides whether a table's rows still belong to the same keys after a migration."""

from jax_embag._checkpoints.move_rows import Part
from jax_embag._layers.key_specs import HashedKeys, VocabularyKeys, hashed_rows
from jax_embag._layers.specs import KEYS_OF_PARAMETERS


def conflict(old: Part, new: Part) -> str | None:
    """Says why the old table's rows would serve other keys in the new table, if they would."""
    if old.rows is None or new.rows is None or (old.rows, old.keys) == (new.rows, new.keys):
        return None
    if not (old.keys and new.keys):
        keys = KEYS_OF_PARAMETERS.get((new.slot.path[-1], new.rows))
        if old.rows == new.rows or not hashed_rows(keys, new.rows):
            return None
        return f"has {keys}, so its height cannot change unless old and new describe it"
    if len(old.keys) > 1 or len(new.keys) > 1:
        return "fits the specs of several layers, whose keys differ. Migrate each layer by itself"
    (before,), (after,) = old.keys, new.keys
    if before is None and after is None:
        return None
    if isinstance(before, VocabularyKeys) and isinstance(after, VocabularyKeys):
        has_room = old.rows - before.oov_rows <= new.rows - after.oov_rows
        if has_room and before.oov_rows in (0, after.oov_rows):
            return None
    advice = " A hashed table can change neither." if isinstance(before, HashedKeys) else ""
    return (
        f"had {old.rows} rows and the keys {before}, and now has {new.rows} and {after}.{advice} "
        "Its ids would get other rows, or lose them"
    )
