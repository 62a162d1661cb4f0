"""A row-sparse gradient, kept as the factors of a product so that no row is stored for each id.

In both forms, zeroing every array gives a valid gradient that touches no row.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, Arrays, DType, Function, PyTree, Scalar
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.table_sharding import Role, TableSharding

Form = TypeVar("Form", bound="FactoredGrad")
_FLOATS = ("values", "weights", "scale", "run_scales")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FactoredGrad:
    """A gradient with one entry for each id. Entry i stands for `weights[i] * values[bag_ids[i]]`.

    Attributes:
        values: `[B, D]`, float32 or float64; usually a lookup's cotangent.
        bag_ids: int32 `[N]`. An entry whose bag is -1 touches its row, but adds nothing.
        weights: `[N]`, of the values' type, or None for ones.
        argmax: int32 `[B, D]`, for `max`. An entry then adds only the columns in which its bag's
            `argmax` equals its `position_in_bag`.
        position_in_bag: int32 `[N]`.
        scale: a scalar that multiplies everything, or None for 1.
        sharding: the table's. A device holds its shard's columns of `values` and `argmax`. It holds
            all the entries of a `CooGrad`, but of a `SortedGrad` only the runs of its shard's rows.
    """

    values: Array
    bag_ids: Array | None = None
    weights: Array | None = None
    argmax: Array | None = None
    position_in_bag: Array | None = None
    scale: Array | None = None
    sharding: TableSharding | None = jax.tree.static(default=None)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def convert(self, form: type[Form], **changes: Any) -> Form:
        """Builds a `CooGrad` or a `SortedGrad` from this one's common fields and `changes`."""
        shared = {x.name: getattr(self, x.name) for x in dataclasses.fields(FactoredGrad)}
        return form(**shared | changes)

    def astype(self, dtype: DType) -> Self:
        floats = {k: x for k, x in vars(self).items() if k in _FLOATS and x is not None}
        return self.replace(**{k: x.astype(dtype) for k, x in floats.items() if x.dtype != dtype})

    def scaled(self, factor: Scalar) -> Self:
        factor = jnp.asarray(factor, self.values.dtype)
        return self.replace(scale=factor if self.scale is None else self.scale * factor)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CooGrad(FactoredGrad):
    """Entries in any order, as the backward pass gives them.

    Attributes:
        keys: uint32 `[N]`; the row that each entry adds to, plus one. A key of 0 drops its entry.
    """

    bag_ids: Array
    keys: Array

    def sharded_as(self, sharding: TableSharding | None) -> Self:
        """The same entries, placed for a table with this sharding."""

        def place(x: Array) -> Array:
            if sharding and sharding.columns and x.ndim == 2:
                return meshes.reshard(x, sharding.mesh, ((), sharding.columns))
            return meshes.replicate(x)

        placed: Self = jax.tree.map(place, self)
        return placed.replace(sharding=sharding)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SortedGrad(FactoredGrad):
    """Entries sorted by row. The entries of one touched row are a *run*.

    Entries for the rows `[4, 1, 4]` give `count=2`, `rows=[1, 4, V]` and `offsets=[0, 1, 3, 3]`.
    For a sharded table, the arrays of all the row shards are concatenated, and each shard counts
    its rows from 0.

    Attributes:
        count: an int32 scalar; how many of the R runs are in use.
        rows: uint32 `[R]`; the row of each run, rising.
        offsets: int32 `[R + 1]`; each run's first entry. If it is None, there are no entries, and
            run i's sum is `values[i]`.
        run_scales: `[R]`; multiplies each run's sum, or None for ones.
    """

    count: Array
    rows: Array
    offsets: Array | None = None
    run_scales: Array | None = None

    @property
    def spec(self) -> meshes.Spec:
        """The spec of the table, and of an array with a row for each run."""
        return self.sharding.spec(Role.TABLE) if self.sharding else ()

    def in_use(self) -> Array:
        """A mask of the runs that hold a touched row."""
        if self.sharding:
            return _in_use_on_shards(self)
        return jnp.arange(self.rows.size, dtype=np.int32) < self.count

    def joint_scales(self) -> Array | None:
        """The product of `scale` and `run_scales`, or None if both are absent."""
        if self.scale is None or self.run_scales is None:
            return self.run_scales if self.scale is None else self.scale
        return self.scale * self.run_scales

    def reshard(self, x: Array) -> Array:
        """Shards `x` like the table. `x` is optimizer state, or has a row for each run."""
        if self.sharding is None:
            return x
        return meshes.reshard(x, self.sharding.mesh, self.spec[: x.ndim])

    def with_sums(self, sums: Array) -> "SortedGrad":
        """The gradient that adds these `[R, D]` values to the same rows."""
        return SortedGrad(count=self.count, rows=self.rows, values=sums, sharding=self.sharding)

    def with_row_values(self, values: Array) -> "SortedGrad":
        """`with_sums` for `[R, 1]` values, which are not split by columns even if the table is."""
        sharding = self.sharding and dataclasses.replace(self.sharding, columns=())
        return self.with_sums(values).replace(sharding=sharding)

    def map_shards(
        self,
        function: Function,
        operands: Sequence[PyTree],
        in_specs: meshes.OperandSpecs,
        out_specs: Sequence[meshes.Spec],
        table: TableSharding | None = None,
    ) -> Arrays:
        """Calls `function(runs, *operands)` on each device, with the runs that the device holds.

        If the runs are not sharded, `table` gives the mesh. Each device then gets all the runs,
        but only its shard's columns of them.
        """
        sharding = self.sharding or table or TableSharding(None)
        rows = sharding.rows if self.sharding else ()

        def spec_of(leaf: Array) -> meshes.Spec:
            is_cotangent = leaf.ndim == 2 and self.offsets is not None
            return () if is_cotangent else rows, sharding.columns

        def on_device(runs: SortedGrad, *shards: PyTree) -> PyTree:
            return function(runs.replace(count=runs.count.reshape(()), sharding=None), *shards)

        specs = spec_of, *in_specs
        return meshes.map_shards(on_device, sharding.mesh, (self, *operands), specs, out_specs)


Gradient = CooGrad | SortedGrad


@always_jit()
def _in_use_on_shards(runs: SortedGrad) -> Array:
    return runs.map_shards(SortedGrad.in_use, (), (), [runs.spec[:1]])[0]
