"""Training Flax models on raw ids."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.layers import keyed
from tests.support import assert_equal, assert_trees_close, needs_kernels, temporary_bytes

nn, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
KEY, ONES = jax.random.key(0), jax.nn.initializers.ones
both_ways = pytest.mark.parametrize("stacked", [False, True])


class Model(nnx.Module):
    def __init__(self, tables, **options):
        self.tables = je.nnx.EmbeddingBagCollection(tables, **options, rngs=nnx.Rngs(0))
        self.scale = nnx.Param(jnp.ones(2))

    def __call__(self, raw):
        return ((self.tables(raw, concatenate=True) * self.scale[0] - 3) ** 2).mean()


def start(tables, tx, wrt=nnx.Param, **options):
    model = Model(tables, **options)
    return model, nnx.Optimizer(model, tx, wrt=wrt)


def step(model, optimizer, raw):
    je.nnx.admit(model, optimizer, raw, key=KEY)
    loss, gradient = je.nnx.sparse_value_and_grad(Model.__call__)(model, raw)
    optimizer.update(model, gradient)
    return loss


def words(*keys):
    return je.pack_features({"word": list(keys)}, raw=True, num_bags=2, capacity=300)


def one_table(rows, **keys):
    return {"word": je.TableSpec(rows, 2, keys=je.VocabularyKeys(**keys))}


@both_ways
def test_nnx_and_linen_train_as_the_stack_does(stacked):
    tx, options = je.optim.adam(0.1), {"stacked": stacked, "embedding_init": ONES}
    stack, layer = (
        je.TableStack(keyed.TABLES),
        je.linen.EmbeddingBagCollection(keyed.TABLES, **options),
    )
    batches = [keyed.batch("keyed", keyed.columns(seed, 60)) for seed in range(5)]

    def loss(pooled):
        return ((pooled - 3) ** 2).mean()

    def train(params, vocabularies, insert, look_up):
        @jax.jit
        def step(params, state, vocabularies, raw):
            vocabularies, rows = insert(vocabularies, raw)
            params, state = je.optim.reset_rows(tx, params, state, rows, ONES, key=KEY)
            gradient = je.sparse_grad(lambda x: loss(look_up(x, vocabularies, raw)))(params)
            updates, state = tx.update(gradient, state, params)
            return optax.apply_updates(params, updates), state, vocabularies

        carried = params, tx.init(params), vocabularies
        for raw in batches:
            carried = step(*carried, raw)
        return carried[0], carried[2]

    ones = stack.stack({name: jnp.ones_like(x) for name, x in keyed.arrays().items()})
    params, vocabularies = train(
        *(ones, stack.vocabularies(), stack.insert),
        lambda x, y, raw: stack.lookup(x, raw, vocabularies=y, concatenate=True),
    )
    want = stack.unstack(params), vocabularies

    variables = layer.init(KEY, batches[0])
    params, vocabularies = train(
        *(variables["params"], variables["vocabularies"], layer.insert),
        lambda x, y, raw: layer.apply({"params": x, "vocabularies": y}, raw, concatenate=True),
    )
    tables = layer.apply({"params": params, "vocabularies": vocabularies}, method="to_tables")
    assert_trees_close((tables, vocabularies), want)

    model = je.nnx.EmbeddingBagCollection(keyed.TABLES, **options, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def nnx_step(model, optimizer, raw):
        je.nnx.admit(model, optimizer, raw, key=KEY)
        _, gradient = je.nnx.sparse_value_and_grad(lambda m: loss(m(raw, concatenate=True)))(model)
        optimizer.update(model, gradient)

    for raw in batches:
        nnx_step(model, optimizer, raw)
    vocabularies = {name: x.get_value() for name, x in model.vocabularies.items()}
    assert_trees_close((model.to_tables(), vocabularies), want)


@both_ways
@pytest.mark.parametrize(
    "tx",
    [
        je.optim.rowwise_adagrad(0.1, initial_accumulator_value=0.5),
        je.optim.lazy(optax.sgd(0.1, momentum=0.9)),
        je.optim.multi_steps(je.optim.adagrad(0.1), 2, max_ids=300),
    ],
)
def test_a_new_key_inherits_neither_a_row_nor_its_state(stacked, tx):
    only_tables, jitted = nnx.All(nnx.Param, nnx.PathContains("tables")), nnx.jit(step)

    def after(earlier_key):
        run = start(one_table(1), tx, stacked=stacked)
        for raw in [words(earlier_key)] * 3:
            jitted(*run, raw)
        run[0].scale[...] = jnp.ones(2)
        jitted(*run, words("new"))
        return nnx.state(run[0], only_tables), run[0].tables.vocabularies["word"]

    (used, vocabulary), (unused, _) = after("old"), after(None)
    assert vocabulary.lookup(je.raw_ids(["old", "new"])).tolist() == [-1, 0]
    jax.tree.map(assert_equal, used, unused)


def test_calling_a_layer_only_looks_up_and_admit_keeps_known_rows():
    model, optimizer = start(one_table(5), je.optim.sgd(0.1))
    assert not model.tables(words("a"))["word"].any()
    assert not model.tables.vocabularies["word"].items()[0].size
    je.nnx.admit(model, optimizer, words("a"), key=KEY)
    before = model.tables.embedding_word[...]
    je.nnx.admit(model, optimizer, words("b", "a"), key=jax.random.key(1))
    assert (model.tables.embedding_word[...] != before).all(1).tolist() == [0, 1, 0, 0, 0]
    assert set(nnx.state(model.tables, nnx.Param)) == {"embedding_word"}


def test_every_collection_admits_with_its_initializer_even_if_frozen():
    def layer(name, value):
        spec = je.TableSpec(3, 1, feature_names=[name], keys=je.VocabularyKeys())
        options = {"embedding_init": nnx.initializers.constant(value), "rngs": nnx.Rngs(0)}
        made = je.nnx.EmbeddingBagCollection({"t": spec}, **options)
        made.embedding_t[...] *= 0
        return made

    pretrained = je.nnx.EmbeddingBagCollection.from_pretrained(
        {"word": np.zeros((2000, 2), "f4")}, one_table(2000)
    )
    shared = layer("a", 1.0)
    model = nnx.List(
        [shared, layer("a", 2.0), layer("b", 3.0), layer("absent", 4.0), shared, pretrained]
    )
    wrt = nnx.All(nnx.Param, nnx.Not(nnx.PathContains(2)))
    raw = {"a": je.raw_ids([7]), "b": je.raw_ids([7, 8]), "word": je.raw_ids(range(2000)), "x": 0}
    je.nnx.admit(model, nnx.Optimizer(model, je.optim.adam(0.1), wrt=wrt), raw, key=KEY)
    rows = [model[i].embedding_t[:, 0] for i in range(4)]
    assert_equal(rows, [[1, 0, 0], [2, 0, 0], [3, 3, 0], [0, 0, 0]])
    np.testing.assert_allclose(pretrained.embedding_word[...].std(), 1, rtol=0.05)


def test_each_of_several_optimizers_forgets_the_rows_of_its_own_tables():
    model, tx = nnx.Dict({name: Model(one_table(2)) for name in "ab"}), je.optim.adagrad(0.1)
    filters = [nnx.All(nnx.Param, nnx.PathContains(name)) for name in "ab"]
    optimizers = [nnx.Optimizer(model, tx, wrt=wrt) for wrt in filters]
    for each in optimizers:
        nnx.update(each, jax.tree.map(lambda x: x + 5, nnx.state(each)))
    je.nnx.admit(model, optimizers, words("a"), key=KEY)
    for each in optimizers:
        (sums,) = (x for x in jax.tree.leaves(nnx.state(each)) if x.ndim == 2)
        assert (sums[:, 0] < 5).tolist() == [True, False]
    je.nnx.admit(model, [], words("b"), key=KEY)
    assert model["a"].tables(words("b"))["word"][0].all()


def test_batches_of_varying_sizes_share_a_few_programs(rng):
    run, traces = start(one_table(50), je.optim.sgd(0.1)), []
    jitted = nnx.jit(lambda *arguments: traces.append(step(*arguments)))
    for _ in range(30):
        lists = [rng.integers(99, size=rng.integers(9)) for _ in range(rng.integers(40, 65))]
        jitted(*run, je.pack_features({"word": lists}, raw=True, num_bags=64))
    assert len(traces) <= 3


def test_an_eager_admit_compiles_only_once():
    run, compiled = start(one_table(5000), je.optim.adam(0.1)), []
    je.nnx.admit(*run, words("a"), key=KEY)

    def listen(event, *_, **__):
        compiled.append(event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        je.nnx.admit(*run, words("b", "c"), key=KEY)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled
    assert not any(compiled)


@needs_kernels
@pytest.mark.cpu_kernels
@both_ways
def test_a_donated_step_copies_no_table_and_no_vocabulary(stacked):
    tables = one_table(10**6) | {"other": je.TableSpec(10**6, 2, keys=je.VocabularyKeys(2))}
    graph, state = nnx.split(
        nnx.eval_shape(lambda: start(tables, je.optim.adam(0.1), stacked=stacked))
    )

    def pure(state, raw):
        step(*(run := nnx.merge(graph, state)), raw)
        return nnx.state(run)

    raw = je.pack_features(dict.fromkeys(tables, range(500)), raw=True)
    assert temporary_bytes(pure, state, raw, donate_argnums=0) < 10**6


def test_a_linen_parent_holds_the_vocabularies_under_the_layers_name():
    class Parent(nn.Module):
        @nn.compact
        def __call__(self, raw):
            return je.linen.EmbeddingBagCollection(one_table(3), embedding_init=ONES, name="t")(raw)

    variables, layer = Parent().init(KEY, words("a")), je.linen.EmbeddingBagCollection(one_table(3))
    variables["vocabularies"]["t"], rows = layer.insert(variables["vocabularies"]["t"], words("a"))
    assert rows["embedding_word"].tolist() == [0, -1, -1]
    assert Parent().apply(variables, words("b", "a"))["word"].tolist() == [[0, 0], [1, 1]]


def test_what_admit_refuses_changes_nothing():
    model, optimizer = start(one_table(3), je.optim.adam(0.1))
    dense = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.PathContains("scale"))
    twin = Model(one_table(3))
    twin.tables.vocabularies = model.tables.vocabularies
    before = jax.tree.leaves(nnx.state(model))
    for arguments, message in [
        ((model, optimizer.tx, words("a")), "must be an nnx.Optimizer"),
        ((model, dense, words("a")), "trains none of the tables"),
        ((model, optimizer, {"Word": je.raw_ids([1])}), r"No table serves any of \['Word'\]"),
        ((model, optimizer, je.pack_features({"word": [1]})), "'word'.* must be raw ids"),
        ((model.tables, optimizer, words("a")), "The state is not this optimizer's"),
        ((nnx.List([model, twin]), optimizer, words("a")), "share a table or a vocabulary"),
        ((nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optimizer, words("a")), "no EmbeddingBagCollection"),
        ((je.nnx.quantize_tables(model), optimizer, words("a")), "embedding_word is quantized"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            je.nnx.admit(*arguments, key=KEY)
    jax.tree.map(assert_equal, jax.tree.leaves(nnx.state(model)), before)


def test_a_layer_refuses_what_would_move_or_hide_keys(flax):
    tables = {"word": je.TableSpec(3, 2, keys=je.HashedKeys())}
    with pytest.raises(ValueError, match="padding_idx names a row of every table"):
        flax.build("EmbeddingBagCollection", tables, padding_idx=0)
    layer = flax.build("EmbeddingBagCollection", tables)
    with pytest.raises(Exception, match=r"has 4 rows, but its keys are for 3|\(4, 2\)"):
        flax.apply(layer, {"embedding_word": jnp.ones((4, 2))}, words("a"))
