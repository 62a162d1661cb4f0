"""Lays tables end to end in a new array, which on the CPU is allocated on huge pages."""

import jax.numpy as jnp

from jax_embag._base.types import Array
from jax_embag._primitives.kernel import Kernel, Result


class _StackTables(Kernel[Array]):
    """The arrays' rows one after another, and then rows of zeros up to `height`.

    XLA's concatenation would put the result on 4 KB memory pages, where random reads are slower.
    """

    cpu_only = True
    native_on_automatic_mesh = False

    def result_types(self, *tables: Array, height: int) -> list[Result]:
        return [Result((height, *tables[0].shape[1:]), tables[0].dtype)]

    def reference(self, *tables: Array, height: int) -> Array:
        padding = height - sum(table.shape[0] for table in tables)
        return jnp.pad(jnp.concatenate(tables), [(0, padding), *[(0, 0)] * (tables[0].ndim - 1)])


stack_tables = _StackTables("stack_tables")
