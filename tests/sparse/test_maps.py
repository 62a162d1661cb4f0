"""Code that flattens a `SparseRows` gets the dense gradient's result or raises."""

import functools
import inspect
import operator
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.example_libraries import optimizers
from jax.flatten_util import ravel_pytree

import jax_embag as je
from tests.sparse.support import densified, is_sparse, make_step, touched
from tests.support import T, assert_close, assert_equal, assert_trees_close, kernels_called

PARAMS = {"t": jnp.asarray(T)}
optim, partial = je.optim, functools.partial
eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@functools.cache
def gradient_of(dtype="float32", height=5):
    """It has weights and repeated ids, so that few maps over its leaves are right by chance."""

    def loss(table):
        weights = [[2, -1], [1, 3]]
        rows = je.embedding_bag(table, [[1, 3], [3, 3]], per_sample_weights=weights, mode="sum")
        return (rows.astype("float32") * np.c_[[1, -2]]).sum()

    return {"t": je.sparse_grad(loss)(jnp.ones((height, 2), dtype))}


def is_right(function):
    """Whether it gives the dense gradient's result. If not, it must have raised with our advice."""
    try:
        got = jax.tree.leaves(densified(function(gradient_of())))
    except (TypeError, ValueError) as error:
        if "je.tree.map" not in str(error):
            raise
        return False
    want = jax.tree.leaves(function(densified(gradient_of())))
    for x, y in zip(got, want, strict=True):
        assert_close(jnp.asarray(x, "float32"), y)
    return True


def halved(x):
    return x / 2 if jnp.issubdtype(x.dtype, jnp.floating) else x


def floats(tree):
    return [x for x in jax.tree.leaves(tree) if x.dtype == jnp.float32]


RIGHT = {
    "the norm of the floats": lambda g: optax.tree.norm(floats(g)),
    "the floats ravelled": lambda g: ravel_pytree(floats(g))[0],
    "unravelled": lambda g: ravel_pytree(g)[1](jnp.arange(10.0)),
    "size": optax.tree.size,
    "the number of leaves": lambda g: jax.tree.structure(g).num_leaves,
    "by size": lambda g: jax.tree.map(lambda x: x * (2 if x.size >= 10 else 1), g),
    "by value": lambda g: jax.tree.map(lambda x: jnp.where(x < -1, 0, x), g),
    "two trees": lambda g: jax.tree.map(operator.mul, g, g),
    "after the parameters": lambda g: jax.tree.map(lambda p, x: p - x / 2, PARAMS, g),
    "reduce": lambda g: jax.tree.reduce(lambda total, x: total + x.sum(), g, 0),
    "transpose": lambda g: jax.tree.transpose(jax.tree.structure([0, 0]), None, [g, g]),
    "sum": optax.tree.sum,
    "vdot": lambda g: optax.tree.vdot(g, g),
    "cast": lambda g: optax.tree.cast(g, "bfloat16"),
    "zeros of a type": lambda g: optax.tree.zeros_like(g, "float16"),
    "where": lambda g: optax.tree.where(False, g, optax.tree.zeros_like(g)),
    "a projection": optax.projections.projection_l2_ball,
    "JAX's examples": lambda g: optimizers.clip_grads(g, 1.0),
    "a map handed to jit": jax.jit(partial(jax.tree.map, halved)),
    "tree_map handed to remat": jax.checkpoint(partial(jax.tree_util.tree_map, halved)),
    "leaves handed to jit": jax.jit(jax.tree.leaves),
    "a map handed to ours": partial(je.tree.map, partial(jax.tree.map, halved)),
    "a map handed to Equinox": eqx.filter_jit(partial(jax.tree.map, halved)),
    "eqx.filter": lambda g: optax.tree.norm(eqx.filter(g, eqx.is_inexact_array)),
    "eqx.partition": lambda g: eqx.partition(g, lambda x: x.size >= 10)[0],
    "eqx.tree_equal": lambda g: eqx.tree_equal(g, je.tree.map(lambda x: x / 2 + x / 2, g)),
}
REFUSED = {
    "paths": lambda g: jax.tree.map_with_path(lambda path, x: x * len(path), g),
    "before the parameters": lambda g: jax.tree.map(operator.add, g, PARAMS),
    "a comparison": lambda g: jax.tree.map(lambda p, x: jnp.where(x != 0, p, 0), PARAMS, g),
    "a power": lambda g: jax.tree.map(lambda _, x: x**2, PARAMS, g),
    "a solver": lambda g: jax.scipy.sparse.linalg.cg(lambda x: x, g)[0],
    "eqx.apply_updates": partial(eqx.apply_updates, PARAMS),
}


