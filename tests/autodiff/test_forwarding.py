"""A lookup with trained weights or vectors, inside a branch, reads the table and not a copy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.sparse.support import densified, make_step
from tests.support import assert_trees_close, compiled, needs_kernels

IDS = np.array([[1, 4, 1], [7, 4, 2]], np.int32)


def dot(p, ids):
    return jnp.sin(je.embedding_dot(p["table"], ids, p["vectors"])).sum()


def weighted(p, ids):
    return jnp.sin(je.embedding_bag(p["table"], ids, per_sample_weights=p["weights"])).sum()


def in_cond(loss, otherwise=lambda p, ids: 0.0):
    return lambda p, ids: jax.lax.cond(ids[0, 0] % 2, loss, otherwise, p, ids)


def in_scan(loss):
    return lambda p, ids: jax.lax.map(lambda step: loss(p, ids + step), jnp.arange(3)).sum()


def changed(change, loss):
    return lambda p, ids: loss(p | {"table": change(p["table"])}, ids)


def narrowed(loss):
    return changed(lambda table: table.astype("bfloat16"), loss)


LOSSES = {
    "vectors": in_cond(dot),
    "weights": in_cond(weighted),
    "converted outside": narrowed(in_cond(dot)),
    "converted in both branches": in_cond(narrowed(dot), narrowed(weighted)),
    "scan in cond in cond": in_cond(in_cond(in_scan(dot))),
    "cond in jit in two scans": in_scan(in_scan(jax.jit(in_cond(narrowed(dot))))),
}


def parameters(table):
    return {"table": table, "vectors": jnp.full((2, 4), 0.5), "weights": jnp.array(IDS, "float32")}


def scratch_of_step(loss, params, *rest):
    tx = je.optim.sgd(0.1)
    program = compiled(make_step(loss, tx), params, tx.init(params), *rest, donate_argnums=0)
    return program.memory_analysis().temp_size_in_bytes


@needs_kernels
@pytest.mark.inspects
@pytest.mark.parametrize("name", LOSSES)
def test_the_table_is_not_copied(name):
    params = parameters(jax.ShapeDtypeStruct((10**6, 4), "float32"))
    assert scratch_of_step(LOSSES[name], params, IDS) < 100_000


@needs_kernels
@pytest.mark.inspects
def test_a_quantized_table_is_not_copied():
    def loss(vectors, table, ids):
        return in_cond(dot)({"table": table, "vectors": vectors}, ids)

    table = je.QuantizedTable(jax.ShapeDtypeStruct((10**6, 12), "uint8"), 8, 4)
    assert scratch_of_step(loss, jnp.ones((2, 4)), table, IDS) < 100_000


def chosen_first(p, ids):
    """Here the table that a branch gives is no mere copy."""
    table = jax.lax.cond(ids[0, 0] % 2, lambda t: t, jnp.zeros_like, p["table"])
    return dot(p | {"table": table}, ids)


def stacked_first(p, ids):
    tables = jax.lax.map(lambda _: jax.lax.stop_gradient(p["table"]), jnp.arange(2))
    return (tables[1, ids[0, 0]] * p["vectors"]).sum()


OTHERS = {
    "two tables": in_cond(dot, changed(lambda table: jax.lax.stop_gradient(table[::-1]), dot)),
    "one branch converts": in_cond(dot, narrowed(changed(lambda t: t.astype("float32"), dot))),
    "a chosen table": chosen_first,
    "a stacked table": stacked_first,
}


@pytest.mark.filterwarnings("ignore::jax_embag.DenseGradientWarning")
@pytest.mark.parametrize("name", ["weights", "cond in jit in two scans", *OTHERS])
def test_the_weights_and_vectors_get_the_gradients_of_jax_grad(name, rng):
    loss, params = (LOSSES | OTHERS)[name], parameters(rng.standard_normal((50, 4), np.float32))
    ours, theirs = jax.jit(je.sparse_grad(loss)), jax.jit(jax.grad(loss))
    for ids in IDS, IDS + 1:
        got, want = densified(ours(params, ids)), theirs(params, ids)
        # jax.grad rounds the gradient of a converted table, and sparse_grad does not.
        assert_trees_close(got | {"table": None}, want | {"table": None})
