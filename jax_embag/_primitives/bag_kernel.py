"""`BagKernel`: derives a bag kernel's types, `vmap` rule and sharding from its arrays' roles."""

import dataclasses
import functools
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_embag._base.limits import fits_int32
from jax_embag._base.types import Array, Arrays, DType, Function, PyTree, Shaped
from jax_embag._ffi.platforms import Call, Platform, Work, height_operand
from jax_embag._formats.bag_csr import NO_ROW, BagCSR
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._primitives.bag_batching import fold_elements, fold_parts, merge_leading
from jax_embag._primitives.kernel import (
    Kernel,
    Operands,
    Output,
    Result,
    batch_to_front,
)
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout
from jax_embag._sharding.table_sharding import Role, TableSharding

_INT32 = np.dtype(np.int32)


class BagKernel(Kernel[Output]):
    """A kernel that is called as `kernel(bags, *operands, dtype=...)`. An operand may be None.

    Attributes:
        operand_roles: the role of each operand after the bags. The first gives the width.
            A table comes first, and may be a `QuantizedTable`.
        result_roles: the role of each result. Results have `dtype`; an argmax or a count is int32.
        mixes_bags: whether a result depends on all the bags, as a table's gradient does.
        scatters: whether the result is a sum for each bag, so `combine` can use `psum_scatter`.
    """

    operand_roles: ClassVar[tuple[Role, ...]] = ()
    result_roles: ClassVar[tuple[Role, ...]]
    mixes_bags: ClassVar[bool] = False
    scatters: ClassVar[bool] = False
    num_constant_operands = 1

    def prepare(self, operands: Operands) -> Operands:
        """Shards each operand as its role requires, so that it matches its cotangent's sharding."""
        sharding = self._sharding(Layout.of(operands), *operands)
        operands = meshes.place(operands, sharding.mesh, self._specs(sharding))
        return super().prepare(operands)

    def result_types(
        self, bags: BagCSR, *operands: Shaped, dtype: DType = _INT32, **_: object
    ) -> list[Result]:
        width = operands[0].shape[1:] if operands else ()
        shapes = {
            Role.TABLE: (bags.num_rows, *width),
            Role.PER_ID: bags.ids.shape,
            Role.PER_BAG: (bags.num_bags,),
        }
        sharding = self._sharding(Layout.of(bags.ids), bags, *operands)
        return [
            Result(
                shapes.get(role, (bags.num_bags, *width)),
                _INT32 if role is Role.ARGMAX else dtype,
                sharding.spec(role),
            )
            for role in self.result_roles
        ]

    def batch(self, operands: Operands, axes: Operands, **params: object) -> PyTree:
        """Calls the kernel once, on the bags of all the elements together."""
        has_table = Role.TABLE in self.operand_roles
        table_axis = next(iter(jax.tree.leaves(axes[1])), None) if has_table else None
        self._refuse_stacked_row_shards(operands, table_axis)
        shared = has_table and table_axis is None  # All elements read it, so it is not broadcast.
        axes = (axes[0], None, *axes[2:]) if shared else axes
        mapped = (operands[0], None, *operands[2:]) if shared else operands
        bags, *batched = batch_to_front(mapped, axes)
        stack_tables = self.mixes_bags or (has_table and not shared)
        # Flat ids with offsets become parts, and so keep their batch axis.
        kept = (Role.PER_ID,) if bags.in_parts else ()
        folded = [
            x if y is None else y if role in kept else jax.tree.map(merge_leading, y)
            for role, x, y in zip(self.operand_roles, operands[1:], batched, strict=True)
        ]
        output = self(fold_elements(bags, stack_tables=stack_tables), *folded, **params)

        element = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), bags)
        lengths = {Role.TABLE: element.num_rows, Role.PER_ID: element.ids.shape[0]}
        results = []
        for role, x in zip(self.result_roles, jax.tree.leaves(output), strict=True):
            leading = bags.ids.shape[0], lengths.get(role, element.num_bags)
            results.append(x if role in kept else meshes.reshape_leading(x, leading, x.ndim - 1))
        return self.as_output(results), 0

    def partition(
        self, run: Function, layout: Layout, bags: BagCSR, *operands: PyTree, **params: Any
    ) -> Output:
        """Runs the kernel on each shard of the table, and has `combine` join the results."""
        sharding = self._sharding(layout, bags, *operands)
        # Devices that hold shards of one table must all see the same ids.
        bag_axes = meshes.without(sharding.bags, sharding.rows + sharding.columns)
        # For a table's gradient, devices exchange whichever is smaller: it, or the cotangents.
        if self.mixes_bags and not (Role.TABLE in self.result_roles and bags.table_is_short):
            bag_axes = ()
        before = dataclasses.replace(sharding, bags=bag_axes)
        after = dataclasses.replace(sharding, bags=bag_axes + self._scattered_axes(sharding))
        on_shard = functools.partial(self._on_shard, before if self.mixes_bags else sharding, run)
        results = meshes.map_shards(
            functools.partial(self._on_joined_parts, on_shard, **params),
            sharding.mesh,
            (bags, *operands),
            self._specs(before),
            [*map(after.spec, self.result_roles)],
        )
        results = meshes.place(results, sharding.mesh, [*map(sharding.spec, self.result_roles)])
        if bags.in_parts and self.result_roles[0] is Role.POOLED:
            results[0] = bags.where_offsets_valid(results[0], jnp.nan)
        return self.as_output(results)

    def combine(
        self, part: Output, bags: BagCSR, sharding: TableSharding, /, *_: Any, **params: Any
    ) -> Output:
        """Combines the shards' partial results into the full table's. By default it sums them."""
        total = cast(Array, part)
        if scattered := self._scattered_axes(sharding):
            total = jax.lax.psum_scatter(total, scattered, tiled=True)
        summed = meshes.without(self._reduced_axes(sharding), scattered)
        return cast(Output, jax.lax.psum(total, summed))

    def native(self, call: Call, bags: BagCSR, /, *operands: Any, **params: Any) -> Arrays:
        """Calls the handler. A kernel with no operand but the bags is sent the table's height."""
        return self.send(call, bags, *operands or [height_operand(bags.num_rows)])

    def send(self, call: Call, bags: BagCSR, *operands: Any, **attributes: Any) -> Arrays:
        """Calls the handler, and sizes its scratch memory for sums of rows of this width."""
        wide = bags.accumulation_dtype(call.results[0].dtype, *operands)
        width = operands[0].shape[1] if self.operand_roles and operands[0] is not None else 1
        longest = bags.ids.shape[1] if bags.offsets is None and not self.mixes_bags else None
        work = Work(bags.ids.size, width * wide.itemsize, longest)
        if isinstance(table := operands[0], QuantizedTable):
            attributes |= {"bits": np.int64(table.bits), "width": np.int64(table.features)}
            operands = table.packed, *operands[1:]
        return call_on_bags(call, bags, *operands, work=work, **attributes)

    def _on_joined_parts(self, run: Function, bags: BagCSR, *xs: PyTree, **params: Any) -> Arrays:
        """Calls `run` on the parts that a device holds, as one batch."""
        if not bags.in_parts:
            return jax.tree.leaves(run(bags, *xs, **params))
        flat = [
            x.ravel() if role is Role.PER_ID and x is not None else x
            for role, x in zip(self.operand_roles, xs, strict=True)
        ]
        results = jax.tree.leaves(run(fold_parts(bags), *flat, **params))
        pairs = zip(results, self.result_roles, strict=True)
        return [x.reshape(bags.ids.shape) if role is Role.PER_ID else x for x, role in pairs]

    def _on_shard(
        self, sharding: TableSharding, run: Function, bags: BagCSR, *xs: PyTree, **params: Any
    ) -> PyTree:
        local = local_bags(sharding, bags)
        if not self._reduced_axes(sharding):
            return run(local, *xs, **params)
        dtype = params.pop("dtype")  # The shards' results are combined before they are rounded.
        part = run(local, *xs, dtype=bags.accumulation_dtype(dtype, *xs), **params)
        first, *argmax = jax.tree.leaves(self.combine(part, bags, sharding, **params))
        return first.astype(dtype), argmax

    def _reduced_axes(self, sharding: TableSharding) -> meshes.Axes:
        """The mesh axes along which each device computes only a term of the result."""
        if Role.TABLE in self.result_roles:
            return sharding.bags
        if Role.TABLE not in self.operand_roles:
            return ()
        return sharding.rows + (sharding.columns if Role.PER_ID in self.result_roles else ())

    def _scattered_axes(self, sharding: TableSharding) -> meshes.Axes:
        """The mesh axes that shard both rows and bags. A device keeps only its bags' sums."""
        return tuple(axis for axis in sharding.bags if self.scatters and axis in sharding.rows)

    def _sharding(self, layout: Layout, bags: BagCSR, *operands: PyTree) -> TableSharding:
        sharding = TableSharding(layout.mesh)
        if layout.mesh is None:
            return sharding
        if Role.TABLE in self.operand_roles:
            (stored,) = jax.tree.leaves(operands[0])  # for a quantized table, its bytes
            sharding = layout.table(stored.shape, TableSharding.of(stored))
            if isinstance(operands[0], QuantizedTable):
                sharding = dataclasses.replace(sharding, columns=())
        elif Role.TABLE in self.result_roles:
            sharding = layout.table((bags.num_rows, operands[0].shape[1]), bags.table_sharding)
        if bags.offsets is not None and not bags.in_parts:
            return sharding
        return dataclasses.replace(sharding, bags=layout.bag_axes(bags.ids.shape[0], bags.bag_axes))

    def _specs(self, sharding: TableSharding) -> list[meshes.Spec]:
        """The specs of the bags, and of each operand after them."""
        return [*map(sharding.spec, (Role.PER_ID, *self.operand_roles))]

    def _refuse_stacked_row_shards(self, operands: Operands, table_axis: int | None) -> None:
        """Raises if `vmap` would concatenate row-sharded tables, which would move every shard."""
        sharding = operands[0].table_sharding
        rows = sharding.rows if sharding and Role.TABLE in self.result_roles else ()
        if table_axis is not None:
            rows = meshes.spec_of(operands[1])[table_axis == 0]
        if rows:
            raise ValueError(
                "vmap asks for a table, or a dense gradient, for each of its elements, but their "
                f"rows are split over {rows}. Split the table by columns, with P(None, axis), or "
                "split the array of tables along the mapped axis."
            )


