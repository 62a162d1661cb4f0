"""Automatic axes and `pmap`, where the program's inputs tell the kernels about sharding."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jax_embag as je
from tests.sharding.support import Placement, copies, largest_buffer
from tests.sparse.support import make_step
from tests.support import assert_close, assert_trees_close, needs_kernels, output_of

pytestmark = [needs_kernels, pytest.mark.cpu_kernels]
TABLE = np.random.default_rng(0).standard_normal((10_000, 8), "f4")
IDS = np.random.default_rng(0).integers(0, 5000, (8, 3), "i4")


def loss(table, ids):
    return jnp.sin(je.embedding_bag(table, ids)).sum()


def test_in_shardings_tell_as_much_as_placed_arrays():
    place, tx = Placement("batch and rows on one axis", "auto"), je.optim.adagrad(0.1)
    args, split = (TABLE, tx.init(TABLE), IDS), place.table(TABLE).sharding
    step = jax.jit(make_step(loss, tx), in_shardings=split, out_shardings=split)
    text = step.lower(*args).compile().as_text()
    assert '"jax_embag_step_runs"' in text
    assert largest_buffer(text) < TABLE.size
    assert_trees_close(step(*args), make_step(loss, tx)(*args))


def test_a_quantized_table():
    place, table = Placement("batch and rows on one axis", "auto"), je.quantize(TABLE, 4)
    program = jax.jit(je.embedding_bag).lower(*(args := (place.table(table), place.batch(IDS))))
    assert "jax_embag_pool" in program.as_text()
    assert_close(program.compile()(*args), je.embedding_bag(table, IDS))


def mixed_mesh():
    kinds = AxisType.Explicit, AxisType.Auto
    return jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"), axis_types=kinds)


def check_an_unknown_sharding(case):
    mesh = mixed_mesh() if case == "mixed axes" else Placement("rows", "auto").mesh
    table = jax.device_put(TABLE, jax.NamedSharding(mesh, jax.P("x")))
    other = jax.device_put(TABLE, jax.NamedSharding(mesh, jax.P(None, "x")))

    def lookups(table, other):
        table = table[:9000] if case == "computed table" else table
        extra = other.sum() * 0 if case == "two tables of one shape" else 0
        return je.embedding_bag(table, IDS) + je.embedding(table, IDS).sum(1) + extra

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = jax.jit(lookups)(table, other)
    (warning,) = caught
    assert "axis_types=(jax.sharding.AxisType.Explicit,)" in str(warning.message)
    assert_close(got, lookups(TABLE, TABLE))


@pytest.mark.parametrize("case", ["computed table", "two tables of one shape", "mixed axes"])
def test_an_unknown_sharding_warns_once_and_gives_the_same_result(case):
    """A process gets the warning only once, so each case has a new process."""
    code = f"from {__name__} import *; check_an_unknown_sharding({case!r})"
    output_of("-c", code, JAX_NUM_CPU_DEVICES="8")


@pytest.mark.parametrize(
    "tx",
    [
        je.optim.rowwise_adagrad(0.1),
        je.optim.adam(0.1, weight_decay=0.1),
        je.optim.lazy(optax.sgd(0.1, 0.9)),
    ],
    ids=["rowwise", "adam", "lazy"],
)
def test_pmap_updates_a_donated_table_in_place(tx):
    def step(table, state, ids):
        gradient = je.tree.psum(je.sparse_grad(loss)(table, ids), "devices")
        updates, state = tx.update(gradient, state, table)
        return optax.apply_updates(table, updates), state

    start = TABLE, tx.init(TABLE)
    args = *jax.tree.map(lambda x: np.stack([x] * 4), start), IDS.reshape(4, 2, 3)
    mapped = jax.pmap(step, "devices", donate_argnums=(0, 1))
    text = mapped.lower(*args).compile().as_text()
    for shape in ((10_000, 8), (1, 10_000, 8), (10_000,), (1, 10_000)):
        assert not copies(text, shape)
    got = jax.tree.map(lambda x: np.asarray(x)[3], mapped(*args))
    assert_trees_close(got, make_step(loss, tx)(*start, IDS))
