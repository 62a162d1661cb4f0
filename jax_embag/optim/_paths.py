"""Matches an optimizer's state, and a user's tree, with the parameters, by their paths."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
import numpy as np
import optax

from jax_embag._base.types import PyTree
from jax_embag.optim import _leaves

Path: TypeAlias = tuple[object, ...]


def arrays_by_path(
    tree: PyTree, is_leaf: Callable[[object], bool] = lambda _: False
) -> dict[Path, PyTree]:
    """The leaves in order. The path of an array that Flax has boxed is that of its box."""
    found = {}
    for path, node in jax.tree.leaves_with_path(
        tree, lambda x: is_leaf(x) or _leaves.is_flax_box(x)
    ):
        inside = jax.tree.leaves_with_path(node, is_leaf)
        found.update({path if len(inside) == 1 else (*path, *rest): x for rest, x in inside})
    return found


def names_of(path: Path) -> Path:
    """The keys without their kinds, so that a dict can stand for a module or an NNX state."""
    fields = "key", "name", "idx"
    return tuple(next((getattr(key, x) for x in fields if hasattr(key, x)), key) for key in path)


def owners(state: PyTree, tables: Iterable[Path]) -> dict[Path, Path | None]:
    """The parameter that each leaf of a state belongs to, if any.

    Its path ends the leaf's. If several do, as `emb` and `mu/emb` end Adam's `mu/emb`, the one
    wins that lies in a whole copy of the parameters' tree, in which masks may stand for some.
    A few optimizers keep a list or a tuple for each parameter, so their paths go on past it.
    """
    by_names = {names_of(path): path for path in tables}
    leaves = arrays_by_path(state, lambda x: x is None or isinstance(x, optax.MaskedNode))
    masked = {names_of(path) for path, x in leaves.items() if not jax.tree.leaves(x)}
    nodes = {start for path in leaves for start in _starts(names_of(path))}

    @functools.cache
    def is_copy(root: Path) -> bool:
        wanted = (root + names for names in by_names)
        return all(x in nodes or not masked.isdisjoint(_starts(x)[len(root) :]) for x in wanted)

    def owner(names: Path) -> Path | None:
        splits = ((x[:i], x[i:]) for x in reversed(_starts(names)) for i in range(len(x) + 1))
        found = [(root, by_names[own]) for root, own in splits if own in by_names]
        return max(found, key=lambda x: is_copy(x[0]))[1] if found else None

    return {path: owner(names_of(path)) for path in leaves}


def _starts(path: Path) -> list[Path]:
    return [path[:i] for i in range(len(path) + 1)]


def holds_rows(leaf: PyTree, height: int) -> bool:
    is_random_key = np.shape(leaf) == (2,) and leaf.dtype == np.uint32
    return np.shape(leaf)[:1] == (height,) and not is_random_key


def prefix_by_path(
    prefix: PyTree, name: str, tables: Mapping[Path, PyTree]
) -> dict[Path, tuple[Path, PyTree]]:
    """The place and the value of the prefix's entry above each parameter that has one.

    A list may be an array.
    """
    paths = {path: names_of(path) for path in tables}
    above = {start for names in paths.values() for start in _starts(names)}

    def is_entry(path: Path, node: object) -> bool:
        is_array = isinstance(node, list) and (*names_of(path), 0) not in above
        return node is None or is_array or _leaves.is_flax_box(node)

    entries = {}
    for path, node in jax.tree.leaves_with_path(prefix, is_entry, is_leaf_takes_path=True):
        if names_of(path) not in above and node is not None:
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} matches no parameter. Those are "
                f"{[*map(jax.tree_util.keystr, tables)]}."
            )
        entries[names_of(path)] = (
            next(iter(jax.tree.leaves(node)), None) if _leaves.is_flax_box(node) else node
        )
    return {
        path: (start, entries[start])
        for path, own in paths.items()
        for start in _starts(own)
        if entries.get(start) is not None
    }
