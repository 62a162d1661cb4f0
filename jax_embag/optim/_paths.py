"""Uses pytree paths to match the parameters with an optimizer's state, or with a user's tree."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
import numpy as np
import optax

from jax_embag._base.types import PyTree, Shape
from jax_embag._formats.stack_names import table_heights
from jax_embag.optim import _leaves

Path: TypeAlias = tuple[object, ...]


def arrays_by_path(
    tree: PyTree, is_leaf: Callable[[object], bool] = lambda _: False
) -> dict[Path, PyTree]:
    """Returns the leaves in order, by path. An array in a Flax box gets the path of the box."""
    found = {}
    for path, node in jax.tree.leaves_with_path(
        tree, lambda x: is_leaf(x) or _leaves.is_flax_box(x)
    ):
        inside = jax.tree.leaves_with_path(node, is_leaf)
        found.update({path if len(inside) == 1 else (*path, *rest): x for rest, x in inside})
    return found


def names_of(path: Path) -> Path:
    """Reduces a path to plain names and indices: `["a"].b[0]` becomes `("a", "b", 0)`.

    The paths in a dict then match those in a module or an NNX state.
    """
    fields = "key", "name", "idx"
    return tuple(next((getattr(key, x) for x in fields if hasattr(key, x)), key) for key in path)


def stacked_heights(path: Path) -> Shape | None:
    """Returns the heights of the tables in the stack at this path, or None for any other leaf."""
    return next(filter(None, map(table_heights, names_of(path))), None)


def owners(state: PyTree, tables: Iterable[Path]) -> dict[Path, Path | None]:
    """Maps the path of each leaf of a state to the path of its parameter, or to None.

    A state usually holds copies of the parameters' tree, so a leaf's path ends in its parameter's:
    Adam's `mu/emb` belongs to `emb`. If there is also a parameter `mu/emb`, both fit, and the match
    that lies in a complete copy of the tree wins. A few optimizers keep a list or a tuple for each
    parameter, so the parameter's path may also end before the leaf's path does.
    """
    by_names = {names_of(path): path for path in tables}
    leaves = arrays_by_path(state, lambda x: x is None or isinstance(x, optax.MaskedNode))
    masked = {names_of(path) for path, x in leaves.items() if not jax.tree.leaves(x)}
    nodes = {prefix for path in leaves for prefix in _prefixes(names_of(path))}

    @functools.cache
    def is_copy(root: Path) -> bool:
        """Whether the state has a node, or a mask in its place, for each parameter below `root`."""
        wanted = (root + names for names in by_names)
        return all(x in nodes or not masked.isdisjoint(_prefixes(x)[len(root) :]) for x in wanted)

    def owner(names: Path) -> Path | None:
        splits = ((x[:i], x[i:]) for x in reversed(_prefixes(names)) for i in range(len(x) + 1))
        matches = [(root, by_names[tail]) for root, tail in splits if tail in by_names]
        return max(matches, key=lambda match: is_copy(match[0]))[1] if matches else None

    return {path: owner(names_of(path)) for path in leaves}


def _prefixes(path: Path) -> list[Path]:
    return [path[:i] for i in range(len(path) + 1)]


def holds_rows(leaf: PyTree, height: int) -> bool:
    """Whether a leaf of the state has a row for each row of a table of this height."""
    is_random_key = np.shape(leaf) == (2,) and leaf.dtype == np.uint32
    return np.shape(leaf)[:1] == (height,) and not is_random_key


def prefix_by_path(
    prefix: PyTree, name: str, tables: Mapping[Path, PyTree]
) -> dict[Path, tuple[Path, PyTree]]:
    """Maps each parameter's path to the path and the value of the entry above it in a tree prefix.

    For the prefix `{"a": [1, 2]}`, the parameter `a/table` gets `(("a",), [1, 2])`. A parameter
    whose entry is None or missing is left out. A list counts as one array, unless the parameters
    have a list in the same place. `name` names the prefix in errors.
    """
    paths = {path: names_of(path) for path in tables}
    nodes = {node for names in paths.values() for node in _prefixes(names)}

    def is_entry(path: Path, node: object) -> bool:
        is_array = isinstance(node, list) and (*names_of(path), 0) not in nodes
        return node is None or is_array or _leaves.is_flax_box(node)

    entries = {}
    for path, entry in jax.tree.leaves_with_path(prefix, is_entry, is_leaf_takes_path=True):
        if names_of(path) not in nodes and entry is not None:
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} matches no parameter. Those are "
                f"{[*map(jax.tree_util.keystr, tables)]}."
            )
        if _leaves.is_flax_box(entry):
            entry = next(iter(jax.tree.leaves(entry)), None)
        entries[names_of(path)] = entry
    return {
        path: (ancestor, entries[ancestor])
        for path, names in paths.items()
        for ancestor in _prefixes(names)
        if entries.get(ancestor) is not None
    }
