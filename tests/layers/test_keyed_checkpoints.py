"""A model with keys is saved, restored, grown, quantized and served."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_embag as je
from tests.layers import keyed
from tests.support import assert_equal, assert_trees_close

nnx, serialization = pytest.importorskip("flax.nnx"), pytest.importorskip("flax.serialization")
both_ways = pytest.mark.parametrize("stacked", [False, True])
BATCHES = [keyed.batch("keyed", keyed.columns(seed, keys=11)) for seed in range(5)]
TX = je.optim.multi_steps(je.optim.adagrad(0.1), 2, max_ids=256)


def start(tables, stacked, seed=0):
    model = je.nnx.EmbeddingBagCollection(tables, stacked=stacked, rngs=nnx.Rngs(seed))
    return model, nnx.Optimizer(model, TX, wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, raw, admits):
    admitted = jax.tree.map(lambda x: x * admits, raw)  # Without `admits`, its bags are empty.
    je.nnx.admit(model, optimizer, admitted, key=jax.random.key(0))
    _, gradient = je.nnx.sparse_value_and_grad(lambda m: (m(raw, concatenate=True) ** 2).sum())(
        model
    )
    optimizer.update(model, gradient)


def trained(stacked):
    run = start(keyed.TABLES, stacked)
    for raw in BATCHES[:3]:  # The third gradient waits in multi_steps.
        step(*run, raw, 1)
    return run


def saved(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
    return lambda *target: ocp.StandardCheckpointer().restore(folder / "saved", *target)


def changed(name, **changes):
    return keyed.TABLES | {name: dataclasses.replace(keyed.TABLES[name], **changes)}


@both_ways
def test_a_restored_model_goes_on_as_the_saved_one(stacked, tmp_path):
    run, other = trained(stacked), start(keyed.TABLES, stacked, seed=1)
    nnx.update(other, saved(nnx.state(run), tmp_path)(nnx.state(other)))
    for each in run, other:
        step(*each, BATCHES[3], 1)
    jax.tree.map(assert_equal, nnx.state(other), nnx.state(run))


@pytest.mark.parametrize(("before", "after"), [(False, False), (False, True), (True, True)])
def test_grown_tables_keep_their_keys_and_their_rows_for_unknown_keys(before, after, tmp_path):
    run = trained(before)
    new = changed("user", num_embeddings=50) | {"item": changed("item", num_embeddings=99)["item"]}
    grown, restore = start(new, after, seed=1), saved(nnx.state(run), tmp_path)
    fresh_rows = grown[0].to_tables()["user"][17:47]
    nnx.update(grown, je.migrate_tables(restore(), nnx.state(grown), old=keyed.TABLES, new=new))
    assert grown[0].vocabularies["user"].num_rows == 47
    assert_equal(grown[0].to_tables()["user"][17:47], fresh_rows)
    for each in run, grown:
        step(*each, BATCHES[3], 0)
    assert_trees_close(grown[0](BATCHES[4]), run[0](BATCHES[4]))


@both_ways
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tag", {"num_embeddings": 31}),
        ("tag", {"keys": je.HashedKeys(8)}),
        ("tag", {"keys": None}),
        ("age", {"keys": je.HashedKeys()}),
        ("item", {"keys": je.HashedKeys()}),
        ("item", {"keys": je.VocabularyKeys(oov_rows=1)}),
        ("user", {"keys": je.VocabularyKeys(min_count=2, oov_rows=2)}),
    ],
)
def test_a_table_whose_keys_would_move_is_refused_or_dropped(stacked, name, changes):
    new = changed(name, **changes)
    old, fresh = start(keyed.TABLES, stacked)[0], start(new, stacked, seed=1)[0]
    trees = [nnx.state(nnx.Dict(layer=x)) for x in (old, fresh)]
    with pytest.raises(ValueError, match=rf"table '{name}' .* would get other rows.* drop="):
        je.migrate_tables(*trees, old=keyed.TABLES, new=new)
    want = old.to_tables() | {name: fresh.to_tables()[name]}
    moved = je.migrate_tables(*trees, old=keyed.TABLES, new=new, drop=[f"layer/{name}"])
    nnx.update(fresh, moved["layer"])
    jax.tree.map(assert_equal, fresh.to_tables(), want)


def test_without_specs_only_a_table_that_hashes_nothing_grows(flax):
    def variables(tables):
        return flax.params(flax.build("EmbeddingBagCollection", tables), {})

    old = variables(keyed.TABLES)
    for name in "tag", "user":
        with pytest.raises(ValueError, match=f"'{name}' .* a layer hashes keys into a table"):
            je.migrate_tables(old, variables(changed(name, num_embeddings=77)))
    grown = je.migrate_tables(old, variables(changed("item", num_embeddings=77)))
    assert_equal(grown["embedding_item"][:40], old["embedding_item"])


def test_without_specs_other_oov_rows_are_refused_and_one_spec_is_not_enough():
    new = changed("user", keys=je.VocabularyKeys(min_count=2, oov_rows=1))
    trees = [nnx.state(start(tables, False)[0]) for tables in (keyed.TABLES, new)]
    with pytest.raises(ValueError, match="its oov_rows have changed"):
        je.migrate_tables(*trees)
    with pytest.raises(TypeError, match="need both old and new"):
        je.migrate_tables(*trees, old=keyed.TABLES)


@both_ways
@pytest.mark.parametrize("specs", [{}, {"old": keyed.TABLES, "new": keyed.TABLES}])
def test_rows_that_were_saved_without_their_vocabulary_are_refused(stacked, specs):
    key, layer = jax.random.key(0), je.linen.EmbeddingBagCollection(keyed.TABLES, stacked=stacked)
    model, variables = start(keyed.TABLES, stacked)[0], layer.init(key, {})
    for trees in (
        (nnx.state(model, nnx.Param), nnx.state(model)),
        ({"params": variables["params"]}, variables),
    ):
        with pytest.raises(ValueError, match=r"'item' but not its vocabulary.*'vocabularies/item'"):
            je.migrate_tables(*trees, **specs)
        moved = je.migrate_tables(*trees, **specs, drop=[f"vocabularies/{x}" for x in keyed.TABLES])
        jax.tree.map(assert_equal, moved, trees[1])


def test_dropping_a_table_leaves_the_keys_of_its_namesake_in_another_layer():
    def model(rows):
        specs = [{"user": je.TableSpec(x, 2, keys=je.VocabularyKeys())} for x in (rows, 7)]
        return nnx.List([start(tables, True)[0] for tables in specs]), specs

    (before, old), (after, new), raw = model(5), model(4), {"user": je.raw_ids([[8]])}
    je.nnx.admit(before, [], raw, key=jax.random.key(0))
    trees = nnx.state(before), nnx.state(after)
    nnx.update(after, je.migrate_tables(*trees, old=old, new=new, drop=["user"]))
    assert [x.vocabularies["user"].items()[0].tolist() for x in after] == [[], [8]]
    assert_equal(after[1](raw)["user"], before[1](raw)["user"])


@both_ways
def test_a_vocabulary_is_dropped_without_its_table(stacked):
    model, new = trained(stacked)[0], changed("item", keys=je.VocabularyKeys(min_count=2))
    trees = nnx.state(model), nnx.state(fresh := start(new, stacked, seed=1)[0])
    with pytest.raises(ValueError, match=r"min_count.* drop=\['vocabularies/item'\]"):
        je.migrate_tables(*trees, old=keyed.TABLES, new=new)
    moved = je.migrate_tables(*trees, old=keyed.TABLES, new=new, drop=["vocabularies/item"])
    nnx.update(fresh, moved)
    assert [x.items()[0].size > 0 for x in fresh.vocabularies.values()] == [False, True, True]


def test_layers_with_one_table_name_and_other_keys_migrate_only_unchanged():
    def specs(*seeds):
        return [{"t": je.TableSpec(3, 1, keys=je.HashedKeys(seed))} for seed in seeds]

    tree = {name: {"embedding_t": jnp.ones((3, 1))} for name in "ab"}
    assert je.migrate_tables(tree, tree, old=specs(1, 2), new=specs(2, 1)).keys() == tree.keys()
    with pytest.raises(ValueError, match="Migrate each layer by itself"):
        je.migrate_tables(tree, tree, old=specs(1, 2), new=specs(1, 3))


def test_linen_variables_are_stored_and_grow():
    layer, key = je.linen.EmbeddingBagCollection(keyed.TABLES, stacked=True), jax.random.key(0)
    variables = layer.init(key, {})
    variables["vocabularies"], _ = layer.insert(variables["vocabularies"], BATCHES[0])
    stored, want = serialization.to_bytes(variables), layer.apply(variables, BATCHES[1])
    restored = serialization.from_bytes(layer.init(key, {}), stored)
    assert_trees_close(layer.apply(restored, BATCHES[1]), want)

    larger = layer.clone(tables=changed("user", num_embeddings=50))
    trees = serialization.msgpack_restore(stored), larger.init(key, {})
    moved = je.migrate_tables(*trees, old=layer.tables, new=larger.tables)
    assert_trees_close(larger.apply(moved, BATCHES[1]), want)


@both_ways
def test_a_server_restores_quantized_tables_without_the_floats(stacked, tmp_path):
    model = trained(stacked)[0]
    small = je.nnx.quantize_tables(model, 8)
    restore = saved(nnx.state(small), tmp_path)
    abstract = nnx.eval_shape(lambda: je.nnx.quantize_tables(start(keyed.TABLES, stacked)[0], 8))
    graph, shapes = nnx.split(abstract)
    assert {x.dtype.kind for x in jax.tree.leaves(shapes)} == {"i", "u"}
    served = nnx.jit(lambda model, raw: model(raw, concatenate=True))
    rows = served(nnx.merge(graph, restore(shapes)), BATCHES[4])
    assert_equal(rows, served(small, BATCHES[4]))
    np.testing.assert_allclose(rows, served(model, BATCHES[4]), atol=0.03)


def test_a_quantized_copy_outlives_a_donating_step_of_the_model():
    model = trained(True)[0]
    small = je.nnx.quantize_tables(model, 8)
    want = small(BATCHES[4])
    for array in jax.tree.leaves(nnx.state(model)):
        array.delete()
    assert_trees_close(small(BATCHES[4]), want)


def test_the_shapes_of_a_table_larger_than_memory_cost_nothing():
    tables = {"t": je.TableSpec(2**30, 1024, keys=je.VocabularyKeys())}

    def served():
        return je.nnx.quantize_tables(je.nnx.EmbeddingBagCollection(tables, rngs=nnx.Rngs(0)), 4)

    assert nnx.eval_shape(served).embedding_t.get_value().packed.shape == (2**30, 516)
