"""A model with keys trains on a mesh as it does on one device."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_embag as je
from tests.layers import keyed
from tests.sharding.support import Placement, largest_buffer
from tests.support import assert_equal, assert_trees_close

nnx = pytest.importorskip("flax.nnx")
pytestmark = pytest.mark.cpu_kernels
NORMAL = jax.nn.initializers.lecun_normal()


def start(tables, init, stacked):
    options = {"stacked": stacked, "embedding_init": init, "rngs": nnx.Rngs(0)}
    model = je.nnx.EmbeddingBagCollection(tables, **options)
    return model, nnx.Optimizer(model, je.optim.adagrad(0.1), wrt=nnx.Param)


def step(model, optimizer, raw, key):
    je.nnx.admit(model, optimizer, raw, key=key)
    loss = je.nnx.sparse_value_and_grad(lambda m: ((m(raw, concatenate=True) - 1) ** 2).sum())
    optimizer.update(model, loss(model)[1])


def train(batches, *arguments):
    run, jitted = start(keyed.TABLES, *arguments), nnx.jit(step)
    for i, raw in enumerate(batches):
        jitted(*run, raw, jax.random.key(i))
    return jax.device_get(jax.tree.leaves(nnx.state(run)))


@pytest.mark.parametrize(
    ("layout", "kind", "stacked", "form"),
    [
        ("batch and rows on one axis", "explicit", True, "parts"),
        ("batch and rows on two axes", "explicit", True, "dict"),
        ("batch, rows and columns", "explicit", True, "parts"),
        ("rows", "explicit", True, "keyed"),
        ("batch", "explicit", False, "parts"),
        ("batch", "auto", False, "parts"),
        ("batch and rows on one axis", "auto", True, "parts"),
    ],
)
def test_a_mesh_gives_the_same_rows_and_steps(layout, kind, stacked, form, path):
    columns = [keyed.columns(seed, keys=60) for seed in range(3)]
    want = train([keyed.batch("keyed", x) for x in columns], NORMAL, stacked)
    placement, batches = Placement(layout, kind), [keyed.batch(form, x) for x in columns]
    if form == "dict":
        batches = [{x: je.pack_bags(y, raw=True, shards=4) for x, y in z.items()} for z in columns]
    init = nnx.with_partitioning(NORMAL, (*placement.table_spec, None, None)[:2])
    with jax.set_mesh(placement.mesh):
        assert_trees_close(train(placement.batch(batches), init, stacked), want)


def test_no_device_holds_a_whole_table():
    tables = {"word": je.TableSpec(4000, 64, keys=je.VocabularyKeys())}
    placement = Placement("batch and rows on one axis", "explicit")
    with jax.set_mesh(placement.mesh):
        run = start(tables, nnx.with_partitioning(NORMAL, ("x", None)), False)
        raw = placement.batch(je.pack_features({"word": range(400)}, raw=True, shards=4))
        text = nnx.jit(step).lower(*run, raw, jax.random.key(0)).compile().as_text()
        step(*run, raw, jax.random.key(0))
    assert largest_buffer(text) < 4000 * 64
    assert run[0].embedding_word[...].sharding.spec == P("x", None)


@pytest.mark.parametrize("layout", ["batch and rows on one axis", "batch, rows and columns"])
def test_sequences_of_a_sharded_batch(layout):
    table, placement = np.arange(32.0, dtype="f4").reshape(8, 4), Placement(layout, "explicit")
    given = {"a": [[1], [], [2, 3], [0]], "b": [[7, 0, 5], [4], [], [6, 6]]}
    batch = je.pack_features(given, {"b": given["b"]}, shards=4, capacity=4)

    def results(table, batch):
        bags = batch["b"]
        return je.embedding(table, bags, padding_idx=6), bags.positions(), *bags.to_padded(2)

    with jax.set_mesh(placement.mesh):
        got = jax.jit(results)(placement.table(table), placement.batch(batch))
    jax.tree.map(assert_equal, got, results(table, batch))
