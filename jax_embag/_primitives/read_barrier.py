"""Makes the write into a table wait for the reads of it.

XLA updates a donated table in place only if the write depends on every read of it. Otherwise it
copies the table, twice. On the CPU, jax 0.10.2 removes an `optimization_barrier` before that check,
so the barrier here is a custom call, which XLA cannot see through.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_embag._base import compat
from jax_embag._base.jit import always_jit
from jax_embag._base.types import Array, Arrays, Function, PyTree
from jax_embag._primitives.kernel import Kernel, Operands, Result, batch_to_front
from jax_embag._sharding import mesh as meshes
from jax_embag._sharding.layout import Layout


class _ReadBarrier(Kernel[Array]):
    """A float32 1 that is ready only once its operands are. Scale an update by it."""

    def prepare(self, operands: Operands) -> Operands:
        """Skips `vary_together`: in `shard_map`, a varying operand must not make the 1 vary."""
        return operands

    def result_types(self, *_: Array) -> list[Result]:
        return [Result((), np.dtype(np.float32))]

    def reference(self, *arrays: Array) -> Array:
        return jnp.asarray(jax.lax.optimization_barrier((jnp.ones((), np.float32), arrays))[0])

    def jvp(self, operands: Operands, _: Operands) -> PyTree:
        return self(*operands), None

    def batch(self, operands: Operands, _: Operands) -> PyTree:
        return self(*operands), None

    def partition(self, run: Function, layout: Layout, *arrays: Array) -> Array:
        """Each device waits for the shards that it holds."""
        if layout.is_guessed:  # The sharding is unknown, so wait for one element of each array.
            corners = (jax.lax.slice(x, (0,) * x.ndim, (1,) * x.ndim) for x in arrays if x.size)
            arrays = tuple(corners) or arrays
        return meshes.map_shards(run, layout.mesh, arrays, [meshes.spec_of] * len(arrays), [()])[0]


class _WaitIfUsed(Kernel[Arrays]):
    """Returns `scalar` and `read` unchanged. If the program uses `read`, the scalar waits for it.

    Otherwise JAX's dead-code elimination removes `read` and the work that computes it, which a
    plain `read_barrier` would keep alive.
    """

    has_native = False
    multiple_results = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        compat.define_dce_rule(self.primitive, self._drop_unused_read)

    def prepare(self, operands: Operands) -> Operands:
        scalar, *read = operands
        return super().prepare([meshes.reshard(scalar, meshes.explicit_mesh(read)), *read])

    def result_types(self, *arrays: Array) -> list[Result]:
        return [*map(Result.like, arrays)]

    def reference(self, scalar: Array, *read: Array) -> Arrays:
        return [scalar * read_barrier(*read).astype(scalar.dtype) if read else scalar, *read]

    def jvp(self, primals: Operands, tangents: Operands) -> PyTree:
        return self(*primals), tangents

    def batch(self, operands: Operands, axes: Operands) -> PyTree:
        return self(*batch_to_front(operands, axes)), 0

    def _drop_unused_read(
        self, used: Sequence[bool], eqn: JaxprEqn
    ) -> tuple[list[bool], JaxprEqn | None]:
        if not any(used):
            return list(used), None
        if used[-1]:
            return [True] * len(used), eqn
        alone = eqn.replace(invars=eqn.invars[:1], outvars=eqn.outvars[:1])
        return [True, False], alone.replace(params={"tree": jax.tree.structure((0,))})


read_barrier = _ReadBarrier("read_barrier")
# Outside `jit`, `prepare` could not move the scalar to a mesh that has not been set.
wait_if_used = always_jit()(_WaitIfUsed("wait_if_used").__call__)
