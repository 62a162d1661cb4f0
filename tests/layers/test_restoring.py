"""A checkpoint of other tables fails to restore by every route, and then migrates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.support import T, assert_equal, output_of

nnx = pytest.importorskip("flax.nnx")
import orbax.checkpoint as ocp  # noqa: E402
from flax import linen as nn  # noqa: E402
from flax import serialization  # noqa: E402

OLD = {"a": je.TableSpec(100, 2), "b": je.TableSpec(50, 2)}
CHANGES = {
    "grown": OLD | {"a": je.TableSpec(120, 2)},
    "added": OLD | {"aa": je.TableSpec(10, 2)},
    "renamed": {"a": OLD["a"], "B": OLD["b"]},
}


def collection(tables, seed=0):
    return je.nnx.EmbeddingBagCollection(tables, stacked=True, rngs=nnx.Rngs(seed))


def through_orbax(folder, tree, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        if not (folder / "saved").exists():
            checkpointer.save(folder / "saved", tree)
            checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", target)


@pytest.mark.parametrize("change", CHANGES)
def test_a_stack_of_other_tables_is_refused_and_then_migrates(change, tmp_path):
    old, layer = collection(OLD), collection(CHANGES[change], 1)
    saved, fresh = nnx.state(old), nnx.state(layer)
    pure, batch = nnx.to_pure_dict(saved), {"a": [[0]]}
    linen = je.linen.EmbeddingBagCollection(layer.tables, stacked=True)
    for restore in (
        lambda: through_orbax(tmp_path, saved, fresh),
        lambda: serialization.from_bytes(nnx.to_pure_dict(fresh), serialization.to_bytes(pure)),
        lambda: nnx.replace_by_pure_dict(fresh, pure),
    ):
        with pytest.raises(ValueError, match="embedding_stack_2"):
            restore()
    updated = nnx.clone(layer)
    nnx.update(updated, saved)
    for use in (
        lambda: nnx.jit(lambda layer: layer(batch))(updated),
        updated.to_tables,
        nnx.merge(nnx.graphdef(layer), saved).to_tables,
        lambda: linen.apply({"params": pure}, batch),
        lambda: linen.apply({"params": pure}, batch, mutable=True, rngs=jax.random.key(0)),
    ):
        with pytest.raises(ValueError, match="migrate_tables"):
            use()

    drop = {"b"} - layer.tables.keys()
    saved = through_orbax(tmp_path, saved)
    nnx.update(layer, je.migrate_tables(saved, fresh, old=OLD, new=layer.tables, drop=drop))
    for name in OLD.keys() - drop:
        assert_equal(layer.to_tables()[name][: OLD[name].num_embeddings], old.to_tables()[name])


@pytest.mark.parametrize("stacked", [False, True])
def test_a_checkpoint_of_the_other_storage_is_refused_and_then_migrates(flax, stacked):
    old = flax.build("MultiEmbedding", [3, 4], 2, stacked=not stacked)
    new = flax.build("MultiEmbedding", [5, 4, 2], 2, stacked=stacked)
    saved, fresh = flax.params(old, [0, 0]), flax.params(new, [0, 0, 0])
    layer = je.nnx.MultiEmbedding([3, 4], 2, stacked=stacked, rngs=nnx.Rngs(0))
    nnx.update(layer, jax.tree.map(nnx.Param, saved))
    with pytest.raises(ValueError, match="migrate_tables"):
        layer([2, 3])
    params = je.migrate_tables(saved, fresh, old=old.tables, new=new.tables)
    assert_equal(flax.apply(new, params, [2, 3, 0])[:4], flax.apply(old, saved, [2, 3]))


def test_every_layer_gives_its_tables(flax):
    assert flax.build("EmbeddingBag", 3, 2).tables == {"embedding": je.TableSpec(3, 2, "mean")}
    assert flax.build("Embedding", 3, 2).tables == {"embedding": je.TableSpec(3, 2)}
    fields = {"0000": je.TableSpec(3, 2), "0001": je.TableSpec(4, 1)}
    assert flax.build("MultiEmbedding", [3, 4], [2, 1]).tables == fields
    assert dict(flax.build("EmbeddingBagCollection", OLD).tables) == OLD


def test_an_nnx_model_and_its_optimizer_go_on_between_micro_batches(tmp_path):
    def start(tables):
        model = collection(tables)
        tx = je.optim.multi_steps(je.optim.sgd(1.0), 2, max_ids=2)
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    @nnx.jit
    def step(run, ids):
        loss = je.nnx.sparse_value_and_grad(lambda model: model({"b": ids})["b"].sum())
        run["optimizer"].update(run["model"], loss(run["model"])[1])

    old, new = start(OLD), start(CHANGES["grown"])
    step(old, np.array([[49, 3]]))
    saved = through_orbax(tmp_path, nnx.state(old))
    nnx.update(new, je.migrate_tables(saved, nnx.state(new), old=OLD, new=new["model"].tables))
    for run in old, new:
        step(run, np.array([[3, 0]]))
    assert_equal(*(run["model"].to_tables()["b"] for run in (old, new)))


def test_boxes_of_linen_and_a_vocabulary_come_from_flax_serialization():
    def start(rows):
        init = nn.with_partitioning(nn.initializers.constant(rows), ("x", None))
        variables = je.linen.Embedding(rows, 1, embedding_init=init).init(jax.random.key(0), [0])
        keys, served = je.Vocabulary.from_items([rows], [1], rows), je.quantize(T[:rows])
        return variables | {"keys": keys, "embedding": served}

    got = je.migrate_tables(
        serialization.msgpack_restore(serialization.to_bytes(start(2))), start(3)
    )
    assert got["params"]["embedding"].names == ("x", None)
    assert_equal(got["params"]["embedding"].value, [[2], [2], [3]])
    assert got["keys"].lookup(je.raw_ids([2, 3])).tolist() == [1, -1]
    assert_equal(got["embedding"].packed, start(3)["embedding"].packed)


def test_flax_serialization_round_trips():
    vocabulary, table = je.Vocabulary.from_items(["x"], [2], 4, evict=None), je.quantize(T, 4)
    target = je.Vocabulary.empty(4, evict=None), je.quantize(0 * T, 4)
    got = serialization.from_bytes(target, serialization.to_bytes((vocabulary, table)))
    assert got[0].insert(je.raw_ids(["x", "y"]))[1].tolist() == [2, 0]
    assert_equal(je.embedding(got[1], [4]), table.dequantize()[4:])


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        # Each pair of tables has bytes of one shape.
        (lambda: je.quantize(jnp.ones((3, 4)), 8), lambda: je.quantize(jnp.ones((3, 16)), 4)),
        (lambda: je.quantize(jnp.ones((3, 5)), 4), lambda: je.quantize(jnp.ones((3, 6)), 4)),
        (lambda: T, lambda: je.quantize(T)),
        (lambda: je.Vocabulary.empty(4), lambda: je.Vocabulary.empty(5)),
        (lambda: je.Vocabulary.empty(4, evict=None), lambda: je.Vocabulary.empty(4)),
        (lambda: je.Vocabulary.empty(4, min_count=2), lambda: je.Vocabulary.empty(4, min_count=3)),
    ],
)
def test_flax_serialization_refuses_another_target(saved, target):
    with pytest.raises(ValueError, match="a target like the one that was saved"):
        serialization.from_bytes(target(), serialization.to_bytes(saved()))


@pytest.mark.parametrize("first", ["import sys", "import sys, flax"])
def test_flax_may_be_imported_at_any_time(first):
    code = f"""{first}
import jax_embag as je
print("flax" in sys.modules)
from flax import serialization
print(all(map(serialization.is_serializable, (je.Vocabulary, je.QuantizedTable))))"""
    printed = output_of("-c", code, JAX_EMBAG_BACKEND="jax")
    assert printed.split() == [str("flax" in first), "True"]
