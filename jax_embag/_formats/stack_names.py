"""The name of a stack of tables: `embedding_stack_<width>_<digest>`.

Checkpoints hold these names, so the digest of given tables must never change.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence

_STACK = re.compile(r"(embedding_stack_\d+)(_[0-9a-f]{8})?")
# The heights of each stack's tables, by the stack's name, which is all that an optimizer sees. The
# digest is made from the heights, so an entry never goes stale.
_HEIGHTS: dict[str, tuple[int, ...]] = {}


def stack_name(width: int, heights: Mapping[str, int], keys: Mapping[str, Sequence[object]]) -> str:
    """The name of the parameter that holds these tables, in this order.

    The digest is the first 8 hex digits of the SHA-256 of JSON such as
    `[["a",100],["b",50,"hashed",0]]`. A table's list ends with what `keys` has for it, which is
    nothing for a table without keys.
    """
    text = json.dumps([[*x, *keys[x[0]]] for x in heights.items()], separators=(",", ":"))
    name = f"embedding_stack_{width}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    _HEIGHTS[name] = tuple(heights.values())
    return name


def without_digest(name: object) -> str | None:
    """A stack's name as release 0.2.0 saved it, `embedding_stack_<width>`, or None if no stack."""
    match = _STACK.fullmatch(str(name))
    return match[1] if match else None


def table_heights(name: object) -> tuple[int, ...] | None:
    """The heights of a stack's tables, or None if the name is not a stack's with a digest."""
    if without_digest(name) in (None, name):
        return None
    if name not in _HEIGHTS:
        raise ValueError(
            f"The tables of {name} are unknown. Make its layer or its TableStack first, or move "
            "it to the present tables with migrate_tables."
        )
    return _HEIGHTS[name]
