"""Which parameter holds each of a layer's tables, and how tables move into and out of stacks."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_embag._base.jit import always_jit
from jax_embag._base.limits import check_limits
from jax_embag._base.promotion import canonical, common_type
from jax_embag._base.types import AnyArray, Array
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._formats.stack_names import stack_name, without_digest
from jax_embag._formats.table_input import TableInput, as_looked_up
from jax_embag._layers.key_specs import for_digest
from jax_embag._layers.specs import Shape, TableSpec
from jax_embag._ops.feature_lookup import Place
from jax_embag._primitives.stack_tables import stack_tables
from jax_embag._sharding import mesh as meshes
from jax_embag._validation.arrays import as_array, describe, is_traced

# A stack's height is a multiple of this, so that its rows can be sharded. Checkpoints depend on it.
_HEIGHT_MULTIPLE = 128
# The CPU kernels ask for huge pages only for arrays of at least this size.
_HUGE_PAGE_BYTES = 4 << 20

OTHER_TABLES = (
    "A stack's name stands for the names, heights and keys of its tables. Move a checkpoint of "
    "other tables, or one whose stacks have no digest, into new parameters with migrate_tables."
)


class Stacks:
    """Lays the tables of each width end to end, in the order of their sorted names.

    Attributes:
        tables: each table's spec.
        places: where each table lies.
        members: the tables in each stack, in order.
        shapes: each stack's shape.
    """

    def __init__(self, tables: Mapping[str, TableSpec]) -> None:
        by_width: dict[int, dict[str, int]] = {}
        for name, spec in sorted(tables.items()):
            by_width.setdefault(spec.features, {})[name] = spec.num_embeddings
        keys = {name: for_digest(spec.keys) for name, spec in tables.items()}
        self.tables = tables
        self.places: dict[str, Place] = {}
        self.members: dict[str, list[str]] = {}
        self.shapes: dict[str, Shape] = {}
        for width, heights in by_width.items():
            parameter, used = stack_name(width, heights, keys), 0
            for name, height in heights.items():
                self.places[name] = Place(parameter, used, height)
                used += height
            self.members[parameter] = list(heights)
            self.shapes[parameter] = used + -used % _HEIGHT_MULTIPLE, width
            check_limits(num_rows=self.shapes[parameter][0], context=f" in {parameter}")

    def checked(self, params: Mapping[str, TableInput]) -> dict[str, AnyArray]:
        """Returns the stacks, and refuses a wrong shape, with which ids would read wrong tables."""
        stacks = {
            x: as_looked_up(params[x], x) for x in _require_keys(params, self.shapes, "params")
        }
        for name, stack in stacks.items():
            if stack.shape != self.shapes[name]:
                raise ValueError(
                    f"{name} is {describe(stack)}, but its tables take {self.shapes[name]}. To "
                    "resize a table, change its TableSpec and call migrate_tables."
                )
        return stacks

    def stack(self, tables: Mapping[str, TableInput]) -> dict[str, Array]:
        _require_keys(tables, self.places, "tables", only=True)
        stacks = {}
        for parameter, names in self.members.items():
            arrays = [
                _with_rows(tables[x], f"The table {x!r}", self.places[x].height) for x in names
            ]
            for name, array in zip(names, arrays, strict=True):
                if array.shape[1:] != arrays[0].shape[1:]:
                    raise ValueError(
                        f"The tables {names[0]!r} and {name!r} share {parameter}, but are "
                        f"{describe(arrays[0])} and {describe(array)}. Their rows must be alike."
                    )
            stacks[parameter] = stack_rows(arrays, self.shapes[parameter][0])
        return stacks

    def unstack(self, params: Mapping[str, TableInput]) -> dict[str, Array]:
        tables: dict[str, Array] = {}
        for parameter in _require_keys(params, self.shapes, "params"):
            stack = _with_rows(params[parameter], parameter, self.shapes[parameter][0])
            names = self.members[parameter]
            (array,), form = jax.tree.flatten(stack)
            parts = _split_rows(array, tuple(self.places[name].height for name in names))
            parts = [jax.tree.unflatten(form, [part]) for part in parts]
            tables.update(zip(names, parts, strict=True))
        return dict(sorted(tables.items()))


def _require_keys(
    given: Mapping[str, object], wanted: Mapping[str, object], what: str, only: bool = False
) -> list[str]:
    # NNX's State is no dict, but it is a Mapping.
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict of arrays, but got {type(given).__name__}.")
    if missing := [name for name in wanted if name not in given]:
        hint = f" {OTHER_TABLES}" if without_digest(missing[0]) else ""
        raise ValueError(f"{what} lacks {missing}. It has {list(given)}.{hint}")
    if only and (unknown := [name for name in given if name not in wanted]):
        raise ValueError(
            f"{what} has {unknown}, which would be lost: the tables are {list(wanted)}."
        )
    return list(wanted)


def _with_rows(value: TableInput, name: str, height: int) -> Any:
    array = value.checked(name) if isinstance(value, QuantizedTable) else as_array(value, name)
    if array.shape[:1] != (height,):
        raise ValueError(f"{name} must have {height} rows, but is {describe(array)}.")
    return array


def stack_rows(tables: Sequence[Any], height: int) -> Any:
    """Concatenates the tables, and pads them with zeros to `height`, sharded like the first."""
    if len(sizes := {getattr(table, "bits", "floats") for table in tables}) > 1:
        raise ValueError(
            f"The tables of one width share a stack, but have {sorted(map(str, sizes))} for their "
            "bits. Quantize all of them alike, or none."
        )
    # JAX may read a NumPy array in place, so the copy must end before the caller can change it.
    stacked = _stack_rows(jax.tree.leaves(list(tables)), height)
    stacked = stacked if is_traced(stacked) else stacked.block_until_ready()
    return jax.tree.map(lambda _: stacked, tables[0])


@always_jit(1)
def _stack_rows(arrays: list[Array], height: int) -> Array:
    dtype = common_type(dict.fromkeys(x.dtype for x in arrays))
    arrays = [x.astype(dtype) for x in arrays]
    if (mesh := meshes.explicit_mesh(arrays)) is None:
        return stack_tables(*arrays, height=height)
    spec = meshes.spec_of(arrays[0])
    gathered = [meshes.reshard(x, mesh, ((), *spec[1:])) for x in arrays]
    return meshes.reshard(stack_tables.reference(*gathered, height=height), mesh, spec)


@always_jit(1)
def _split_rows(stack: Array, heights: tuple[int, ...]) -> list[Array]:
    """Splits a stack. A table is sharded like it, or not by rows if the shards would be uneven."""
    mesh, spec = meshes.explicit_mesh([stack]), meshes.spec_of(stack)
    gathered = meshes.reshard(stack, mesh, ((), *spec[1:]))
    shards = meshes.num_shards(mesh, spec[0])
    tables = jax.lax.split(gathered, [*heights, len(stack) - sum(heights)])[:-1]
    return [x if len(x) % shards else meshes.reshard(x, mesh, spec) for x in tables]


def wants_huge_pages(table: AnyArray) -> bool:
    """Whether the table is large, and lies in the CPU's memory as one array."""
    if table.size * canonical(table.dtype).itemsize < _HUGE_PAGE_BYTES:
        return False
    if is_traced(table) or not isinstance(table, Array):
        return jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().empty
    return [device.platform for device in table.devices()] == ["cpu"]
