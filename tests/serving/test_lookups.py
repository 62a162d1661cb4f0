"""A lookup in a `QuantizedTable` gives what it would in the table's floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_embag as je
from tests.serving.support import BITS, exact_table
from tests.sharding.support import Placement, exchanged
from tests.support import (
    MODES,
    assert_close,
    assert_equal,
    assert_trees_close,
    compiled,
    kernels_called,
    needs_kernels,
    ragged_offsets,
    small_integers,
    temporary_bytes,
)

each_size = pytest.mark.parametrize("bits", BITS)


def both(function, table, floats, *args):
    """A new `jit` for each, since the path may have changed."""
    return [jax.jit(lambda *xs: function(*xs))(x, *args) for x in (table, floats)]


@each_size
@pytest.mark.parametrize("width", [1, 6, 19, 64, 300])
def test_every_kernel_is_exact_on_small_integers(bits, width, rng, backend):
    table, floats = exact_table(rng, 50, width, bits)
    ids, offsets = rng.integers(-1, 51, 1500), np.array([0, 0, 3, 1200, 1400])
    weights, vectors = small_integers(rng, 1500), small_integers(rng, (4, width))

    @jax.jit
    def run(table, ids, offsets):
        bags, options = je.Bags(ids, offsets), {"out_of_range": "skip", "padding_idx": 7}
        return (
            je.embedding_bag(table, bags, mode="sum", per_sample_weights=weights, **options),
            je.embedding_bag(table, bags, mode="max", **options),
            je.embedding_dot(table, bags, vectors, **options),
        )

    valid = (ids >= 0) & (ids < 50) & (ids != 7)
    member = (np.searchsorted(offsets, np.arange(1500), "right") == np.c_[1:5]) & valid
    rows = floats[np.where(valid, ids, 0)].astype(float)
    maxima = [rows[in_bag].max(0) if in_bag.any() else np.zeros(width) for in_bag in member]
    want = member * weights @ rows, maxima, (member * (vectors @ rows.T)).sum(0)
    for got, expected in zip(run(table, ids, offsets), want, strict=True):
        assert got.dtype == np.float32
        assert_equal(got, expected)


@pytest.mark.parametrize(("mode", "bits"), [*zip(MODES, (8, 4, 2, 4), strict=True)])
@pytest.mark.parametrize("options", [{"max_norm": 5.0}, {"out_dtype": "float64", "norm_type": 3}])
def test_modes_options_and_the_weights_gradient(mode, bits, options, rng, path):
    table = je.quantize(rng.normal(size=(30, 21)), bits)
    ids, offsets = rng.integers(0, 30, 60, np.int32), ragged_offsets(rng, 5, 55).astype(np.int32)
    weights = None if mode == "max" else rng.uniform(0.5, 2, 60).astype(np.float32)

    def run(table, weights):
        def pool(weights):
            return je.embedding_bag(table, je.Bags(ids, offsets, weights), mode=mode, **options)

        pooled, pull_back = jax.vjp(pool, weights)
        return pooled.astype(np.float32), pull_back(jnp.ones_like(pooled))

    with jax.enable_x64("out_dtype" in options):
        assert_trees_close(*both(run, table, table.dequantize(), weights))


def test_single_rows_and_bad_ids(rng, path):
    (table, floats), (other, _) = exact_table(rng, 9, 5, 4), exact_table(rng, 9, 3, 2)

    def run(table, ids):
        rows = je.embedding(table, ids, padding_idx=1, out_dtype="bfloat16")
        return rows, je.multi_embedding([table, floats, other], ids), je.embedding_bag(table, ids)

    got, want = both(run, table, floats, np.array([[1, 2, 3], [9, 0, 8]]))
    jax.tree.map(assert_equal, got, want)
    assert np.isnan(got[2][1]).all()
    error, _ = checkify.checkify(jax.jit(je.embedding))(table, np.array([9]))
    assert "the table has 9 rows" in error.get()


def test_transformations(rng, path):
    (table, floats), ids = exact_table(rng, 9, 5, 4), rng.integers(0, 9, (2, 3, 4))

    def loss(vectors, table, ids, **options):
        return jnp.sin(je.embedding_dot(table, ids, vectors, **options) / 9).sum()

    def run(table, vectors):
        two = jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), table)
        return (
            jax.vmap(jax.grad(loss), (0, None, 0))(vectors, table, ids),
            jax.vmap(je.embedding_bag)(two, ids),
            jax.lax.map(lambda one: je.embedding(one, ids), two),
            jax.hessian(lambda v: loss(v, table, ids[0], forward_mode=True))(vectors[0]),
            je.sparse_grad(jax.checkpoint(loss))(vectors, table, ids),
        )

    assert_trees_close(*both(run, table, floats, small_integers(rng, (2, 3, 5))))


@pytest.mark.parametrize("grad", [jax.grad, je.sparse_grad])
def test_the_table_has_no_gradient(grad, rng):
    with pytest.raises(TypeError, match="uint8"):
        grad(lambda table: je.embedding(table, [1]).sum())(exact_table(rng, 3, 2, 8)[0])


def test_stacks(rng, path):
    shapes = {"a": (5, 6, 4), "b": (7, 6, 4), "c": (4, 3, 8)}
    stack = je.TableStack({k: je.TableSpec(*x[:2], mode="mean") for k, x in shapes.items()})
    pairs = {name: exact_table(rng, *shape) for name, shape in shapes.items()}
    tables, floats = ({name: pair[i] for name, pair in pairs.items()} for i in (0, 1))
    keyed = je.pack_features({"a": [[4, 1], []], "b": [[6], [0, 2]], "c": [[3], [1]]})

    params = stack.stack(tables)
    assert params[stack.locate("a")[0]].shape == (128, 6)
    assert_trees_close(*both(stack.lookup, params, stack.stack(floats), keyed))
    jax.tree.map(assert_equal, stack.unstack(params), tables)
    with pytest.raises(ValueError, match="Quantize all of them alike"):
        stack.stack(tables | {"a": floats["a"]})


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("layout", ["batch", "rows", "batch and rows on two axes"])
def test_a_table_that_is_split_by_rows(layout, kind, rng):
    (table, floats), ids = exact_table(rng, 4000, 6, 4), rng.integers(0, 4000, (8, 3))
    place = Placement(layout, kind)

    def run(table, ids):
        vectors = je.embedding_bag(table, ids, mode="max", max_norm=9.0)
        return jax.grad(lambda v: (je.embedding_dot(table, ids, v) ** 2).sum())(vectors)

    with jax.set_mesh(place.mesh):
        program = compiled(run, place.table(table), place.batch(ids))
        got = program(place.table(table), place.batch(ids))
    assert_trees_close(got, jax.jit(run)(floats, ids))
    assert max(exchanged(program.as_text()), default=0) < 1000


def test_columns_cannot_be_split(rng):
    table = Placement("columns", "explicit").table(exact_table(rng, 8, 8, 8)[0])
    with pytest.raises(ValueError, match="only its rows can be split"):
        je.embedding(table, [1])


@needs_kernels
@pytest.mark.inspects
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_lookup_decodes_neither_the_table_nor_a_row_for_each_id(mode):
    table = je.QuantizedTable(jax.ShapeDtypeStruct((10**6, 132), np.uint8), 4, 256)
    ids = np.zeros((512, 64), np.int32)

    def run(table, ids):
        return je.embedding_bag(table, ids, mode=mode, max_norm=1.0)

    assert kernels_called(run, table, ids)
    assert temporary_bytes(run, table, ids) < ids.size * 256 * 4 / 20


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_indexing_gives_the_dequantized_rows(bits, rng):
    table = je.quantize(rng.normal(size=(300, 7)).astype("f4"), bits)
    floats, ids = np.asarray(table.dequantize()), np.array([[3, -1], [127, 3]], np.int8)
    for index in ids, ids.tolist(), 299, -300, slice(2, 9, 3), ..., []:
        assert_close(table[index], floats[index])
    take = jax.jit(lambda table, ids: table[ids])
    assert_close(take(table, ids), floats[ids])
    assert np.isnan(take(table, np.array([300, -301]))).all()
    for index, error in (
        (300, IndexError),
        ([-301], IndexError),
        ((0, 1), TypeError),
        (0.5, TypeError),
    ):
        with pytest.raises(error):
            table[index]
