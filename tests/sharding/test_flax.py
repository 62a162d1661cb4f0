"""The layers make their tables sharded, and a checkpoint moves between meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_embag as je
from tests.sharding.support import KINDS, Placement, largest_buffer
from tests.support import assert_equal, assert_trees_close

nn, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
pytestmark = pytest.mark.cpu_kernels
ROWS, WIDTH = 4000, 8
IDS = np.array([[1, 3999], [2000, 7], [1000, 1], [5, 999]], np.int32)
NORMAL = jax.nn.initializers.normal(1.0)


def in_nnx(init=NORMAL):
    return je.nnx.EmbeddingBag(ROWS, WIDTH, padding_idx=7, embedding_init=init, rngs=nnx.Rngs(0))


def table_in_nnx(init):
    return in_nnx(init).embedding[...]


def table_in_linen(init):
    layer = je.linen.EmbeddingBag(ROWS, WIDTH, padding_idx=7, embedding_init=init)
    return jax.tree.leaves(layer.init(jax.random.key(0), IDS))[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("make", "flax"), [(table_in_nnx, nnx), (table_in_linen, nn)])
def test_no_device_draws_the_whole_table(kind, make, flax):
    mesh, traced = Placement("rows", kind).mesh, []

    def init(key, shape, dtype):
        traced.append(isinstance(key, jax.core.Tracer))
        return NORMAL(key, shape, dtype)

    with jax.set_mesh(mesh):
        annotated = flax.with_partitioning(init, ("x", None))
        table = make(annotated)
        assert all(traced)
        text = jax.jit(lambda: make(annotated)).lower().compile().as_text()
    assert table.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 2)
    assert largest_buffer(text) < ROWS * WIDTH
    assert_equal(table, make(NORMAL))


def trainer(tx, init=NORMAL):
    model = in_nnx(init)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, ids):
    _, grads = je.nnx.sparse_value_and_grad(lambda m: jnp.sin(m(ids)).sum())(model)
    optimizer.update(model, grads)


def arrays(pair):
    return nnx.to_pure_dict(nnx.state({"model": pair[0], "optimizer": pair[1]}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "tx",
    [
        je.optim.rowwise_adagrad(0.1, 1.0),
        je.optim.adam(0.1, eps=0.1),
        je.optim.rowwise_adam(0.1, eps=0.1),
    ],
)
def test_a_checkpoint_from_four_devices_trains_on_two(tmp_path, kind, tx):
    checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()
    init = nnx.with_partitioning(NORMAL, ("x", None))
    meshes = [jax.sharding.Mesh(jax.devices()[:n], "x", (KINDS[kind],)) for n in (4, 2)]
    with jax.set_mesh(meshes[0]):
        step(*(first := trainer(tx, init)), IDS)
        checkpointer.save(tmp_path / "step", arrays(first))
        checkpointer.wait_until_finished()
    with jax.set_mesh(meshes[1]):
        second = trainer(tx, init)
        restored = checkpointer.restore(tmp_path / "step", arrays(second))
        nnx.update({"model": second[0], "optimizer": second[1]}, restored)
        step(*second, IDS)

    alone = trainer(tx)
    for _ in range(2):
        step(*alone, IDS)
    assert_trees_close(arrays(second), arrays(alone))
    tall = [x for x in jax.tree.leaves(arrays(second)) if x.ndim]
    assert {x.sharding.shard_shape(x.shape)[0] for x in tall} == {ROWS // 2}
