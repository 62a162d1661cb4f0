"""What `je.nnx.sparse_value_and_grad` does to its arguments, and its filter `sparse`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.sparse.support import assert_given_up, is_sparse
from tests.support import assert_equal, assert_trees_close

nnx = pytest.importorskip("flax.nnx")

IDS = np.array([[4, 1], [2, 2]])


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.users, self.items = (je.nnx.EmbeddingBag(6, 2, rngs=rngs) for _ in range(2))
        self.norm, self.calls, self.spare = nnx.BatchNorm(2, rngs=rngs), 0, nnx.Cache(jnp.ones(1))

    def __call__(self, ids):
        return jnp.sin(self.norm(self.users(ids) * self.items(ids))).sum()


@pytest.mark.parametrize("transform", [nnx.jit, lambda function: function], ids=["jit", "eager"])
def test_any_change_to_a_module_reaches_the_caller(transform):
    def loss(model):
        model.calls += 1
        model.last = nnx.Intermediate(model(IDS))
        del model.spare
        return model.last[...]

    got, want = Model(), Model()
    table = got.users.embedding
    transform(je.nnx.sparse_value_and_grad(loss))(got)
    transform(nnx.value_and_grad(loss))(want)
    assert (got.calls, hasattr(got, "spare")) == (1, False)
    assert got.users.embedding is table
    assert_trees_close(nnx.state(got), nnx.state(want))


def test_a_module_that_jit_closes_over_may_be_passed_if_it_does_not_change():
    model = je.nnx.EmbeddingBag.from_pretrained(np.ones((6, 2), np.float32))
    run = jax.jit(lambda ids: je.nnx.sparse_value_and_grad(lambda m: m(ids).sum())(model)[0])
    assert run(IDS) == 4
    assert_equal(model.embedding[...], np.ones((6, 2)))


def test_a_bad_batch_leaves_the_batch_statistics():
    model, run = Model(), nnx.jit(je.nnx.sparse_value_and_grad(Model.__call__))
    run(model, IDS)
    before = jax.tree.map(np.array, nnx.state(model))
    assert_given_up(*run(model, IDS + 2))
    jax.tree.map(assert_equal, nnx.state(model), before)
    assert (model.norm.mean[...] != 0).all()


def test_the_filter_chooses_the_sparse_variables():
    _, gradient = je.nnx.sparse_value_and_grad(Model.__call__, sparse=nnx.PathContains("items"))(
        Model(), IDS
    )
    sparse = [path for path, x in nnx.to_flat_state(gradient) if is_sparse(x.get_value())]
    assert sparse == [("items", "embedding")]
    with pytest.raises(ValueError, match=r"sparse is True for self\['norm'\]\['bias'\]"):
        je.nnx.sparse_value_and_grad(Model.__call__, sparse=nnx.Param)(Model(), IDS)
