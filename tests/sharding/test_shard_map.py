"""Inside `shard_map` the kernels run on each device's part, and gradients stay sparse."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jax_embag as je
from tests.sharding.support import KINDS, Placement, exchanged, largest_buffer
from tests.sparse.support import make_step
from tests.support import assert_close, assert_trees_close, needs_kernels

pytestmark = [needs_kernels, pytest.mark.cpu_kernels]
ROWS, WIDTH = 4000, 8
TX = optax.chain(je.optim.clip_by_global_norm(1.0), je.optim.rowwise_adagrad(0.1, 1.0))


@pytest.fixture
def table(rng):
    return rng.standard_normal((ROWS, WIDTH), np.float32)


@pytest.fixture
def ids(rng):
    return rng.choice([0, 999, 1000, 1999, 2000, 3999], (8, 5)).astype("i4")


def loss(table, ids):
    return jnp.sin(je.embedding_bag(table, ids, mode="sum")).sum()


def checked_step(step, place, table, ids, want):
    table, batch = place.table(table), place.batch(ids)
    with jax.set_mesh(place.mesh):
        state = TX.init(table)
        program = jax.jit(step, donate_argnums=(0, 1)).lower(table, state, batch).compile()
        assert_trees_close(program(table, state, batch), want)
    text = program.as_text()
    assert re.search(r'custom_call_target="jax_embag_(max_)?pool"', text)
    assert max(exchanged(text)) < ROWS * WIDTH // 8
    assert largest_buffer(text) < ROWS * WIDTH or not place.splits_table


def one_step(table, ids, loss=loss):
    return jax.jit(make_step(loss, TX))(table, TX.init(table), ids)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("check_vma", [True, False])
def test_the_gradient_outside(table, ids, kind, check_vma):
    @jax.shard_map(in_specs=(P(), P("x")), out_specs=P(), check_vma=check_vma)
    def total(table, ids):
        return jax.lax.psum(loss(table, ids), "x")

    checked_step(make_step(total, TX), Placement("batch", kind), table, ids, one_step(table, ids))


def test_the_whole_step_inside(table, ids):
    local_step = make_step(lambda table, ids: jax.lax.psum(loss(table, ids), "x"), TX)
    step = jax.shard_map(local_step, in_specs=(P(), P(), P("x")), out_specs=P())
    checked_step(step, Placement("batch", "explicit"), table, ids, one_step(table, ids))


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_the_user_splits(table, ids, kind):
    @jax.shard_map(in_specs=(P("y"), P("x")), out_specs=P())
    def total(rows, ids):
        local_ids = ids - jax.lax.axis_index("y") * len(rows)
        part = je.embedding_bag(rows, local_ids, mode="sum", out_of_range="skip")
        return jax.lax.psum(jnp.sin(jax.lax.psum(part, "y")).sum(), "x")

    place = Placement("batch and rows on two axes", kind)
    checked_step(make_step(total, TX), place, table, ids, one_step(table, ids))


def test_columns_that_the_user_splits_get_a_dense_gradient(table, ids):
    @jax.shard_map(in_specs=(P(None, "x"), P()), out_specs=P())
    def total(columns, ids):
        return jax.lax.psum(loss(columns, ids), "x")

    place = Placement("columns", "explicit")
    with jax.set_mesh(place.mesh), pytest.warns(je.DenseGradientWarning, match="`shard_map`"):
        got = jax.jit(je.sparse_grad(total))(place.table(table), ids)
    assert_close(got, jax.grad(loss)(table, ids))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_ragged_bags_for_each_device(table, rng, mode):
    lists = [rng.integers(ROWS, size=size).tolist() for size in (3, 0, 7, 1, 2, 5, 0, 4)]
    parts = [je.pack_bags(lists[i : i + 2], capacity=12) for i in (0, 2, 4, 6)]
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def pooled(table, bags):
        return je.embedding_bag(table, bags, mode=mode)

    each = jax.shard_map(pooled, in_specs=(P(), P("x")), out_specs=P("x"))
    want = one_step(table, je.pack_bags(lists), lambda *args: jnp.sin(pooled(*args)).sum())
    step = make_step(lambda *args: jnp.sin(each(*args)).sum(), TX)
    checked_step(step, Placement("batch", "explicit"), table, joined, want)


def test_devices_that_take_different_branches(table, ids):
    def on_device(table, ids, cast):
        table = jax.lax.pcast(table, "x", to="varying") if cast else table
        branches = lambda: loss(table, ids), lambda: 2 * loss(table, ids[:, :2])
        return jax.lax.psum(jax.lax.cond(jax.lax.axis_index("x") < 2, *branches), "x")

    def gradient(cast):
        body = functools.partial(on_device, cast=cast)
        return je.sparse_grad(jax.shard_map(body, in_specs=(P(), P("x")), out_specs=P()))

    place = Placement("batch", "explicit")
    with jax.set_mesh(place.mesh):
        got = jax.jit(lambda t, i: t + gradient(True)(t, i))(table, place.batch(ids))
        with pytest.warns(je.DenseGradientWarning, match="`cond`"):  # JAX's own sums may hang.
            jax.eval_shape(gradient(False), table, place.batch(ids))
    want = jax.grad(lambda t: loss(t, ids[:4]) + 2 * loss(t, ids[4:, :2]))(table)
    assert_close(got, table + want)


def test_a_psum_over_vmaps_axis_is_no_exchange(table, ids):
    def gradients(grad):
        each = jax.vmap(grad(lambda t, i: loss(jax.lax.psum(t, "b"), i)), axis_name="b")
        return each(np.stack([table, table / 2]), ids.reshape(2, 4, 5))

    with pytest.warns(je.DenseGradientWarning):
        assert_close(gradients(je.sparse_grad), gradients(jax.grad))
