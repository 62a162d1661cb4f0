"""Decides which leaves get a `SparseRows`, from the backward pass and the caller's choice."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_embag._autodiff import dense_warning
from jax_embag._autodiff.gradient_terms import Program
from jax_embag._base import compat
from jax_embag._base.promotion import FLOAT_TYPES
from jax_embag._base.types import ArrayType, PyTree
from jax_embag._validation.arrays import describe
from jax_embag._validation.scalars import flag


class Leaf(NamedTuple):
    """A differentiated array's name in messages, and its entry in the argument `sparse`."""

    name: str
    sparse: bool | None


@dataclasses.dataclass
class Plan:
    """The gradients' structure, the types of the leaves that stay sparse, and why others do not."""

    tree: compat.TreeDef
    sparse: dict[int, ArrayType] = dataclasses.field(default_factory=dict)
    warnings: list[Warning] = dataclasses.field(default_factory=list)


def leaves_of(arguments: dict[str, PyTree], sparse: PyTree) -> list[Leaf]:
    """`sparse` is a prefix of the tuple of the named arguments."""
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


def make_plan(program: Program, tree: compat.TreeDef, leaves: list[Leaf]) -> Plan:
    plan, reached = Plan(tree), dense_warning.reaches(program.jaxpr, [dense_warning.Reach.NONE])
    for k, (name, wanted) in enumerate(leaves):
        leaf, terms = compat.type_of_atom(program.jaxpr.outvars[k]), program.result(k)
        has_rows = leaf.dtype in FLOAT_TYPES and leaf.ndim > 0
        if wanted is None and has_rows:
            if terms.looked_up and not terms.obstacles:
                plan.sparse[k] = leaf
            elif terms.looked_up or reached[k] or (terms.is_zero and dense_warning.is_tall(leaf)):
                plan.warnings.append(dense_warning.explain(name, terms))
        elif wanted and has_rows and not terms.obstacles and not terms.inputs:
            plan.sparse[k] = leaf
        elif wanted:
            cause = f"it is {describe(leaf)}, and not rows of 16 to 64-bit floats"
            cause = dense_warning.why_dense(terms, bool(reached[k])) if has_rows else cause
            raise ValueError(
                f"sparse is True for {name}, but its gradient cannot be a SparseRows, because "
                f"{cause}. Read it "
                "only by lookups of whole rows, or pass False or None for it."
            )
    return plan
