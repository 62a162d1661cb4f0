"""Tables of more than 2³¹ elements. They need 20 GB, so only `pytest --large` runs them."""

import gc
import itertools
import mmap
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.support import assert_close, assert_equal, needs_kernels

MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
pytestmark = [
    needs_kernels,
    pytest.mark.large,
    pytest.mark.skipif(MEMORY < 20e9, reason="this system has less than 20 GB of memory"),
]

# The last needs 64-bit ids. The first has more than 2³² elements.
SHAPES = {"wide": (2**22 + 9, 1024), "narrow": (2**25 + 9, 64), "tall": (2**31 + 9, 1)}


@pytest.fixture(params=SHAPES)
def case(request):
    """A table of zeros but for three rows, which hold 1, 2 and 3, those rows, and two bags of them.

    The table takes no memory but the pages of those rows. Only a copy of it can be donated.
    """
    gc.collect()  # The last test's arrays may be waiting in a cycle.
    rows, width = SHAPES[request.param]
    named = np.array([5, rows - 7, rows - 1])
    memory = mmap.mmap(-1, 2 * rows * width, mmap.MAP_PRIVATE)
    table = np.frombuffer(memory, np.float16).reshape(rows, width)
    table[named] = [[1], [2], [3]]
    with jax.enable_x64(rows > 2**31):
        yield jax.device_put(table, may_alias=True), named, named[np.array([[0, 1], [2, 1]])]


def assert_holds(table, named, values):
    table = np.asarray(table)
    assert_close(table[named], np.repeat(values, table.shape[1]).reshape(3, -1))
    assert np.count_nonzero(table.view(np.uint16)) == np.count_nonzero(values) * table.shape[1]


@pytest.mark.parametrize(
    ("mode", "pooled", "sums"), [("sum", [3, 5], [1, 2, 1]), ("max", [2, 3], [0, 1, 1])]
)
def test_forward_and_backward(case, mode, pooled, sums):
    table, named, ids = case
    out, pull_back = jax.vjp(lambda table: je.embedding_bag(table, ids, mode=mode), table)
    assert_equal(out[:, -1], pooled)
    assert_holds(*pull_back(jnp.ones_like(out)), named, sums)


def test_single_rows_and_the_weights_gradient(case):
    table, named, ids = case
    width = table.shape[1]
    assert_equal(je.embedding(table, named)[:, -1], [1, 2, 3])
    assert_equal(je.multi_embedding([table, table], ids)[:, [0, -1]], [[1, 2], [3, 2]])
    dots = jax.grad(lambda w: je.embedding_bag(table, ids, mode="sum", per_sample_weights=w).sum())
    assert_equal(dots(jnp.ones((2, 2))) / width, [[1, 2], [3, 2]])
    renorm = jax.jit(lambda table: je.renorm_rows(table, named, 1.5, np.inf), donate_argnums=0)
    assert_holds(renorm(table.copy()), named, [1, 1.5, 1.5])


# Adagrad leaves the wide table out, since its state would take 17 GB more.
@pytest.mark.parametrize(
    ("case", "name"),
    [
        *itertools.product(SHAPES, ["sgd", "rowwise_adagrad"]),
        *itertools.product(["narrow", "tall"], ["adagrad"]),
    ],
    indirect=["case"],
)
def test_a_step(case, name):
    table, named, ids = case
    tx = getattr(je.optim, name)(0.5, 0.0)

    @jax.jit(donate_argnums=(0, 1))
    def step(table, state):
        gradient = je.sparse_grad(lambda t: je.embedding_bag(t, ids, mode="sum").sum())(table)
        update, state = tx.update(gradient, state, table)
        return table + update, state

    table, _ = step(table.copy(), jax.jit(tx.init)(table))
    assert_holds(table, named, [0.5, 1 if name == "sgd" else 1.5, 2.5])