@eager_and_jitted
@pytest.mark.parametrize("name", RIGHT | REFUSED)
def test_maps(name, wrap):
    assert is_right(wrap((RIGHT | REFUSED)[name])) == (name in RIGHT)


def test_flaxs_maps():
    nnx = pytest.importorskip("flax.nnx")

    def doubled(_, variable):
        return variable * (2 if variable.size >= 10 else 1)

    assert is_right(lambda g: nnx.map_state(doubled, nnx.State({"t": nnx.Param(g["t"])})))
    assert is_right(lambda g: jax.tree.map(halved, nnx.Param(g["t"])))
    assert is_right(nnx.jit(partial(jax.tree.map, halved)))
    assert not is_right(nnx.state)


def updated(tx, gradient):
    return tx.update(gradient, tx.init(PARAMS), PARAMS, value=jnp.float32(0.7))[0]


def test_every_transformation_in_optax_that_needs_only_numbers():
    known = {"key": 0, "inner": optim.sgd(0.5), "should_transform_fn": lambda step: step == 0}
    numbers = "learning_rate decay step_size max_delta max_norm threshold clipping eta gamma"
    known |= dict.fromkeys(numbers.split(), 0.5) | {"max_consecutive_errors": 1, "mask": True}
    right = set()
    for name, make in vars(optax).items():
        if inspect.isfunction(make) and name != "optimistic_adam":  # That one is deprecated.
            signature = inspect.signature(make)
            needed = {
                k for k, x in signature.parameters.items() if x.default is x.empty or k == "key"
            }
            if "GradientTransformation" in str(signature.return_annotation) and needed <= {*known}:
                tx = optax.with_extra_args_support(make(**{k: known[k] for k in needed}))
                right |= {name} if is_right(partial(updated, tx)) else set()
    assert right >= {"sgd", "clip", "clip_by_global_norm", "zero_nans", "masked", "apply_if_finite"}


SPARSE = {
    "stop_gradient": jax.lax.stop_gradient,
    "stop_gradient on each": partial(jax.tree.map, jax.lax.stop_gradient),
    "device_put": jax.device_put,
    "device_put on each": partial(jax.tree.map, jax.device_put),
    "a barrier": jax.lax.optimization_barrier,
    "remat": jax.checkpoint(lambda g: g),
    "a carry": lambda g: jax.lax.scan(lambda c, _: (c, None), g, length=2)[0],
    "a scaled carry": lambda g: jax.lax.fori_loop(0, 2, lambda _, c: {"t": -c["t"]}, g),
    "a choice": lambda g: jax.lax.cond(False, optax.tree.zeros_like, lambda x: x, g),
    "a jitted function on each": partial(je.tree.map, jax.jit(lambda x: x)),
    "a jitted Partial": jax.tree_util.Partial(jax.jit(lambda g: g)),
    "eqx.filter_jit": eqx.filter_jit(lambda g: g),
    "eqx.tree_at": lambda g: eqx.tree_at(lambda x: x["b"], g | {"b": T}, 2 * T),
    "a mask": lambda g: updated(optax.masked(optax.identity(), {"t": True}), g),
}


@eager_and_jitted
@pytest.mark.parametrize("name", SPARSE)
def test_what_keeps_it_sparse(name, wrap):
    gradient = gradient_of("bfloat16")
    assert_equal(wrap(SPARSE[name])(gradient)["t"].todense(), gradient["t"].todense())


@eager_and_jitted
@pytest.mark.parametrize("function", [partial(jax.tree.map, halved), floats])
def test_a_large_table_gets_a_warning_at_the_callers_line(function, wrap):
    with pytest.warns(je.DenseGradientWarning, match=r"100000, 2.*je\.tree\.map") as caught:
        wrap(lambda g: function(g))(gradient_of(height=100_000))
    assert [w.filename for w in caught] == [__file__]


def test_types_alone_can_be_mapped():
    abstract = jax.eval_shape(lambda: gradient_of("bfloat16"))
    assert jax.tree.leaves(abstract) == [jax.ShapeDtypeStruct((5, 2), "bfloat16")]
    assert touched(jax.tree.map(jnp.zeros_like, abstract)["t"]) == []


def test_a_stack_along_the_last_axis_is_refused():
    stack = jax.vmap(lambda x: x * gradient_of()["t"], out_axes=-1)(jnp.ones(2))
    with pytest.raises(ValueError, match="only along leading axes"):
        stack.todense()


is_large = partial(jax.tree.map, lambda x: x.size >= 500)
FREEZING = {
    "labels": ({True: optax.set_to_zero(), False: optim.sgd(1.0)}, {"t": True, "b": False}),
    "a label function": ({True: optax.set_to_zero(), False: optim.sgd(1.0)}, is_large),
    "a mask function": (
        {0: optax.chain(optax.masked(optax.set_to_zero(), is_large), optim.sgd(1.0))},
        0,
    ),
}


