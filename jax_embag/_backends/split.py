"""How a table, and so its row-sparse gradient, is split over a mesh's explicit axes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_embag import _compat, _mesh
from jax_embag._mesh import Axes, Spec


@dataclasses.dataclass(frozen=True)
class Split:
    mesh: Any
    rows: Axes
    columns: Axes

    @classmethod
    def of(cls, table: Any) -> "Split | None":
        """None if every device holds the whole table, as far as its type tells."""
        spec = _mesh.spec_of(table)
        if not any(spec):
            return None
        if len(spec) > 2 and any(spec[1:]):
            raise ValueError(
                f"An array of shape {table.shape} is split over {spec}, but row-sparse updates of "
                "an array with more than two axes need it split along the first alone. Place it "
                "with P(axis), or reshape it to [rows, columns]."
            )
        return cls(_mesh.explicit_mesh([table]), spec[0], spec[1] if len(spec) == 2 else ())

    @property
    def num_shards(self) -> int:
        """How many shards the rows make."""
        return _mesh.count(self.mesh, self.rows)

    def spec(self, ndim: int) -> Spec:
        """That of the table, of its state, and of any array with a row for each run."""
        return (self.rows, self.columns)[:ndim]

    def placed(self, x: Any) -> Any:
        return _mesh.placed(x, self.mesh, self.spec(x.ndim))

    def each(self, function: Callable[..., Any], args: Any, ndims: Sequence[int]) -> Sequence[Any]:
        """Calls it on each device's part of `args`. Its results are parts of arrays of `ndims`."""
        leaves, tree = _compat.flatten(args)

        def on_shard(*own: jax.Array) -> list[Any]:
            return jax.tree.leaves(function(*tree.unflatten(own)))

        def run(*arrays: jax.Array) -> Sequence[jax.Array]:
            in_specs, out_specs = [*map(_mesh.spec_of, arrays)], [*map(self.spec, ndims)]
            return _mesh.on_each_shard(on_shard, self.mesh, arrays, in_specs, out_specs)

        results: Sequence[Any] = jax.jit(run)(*leaves)
        return results
