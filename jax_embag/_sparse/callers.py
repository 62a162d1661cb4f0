"""Reads the call stack to tell who is flattening a `SparseRows`.

JAX's transformations need its private leaves: ids, cotangents and factors. Anyone else takes leaves
for the gradient's elements, and would compute a wrong number from those. JAX asks both through one
method, so only the stack tells them apart. A true leaf is no way out: it would break the results of
`vmap`, `scan` and `all_gather`.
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
# The functions in `tree_util` that flatten. Under other frames, `jit`'s C++ dispatch does.
_FLATTEN = {
    *("tree_flatten", "tree_flatten_with_path", "tree_leaves", "tree_structure"),
    *("tree_map", "<listcomp>"),  # for a map's further trees
}
# These modules, and one function, work for whoever called them.
_HELPERS = {
    *(_TREE_UTIL, "jax._src.tree", "jax._src.flatten_util", "jax_embag.tree"),
    *("equinox._filters", "equinox.internal._omega", "equinox._tree.tree_equal"),
}
# These get the private leaves. They only move them, or fail on the key leaf.
_LIBRARIES = (
    *("jax._src.", "jax_embag.", "equinox."),
    *("flax.core.", "flax.jax_utils", "flax.linen.", "flax.nnx."),
)
# The exceptions: these would add up the keys too, fail on an assertion, or hand the leaves out.
_REFUSED = re.compile(
    r"jax._src.lax.parallel.\w*p(sum|mean|max|min)|jax._src.scipy|flax.nnx.graphlib._flatten_pytree"
)
# A user may hand these to a library, as in `jax.jit(ravel_pytree)`.
_HANDED_OVER = {"all", "leaves", "map", "map_with_path", "ravel_pytree", "reduce"}


class Wants(enum.Enum):
    """What a caller is after."""

    PRIVATE_LEAVES = enum.auto()
    # The rest do not know a `SparseRows`, but the next three can be served without a dense array.
    ZEROS = enum.auto()  # `zeros_like` of each leaf, as in `optax.set_to_zero`
    FINITENESS = enum.auto()  # the test in `optax.apply_if_finite`
    BRANCH = enum.auto()  # a result of the `cond` in that and in optax's other conditions
    STRUCTURE = enum.auto()
    PATHS = enum.auto()
    MAP = enum.auto()
    LEAVES = enum.auto()
    REFUSED = enum.auto()  # see `_REFUSED`


def wants() -> Wants:
    """Only the methods that JAX calls to flatten may call this."""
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
    """Warns at the line that used the helpers to flatten or unflatten a `SparseRows`."""
    own, start = _skip(sys._getframe(), lambda x: _module(x).startswith("jax_embag._sparse."))
    helpers, _ = _skip(start, _is_helper)
    warnings.warn(warning, stacklevel=1 + len(own) + len(helpers))


def _is_helper(frame: FrameType) -> bool:
    return _module(frame) in _HELPERS or _full_name(frame) in _HELPERS


def _is_library(caller: FrameType, helper: FrameType) -> bool:
    """Whether a library called the helper for its own ends. If so, its code names the helper."""
    if not _module(caller).startswith(_LIBRARIES):
        return False
    name = _name(helper)
    names = {name} if name.startswith("tree_") else {"jax", "tree", name}
    return name.removeprefix("tree_") not in _HANDED_OVER or names <= {*caller.f_code.co_names}


def _is_condition(frame: FrameType) -> bool:
    in_module = _module(frame) == "optax.transforms._conditionality"
    return in_module and _name(frame) in ("update", "update_fn")


def _of_map(function: object, caller: FrameType) -> Wants:
    if function is jax.lax.stop_gradient or function is jax.device_put:
        return Wants.PRIVATE_LEAVES
    in_optax = _module(caller).startswith("optax.") and _name(caller) == "tree_zeros_like"
    is_zeros = function is jnp.zeros_like or (in_optax and caller.f_locals["dtype"] is None)
    return Wants.ZEROS if is_zeros else Wants.MAP


def _skip(frame: FrameType, test: Callable[[FrameType], bool]) -> tuple[list[FrameType], FrameType]:
    """This frame and its callers while they pass the test, and the frame beyond them."""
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
