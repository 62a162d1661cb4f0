"""Loops and branches that `sparse_grad` runs again keep their meaning, and copy no table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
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


def narrowed_and_widened(x, table, ids):
    return x * total(narrowed(table).astype("float32"), ids)


@pytest.mark.parametrize("loss", [in_while, in_shard_map, narrowed_and_widened])
def test_converted_rows_are_those_of_the_converted_table(loss):
    assert_close(jax.jit(je.sparse_grad(loss))(1.0, TABLE, IDS), loss(1.0, TABLE, IDS))


@needs_kernels
@pytest.mark.parametrize("loss", [in_while, in_shard_map, narrowed_and_widened])
def test_the_table_is_not_converted(loss):
    table = jax.ShapeDtypeStruct((10**6, 4), "float32")
    program = compiled(je.sparse_grad(loss), 1.0, table, IDS)
    assert program.memory_analysis().temp_size_in_bytes < 100_000


def twice_converted(p, ids):
    def branch():
        table = p["table"].astype("bfloat16").astype("float32")
        return jnp.sin(je.embedding_bag(table, ids, per_sample_weights=p["weights"])).sum()

    return jax.lax.map(lambda i: jax.lax.cond(i % 2, branch, lambda: 0.0), jnp.arange(3)).sum()


def test_a_table_that_is_converted_twice_is_rounded_by_both():
    params = {"table": TABLE, "weights": IDS / np.float32(3)}
    value, gradient = jax.jit(je.sparse_value_and_grad(twice_converted))(params, IDS)
    rounded = TABLE.astype(jnp.bfloat16).astype(np.float32)
    want = jax.value_and_grad(twice_converted)(params | {"table": rounded}, IDS)
    assert_close(value, want[0])
    assert_close(gradient["weights"], want[1]["weights"])


@needs_kernels
@pytest.mark.inspects
def test_a_table_that_is_converted_twice_is_not_copied():
    params = {"table": jax.ShapeDtypeStruct((10**6, 4), "float32"), "weights": IDS / np.float32(3)}
    program = compiled(je.sparse_grad(twice_converted), params, IDS)
    assert program.memory_analysis().temp_size_in_bytes < 100_000


def test_multi_embedding_saves_no_table_for_its_backward_pass():
    _, pull_back = jax.vjp(lambda tables: je.multi_embedding(tables, IDS), [TABLE] * 3)
    assert max(x.size for x in jax.tree.leaves(pull_back)) <= IDS.size


def test_a_sum_that_doubles_many_times_in_a_call():
    @jax.jit
    def doubled(x):
        for _ in range(30):
            x += x
        return x

    gradient = je.sparse_grad(lambda table: doubled(table)[IDS[0, :1]].sum())(TABLE)
    assert isinstance(gradient, je.SparseRows)
    assert gradient.todense()[1, 0] == 2.0**30


def test_an_integer_result_of_a_custom_derivative():
    @jax.custom_vjp
    def total_and_best(x):
        return x.sum(), x.argmax()

    backward = jax.jit(lambda x, cotangents: (jnp.full_like(x, cotangents[0]),))
    total_and_best.defvjp(lambda x: (total_and_best(x), x), backward)
    gradient = jax.jit(je.sparse_grad(lambda table: total_and_best(table[IDS])[0]))(TABLE)
    assert_equal(gradient.todense()[:, 0], np.bincount(IDS.ravel(), minlength=10))


@pytest.mark.filterwarnings("error")
def test_a_dense_layer_with_a_custom_derivative_is_not_taken_for_a_table():
    @jax.custom_vjp
    def product(a, b):
        return a @ b

    product.defvjp(
        lambda a, b: (product(a, b), (a, b)),
        lambda saved, g: (product(g, saved[1].T), product(saved[0].T, g)),
    )
    gradient = je.sparse_grad(lambda w: product(TABLE, w)[IDS].sum())(jnp.ones((4, 1)))
    assert_close(gradient[:, 0], TABLE[IDS].sum((0, 1)))


def test_a_branch_in_lazy_leaks_no_tracer():
    tx = je.optim.lazy(optax.apply_if_finite(optax.sgd(1.0, momentum=0.5), 1))
    gradient = je.SparseRows.from_rows([1], np.ones((1, 4), np.float32), TABLE.shape)
    with jax.checking_leaks():
        update, _ = jax.jit(tx.update)(gradient, tx.init(TABLE))
    assert_equal(update.todense(), -gradient.todense())
