"""Tells `stochastic_rounding` inside `lazy` which of the widened parameters are stored in 16 bits.

The types travel in its state, which is the one thing that every wrapper passes on.
"""

import dataclasses

import jax

from jax_embag._base.types import Array, DType, PyTree
from jax_embag.optim import _leaves
from jax_embag.optim._leaves import Params
from jax_embag.optim._paths import Path


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepAndTypes:
    """A `StochasticRoundingState`, with each parameter's path and type."""

    step: Array
    types: tuple[tuple[Path, DType], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, step: Array, tree: PyTree) -> "StepAndTypes":
        leaves = jax.tree.leaves_with_path(tree, is_leaf=_leaves.is_sparse)
        return cls(step, tuple((path, _leaves.type_of(leaf)) for path, leaf in leaves))

    def as_stored(self, params: Params) -> Params:
        types = dict(self.types)
        if all(dtype.itemsize > 2 for dtype in types.values()):
            return params
        _leaves.require_params(params, "stochastic_rounding")
        if any(path not in types for path, _ in jax.tree.leaves_with_path(params)):
            raise ValueError(
                "A wrapper inside lazy has rearranged the parameters, so stochastic_rounding "
                "cannot tell their types. Use optax.chain(lazy(tx), stochastic_rounding(seed))."
            )
        return jax.tree.map_with_path(lambda path, param: param.astype(types[path]), params)
