"""Decides which leaves get a `SparseRows`, from the backward pass and the caller's choice."""

import dataclasses
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr

from jax_embag._autodiff.gradient_terms import Terms, terms_of
from jax_embag._autodiff.lookup_reach import Reach, is_tall
from jax_embag._base import compat
from jax_embag._base.promotion import FLOAT_TYPES
from jax_embag._base.types import ArrayType, PyTree
from jax_embag._sparse.advice import DenseGradientWarning
from jax_embag._validation.arrays import describe
from jax_embag._validation.scalars import flag


class Leaf(NamedTuple):
    """A differentiated array's name in messages, and its entry in the argument `sparse`."""

    name: str
    sparse: bool | None


@dataclasses.dataclass
class Plan:
    """What becomes of each leaf's gradient.

    Attributes:
        tree: the gradients' structure.
        sparse: the terms of the gradients that stay sparse, by their positions among the leaves.
        types: the types of those leaves.
        warnings: why the gradients of other tables are dense.
    """

    tree: compat.TreeDef
    sparse: dict[int, Terms] = dataclasses.field(default_factory=dict)
    types: dict[int, ArrayType] = dataclasses.field(default_factory=dict)
    warnings: list[Warning] = dataclasses.field(default_factory=list)


def leaves_of(arguments: dict[str, PyTree], sparse: PyTree) -> list[Leaf]:
    """Names and checks each leaf. `sparse` is a tree prefix of the tuple of the arguments."""
    names = []
    for argument, tree in arguments.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            names.append(argument + jax.tree_util.keystr(path))
            if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.inexact):
                raise TypeError(
                    f"{names[-1]} is {dtype}, but only floats have gradients. Pass it in an "
                    "argument that argnums leaves out."
                )
    sparse = jax.tree.map(lambda entry: flag(entry, "each leaf of sparse"), sparse)
    try:
        return list(map(Leaf, names, compat.broadcast_prefix(sparse, tuple(arguments.values()))))
    except ValueError as error:
        raise ValueError(f"sparse must be a tree prefix of the gradient. {error}") from None


def make_plan(backward: ClosedJaxpr, tree: compat.TreeDef, leaves: list[Leaf]) -> Plan:
    plan = Plan(tree)
    results = zip(leaves, backward.out_avals, terms_of(backward, [Reach.NONE]), strict=True)
    for k, ((name, wanted), aval, terms) in enumerate(results):
        leaf = cast(ArrayType, aval)
        has_rows = leaf.dtype in FLOAT_TYPES and leaf.ndim > 0
        is_table = terms.looked_up or terms.reach or (terms.is_zero and is_tall(leaf))
        if has_rows and not terms.is_dense and (terms.looked_up if wanted is None else wanted):
            plan.sparse[k], plan.types[k] = terms, leaf
        elif wanted:
            cause = f"it is {describe(leaf)}, and not rows of 16 to 64-bit floats"
            raise ValueError(
                f"sparse is True for {name}, but its gradient cannot be a SparseRows, because "
                f"{_why_dense(terms, bool(terms.reach)) if has_rows else cause}. Read it only by "
                "lookups of whole rows, or pass False or None for it."
            )
        elif wanted is None and has_rows and is_table:
            plan.warnings.append(_warning(name, terms))
    return plan


def _warning(name: str, terms: Terms) -> DenseGradientWarning:
    if terms.is_zero:
        return DenseGradientWarning(
            f"The gradient of {name} is a dense array of zeros, because the result does not depend "
            "on it. A step costs the whole table, and momentum and decay move all its rows. Keep "
            "frozen and unused tables out of what is differentiated, or pass sparse=True for it."
        )
    return DenseGradientWarning(
        f"The gradient of {name} is dense, because {_why_dense(terms, True)}. The gradient is "
        "correct, but a step costs the whole table. To keep it sparse, read it only by lookups of "
        "whole rows, and transform the rows afterwards. To accept it, pass sparse=False for it."
    )


def _why_dense(terms: Terms, reaches_lookup: bool) -> str:
    culprit = "a constant"
    if eqn := terms.culprit:
        culprit = f"`{eqn.primitive.name}`, from {source_info_util.summarize(eqn.source_info)}"
    use = "used whole on the way to a lookup" if reaches_lookup else "used whole"
    return f"it is {'also used whole' if terms.looked_up else use}: its backward pass has {culprit}"
