"""Gives live trees and restored dicts one form: nested dicts with strings for keys."""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.promotion import is_float, is_integer
from jax_embag._base.types import Array, HostArray, PyTree, Shape
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._primitives.insert_keys import VocabularyArrays
from jax_embag._validation import known_values
from jax_embag.optim._paths import names_of

Path: TypeAlias = tuple[str, ...]


@dataclasses.dataclass
class Slot:
    """A leaf, whose value can be replaced.

    Attributes:
        value: an array, a quantized table's bytes, or any other leaf.
        quantized: None unless the leaf is a quantized table. Then it is the bits and the width,
            or `()` if the checkpoint did not store them.
    """

    path: Path
    value: Any
    quantized: tuple[int, ...] | None = None

    @property
    def shape(self) -> Shape:
        return tuple(np.shape(self.value))

    def __str__(self) -> str:
        if self.quantized is None:
            return f"{show(self.path)} of shape {self.shape}"
        form = f"with the bits and width {self.quantized} " if self.quantized else ""
        return f"{show(self.path)}, quantized {form}in bytes of shape {self.shape}"

    def require_values(self) -> None:
        if isinstance(self.value, jax.ShapeDtypeStruct):
            raise TypeError(f"{self} is abstract, but its values are needed. Pass real arrays.")

    def on_host(self) -> HostArray:
        self.require_values()
        if not isinstance(self.value, Array):
            return np.asarray(self.value)
        if (array := known_values.on_host(self.value)) is None:
            raise TypeError(
                f"{self} is traced or lies partly in another process, but its rows move on the "
                "host. Call migrate_tables outside jit, on arrays that this process holds whole."
            )
        return array

    def rows_in_use_from(self, start: int) -> int | None:
        """The number of rows from `start` up to the last row that is not all zeros.

        It is None if the leaf is not a matrix whose values this process can read.
        """
        is_table = len(self.shape) == 2 and isinstance(self.value, Array | np.ndarray)
        if not is_table or (array := known_values.on_host(self.value)) is None:
            return None
        return int(np.flatnonzero(array[start:].any(axis=1)).max(initial=-1)) + 1

    def takes_rows_of(self, other: "Slot") -> bool:
        """Whether the two leaves' rows have the same shape and the same quantization, if any."""
        forms = self.quantized, other.quantized
        alike = forms[0] == forms[1] or (None not in forms and () in forms)
        return alike and self.shape[1:] == other.shape[1:]

    def converted(self, array: HostArray) -> HostArray:
        """Converts the array to this leaf's type. Raises if that would change a value."""
        dtype = self.value.dtype
        if array.dtype == dtype:
            return array
        with np.errstate(all="ignore"):
            new = array.astype(dtype)
            back = new.astype(array.dtype)
            is_exact = ((back == array) & ((new < 0) == (array < 0))) | (array != array)
        if not is_exact.all() or (is_float(array.dtype) and not is_float(dtype)):
            raise ValueError(
                f"{self} is {dtype} in fresh, which cannot hold its saved {array.dtype} values. "
                "Make fresh in the saved type, or convert saved with astype first."
            )
        return new

    def store(self, new: Any) -> None:
        """Replaces the value with a copy of `new`, keeping the old value's type and devices."""
        if not hasattr(self.value, "dtype"):
            self.value = new
            return
        if getattr(new, "dtype", None) != self.value.dtype:
            new = self.converted(Slot(self.path, new).on_host())
        if isinstance(self.value, np.ndarray | np.generic):
            self.value = np.array(new)
        elif getattr(self.value, "committed", True) and getattr(self.value, "sharding", None):
            self.value = jax.device_put(new, self.value.sharding, may_alias=False)
        else:  # Stay uncommitted to a device, so that the array can be used with any mesh.
            is_key = jnp.issubdtype(new.dtype, jax.dtypes.prng_key)
            self.value = jnp.array(new if is_key else jax.device_get(new))


class Held(NamedTuple):
    """The leaves of a `HeldRows`, in which `multi_steps` keeps a table's gradients."""

    ids: Slot
    values: Slot


class VocabularySlots(NamedTuple):
    """The leaves of a `Vocabulary`, by their field names in `VocabularyArrays`."""

    arrays: dict[str, Slot]


Node: TypeAlias = Slot | Held | VocabularySlots | dict[str, "Node"]


def show(path: Path) -> str:
    return repr("/".join(path)) if path else "the root"


def nested(tree: PyTree) -> tuple[Node, list[Slot]]:
    """Returns the tree as nested dicts of slots, and those slots in the order of its leaves."""
    top: dict[str, Any] = {}
    slots = []
    for path, leaf in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, QuantizedTable)):
        slots.append(slot := Slot((), leaf))
        if isinstance(leaf, QuantizedTable):
            slot.value, slot.quantized = leaf.packed, (leaf.bits, leaf.features)
        *parents, last = "", *map(str, names_of(path))
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, top)[last] = slot
    return _recognised(top.get("", {}), ()), slots


def _recognised(node: Any, path: Path) -> Node:
    """Sets the slots' paths, and finds the vocabularies, quantized tables and `HeldRows`.

    It goes by a dict's keys, because a checkpoint that is restored without a target has no classes.
    """
    if isinstance(node, Slot):
        node.path = path
        return node
    if node.keys() == {"value"}:  # Flax's wrapper around a variable
        return _recognised(node["value"], path)
    inside: dict[str, Any] = {key: _recognised(x, (*path, key)) for key, x in node.items()}
    if inside.keys() - {"min_count", "evict"} == {"state"}:
        state = inside["state"]
        if isinstance(state, dict) and state.keys() == {*VocabularyArrays._fields}:
            return VocabularySlots(state)
    if not all(isinstance(x, Slot) for x in inside.values()):
        return inside
    if inside.keys() in ({"packed"}, {"packed", "bits", "features"}):
        table: Slot = inside["packed"]
        table.path = path
        table.quantized = tuple(int(inside[x].value) for x in ("bits", "features") if x in inside)
        return table
    if inside.keys() == {*Held._fields}:
        ids, values = inside["ids"], inside["values"]
        if len(ids.shape) == 1 and ids.shape == values.shape[:1] and is_integer(ids.value.dtype):
            return Held(ids, values)
    return inside
