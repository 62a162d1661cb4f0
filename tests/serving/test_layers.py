"""Quantized tables in the layers."""

import jax
import numpy as np
import pytest

import jax_embag as je
from tests.serving.support import exact_table
from tests.sharding.support import Placement
from tests.support import assert_close, assert_equal, assert_trees_close, temporary_bytes

pytest.importorskip("flax")
import orbax.checkpoint as ocp
from flax import linen as nn
from flax import nnx

from tests.layers.frameworks import Linen, Nnx

IDS = np.array([[0, 1], [4, 1]])
FORMS = {
    "EmbeddingBag": (lambda a, b: a, {}, IDS),
    "Embedding": (lambda a, b: a, {"padding_idx": 1}, IDS),
    "MultiEmbedding": (lambda a, b: [a, b], {}, IDS),
    "MultiEmbedding, stacked": (lambda a, b: [a, b], {"stacked": True}, IDS),
    "EmbeddingBagCollection": (lambda a, b: {"a": a, "b": b}, {}, {"b": IDS}),
    "EmbeddingBagCollection, stacked": (
        lambda a, b: {"a": a, "b": b},
        {"stacked": True},
        {"b": IDS},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("flax", [Nnx(), Linen()], ids=["nnx", "linen"])
def test_from_pretrained(flax, form, rng):
    hold, options, inputs = FORMS[form]
    results = []
    for tables in zip(exact_table(rng, 5, 3, 4), exact_table(rng, 6, 3, 4), strict=True):
        layer = getattr(flax.module, form.split(",")[0]).from_pretrained(hold(*tables), **options)
        if isinstance(layer, nnx.Module):
            results.append(nnx.jit(lambda layer: layer(inputs))(layer))
        else:
            results.append(jax.jit(layer.apply)(layer.init(jax.random.key(0), inputs), inputs))
    assert_trees_close(*results)


def test_a_linen_layers_variables(rng):
    init = nn.with_partitioning(nn.initializers.zeros, ("x", None))
    (table, floats), layer = (
        exact_table(rng, 5, 3, 2),
        je.linen.Embedding(5, 3, embedding_init=init),
    )
    variables = jax.tree.map(lambda _: table, layer.init(jax.random.key(0), IDS))
    assert_equal(layer.apply(variables, IDS), floats[IDS])
    assert_equal(layer.apply(variables, floats[:2], method="attend"), floats[:2] @ floats.T)
    with pytest.raises(ValueError, match=r"needs a table of shape \(5, 4\)"):
        je.linen.Embedding(5, 4).apply(variables, IDS)


class Model(nnx.Module):
    def __init__(self):
        rngs, specs = nnx.Rngs(0), {"a": je.TableSpec(9, 4), "b": je.TableSpec(5, 4)}
        self.many = je.nnx.EmbeddingBagCollection(specs, stacked=True, rngs=rngs)
        self.bag, self.tied = (
            je.nnx.EmbeddingBag(7, 4, rngs=rngs),
            je.nnx.Embedding(7, 4, rngs=rngs),
        )
        self.tied.embedding = self.bag.embedding
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.many({"b": ids})["b"] + self.bag(ids) + self.tied(ids[:, 0]))


def test_quantize_tables_gives_a_copy_that_a_checkpoint_holds(tmp_path):
    model = Model()
    served = je.nnx.quantize_tables(model, 8)
    assert served.tied.embedding is served.bag.embedding
    assert isinstance(served.many.to_tables()["a"], je.QuantizedTable)
    assert isinstance(model.bag.embedding[...], jax.Array)
    assert served.head.kernel is not model.head.kernel
    assert 0 < np.abs(served(IDS) - model(IDS)).max() < 0.02

    graph, state = nnx.split(served)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", jax.eval_shape(lambda: state))
    assert_equal(nnx.merge(graph, restored)(IDS), served(IDS))
    with pytest.raises(ValueError, match="nothing to quantize"):
        je.nnx.quantize_tables(model.head)


def test_a_checkpoint_whose_embed_kept_its_floats_opens_as_the_changelog_says(tmp_path):
    """Release 0.2.0 quantized only our layers."""
    model = nnx.Sequential(Model(), nnx.Embed(7, 4, rngs=nnx.Rngs(1)))
    stored = {
        "layers": {
            0: nnx.state(je.nnx.quantize_tables(model.layers[0])),
            1: nnx.state(model.layers[1]),
        }
    }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", stored)
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="tree structures do not match"):
            checkpointer.restore(tmp_path / "saved", nnx.state(je.nnx.quantize_tables(model)))
        model.layers[0] = je.nnx.quantize_tables(model.layers[0])
        target = jax.eval_shape(lambda: nnx.state(model))
        assert_trees_close(checkpointer.restore(tmp_path / "saved", target), nnx.state(model))


class ScaledEmbed(nnx.Embed):
    def __call__(self, ids):
        return 2 * super().__call__(ids)


@pytest.mark.parametrize("kind", [nnx.Embed, ScaledEmbed])
@pytest.mark.parametrize(("rows", "dtype"), [(7, None), (7, "bfloat16"), (1, None)])
def test_flaxs_embed_gives_what_it_would_from_the_dequantized_table(kind, rows, dtype):
    layer, ids = kind(rows, 6, dtype=dtype, rngs=nnx.Rngs(0)), np.array([[0, 6], [-1, 7]])
    served = je.nnx.quantize_tables(layer, 4)
    assert isinstance(served, kind)
    layer.embedding[...] = served.embedding.get_value().dequantize()
    for call in lambda x: x(ids), lambda x: x.attend(np.arange(6.0)):
        got, want = nnx.jit(call)(served), call(layer)
        assert got.dtype == want.dtype
        assert_close(got, want)
    assert type(layer) is kind


def test_a_quantized_embed_reads_only_its_rows_and_is_restored_into_its_shapes():
    def served(rows):
        return je.nnx.quantize_tables(ScaledEmbed(rows, 16, rngs=nnx.Rngs(0)))

    graph, shapes = nnx.split(nnx.eval_shape(lambda: served(10**6)))
    assert temporary_bytes(lambda x, ids: nnx.merge(graph, x)(ids), shapes, IDS) < 10_000
    assert nnx.graphdef(nnx.eval_shape(lambda: served(9))) == nnx.graphdef(served(9))


def test_a_quantized_embed_shards_its_result_as_asked():
    served = je.nnx.quantize_tables(nnx.Embed(8, 4, rngs=nnx.Rngs(0)))
    ids, mesh = np.arange(8)[::-1], Placement("batch", "explicit").mesh
    want = served(ids)
    with jax.set_mesh(mesh):
        got = served(jax.device_put(ids, jax.P("x")), out_sharding=jax.P("x", None))
    assert got.sharding.spec == jax.P("x", None)
    assert_close(got, want)
