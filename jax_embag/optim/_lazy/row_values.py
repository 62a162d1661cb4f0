"""What stands for each value of a program that runs on touched rows.

Untouched rows are never stored. A value's `rest` is the one scalar that all their elements hold, or
None if they differ. A gradient's is zero, so its norm can be found from the touched rows.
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
    """Which of a table's rows are touched. An array of them has one row for each run."""

    runs: SortedGrad
    height: int


class Axis(NamedTuple):
    """An axis that runs over a table's rows. After a reshape, each row may have several places."""

    table: Table
    position: int

    def short(self, shape: Shape) -> Shape:
        """An array's shape when it holds only the touched rows."""
        return self._resized(shape, self.table.height, self.table.runs.rows.size)

    def full(self, shape: Shape) -> Shape:
        return self._resized(shape, self.table.runs.rows.size, self.table.height)

    def _resized(self, shape: Shape, old: int, new: int) -> Shape:
        at = self.position
        size = new if shape[at] == old else shape[at] // old * new
        return (*shape[:at], size, *shape[at + 1 :])

    def filled(self, short: Array, rest: Rest) -> Array:
        """The array with `rest` in the places of unused runs."""
        in_use = self.table.runs.in_use()
        if in_use.size != short.shape[self.position]:
            in_use = jnp.repeat(in_use, short.shape[self.position] // in_use.size)
        others = [i for i in range(short.ndim) if i != self.position]
        return jnp.where(jnp.expand_dims(in_use, others), short, jnp.asarray(rest, short.dtype))

    def gather(self, array: Array) -> Array:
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
        own = meshes.type_of(self.short)
        return meshes.result_type(own, self.axis.full(own.shape), own.dtype, meshes.spec_of(own))

    def take(self, axis: Axis) -> Array:
        if axis != self.axis:
            raise MixesRows
        return self.short


@dataclasses.dataclass(frozen=True, eq=False)
class Whole:
    """An ordinary array. If it is as large as a table, `recipe` makes its rows without it."""

    array: Array
    rest: Rest = None
    recipe: Callable[[Axis], Array] | None = None

    @classmethod
    def of(cls, array: Array) -> "Whole":
        own = jax.typeof(array)
        if own.shape:
            return cls(array)
        return cls(array, array if isinstance(array, Array) else np.asarray(array, own.dtype)[()])

    def take(self, axis: Axis) -> Array:
        """Its touched rows along an axis."""
        if self.rest is not None:
            short = jnp.broadcast_to(self.rest, axis.short(jnp.shape(self.array)))
            return meshes.vary_together([meshes.reshard_like(short, self.array), self.array])[0]
        return self.recipe(axis) if self.recipe else axis.gather(self.array)


@dataclasses.dataclass(frozen=True, eq=False)
class Mixed:
    """A value that the touched rows do not determine. It matters only if a result uses it."""

    primitive: str
    source: str  # where it was called; empty inside one of JAX's own jitted functions


Known: TypeAlias = Rows | Whole
Value: TypeAlias = Known | Mixed


def is_zero(rest: Rest) -> bool:
    return isinstance(rest, np.generic) and bool(rest == 0)
