"""`reset_rows` with an initializer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import initializers

import jax_embag as je
from tests.support import assert_equal, needs_kernels, temporary_bytes

KEY, SGD = jax.random.key(0), optax.identity()


def drawn(params, rows, initializer, key=KEY):
    return je.optim.reset_rows(SGD, params, SGD.init(params), rows, initializer, key=key)[0]


def torch_like(key, shape, dtype):
    bound = shape[0] ** -0.5
    return jax.random.uniform(key, shape, dtype, -bound, bound)


BY_ROW = [
    initializers.normal(0.3),
    initializers.lecun_normal(),
    initializers.glorot_uniform(),
    initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0),
    jax.jit(torch_like, static_argnums=(1, 2)),
]


@pytest.mark.parametrize("initializer", [*BY_ROW, initializers.orthogonal()])
def test_rows_have_the_scale_of_the_whole_table(initializer):
    table = jax.jit(lambda x: drawn(x, np.arange(300), initializer))(jnp.zeros((5000, 32)))
    want = initializer(KEY, table.shape, table.dtype).std()
    np.testing.assert_allclose(table[:300].std(), want, rtol=0.03)
    assert len(np.unique(table[:300], axis=0)) == 300
    assert not table[300:].any()


def test_each_table_of_a_stack_has_its_scale():
    heights = {"a": 300, "b": 30_000, "c": 1200}
    stack = je.TableStack({name: je.TableSpec(rows, 32) for name, rows in heights.items()})
    params = stack.stack({name: jnp.zeros((rows, 32)) for name, rows in heights.items()})
    rows = np.concatenate([stack.locate(name)[1] + np.arange(300) for name in heights])
    for name, table in stack.unstack(drawn(params, rows, torch_like)).items():
        np.testing.assert_allclose(abs(table).max(), heights[name] ** -0.5, rtol=0.01)


@pytest.mark.parametrize(
    "initializer",
    [
        lambda _, shape, dtype: jnp.ones(shape, dtype).at[0].set(0),
        lambda _, shape, dtype: jnp.eye(*shape, dtype=dtype),
        initializers.constant(np.arange(24.0).reshape(6, 4)),
        initializers.constant(np.arange(4.0)),
        lambda _, shape, dtype: jax.random.normal(jax.random.key(5), shape, dtype),
    ],
)
def test_an_initializer_that_tells_rows_apart_gives_each_its_own(initializer):
    table = drawn(jnp.full((6, 4), 9.0), [3, 0, -1], initializer)
    assert_equal(table[::3], initializer(KEY, (6, 4), jnp.float32)[::3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("initializer", [*BY_ROW, initializers.zeros, initializers.constant(2)])
@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (8, "bfloat16")])
def test_the_usual_initializers_do_not_draw_the_whole_table(initializer, width, dtype):
    table = jax.ShapeDtypeStruct((2**20, width), dtype)
    assert jax.eval_shape(lambda x: drawn(x, [1], initializer), table).dtype == dtype


def test_drawing_a_large_table_whole_warns():
    with pytest.warns(UserWarning, match="draws the whole table"):
        jax.eval_shape(lambda: drawn(jnp.zeros((2**17, 8)), [1], initializers.orthogonal()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_do_not_depend_on_their_places_and_get_a_fresh_state(dtype, rng):
    tx = je.optim.multi_steps(je.optim.adam(0.1), 2, max_ids=3000)
    params = {x: jnp.ones((3000, 4), dtype) for x in ("a", "b", "given", "kept")}
    state = tx.init(params)
    for _ in range(3):
        _, state = tx.update(params, state, params)
    chosen = {"a": rng.permutation(3000)[:700], "b": np.array([5]), "given": np.array([7])}
    spread = {x: np.full(2000, -1) for x in chosen}
    for name, rows in chosen.items():
        spread[name][-2 * len(rows) :: 2] = rows[::-1]

    def reset(rows, values):
        return je.optim.reset_rows(tx, params, state, rows, values, key=KEY)

    values = {"a": initializers.uniform(), "b": initializers.uniform(), "given": 3.0}
    got, want = jax.jit(functools.partial(reset, values=values))(spread), reset(chosen, values)
    jax.tree.map(assert_equal, got, want)
    jax.tree.map(assert_equal, got[1], reset(chosen, 0.0)[1])
    assert [int((x != 1).any(1).sum()) for x in got[0].values()] == [700, 1, 1, 0]


def test_each_parameter_and_key_draws_other_numbers():
    params, normal = dict.fromkeys("ab", jnp.zeros((1, 4))), initializers.normal()
    first, second = (drawn(params, [0], normal, key) for key in (KEY, jax.random.PRNGKey(1)))
    assert len(np.unique([*first.values(), *second.values()])) == 16


@needs_kernels
@pytest.mark.cpu_kernels
def test_it_costs_neither_the_table_nor_a_row_for_each_id():
    table, rows = jax.ShapeDtypeStruct((10**6, 64), "f4"), jax.ShapeDtypeStruct((10**5,), "i4")
    reset = functools.partial(drawn, initializer=initializers.lecun_normal())
    assert temporary_bytes(reset, table, rows, donate_argnums=0) < 2 * 10**6


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(TypeError, match="needs a random key"):
        drawn(jnp.zeros((3, 2)), [0], initializers.normal(), None)
    with pytest.raises(ValueError, match=r"gave the shape \(2,\) when asked for \(3, 2\)"):
        drawn(jnp.zeros((3, 2)), [0], lambda *_: jnp.zeros(2))
