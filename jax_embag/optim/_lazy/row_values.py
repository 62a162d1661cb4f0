"""The interpreter's values, which stand for the arrays of a program that runs on touched rows.

Untouched rows are never stored. If all their elements hold the same scalar, that scalar is the
value's `rest`, and otherwise `rest` is None. A gradient's `rest` is zero, which is why its norm can
be found from the touched rows.

An array is *short* if it has only the touched rows, and *full* if it has all the table's rows.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.types import Array, ArrayType, PyTree, Shape
from jax_embag._formats.gradients import SortedGrad
from jax_embag._sharding import mesh as meshes
from jax_embag._sparse import touched_rows

# A NumPy scalar if it is known while tracing, a traced scalar, or None.
Rest: TypeAlias = PyTree


class MixesRows(Exception):
    """A result depends on untouched rows, or moves elements between rows."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A table's height and its touched rows. A short array has one row for each run."""

    runs: SortedGrad
    height: int


class Axis(NamedTuple):
    """The axis of an array that runs over a table's rows.

    A row may take several consecutive indices, as it does after `[V, D]` is reshaped to `[V * D]`.
    """

    table: Table
    position: int

    def short(self, shape: Shape) -> Shape:
        return self._resized(shape, self.table.height, self.table.runs.rows.size)

    def full(self, shape: Shape) -> Shape:
        return self._resized(shape, self.table.runs.rows.size, self.table.height)

    def _resized(self, shape: Shape, old: int, new: int) -> Shape:
        at = self.position
        size = new if shape[at] == old else shape[at] // old * new
        return (*shape[:at], size, *shape[at + 1 :])

    def filled(self, short: Array, rest: Rest) -> Array:
        """Returns the short array with `rest` in its padding, which is the rows of unused runs."""
        in_use = self.table.runs.in_use()
        if in_use.size != short.shape[self.position]:
            in_use = jnp.repeat(in_use, short.shape[self.position] // in_use.size)
        others = [i for i in range(short.ndim) if i != self.position]
        return jnp.where(jnp.expand_dims(in_use, others), short, jnp.asarray(rest, short.dtype))

    def gather(self, array: Array) -> Array:
        """Returns the touched rows of a full array."""
        front = jnp.moveaxis(array, self.position, 0)
        by_row = front if len(front) == self.table.height else front.reshape(self.table.height, -1)
        rows = touched_rows.get(self.table.runs, by_row, by_row.dtype)
        short = rows.reshape(self._replace(position=0).short(front.shape))
        return meshes.reshard_like(jnp.moveaxis(short, 0, self.position), array)


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """An array of which only the touched rows are computed."""

    short: Array
    axis: Axis
    rest: Rest = None

    @property
    def full_type(self) -> ArrayType:
        short = meshes.type_of(self.short)
        shape = self.axis.full(short.shape)
        return meshes.result_type(short, shape, short.dtype, meshes.spec_of(short))

    def take(self, axis: Axis) -> Array:
        if axis != self.axis:
            raise MixesRows
        return self.short


@dataclasses.dataclass(frozen=True, eq=False)
class Whole:
    """An ordinary array, with all its elements.

    It may be as large as a table, as zeros or noise can be. A `recipe` then computes the touched
    rows without reading `array`, which becomes dead code.
    """

    array: Array
    rest: Rest = None
    recipe: Callable[[Axis], Array] | None = None

    @classmethod
    def of(cls, array: Array) -> "Whole":
        """Wraps an array. A scalar is also the value's `rest`."""
        array_type = jax.typeof(array)
        if array_type.shape:
            return cls(array)
        if isinstance(array, Array):
            return cls(array, array)
        return cls(array, np.asarray(array, array_type.dtype)[()])

    def take(self, axis: Axis) -> Array:
        """Returns the array's touched rows along an axis."""
        if self.rest is not None:
            short = jnp.broadcast_to(self.rest, axis.short(jnp.shape(self.array)))
            return meshes.vary_together([meshes.reshard_like(short, self.array), self.array])[0]
        return self.recipe(axis) if self.recipe else axis.gather(self.array)


@dataclasses.dataclass(frozen=True, eq=False)
class Mixed:
    """A value that the touched rows do not determine. It is an error only in a result."""

    primitive: str
    source: str  # The line that called the primitive. Empty inside JAX's jitted functions.


Known: TypeAlias = Rows | Whole
Value: TypeAlias = Known | Mixed


def is_zero(rest: Rest) -> bool:
    return isinstance(rest, np.generic) and bool(rest == 0)
