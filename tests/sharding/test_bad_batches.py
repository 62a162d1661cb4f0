"""A bad id on one device makes all the devices give the step up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_embag as je
from tests.sharding.support import KINDS, Placement
from tests.sparse.support import assert_as_dense, assert_given_up
from tests.support import assert_prints

TABLE = np.arange(64, dtype=np.float32).reshape(16, 4) / 64
GOOD = np.arange(16, dtype=np.int32).reshape(8, 2)
BAD = np.where(GOOD == 13, 99, GOOD)
LINE = "indices[6, 1] is 99, but the table has 16 rows. The value is NaN, and the gradient is zero."


def loss(table, ids):
    return jnp.sin(je.embedding_bag(table, ids)).sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["batch", "batch, rows and columns"])
def test_on_a_mesh(path, capfd, layout, kind):
    place, run = Placement(layout, kind), jax.jit(je.sparse_value_and_grad(loss))
    with jax.set_mesh(place.mesh):
        assert_given_up(*run(place.table(TABLE), place.batch(BAD)))
        assert_given_up(*run(place.table(TABLE), place.batch(BAD.repeat(2**11, 1))))
        assert_prints(capfd, LINE, run, place.table(TABLE), place.batch(BAD))


def test_bad_offsets_in_one_part(path):
    place, offsets = Placement("batch", "explicit"), np.array([[0, 1, 4]] * 3 + [[0, 3, 2]])
    with jax.set_mesh(place.mesh):
        bags = je.Bags(*place.batch((GOOD.reshape(4, 4), np.array([[0, 1, 4]] * 4))))
        bags = jax.tree.unflatten(jax.tree.structure(bags), (bags.indices, place.batch(offsets)))
        assert_given_up(*jax.jit(je.sparse_value_and_grad(loss))(place.table(TABLE), bags))


def test_each_element_of_a_sharded_vmap_has_its_own_verdict(path):
    place = Placement("batch", "explicit")
    with jax.set_mesh(place.mesh):
        run = jax.jit(jax.vmap(je.sparse_value_and_grad(loss), (None, 0)))
        values, _ = run(place.table(TABLE), place.batch(BAD))
    assert np.flatnonzero(np.isnan(values)).tolist() == [6]


def in_a_loop_and_a_branch(table, ids):
    def one(row):
        return jax.lax.cond(row[0] >= 0, loss, lambda _, row: 0.0 * row[0], table, row)

    return jax.lax.map(one, ids).sum()


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_shard_map_inside_the_loss(transform, check_vma):
    def sharded(table, ids):
        specs = {"in_specs": (P(), P("x")), "out_specs": P("x"), "check_vma": check_vma}
        return jax.shard_map(lambda t, i: loss(t, i)[None], **specs)(table, ids).sum()

    with jax.set_mesh(Placement("batch", "auto").mesh):
        run = transform(je.sparse_value_and_grad(sharded))
        assert_given_up(*run(TABLE, BAD))
        assert_as_dense(run(TABLE, GOOD), jax.value_and_grad(loss)(TABLE, GOOD))


@pytest.mark.filterwarnings("ignore:On this mesh")
@pytest.mark.parametrize("axes", [{"x", "y"}, {"x"}], ids=["manual", "partly manual"])
def test_a_gradient_inside_shard_map(path, axes):
    def on_device(table, ids):
        value, gradient = je.sparse_value_and_grad(in_a_loop_and_a_branch, sparse=False)(table, ids)
        return value[None], gradient

    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    specs = {"in_specs": (P(), P("x")), "out_specs": (P("x"), P()), "axis_names": axes}
    run = jax.jit(jax.shard_map(on_device, mesh=mesh, **specs))
    assert_given_up(*run(TABLE, BAD))
    assert_as_dense(run(TABLE, GOOD)[1], jax.grad(loss)(TABLE, GOOD))
