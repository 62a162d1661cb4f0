"""Advice about huge pages changes no value, and can be turned off."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.support import assert_equal, needs_kernels, output_of

pytestmark = needs_kernels

# Prints whether the system grants a move, and the megabytes that lookups then move.
VISITS = """
import ctypes, mmap, re, time
import jax, jax.numpy as jnp, numpy as np, jax_embag as je

def huge_megabytes():
    summary = open("/proc/self/smaps_rollup").read()
    return int(re.search(r"AnonHugePages: *(\\d+)", summary)[1]) >> 10

probe = mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE)
probe.write(bytes(4 << 20))
address = ctypes.addressof(ctypes.c_char.from_buffer(probe))
page = ctypes.c_void_p(address + -address % (2 << 20))
granted = ctypes.CDLL(None).madvise(page, ctypes.c_size_t(2 << 20), 25) == 0

table = jnp.arange(1 << 24, dtype="float32").reshape(-1, 16)
ids = jax.random.randint(jax.random.key(0), (1000, 200), 0, len(table))
lookup = jax.jit(je.embedding_bag)
first, before = np.asarray(lookup(table, ids)), huge_megabytes()
for _ in range(500):
    assert (np.asarray(lookup(table, ids)) == first).all()
    if huge_megabytes() - before >= 60:
        break
assert (np.asarray(table).ravel() == np.arange(1 << 24)).all()
print(granted, huge_megabytes() - before)
"""


@pytest.mark.parametrize("setting", ["0", "1"])
def test_a_table_in_steady_use_moves_to_huge_pages(setting):
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not mode.exists() or "[madvise]" not in mode.read_text():
        pytest.skip("huge pages do not follow advice here")
    output = output_of("-c", VISITS, JAX_EMBAG_HUGE_PAGES=setting, JAX_PLATFORMS="cpu")
    granted, moved = output.split()
    if granted != "True":
        pytest.skip("this system moves no pages")
    assert int(moved) < 8 if setting == "0" else int(moved) >= 32


@pytest.mark.cpu_kernels
def test_megabytes_of_unused_rows_read_as_zeros(rng):
    values = rng.integers(-8, 9, (40_000, 64)).astype("float32")
    summed = jax.jit(lambda ids: je.SparseRows.from_rows(ids, values, (50_000, 64)).rows()[1])
    for _ in range(3):  # The allocator hands out memory that a full result has just left.
        assert_equal(summed(jnp.arange(40_000)), values)
        want = np.pad(values.sum(0, keepdims=True), ((0, 39_999), (0, 0)))
        assert_equal(summed(jnp.full(40_000, 7)), want)