def local_bags(sharding: TableSharding, bags: BagCSR) -> BagCSR:
    """Renumbers the ids for this device's shard of rows. Ids of other shards become padding."""
    if not sharding.rows:
        return bags
    height = sharding.rows_per_shard(bags.num_rows)
    ids = bags.ids - meshes.shard_start(sharding.rows, height, bags.ids.dtype)
    ids = jnp.where(bags.valid_mask() & (ids >= 0) & (ids < height), ids, NO_ROW)
    return bags.replace(ids=ids, num_rows=height, padding=NO_ROW, nan_on_bad_id=False)


def call_on_bags(call: Call, bags: BagCSR, *operands: Array | None, **attributes: Any) -> Arrays:
    """Makes the call, with the operands and attributes that describe the bags added."""
    attributes |= {"has_padding": bags.padding is not None, "padding": np.int64(bags.padding or 0)}
    attributes |= {"nan_on_bad_id": bags.nan_on_bad_id, "offsets_checked": bags.offsets_checked}
    return call(native_ids(call.platform, bags), bags.offsets, *operands, **attributes)


def native_ids(platform: Platform, bags: BagCSR) -> Array:
    """Narrows int64 ids where that is faster. An id outside the table stays outside it."""
    if bags.ids.dtype == np.int32 or not (platform.prefers_int32 and fits_int32(bags.num_rows)):
        return bags.ids
    return jnp.clip(bags.ids, np.iinfo(np.int32).min, np.iinfo(np.int32).max).astype(np.int32)
