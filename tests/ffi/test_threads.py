"""However it is called, a step neither deadlocks nor changes a bit, and memory stays flat."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_embag as je
from tests.ffi import workload
from tests.support import needs_kernels, output_of

pytestmark = needs_kernels


@pytest.fixture(scope="module")
def digest():
    return workload.digest(workload.train(*workload.operands()))


def test_many_python_threads_at_once(digest):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda _: workload.train(*workload.operands()), range(8))
        assert set(map(workload.digest, results)) == {digest}


@pytest.mark.cpu_kernels
def test_inside_scan_on_several_host_devices():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    table, *rest = workload.operands()

    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P("x"), check_vma=False)
    def on_each(*operands):
        def body(table, _):
            return workload.rowwise_step(table, *operands[1:]), None

        return jax.lax.scan(body, operands[0], length=3)[0][None]

    got = jax.jit(on_each)(table, *rest)
    for _ in range(3):
        table = workload.rowwise_step(table, *rest)
    assert [workload.digest(copy) for copy in np.asarray(got)] == [
        workload.digest(table)
    ] * mesh.size


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("threads", "pinned"), [("1", False), ("7", True)])
def test_any_number_of_threads_even_on_one_core(digest, threads, pinned):
    if pinned and not hasattr(os, "sched_setaffinity"):
        pytest.skip("this system pins no process")
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); " * pinned
    code = "from tests.ffi.workload import *; print(digest(train(*operands())))"
    # XLA sizes its pool from PJRT_NPROC.
    settings = {"PJRT_NPROC": threads, "XLA_FLAGS": os.environ["XLA_FLAGS"]}
    assert output_of("-c", pin + code, **settings).strip() == digest


def resident_megabytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's figures")
def test_memory_is_flat_over_10_000_steps(rng):
    """Long bags and hot rows make the kernels allocate, and there is work for two threads."""
    tx, table = je.optim.rowwise_adagrad(0.01), rng.standard_normal((2000, 256), np.float32)
    ids = jax.device_put(np.minimum(rng.zipf(2.0, (2, 1100)), 1999))

    @jax.jit(donate_argnums=(0, 1))
    def step(table, state, ids):
        gradient = je.sparse_grad(lambda t: (je.embedding_bag(t, ids) ** 2).sum())(table)
        update, state = tx.update(gradient, state)
        return table + update, state

    carried, sizes = (jax.device_put(table), tx.init(table)), []
    for _ in range(11):
        for _ in range(1000):
            carried = step(*carried, ids)
        jax.block_until_ready(carried)
        sizes.append(resident_megabytes())
    # One partial row that was lost in each step would come to 10 MB.
    assert sizes[-1] - sizes[0] < 4, sizes
