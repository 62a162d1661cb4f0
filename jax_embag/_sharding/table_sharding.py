"""How a table, and the bags that are looked up in it, are sharded. Lookups and updates share it."""

import dataclasses
import enum
from typing import Self

from jax.sharding import AbstractMesh

from jax_embag._base.types import Shaped
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.mesh import Axes, Spec


class Role(enum.Enum):
    """The part that an array plays in a lookup, which fixes its shape and its sharding."""

    TABLE = enum.auto()  # [V, D]
    PER_ID = enum.auto()  # shaped like the ids
    PER_BAG = enum.auto()  # [B]
    POOLED = enum.auto()  # [B, D]
    ARGMAX = enum.auto()  # int32 [B, D]: the position in its bag of the id that gave each maximum


@dataclasses.dataclass(frozen=True)
class TableSharding:
    """The mesh axes that shard a table's rows, its columns, and a lookup's bags."""

    mesh: AbstractMesh | None
    rows: Axes = ()
    columns: Axes = ()
    bags: Axes = ()

    @classmethod
    def of(cls, table: Shaped) -> Self | None:
        """The sharding in a table's type, or None if every device holds the whole table."""
        mesh, spec = meshes.explicit_mesh([table]), meshes.spec_of(table)
        if mesh is None or not any(spec):
            return None
        if len(spec) > 2 and any(spec[1:]):
            raise ValueError(
                f"An array of shape {table.shape} is split over {spec}, but row-sparse updates of "
                "an array with more than two axes need it split along the first alone. Place it "
                "with P(axis), or reshape it to [rows, columns]."
            )
        return cls(mesh, *spec[:2])

    @classmethod
    def of_columns(cls, array: Shaped) -> Self | None:
        """How a matrix's columns are sharded, or None if they are not."""
        mesh, spec = meshes.explicit_mesh([array]), meshes.spec_of(array)
        return cls(mesh, columns=spec[1]) if mesh and len(spec) == 2 and spec[1] else None

    def rows_per_shard(self, num_rows: int) -> int:
        return num_rows // meshes.num_shards(self.mesh, self.rows)

    def spec(self, role: Role) -> Spec:
        if role is Role.TABLE:
            return self.rows, self.columns
        if role in (Role.PER_ID, Role.PER_BAG):
            return (self.bags,)
        return self.bags, meshes.without(self.columns, self.bags)
