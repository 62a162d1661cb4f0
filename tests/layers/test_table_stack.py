"""Stacked tables give what separate ones do, with a number of calls that follows their widths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jax_embag as je
from tests.layers.models import (
    SAMPLES,
    SPECS,
    STACK,
    draw_features,
    draw_tables,
    keyed,
    loss_of,
    one_by_one,
)
from tests.sparse.support import checked_gradient, is_sparse, make_step
from tests.support import (
    T,
    assert_close,
    assert_equal,
    assert_trees_close,
    compiled,
    kernels_called,
    needs_kernels,
    x64_for,
)

PAIR = je.TableStack({"a": je.TableSpec(2, 2), "b": je.TableSpec(3, 2)})
PAIR_NAME, _ = PAIR.locate("a")
PAIR_TABLES = {"a": T[:2], "b": T[2:]}


def results(lookup, params, features, **options):
    """The pooled rows, and the gradient of the parameters."""
    gradient = jax.grad(loss_of(lookup, **options))
    return jax.jit(lambda p, x: (lookup(p, x, **options), gradient(p, x)))(params, features)


def assert_like_separate_tables(tables, features, given, **options):
    rows, gradient = results(STACK.lookup, STACK.stack(tables), given, **options)
    want = results(one_by_one, tables, features, **options)
    assert jax.tree.map(lambda x: x.dtype, rows) == jax.tree.map(lambda x: x.dtype, want[0])
    assert_trees_close((rows, gradient), (want[0], STACK.stack(want[1])))


def test_the_stored_layout():
    specs = {"b": je.TableSpec(127, 2), "c": je.TableSpec(128, 1), "a": je.TableSpec(2, 2)}
    tables = {"a": T[:2], "b": np.full((127, 2), 7, "f4"), "c": np.ones((128, 1), "f4")}
    stack = je.TableStack(specs)
    params = stack.stack(tables)
    wide, narrow = "embedding_stack_2_fd2eaa9b", "embedding_stack_1_0c27e5d8"
    assert_equal(params[wide], np.vstack([T[:2], tables["b"], np.zeros((127, 2))]))
    assert_equal(params[narrow], tables["c"])
    assert [stack.locate(name) for name in "abc"] == [(wide, 0), (wide, 2), (narrow, 0)]
    jax.tree.map(assert_equal, stack.unstack(params | {"head": T}), tables)
    reordered = je.TableStack(dict(sorted(specs.items())))
    assert (stack, hash(stack)) == (reordered, hash(reordered))
    assert stack != PAIR


@pytest.mark.parametrize(("rest", "dtype"), [((), "float32"), ((2, 3), "int8"), ((0,), "bool")])
def test_any_arrays_with_a_row_for_each_row_can_be_stacked(path, rng, rest, dtype):
    arrays = {
        x: rng.integers(2, size=(len(y), *rest)).astype(dtype) for x, y in PAIR_TABLES.items()
    }
    (stacked,) = PAIR.stack(arrays).values()
    assert (stacked.shape, stacked.dtype) == ((128, *rest), dtype)
    jax.tree.map(assert_equal, PAIR.unstack(PAIR.stack(arrays)), arrays)


def test_stacking_copies_and_keeps_every_bit():
    a, b = T[:2].copy(), (T[2:] / 3).astype("float16")
    params = PAIR.stack({"a": a, "b": b})
    a[:] = 0
    jax.tree.map(assert_equal, PAIR.unstack(params), {"a": T[:2], "b": b})


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize("as_keyed", [False, True], ids=["dict", "keyed"])
@pytest.mark.parametrize("kind", ["fixed", "mixed", "weighted"])
def test_every_mode_and_form_of_bags(path, rng, kind, as_keyed, concatenate):
    features = draw_features(rng, kind)
    given = keyed(features) if as_keyed else features
    assert_like_separate_tables(draw_tables(rng), features, given, concatenate=concatenate)


OPTIONS = [
    {"padding_idx": -1, "max_norm": 1.0, "norm_type": 1},
    {"out_of_range": "skip", "padding_idx": 0, "out_dtype": "bfloat16"},
    {"scale_grad_by_freq": True},
]


@pytest.mark.parametrize("form", ["fixed", "mixed", "keyed"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda x: next(iter(x)))
def test_each_table_keeps_its_own_options(path, rng, options, form):
    features = draw_features(rng, form, overshoot=2 * ("out_of_range" in options))
    if "scale_grad_by_freq" in options:
        del features["f"]  # "max" refuses it.
    given = keyed(features) if form == "keyed" else features
    assert_like_separate_tables(draw_tables(rng), features, given, **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_float_types(path, rng, dtype):
    with x64_for(dtype):
        features = {x: y for x, y in draw_features(rng, "mixed").items() if x in "abce"}
        assert_like_separate_tables(draw_tables(rng, dtype), features, features)


def test_ids_of_several_types_and_shapes(path, x64):
    features = {"a": np.array([[[1], [0]]], "uint8"), "b": np.array([[2, 2**32]])}
    lookup = jax.jit(functools.partial(PAIR.lookup, out_of_range="skip"))
    got = lookup(PAIR.stack(PAIR_TABLES), features)
    jax.tree.map(assert_equal, got, {"a": T[None, [1, 0]], "b": T[4:]})


@pytest.mark.parametrize("as_keyed", [False, True], ids=["dict", "keyed"])
def test_the_weights_gradient(path, rng, as_keyed):
    tables, features = draw_tables(rng), draw_features(rng, "weighted")
    del features["f"]

    def weights_gradient(lookup, params, features):
        loss = loss_of(lookup)
        return jax.jit(jax.grad(loss, 1, allow_int=True))(params, features)

    want = weights_gradient(one_by_one, tables, features)
    got = weights_gradient(STACK.lookup, STACK.stack(tables), [features, keyed(features)][as_keyed])
    if as_keyed:
        used = np.concatenate([want[name].weights[:17] for name in features])
        assert_close(got.bags.weights, np.pad(used, (0, 160 - used.size)))
    else:
        assert_trees_close(*({x: y.weights for x, y in tree.items()} for tree in (got, want)))


def test_trained_weights_stay_dense_and_the_stacks_sparse(rng):
    bags = keyed(draw_features(rng, "weighted"))

    def loss(params):
        trained = je.Bags(bags.bags.indices, bags.bags.offsets, params["weights"])
        return loss_of(STACK.lookup, concatenate=True)(params, je.KeyedBags(bags.names, trained))

    params = STACK.stack(draw_tables(rng)) | {"weights": jnp.asarray(bags.bags.weights)}
    gradient, warnings = checked_gradient(loss, params)
    assert [name for name, x in gradient.items() if not is_sparse(x)] == ["weights"]
    assert warnings == []


OPTIMIZERS = {
    "sgd": je.optim.sgd(0.1, 0.1),
    "rowwise_adagrad": optax.chain(
        je.optim.clip_by_global_norm(1.0), je.optim.rowwise_adagrad(0.1, 0.1)
    ),
    "adagrad": je.optim.adagrad(0.1),
    "adam": je.optim.adam(0.1, eps=0.1, weight_decay=0.1),
    "lazy": je.optim.lazy(optax.sgd(0.1, momentum=0.9)),
}


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_converted_checkpoint_trains_on_as_it_would_have(path, rng, tx):
    batches = [draw_features(rng, "mixed") for _ in range(2)]
    step = jax.jit(make_step(loss_of(one_by_one), tx))
    tables = draw_tables(rng)
    saved = step(tables, tx.init(tables), batches[0])

    def is_tables(node):
        return isinstance(node, dict) and node.keys() == SPECS.keys()

    def converted(tree):
        return jax.tree.map(
            lambda x: STACK.stack(x) if is_tables(x) else x, tree, is_leaf=is_tables
        )

    got = jax.jit(make_step(loss_of(STACK.lookup), tx))(*converted(saved), batches[1])
    assert_trees_close(got, converted(step(*saved, batches[1])))


def test_the_digest_is_frozen_and_tells_tables_apart():
    def name(heights, **options):
        specs = {table: je.TableSpec(rows, 4, **options) for table, rows in heights.items()}
        return je.TableStack(specs).locate(min(heights))[0]

    assert name({"b": 50, "a": 100}, mode="max") == "embedding_stack_4_a813b40b"
    assert name({'café "1"': 7}) == "embedding_stack_4_5780b26a"
    alike = {"a": 11}, {"a1": 1}, {"a": 1, "b": 1}, {'a",1],["b': 1}, {"a": 1, "B": 1}
    assert len({*map(name, alike)}) == len(alike)


@pytest.mark.parametrize("form", ["fixed", "ragged", "keyed"])
@pytest.mark.parametrize("bad", [2, -1])
def test_an_id_outside_its_table_never_reads_another(path, form, bad):
    params, features = PAIR.stack(PAIR_TABLES), {"a": np.array([[1], [bad]]), "b": [[0], [2]]}
    if form != "fixed":
        features = {x: je.Bags(np.ravel(ids), np.arange(3)) for x, ids in features.items()}
    given = keyed(features) if form == "keyed" else jax.tree.map(np.asarray, features)
    given = given | {"b": np.array([[0], [2]])} if form == "fixed" else given
    with pytest.raises(IndexError, match=f"In the feature 'a': .* is {bad}, .* has 2 rows"):
        PAIR.lookup(params, given)

    lookup = functools.partial(PAIR.lookup, concatenate=True)
    rows, pull_back = jax.vjp(lambda params: jax.jit(lookup)(params, given), params)
    assert_equal(rows, [[2, 20, 3, 30], [np.nan, np.nan, 5, 50]])
    assert_equal(pull_back(jnp.ones((2, 4)))[0][PAIR_NAME][:6, 0], [0, 1, 1, 0, 1, 0])
    error, _ = jax.jit(checkify.checkify(lookup))(params, given)
    assert f"is {bad}, but the table has 2 rows" in error.get()


@pytest.mark.parametrize("offsets", [[1, 1, 2], [0, 2, 1], [0, 1, 3]])
@pytest.mark.parametrize("out_of_range", ["error", "skip"])
def test_bad_offsets_spoil_only_the_features_that_share_them(path, offsets, out_of_range):
    lookup = functools.partial(PAIR.lookup, concatenate=True, out_of_range=out_of_range)
    params, ids = PAIR.stack(PAIR_TABLES), np.array([1, 0])

    def apart(offsets):
        return lookup(params, {"a": je.Bags(ids, offsets), "b": je.Bags(ids, np.arange(3))})

    def together(offsets):
        return lookup(params, je.KeyedBags(["a", "b"], je.Bags(ids, offsets)))

    assert_equal(jax.jit(apart)(np.array(offsets)), np.c_[np.full((2, 2), np.nan), T[[3, 2]]])
    assert_equal(jax.jit(together)(np.array(offsets)), np.full((1, 4), np.nan))
    for function in (apart, together):
        with pytest.raises(ValueError, match="offsets"):
            function(offsets)
        assert "offsets must" in jax.jit(checkify.checkify(function))(np.array(offsets))[0].get()


@pytest.mark.parametrize("samples", [0, 2])
def test_a_batch_without_ids(path, samples):
    columns = {"a": [[]] * samples, "b": [[]] * samples}
    empty = je.Bags(np.zeros(0, "i4"), np.zeros(samples + 1, "i4"))
    for features in (je.pack_features(columns, capacity=0), {"a": empty, "b": empty}):
        got = PAIR.lookup(PAIR.stack(PAIR_TABLES), features, concatenate=True)
        assert_equal(got, np.zeros((samples, 4)))


def test_results_come_in_the_order_of_the_features():
    params = PAIR.stack(PAIR_TABLES)
    for features in ({"b": [[0]], "a": [[1]]}, je.pack_features({"b": [[0]], "a": [[1]]})):
        assert list(PAIR.lookup(params, features)) == ["b", "a"]
        assert_equal(PAIR.lookup(params, features, concatenate=True), [[2, 20, 3, 30]])
    assert PAIR.lookup(params, {}) == {}


PARAMS = {PAIR_NAME: np.zeros((128, 2), "f4")}
UNNAMED = {"embedding_stack_2": PARAMS[PAIR_NAME]}
ODD = je.KeyedBags(["a", "b"], je.Bags([0], [0, 1]))
HUGE = {name: je.TableSpec(2**30, 1) for name in "ab"}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PAIR.stack({"a": T[:2]}), ValueError, r"tables lacks \['b'\]"),
        (lambda: PAIR.stack(PAIR_TABLES | {"c": T}), ValueError, r"\['c'\], which would be lost"),
        (lambda: PAIR.stack({"a": T, "b": T[2:]}), ValueError, "'a' must have 2 rows"),
        (lambda: PAIR.stack({"a": T[:2, 0], "b": T[2:]}), ValueError, "rows must be alike"),
        (lambda: PAIR.stack([T]), TypeError, "must be a dict of arrays"),
        (lambda: PAIR.unstack({PAIR_NAME: T}), ValueError, "must have 128 rows"),
        (lambda: PAIR.locate("c"), ValueError, "no table 'c'"),
        (lambda: PAIR.lookup(PAIR_TABLES, {}), ValueError, r"lacks \['embedding_stack_2_"),
        (lambda: PAIR.lookup(UNNAMED, {}), ValueError, "migrate_tables"),
        (lambda: PAIR.unstack(UNNAMED), ValueError, "migrate_tables"),
        (lambda: PAIR.lookup({PAIR_NAME: T}, {}), ValueError, "To resize a table"),
        (lambda: PAIR.lookup(PARAMS, {"c": [[0]]}), ValueError, "No table serves the feature 'c'"),
        (lambda: PAIR.lookup(PARAMS, [[0]]), TypeError, "a dict of Bags or ids, or a KeyedBags"),
        (lambda: PAIR.lookup(PARAMS, {}, mode="max"), TypeError, "mode is in its TableSpec"),
        (lambda: PAIR.lookup(PARAMS, {"a": [0]}), ValueError, r"'a': the ids must be \[B, L\]"),
        (lambda: PAIR.lookup(PARAMS, {"a": [[0]]}, padding_idx=2), ValueError, "'a'.*padding_idx"),
        (lambda: PAIR.lookup(PARAMS, ODD), ValueError, "its 2 features cannot share equally"),
        (
            lambda: PAIR.lookup(PARAMS, {"a": [[0]], "b": [[0], [1]]}, concatenate=True),
            ValueError,
            r"'a' has \(1,\) and 'b' has \(2,\)",
        ),
        (lambda: je.TableStack(HUGE), ValueError, "embedding_stack_1"),
    ],
)
def test_bad_input_says_why(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_keyed_bags_export_with_a_symbolic_capacity_and_batch(path, rng):
    params, bags = STACK.stack(draw_tables(rng)), keyed(draw_features(rng, "weighted"))
    shapes = je.KeyedBags(bags.names, je.Bags("n", "7 * b + 1", "n"))
    lookup = jax.jit(functools.partial(STACK.lookup, concatenate=True))
    export = jax.export.export(lookup, disabled_checks=je.export_checks())
    stored = export(*jax.export.symbolic_args_specs((params, bags), (None, shapes))).serialize()
    got = jax.export.deserialize(stored).call(params, bags)
    assert got.shape == (SAMPLES, 25)
    assert_close(got, lookup(params, bags))


def step_on(count, form, height=1000):
    """A row-wise Adagrad step on `count` tables of two widths, and the types of its arguments."""
    specs = {f"{i:02}": je.TableSpec(height, 8 << i % 2) for i in range(count)}
    stack, tx = je.TableStack(specs), je.optim.rowwise_adagrad(0.1)
    rows = np.zeros((16, 2), "i4")
    features = dict.fromkeys(specs, rows if form == "fixed" else je.pack_bags(rows))
    tables = {x: jax.ShapeDtypeStruct((height, y.features), "f4") for x, y in specs.items()}
    params = jax.eval_shape(stack.stack, tables)
    given = keyed(features, 32 * count) if form == "keyed" else features
    step = make_step(loss_of(stack.lookup, concatenate=True), tx)
    return step, params, jax.eval_shape(tx.init, params), given


@needs_kernels
@pytest.mark.inspects
@pytest.mark.parametrize("form", ["fixed", "ragged", "keyed"])
def test_a_steps_calls_follow_the_widths_and_not_the_tables(form):
    """No value shows the cost of a call for each table."""
    few, many = (kernels_called(*step_on(count, form)) for count in (4, 24))
    assert few == many
    assert many.count("step_entries") + many.count("step_runs") == 2


@needs_kernels
@pytest.mark.cpu_kernels
@pytest.mark.parametrize("form", ["fixed", "ragged", "keyed"])
def test_a_step_copies_no_columns_and_sorts_nothing(form):
    """No value shows the cost of a copy."""
    called = set(kernels_called(*step_on(4, form)))
    assert called >= {"pool_columns", "step_entries"}
    assert not called & {"pool", "join_columns", "split_columns", "sort"}


@needs_kernels
@pytest.mark.inspects
def test_a_step_works_in_place():
    small, large = (
        compiled(*step_on(4, "keyed", height), donate_argnums=(0, 1)).memory_analysis()
        for height in (10_000, 1_000_000)
    )
    assert large.temp_size_in_bytes == small.temp_size_in_bytes
    assert large.output_size_in_bytes - large.alias_size_in_bytes < 1000
