"""Flattens a `SparseRows` to one dense array, for code that expects a gradient to be an array."""

import dataclasses

from jax_embag._base.types import Array, PyTree
from jax_embag._sparse import advice, callers
from jax_embag._validation.arrays import is_traced

# Making a gradient dense gives a warning if its table has at least this many elements.
_LARGE = 100_000


@dataclasses.dataclass(frozen=True)
class OneLeaf:
    """The pytree metadata of a `SparseRows` that was flattened to a single leaf.

    JAX quotes this object when two trees do not match, so its repr is our advice.
    """

    warning: Warning | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        return advice.ADVICE

    def unflatten(self, leaf: PyTree) -> PyTree:
        """Returns the leaf itself, and gives any postponed warning unless the leaf is a label."""
        if self.warning and not isinstance(leaf, str | int):
            callers.warn(self.warning)
        return leaf


def flatten(dense: Array, name: str, *, for_map: bool) -> tuple[list[Array], OneLeaf]:
    if isinstance(dense.size, int) and dense.size < _LARGE:
        return [dense], OneLeaf()
    warning = advice.DenseGradientWarning(
        f"{name} was made dense for code that takes its leaves for arrays. The result is "
        f"correct, but costs the whole table. A {advice.ADVICE}."
    )
    # A map that only labels the leaves does not read them, and `jit` then never computes the dense
    # array. So the warning waits until `unflatten` sees what the map returned.
    if for_map and is_traced(dense):
        return [dense], OneLeaf(warning)
    callers.warn(warning)
    return [dense], OneLeaf()
