"""Loops and branches that `sparse_grad` runs again keep their meaning, and copy no table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.support import assert_close, assert_equal, compiled, needs_kernels

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4) / 7
IDS = np.array([[1, 4, 1], [7, 4, 2]], np.int32)


def total(table, ids):
    return je.embedding_bag(table, ids, out_dtype="float32").sum()


def test_under_vmap_each_element_leaves_a_loop_in_its_own_turn():
    def until(limit):
        def turn(carry):
            i, subtotal = carry
            return i + 1, subtotal + total(TABLE, i[None])

        return jax.lax.while_loop(lambda carry: carry[0] < limit, turn, (jnp.array(0), 0.0))[1]

    def loss(x):
        return x @ jax.vmap(until)(jnp.array([0, 3, 1]))

    assert_close(jax.jit(je.sparse_grad(loss))(jnp.ones(3)), [0, TABLE[:3].sum(), TABLE[0].sum()])


def test_a_branch_for_each_platform():
    def loss(table, ids):
        return jax.lax.platform_dependent(table, ids, tpu=lambda t, i: t[i].max(), default=total)

    run = jax.jit(je.sparse_value_and_grad(loss))
    _, gradient = run(TABLE, IDS)
    assert isinstance(gradient, je.SparseRows)
    assert_close(gradient.todense(), jax.grad(total)(TABLE, IDS))
    value, gradient = run(TABLE, IDS + 5)
    assert_equal((value, abs(gradient.todense()).sum()), (np.nan, 0))


narrowed = jax.jit(lambda x: x.astype("bfloat16"))


def in_while(x, table, ids):
    table = narrowed(table)
    return x * jax.lax.while_loop(lambda s: s < 50, lambda s: s + total(table, ids), 0.0)


def in_shard_map(x, table, ids):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
    def on_device(table, ids):
        return jax.lax.psum(total(narrowed(table), ids), "x")

    return x * on_device(table, ids)


@pytest.mark.parametrize("loss", [in_while, in_shard_map])
def test_converted_rows_are_those_of_the_converted_table(loss):
    assert_close(jax.jit(je.sparse_grad(loss))(1.0, TABLE, IDS), loss(1.0, TABLE, IDS))


@needs_kernels
@pytest.mark.parametrize("loss", [in_while, in_shard_map])
def test_the_table_is_not_converted(loss):
    table = jax.ShapeDtypeStruct((10**6, 4), "float32")
    program = compiled(je.sparse_grad(loss), 1.0, table, IDS)
    assert program.memory_analysis().temp_size_in_bytes < 100_000