@pytest.mark.parametrize("with_params", [True, False])
@pytest.mark.parametrize("name", FREEZING)
def test_a_frozen_table_stays_and_costs_nothing(name, with_params):
    tx = optax.partition(*FREEZING[name])

    def step(params):
        grads = je.sparse_grad(lambda p: p["t"][jnp.array([1])].sum() + p["b"].sum())(params)
        updates, _ = tx.update(grads, tx.init(params), params if with_params else None)
        assert is_sparse(updates["t"])
        return optax.apply_updates(params, updates)

    small, large = ({"t": jnp.ones((n, 4)), "b": jnp.ones(4)} for n in (200, 100_000))
    with warnings.catch_warnings(action="error", category=je.DenseGradientWarning):
        for new in step(small), jax.jit(step)(large):
            assert ((new["t"] == 1).all(), (new["b"] == 0).all()) == (True, True)
        assert kernels_called(step, large) == []


@eager_and_jitted
@pytest.mark.parametrize("inner", [optim.sgd(0.1), optim.rowwise_adagrad(0.1), optim.adagrad(0.1)])
def test_apply_if_finite_tests_each_rows_sum(inner, wrap):
    def overflows(t):
        return (je.embedding(t, [5, 5]) * 2e38).sum()

    def is_steep_in_padding(t):
        return jnp.sqrt(je.embedding_bag(t, [[5, 6], [0, 0]], padding_idx=0)).sum()

    tx, table = optax.apply_if_finite(inner, 5), jnp.ones((8, 2))
    for loss, moved in (overflows, []), (is_steep_in_padding, [5, 6]):
        got, want = (
            wrap(make_step(loss, tx, grad))(table, tx.init(table))
            for grad in (je.sparse_grad, jax.grad)
        )
        assert_trees_close((got[0], got[1].inner_state), (want[0], want[1].inner_state))
        assert np.flatnonzero(got[0][:, 0] != 1).tolist() == moved


def test_je_tree_takes_it_as_one_leaf():
    grads = gradient_of() | {"b": jnp.ones(2), "none": None}
    assert [type(x) for x in je.tree.leaves(grads)] == [type(grads["b"]), je.SparseRows]
    assert len(je.tree.leaves(grads, is_leaf=lambda x: x is None)) == 3
    tripled = je.tree.map(lambda x, y: x + 2 * y, grads, grads)
    jax.tree.map(assert_equal, densified(tripled), optax.tree.scale(3, densified(grads)))
    frozen = je.tree.map_with_path(lambda path, x: x * (path[-1].key != "t"), grads)
    assert [bool(x.any()) for x in jax.tree.leaves(densified(frozen))] == [True, False]


def on_two_devices(how, total):
    def step(ids):
        table = jax.lax.pcast(jnp.zeros(5), "d", to="varying") if how == "checked" else jnp.zeros(5)
        grads = je.sparse_grad(lambda p: p["t"][ids].sum() + p["b"].sum())({"t": table, "b": table})
        return densified(total(grads, "d"))

    ids = np.array([[1, 2], [2, 4]])
    if how in ("vmap", "pmap"):
        return jax.tree.map(lambda x: np.asarray(x)[1], getattr(jax, how)(step, axis_name="d")(ids))
    mesh, specs = jax.sharding.Mesh(jax.devices()[:2], "d"), {"out_specs": jax.P()}
    mapped = jax.shard_map(
        step, mesh=mesh, in_specs=jax.P("d"), check_vma=how == "checked", **specs
    )
    return jax.jit(mapped)(ids)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("how", ["checked", "unchecked", "vmap", "pmap"])
def test_psum_and_pmean(how):
    for total, count in (je.tree.psum, 1), (je.tree.pmean, 2):
        got = on_two_devices(how, total)
        assert_close(got["t"] * count, [0, 1, 2, 0, 1])
        assert_close(got["b"] * count, [2] * 5)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("total", [jax.lax.psum, jax.lax.pmean, jax.lax.pmax, jax.lax.pmin])
@pytest.mark.parametrize("how", ["checked", "unchecked", "vmap", "pmap"])
def test_jaxs_own_collectives_raise(how, total):
    with pytest.raises((TypeError, ValueError), match=r"je\.tree\.psum"):
        on_two_devices(how, total)


@pytest.mark.cpu_kernels
def test_all_gather_gives_a_stack():
    def total(grads, axis):
        return je.tree.map(lambda x: x.sum(0), jax.lax.all_gather(grads, axis))

    assert_equal(on_two_devices("unchecked", total)["t"], [0, 1, 2, 0, 1])
