"""A replicated table's gradient is summed over the devices that share out the batch."""

from tests.support import output_of

SCRIPT = """
import jax, numpy as np
from jax.sharding import PartitionSpec as P
from tests.support import assert_trees_close
from tests.transformations.operators import LOOKUPS, stacked

mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
for name, operator in LOOKUPS.items():
    table, shards = operator.operands()[0], [operator.operands(seed)[1:] for seed in range(2)]

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
    def total(table, shard):
        return jax.lax.psum(operator.loss(table, *(x[0] for x in shard)), "batch")

    got = jax.jit(jax.value_and_grad(total))(table, stacked(shards))
    loop = lambda table: sum(operator.loss(table, *shard) for shard in shards)
    assert_trees_close(got, jax.jit(jax.value_and_grad(loop))(table))
print("agreed", len(LOOKUPS), "on", jax.device_count())
"""


def test_data_parallel_gradients():
    assert (
        output_of("-c", SCRIPT, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu") == "agreed 7 on 2\n"
    )
