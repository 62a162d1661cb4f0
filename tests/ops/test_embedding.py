"""embedding, multi_embedding and renorm_rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests import oracle
from tests.support import (
    FLOATS,
    T,
    assert_close,
    assert_equal,
    compiled,
    kernels_called,
    needs_kernels,
    rounded_to,
    small_integers,
    x64_for,
)


def with_gradient(lookup, table, ids, cotangent, **options):
    @jax.jit
    def run(table, ids, cotangent):
        out, pull_back = jax.vjp(lambda table: lookup(table, ids, **options), table)
        return out, *pull_back(rounded_to(cotangent, out.dtype))

    return run(table, ids, cotangent)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": -2, "max_norm": 4.0, "scale_grad_by_freq": True, "out_of_range": "skip"}],
)
def test_embedding_against_the_oracle(backend, rng, dtype, options):
    table = rng.standard_normal((7, 19)).astype(jnp.dtype(dtype))
    table[-2] *= 2  # so that max_norm scales the padding row
    ids = rng.integers(-1, 8, (4, 10))
    cotangent = rng.standard_normal((40, 19)).astype(table.dtype)
    with x64_for(dtype):
        out, gradient = with_gradient(
            je.embedding, table, ids, cotangent.reshape(4, 10, 19), **options
        )
    want, want_gradient = oracle.embedding(table, ids.ravel(), cotangent, **options)
    assert out.dtype == gradient.dtype == table.dtype
    assert_close(out, want.reshape(4, 10, 19))
    assert_close(gradient, want_gradient)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 15, 16, 17, 32, 33, 100])
def test_rows_are_copied_bit_for_bit(isa, rng, width):
    bits = rng.integers(2**16, size=(50, width), dtype=np.uint16)
    bits[0] = 0x8000
    ids = np.append(rng.integers(50, size=80), 0)
    np.testing.assert_array_equal(
        np.asarray(je.embedding(bits.view("f2"), ids)).view("u2"), bits[ids]
    )


def test_the_padding_row_is_returned_and_gets_no_gradient(path):
    cotangent = np.array([[np.nan, np.inf], [1, 1]])
    out, gradient = with_gradient(je.embedding, T, np.array([1, 2]), cotangent, padding_idx=1)
    assert_equal(out, T[1:3])
    assert_equal(gradient[:, 0], [0, 0, 1, 0, 0])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1, 2, 3)])
def test_ids_of_any_shape(path, shape):
    ids = np.full(shape, 3)
    assert_equal(je.embedding(T, ids), T[ids])


def fields(rng, dtypes, samples):
    shapes = [(3, 1), (700, 19), (1, 0), (40, 8), (20_000, 70)]
    tables = [small_integers(rng, s, dtypes[f % len(dtypes)]) for f, s in enumerate(shapes)]
    ids = np.stack([rng.integers(-1, rows + 1, samples) for rows, _ in shapes], axis=-1)
    return tables, ids, small_integers(rng, (samples, 98))


@pytest.mark.parametrize(
    ("dtypes", "options", "result", "samples"),
    [
        *(([dtype], {}, dtype, 300) for dtype in FLOATS),
        (["float32"], {"out_of_range": "skip"}, "float32", 4500),
        (["float16", "bfloat16"], {}, "float32", 30),
        (["bfloat16"], {"out_dtype": "float32", "out_of_range": "skip"}, "float32", 30),
        (["float32"], {}, "float32", 0),
    ],
)
def test_multi_embedding_against_the_oracle(backend, rng, dtypes, options, result, samples):
    tables, ids, cotangent = fields(rng, dtypes, samples)
    with x64_for(result):
        out, gradients = with_gradient(je.multi_embedding, tables, ids, cotangent, **options)
    assert out.dtype == jnp.dtype(result)
    column = 0
    for table, field_ids, gradient in zip(tables, ids.T, gradients, strict=True):
        columns = np.s_[:, column : column + table.shape[1]]
        rule = options.get("out_of_range", "error")
        want, want_gradient = oracle.embedding(
            table, field_ids, cotangent[columns], out_of_range=rule
        )
        assert_equal(out[columns], want)
        assert gradient.dtype == table.dtype
        assert_equal(gradient, want_gradient.astype(table.dtype))
        column += table.shape[1]


def test_multi_embedding_shapes(path):
    assert_equal(je.multi_embedding([T], [4, 0, 1]), T[[4, 0, 1]])
    assert_equal(je.multi_embedding([T], [4]), T[[4]])
    assert_equal(je.multi_embedding([T], [[4], [0]]), T[[4, 0]])
    assert_equal(je.multi_embedding((T, T[:, :1]), [4, 0]), [5, 50, 1])
    assert je.multi_embedding([T, T], np.zeros((3, 4, 2), int)).shape == (3, 4, 4)


@needs_kernels
def test_more_tables_take_no_more_calls():
    """No value shows the cost of a call for each table."""

    def loss(tables):
        return (je.multi_embedding(tables, [[1] * len(tables)]) ** 2).sum()

    few, many = (kernels_called(jax.grad(loss), [T] * count) for count in (3, 9))
    assert few == many != []


def test_one_table_may_serve_several_fields():
    def loss(first, second):
        return (je.multi_embedding([first, second, second], [[0, 1, 1]]) ** 2).sum()

    assert_equal(jax.grad(loss)(T, T)[0], [2, 20])
    assert_equal(jax.grad(loss, 1)(T, T)[1], [8, 80])


@pytest.mark.parametrize(
    ("tables", "ids", "error", "message"),
    [
        (
            [T, T[:2]],
            [[4, 1], [4, 2]],
            IndexError,
            r"indices\[1, 1\] is 2, but the table has 2 rows",
        ),
        ([T, T], [[0, 0, 0]], ValueError, "an id for each of the 2 tables"),
        ([T], 0, ValueError, "an id for each of the 1 tables"),
        ([], [], ValueError, "tables is empty"),
        (T, [0], TypeError, r"list or tuple of tables.*pass \[table\]"),
        ({"a": T}, [0], TypeError, "list or tuple of tables, but got dict"),
        ([T, T[0]], [0, 0], ValueError, r"tables\[1\] must have two axes"),
    ],
)
def test_multi_embedding_refuses(tables, ids, error, message):
    with pytest.raises(error, match=message):
        je.multi_embedding(tables, ids)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("norm_type", "max_norm"), [(2, 3.0), (1, 7.0), (np.inf, 1.5)])
def test_renorm_rows_scales_each_named_row_once(path, rng, dtype, norm_type, max_norm):
    table = rng.standard_normal((20, 9)).astype(jnp.dtype(dtype))
    table[0] = 0
    ids = np.append(rng.integers(15, size=37), [0, -1, 20]).reshape(5, 8)
    with x64_for(dtype):
        got = jax.jit(lambda *args: je.renorm_rows(*args, max_norm, norm_type))(table, ids)
    want = oracle.renorm_rows(table, ids, max_norm, norm_type)
    same = (want == table.astype(float)).all(axis=1)
    assert 5 < same.sum() < 20
    assert got.dtype == table.dtype
    assert_close(got, want)
    assert_equal(got[same], table[same])


def test_renorm_rows_gives_the_rows_that_max_norm_reads(path):
    table = jnp.asarray(T)
    scaled = je.renorm_rows(table, [4, 0], 20.0)
    assert_close(scaled[np.array([4, 0])], je.embedding(table, [4, 0], max_norm=20.0))
    assert_equal(table, T)
    assert_equal(je.renorm_rows(table, [], 1.0), T)


def test_renorm_rows_has_finite_gradients_at_zero(path):
    table = np.array([[0, 0], [0, 3]], np.float32)
    gradient = jax.grad(lambda table: je.renorm_rows(table, [0, 1], 1.0).sum())(table)
    assert_close(gradient, [[1, 1], [1 / 3, 0]])


@needs_kernels
@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_renorm_rows_works_in_place_when_donated(dtype):
    def renorm(table):
        return je.renorm_rows(table, np.arange(50), 1.0)

    table = jnp.ones((100_000, 16), dtype)
    program = compiled(renorm, table, donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < 20_000
    address = table.unsafe_buffer_pointer()
    result = program(table)
    assert result.unsafe_buffer_pointer() == address
    assert_close(result[49:51, 0], [0.25, 1])
