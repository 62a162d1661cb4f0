"""The kernels are good guests: advice on huge pages changes no value and costs no memory."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.support import assert_equal, needs_kernels, output_of

pytestmark = [needs_kernels, pytest.mark.cpu_kernels]

# `visit` looks rows up until a 64 MB table has had time to move to huge pages twice over, and gives
# the rise, in megabytes, of one of Linux's counts of the process's memory.
PRELUDE = """
import ctypes, mmap, os, re, sys, time
import jax, jax.numpy as jnp, numpy as np, jax_embag as je

BYTES = 64 << 20
lookup = jax.jit(je.embedding_bag)

def megabytes(count):
    return int(re.search(count + r": *(\\d+)", open("/proc/self/smaps_rollup").read())[1]) >> 10

def moves_are_granted():
    probe = mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE)
    probe.write(bytes(4 << 20))
    address = ctypes.addressof(ctypes.c_char.from_buffer(probe))
    page = ctypes.c_void_p(address + -address % (2 << 20))
    return ctypes.CDLL(None).madvise(page, ctypes.c_size_t(2 << 20), 25) == 0

def in_place(memory):
    array = np.frombuffer(memory, "float32").reshape(-1, 16)
    table = jax.device_put(array, may_alias=True)
    assert table.unsafe_buffer_pointer() == array.ctypes.data
    return table

def visit(table, count):
    ids = jax.random.randint(jax.random.key(0), (1000, 200), 0, 1000)
    first, before = np.asarray(lookup(table, ids)), megabytes(count)
    for _ in range(1000):
        assert (np.asarray(lookup(table, ids)) == first).all()
    return megabytes(count) - before

if not moves_are_granted():
    sys.exit(print("refused"))
"""

OWN_MEMORY = """
table = jnp.arange(BYTES // 4, dtype="float32").reshape(-1, 16)
print(visit(table, "AnonHugePages"))
assert (np.asarray(table).ravel() == np.arange(BYTES // 4)).all()
"""

BORN = """
from flax import nnx
rows = np.ones((BYTES // 64, 16), "float32")
before = megabytes("AnonHugePages")
tables = jax.block_until_ready(eval(sys.argv[1]))
print(megabytes("AnonHugePages") - before)
"""

FOREIGN_MEMORY = {
    "a file": """
with open(sys.argv[1], "w+b") as file:
    file.truncate(BYTES)
    print(visit(in_place(mmap.mmap(file.fileno(), BYTES, prot=mmap.PROT_READ)), "Rss"))
""",
    "holes": """
memory = mmap.mmap(-1, BYTES, mmap.MAP_PRIVATE)
memory[:: 1 << 20] = bytes([1] * 64)
print(visit(in_place(memory), "Rss"))
""",
    "pages shared with a child": """
memory = mmap.mmap(-1, BYTES, mmap.MAP_PRIVATE)
memory.write(bytes([1]) * BYTES)
ours, theirs = os.pipe()
if os.fork() == 0:
    os.close(theirs)
    os._exit(len(os.read(ours, 1)))  # It lives for as long as its parent.
print(visit(in_place(memory), "AnonHugePages"))
""",
}


# It counts the process's reads, which include those of /proc/self/pagemap. A sweep would make 511.
SWEEPS = """
def reads():
    return int(re.search(r"syscr: (\\d+)", open("/proc/self/io").read())[1])

with open(sys.argv[1], "w+b") as file:
    file.truncate(1 << 30)
    table = in_place(mmap.mmap(file.fileno(), 1 << 30, prot=mmap.PROT_READ))
ids = jax.random.randint(jax.random.key(0), (1000, 200), 0, 1000)
lookup(table, ids).block_until_ready()
before = reads()
for _ in range(1000):
    lookup(table, ids).block_until_ready()
print(reads() - before)
"""


def count_from(program, *arguments, **environment):
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not mode.exists() or "[madvise]" not in mode.read_text():
        pytest.skip("this system's huge pages do not follow advice")
    output = output_of("-c", PRELUDE + program, *arguments, JAX_PLATFORMS="cpu", **environment)
    if output == "refused\n":
        pytest.skip("this system moves no pages")
    return int(output)


@pytest.mark.parametrize("setting", ["0", "1"])
def test_a_table_in_steady_use_moves_to_huge_pages(setting):
    moved = count_from(OWN_MEMORY, JAX_EMBAG_HUGE_PAGES=setting)
    assert moved < 8 if setting == "0" else moved >= 32


@pytest.mark.parametrize(
    "layer",
    [
        "je.nnx.EmbeddingBag(*rows.shape, rngs=nnx.Rngs(0))",
        "je.linen.Embedding.from_pretrained(rows).init(jax.random.key(0), [0])",
        "je.nnx.MultiEmbedding([len(rows) // 32] * 32, 16, stacked=True, rngs=nnx.Rngs(0))",
    ],
)
def test_a_layers_table_starts_on_huge_pages(layer):
    pytest.importorskip("flax")
    assert count_from(BORN, layer) >= 32


@pytest.mark.parametrize("kind", FOREIGN_MEMORY)
def test_memory_that_is_not_resident_private_and_anonymous_stays_as_it_is(kind, tmp_path):
    assert count_from(FOREIGN_MEMORY[kind], tmp_path / "table") < 16


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="this system counts no reads")
def test_a_table_that_cannot_move_is_not_swept(tmp_path):
    assert count_from(SWEEPS, tmp_path / "table") < 256


def test_megabytes_of_unused_rows_read_as_zeros(rng):
    values = rng.integers(-8, 9, (40_000, 64)).astype("float32")
    summed = jax.jit(lambda ids: je.SparseRows.from_rows(ids, values, (50_000, 64)).rows()[1])
    for _ in range(3):  # The allocator hands out memory that a full result has just left.
        assert_equal(summed(jnp.arange(40_000)), values)
        want = np.pad(values.sum(0, keepdims=True), ((0, 39_999), (0, 0)))
        assert_equal(summed(jnp.full(40_000, 7)), want)


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF library")
def test_the_kernels_cannot_change_a_threads_affinity():
    library = Path(sys.modules["jax_embag._cpu"].__file__).read_bytes()
    assert b"madvise" in library
    assert b"setaffinity" not in library
