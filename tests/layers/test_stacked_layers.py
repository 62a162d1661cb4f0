"""`stacked=True`, `KeyedBags` and `concatenate` in the Flax layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.layers.models import SPECS, STACK, draw_features, draw_tables, keyed, loss_of, one_by_one
from tests.sparse.support import checked_gradient, is_sparse
from tests.support import T, assert_equal, assert_trees_close

nnx = pytest.importorskip("flax.nnx")

COLLECTION = "EmbeddingBagCollection"


def counting(key, shape, dtype):
    """Tells which shape it was asked for, and from which key."""
    return jnp.full(shape, shape[0], dtype).at[:, 1].set(jax.random.uniform(key, dtype=dtype) + 1)


def test_each_table_is_drawn_with_its_own_shape_key_and_padding(flax):
    layer = flax.build(COLLECTION, SPECS, stacked=True, embedding_init=counting, padding_idx=-1)
    params = flax.params(layer, {})
    shapes = {name: x.shape for name, x in params.items()}
    assert shapes == {STACK.locate("tag")[0]: (128, 3), STACK.locate("user")[0]: (128, 4)}
    tables = flax.apply(layer, params, method="to_tables")
    jax.tree.map(assert_equal, STACK.stack(tables), dict(params))
    for name, table in tables.items():
        height = SPECS[name].num_embeddings
        assert_equal(table[:, 0], [height] * (height - 1) + [0])
    assert len({float(table[0, 1]) for table in tables.values()}) == len(SPECS)


@pytest.mark.parametrize("as_keyed", [False, True], ids=["dict", "keyed"])
@pytest.mark.parametrize("stacked", [False, True], ids=["separate", "stacked"])
def test_either_storage_takes_either_batch(flax, rng, stacked, as_keyed):
    tables, features = draw_tables(rng), draw_features(rng, "mixed")
    make = getattr(flax.module, COLLECTION).from_pretrained
    layer = make(tables, SPECS, stacked=stacked, padding_idx=1)
    params, given = flax.params(layer, {}), keyed(features) if as_keyed else features
    jax.tree.map(assert_equal, flax.apply(layer, params, method="to_tables"), tables)

    lookup = functools.partial(flax.apply, layer)
    for concatenate in (False, True):
        want = one_by_one(tables, features, concatenate=concatenate, padding_idx=1)
        assert_trees_close(lookup(params, given, concatenate=concatenate), want)
    gradient, warnings = checked_gradient(loss_of(lookup, concatenate=True), params, given)
    assert all(map(is_sparse, gradient.values()))
    assert warnings == []
    dense = {name: x.todense() for name, x in gradient.items()}
    want = jax.jit(jax.grad(loss_of(one_by_one, padding_idx=1)))(tables, features)
    assert_trees_close(flax.apply(layer, dense, method="to_tables"), want)


@pytest.mark.parametrize("out_of_range", ["error", "skip"])
def test_multi_embedding_stacks_its_fields_in_order(path, flax, rng, out_of_range):
    tables = [rng.standard_normal((2 + i, 1 + i % 3 // 2), "f4") for i in range(12)]
    make = flax.module.MultiEmbedding.from_pretrained
    ids = rng.integers(-1, 4, (2, 3, 12))
    layer = make(tables, stacked=True, out_of_range=out_of_range)
    params = flax.params(layer, ids * 0)
    name, _ = je.TableStack(layer.tables).locate("0002")
    assert_equal(params[name][:34], np.vstack(tables[2::3]))

    def run(lookup, params):
        rows, pull_back = jax.vjp(lambda params: jax.jit(lookup)(params, ids), params)
        return rows, *pull_back(jnp.arange(rows.size, dtype="f4").reshape(rows.shape))

    rows, gradient = run(functools.partial(flax.apply, layer), params)
    want = run(functools.partial(je.multi_embedding, out_of_range=out_of_range), tables)
    assert_equal(rows, want[0])
    packed = je.nnx.MultiEmbedding.from_pretrained(want[1]).to_packed()
    assert_equal(flax.apply(layer, gradient, method="to_packed"), packed)


def test_a_stacked_multi_embedding_names_the_field_of_a_bad_id():
    layer = je.nnx.MultiEmbedding.from_pretrained([T[:2], T], stacked=True)
    with pytest.raises(IndexError, match=r"is 2, but .* has 2 rows"):
        layer([[2, 2]])
    with pytest.raises(ValueError, match="indices"):
        layer([[0, 0, 0]])


def test_a_multi_embeddings_checkpoint_converts_as_the_manual_says():
    separate = je.nnx.MultiEmbedding(range(1, 13), 2, rngs=nnx.Rngs(0))
    saved = nnx.to_pure_dict(nnx.state(separate))
    tables = {f"{i:04}": saved[f"embedding_{i}"] for i in range(12)}
    stack = je.TableStack({name: je.TableSpec(*x.shape) for name, x in tables.items()})
    stacked = je.nnx.MultiEmbedding(range(1, 13), 2, stacked=True, rngs=nnx.Rngs(1))
    nnx.update(stacked, stack.stack(tables))
    assert_equal(stacked([range(12)]), separate([range(12)]))


def test_keyed_bags_in_many_separate_tables_warn():
    specs = {str(i): je.TableSpec(3, 1) for i in range(16)}
    bags = je.pack_features({name: [[0]] for name in specs}, capacity=2**20)
    jax.eval_shape(je.nnx.EmbeddingBagCollection(specs, stacked=True, rngs=nnx.Rngs(0)), bags)
    with pytest.warns(UserWarning, match="16 separate tables .* stacked=True") as caught:
        jax.eval_shape(lambda x: je.nnx.EmbeddingBagCollection(specs, rngs=nnx.Rngs(0))(x), bags)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("sizes", "dims"), [([1, 1], 2**30), (range(1, 2**31 + 1), 1), ([1], range(2**31))]
)
def test_a_multi_embedding_past_the_limits_allocates_nothing(flax, sizes, dims):
    with pytest.raises(ValueError, match="at most"):
        flax.build("MultiEmbedding", sizes, dims)
    with pytest.raises(ValueError, match="at most"):
        flax.module.MultiEmbedding.from_pretrained([np.broadcast_to(T[0, 0], (1, 2**30))] * 2)


def test_stacked_must_be_a_flag():
    with pytest.raises(TypeError, match="stacked"):
        je.nnx.MultiEmbedding([2], 2, stacked="no", rngs=nnx.Rngs(0))
