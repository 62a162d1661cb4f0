"""Reads the call stack to tell who is flattening a `SparseRows`.

JAX's transformations need the private leaves: ids, cotangents and factors. Other code assumes that
leaves are the gradient's elements, and would compute a wrong result from the private ones. Both
kinds of caller arrive through the same method, so only the stack tells them apart. Making
`SparseRows` a pytree leaf would not do: `vmap`, `scan` and `all_gather` could not return it.
"""

import enum
import re
import sys
import warnings
from collections.abc import Callable
from types import FrameType

import jax
import jax.numpy as jnp

_TREE_UTIL = "jax._src.tree_util"
# The functions in `tree_util` that flatten. If none of them is the caller, JAX's C++ code is
# flattening, as it does when `jit` dispatches.
_FLATTEN = {
    *("tree_flatten", "tree_flatten_with_path", "tree_leaves", "tree_structure"),
    *("tree_map", "<listcomp>"),  # The comprehension flattens a map's other trees.
}
# These modules, and one function, flatten on behalf of their caller, so we look past their frames.
_HELPERS = {
    *(_TREE_UTIL, "jax._src.tree", "jax._src.flatten_util", "jax_embag.tree"),
    *("equinox._filters", "equinox.internal._omega", "equinox._tree.tree_equal"),
}
# These libraries get the private leaves. They only move leaves around, or else fail on the key
# leaf with our advice.
_LIBRARIES = (
    *("jax._src.", "jax_embag.", "equinox."),
    *("flax.core.", "flax.jax_utils", "flax.linen.", "flax.nnx."),
)
# These parts of the libraries are refused. In order: the collectives would add up the ids, SciPy's
# solvers would fail on an assertion, and NNX would hand the private leaves to the user.
_REFUSED = re.compile(
    r"jax._src.lax.parallel.\w*p(sum|mean|max|min)|jax._src.scipy|flax.nnx.graphlib._flatten_pytree"
)
# A user may pass these helpers to a library, as in `jax.jit(ravel_pytree)`. The stack then shows
# the library as the caller, although the leaves go to the user.
_HANDED_OVER = {"all", "leaves", "map", "map_with_path", "ravel_pytree", "reduce"}


class Wants(enum.Enum):
    """What the caller that flattens a `SparseRows` will do with the leaves."""

    PRIVATE_LEAVES = enum.auto()  # It only moves them, as JAX's transformations do.
    # All the other callers expect an array. The next three can be served without a dense one.
    ZEROS = enum.auto()  # It maps `zeros_like` over them, as `optax.set_to_zero` does.
    FINITENESS = enum.auto()  # It is the test in `optax.apply_if_finite`.
    BRANCH = enum.auto()  # It returns them from the `cond` in one of optax's conditional wrappers.
    STRUCTURE = enum.auto()  # It is `jax.tree.structure`, which ignores them.
    PATHS = enum.auto()  # It pairs them with their paths.
    MAP = enum.auto()  # It maps some other function over them.
    LEAVES = enum.auto()  # It uses them in any other way.
    REFUSED = enum.auto()  # It matches `_REFUSED`.


def wants() -> Wants:
    """Classifies the code that is flattening a `SparseRows`.

    It counts frames, so it must be called directly by the method that JAX calls to flatten.
    """
    start = sys._getframe(2)
    helpers, caller = _skip(start, _is_helper)
    flattens = _module(start) == _TREE_UTIL and _name(start) in _FLATTEN
    if flattens and _REFUSED.match(_full_name(caller)):
        return Wants.REFUSED
    if not flattens or _is_library(caller, helpers[-1]):
        _, beyond_jax = _skip(start, lambda frame: _module(frame).startswith("jax._src."))
        return Wants.BRANCH if _is_condition(beyond_jax) else Wants.PRIVATE_LEAVES
    if _name(start) == "tree_flatten_with_path":
        return Wants.PATHS
    if _name(start) == "tree_structure":
        return Wants.STRUCTURE
    if mapping := next((x for x in helpers[:2] if _name(x) == "tree_map"), None):
        return _of_map(mapping.f_locals["f"], caller)
    return Wants.FINITENESS if _is_condition(caller) else Wants.LEAVES


def warn(warning: Warning) -> None:
    """Warns, and points at the line that called `jax.tree.map` or another of the helpers."""
    ours, start = _skip(sys._getframe(), lambda x: _module(x).startswith("jax_embag._sparse."))
    helpers, _ = _skip(start, _is_helper)
    warnings.warn(warning, stacklevel=1 + len(ours) + len(helpers))


def _is_helper(frame: FrameType) -> bool:
    return _module(frame) in _HELPERS or _full_name(frame) in _HELPERS


def _is_library(caller: FrameType, helper: FrameType) -> bool:
    """Whether a library flattens for itself, as opposed to running a helper that a user passed it.

    A library that calls a helper for itself has the helper's name in its code.
    """
    if not _module(caller).startswith(_LIBRARIES):
        return False
    name = _name(helper)
    names = {name} if name.startswith("tree_") else {"jax", "tree", name}
    return name.removeprefix("tree_") not in _HANDED_OVER or names <= {*caller.f_code.co_names}


def _is_condition(frame: FrameType) -> bool:
    """Whether the frame is the update of a conditional wrapper, such as `apply_if_finite`."""
    in_module = _module(frame) == "optax.transforms._conditionality"
    return in_module and _name(frame) in ("update", "update_fn")


def _of_map(function: object, caller: FrameType) -> Wants:
    if function is jax.lax.stop_gradient or function is jax.device_put:
        return Wants.PRIVATE_LEAVES
    in_optax = _module(caller).startswith("optax.") and _name(caller) == "tree_zeros_like"
    is_zeros = function is jnp.zeros_like or (in_optax and caller.f_locals["dtype"] is None)
    return Wants.ZEROS if is_zeros else Wants.MAP


def _skip(frame: FrameType, test: Callable[[FrameType], bool]) -> tuple[list[FrameType], FrameType]:
    """Walks up the stack while frames pass the test. Returns those frames and the next one."""
    skipped = []
    while test(frame) and frame.f_back:
        skipped.append(frame)
        frame = frame.f_back
    return skipped, frame


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _name(frame: FrameType) -> str:
    return frame.f_code.co_name


def _full_name(frame: FrameType) -> str:
    return f"{_module(frame)}.{_name(frame)}"
