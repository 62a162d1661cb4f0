"""On any shapes, types, options and values, the kernels, the pure path and the oracle agree."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_embag as je
from tests import kernels, oracle
from tests.ops import strategies
from tests.serving.support import BITS, exact_table
from tests.support import MODES, assert_close, assert_equal, needs_kernels, rounded_to, x64_for

pytestmark = [needs_kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
SHARE = settings(max_examples=settings.default.max_examples // 3)


def on_both_paths(function, cases):
    """Gives each case with its results on the kernels, and then with those of the pure path."""
    with x64_for(*(x.dtype for x in jax.tree.leaves(cases[0]))):
        native = [*map(jax.jit(lambda case: function(*case)), cases)]
        with kernels.using("jax"):
            pure = [*map(jax.jit(lambda case: function(*case)), cases)]
    return zip(cases * 2, jax.device_get(native + pure), strict=True)


def assert_agrees(got, want, scale=1):
    """Whether a result that is not finite is NaN or infinite depends on the order of a sum."""
    want = np.asarray(want, np.float64).reshape(got.shape)
    finite = np.abs(want) <= jnp.finfo(got.dtype).max
    assert_equal(np.isfinite(got.astype(float)), finite)
    assert_close(got[finite], want[finite], additions=64 * scale)


def closed(ids, offsets):
    """The offsets as Python's integers, or None if they are bad."""
    if offsets is None:
        return [bag * ids.shape[1] for bag in range(len(ids) + 1)]
    starts = offsets.tolist()
    return (
        starts if starts[0] == 0 and starts == sorted(starts) and starts[-1] <= ids.size else None
    )


def pool(table, ids, offsets, weights, options):
    return je.embedding_bag(
        table, ids, offsets, per_sample_weights=weights, include_last_offset=True, **options
    )


def all_finite(*arrays):
    return all(np.isfinite(x.astype(float)).all() for x in arrays if x is not None)


@given(strategies.bag_programs())
def test_embedding_bag(program):
    options, cases = program

    def run(table, ids, offsets, cotangent, weights):
        out, pull_back = jax.vjp(lambda t, w: pool(t, ids, offsets, w, options), table, weights)
        return out, *pull_back(rounded_to(cotangent, out.dtype))

    for (table, ids, offsets, cotangent, weights), got in on_both_paths(run, cases):
        if (starts := closed(ids, offsets)) is None:
            want = np.full(cotangent.shape, np.nan), np.zeros(table.shape), np.zeros(ids.shape)
        else:
            want = oracle.embedding_bag(table, ids, starts, cotangent, weights, **options)
        assert_agrees(got[0], want[0])
        assert_agrees(got[1], want[1])
        if weights is not None and weights.dtype != np.int8 and all_finite(table, weights):
            # Through a divisor, it is the small difference of two dots.
            assert_agrees(got[2], want[2], scale=1 + 8 * table.shape[1])


@SHARE
@given(strategies.bag_programs(specials=False), st.sampled_from(BITS))
def test_a_quantized_table(program, bits):
    options, cases = program
    rng = np.random.default_rng(0)
    tables, decoded = zip(*(exact_table(rng, *case[0].shape, bits) for case in cases), strict=True)
    cases = [(table, *case[1:]) for table, case in zip(tables, cases, strict=True)]

    def run(table, ids, offsets, _, weights):
        return pool(table, ids, offsets, weights, options)

    for floats, (case, got) in zip(decoded * 2, on_both_paths(run, cases), strict=True):
        _, ids, offsets, cotangent, weights = case
        want = np.full(cotangent.shape, np.nan)
        if starts := closed(ids, offsets):
            want = oracle.embedding_bag(floats, ids, starts, cotangent, weights, **options)[0]
        assert_agrees(got, want, scale=2**bits)


@st.composite
def stack_programs(draw):
    """The tables' modes and options, and several sets of tables, one keyed batch and cotangents."""
    heights = draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    widths = [draw(st.sampled_from([3, 3, 17])) for _ in heights]
    modes = [draw(st.sampled_from(MODES)) for _ in heights]
    options = draw(strategies.options(min(heights), modes=None))
    if "max" in modes:
        options |= {"scale_grad_by_freq": False, "max_norm": None}
    samples, count = draw(strategies.sizes(4)), draw(strategies.sizes(20))
    dtype, id_type = draw(strategies.FLOAT_TYPES), draw(st.sampled_from(strategies.ID_TYPES))
    values = st.tuples(
        st.tuples(
            *(strategies.floats(shape, dtype) for shape in zip(heights, widths, strict=True))
        ),
        strategies.ids(count, id_type, max(heights)),  # so that some lie in a neighbour's rows
        strategies.offsets(samples * len(heights), id_type, count),
        st.tuples(*(strategies.floats((samples, width), dtype, False) for width in widths)),
        strategies.floats(count, dtype) if draw(st.booleans()) else st.none(),
    )
    return modes, options, draw(strategies.several(values))


@SHARE
@given(stack_programs())
def test_a_keyed_batch_in_a_stack(program):
    modes, options, cases = program
    names = ["a", "b", "c"][: len(modes)]

    def run(tables, ids, offsets, cotangents, weights):
        specs = (je.TableSpec(*t.shape, mode) for t, mode in zip(tables, modes, strict=True))
        stack = je.TableStack(dict(zip(names, specs, strict=True)))
        keyed = je.KeyedBags(names, je.Bags(ids, offsets, weights))
        params = stack.stack(dict(zip(names, tables, strict=True)))
        out, pull_back = jax.vjp(lambda p: stack.lookup(p, keyed, **options), params)
        return out, stack.unstack(*pull_back(dict(zip(names, cotangents, strict=True))))

    for (tables, ids, offsets, cotangents, weights), got in on_both_paths(run, cases):
        starts = closed(ids, offsets)
        for f, (table, cotangent, mode) in enumerate(zip(tables, cotangents, modes, strict=True)):
            want = np.full(cotangent.shape, np.nan), np.zeros(table.shape)
            if starts:
                offsets_of_feature = starts[f * len(cotangent) :][: len(cotangent) + 1]
                used = None if mode == "max" else weights
                want = oracle.embedding_bag(
                    table, ids, offsets_of_feature, cotangent, used, mode=mode, **options
                )
            assert_agrees(got[0][names[f]], want[0])
            assert_agrees(got[1][names[f]], want[1])


@SHARE
@given(strategies.bag_programs(specials=False))
def test_embedding_dot(program):
    options, cases = program
    options = {name: options[name] for name in ("padding_idx", "out_of_range")}

    def run(table, ids, offsets, vectors, _):
        bags = ids if offsets is None else je.Bags(ids, offsets)
        scores, pull_back = jax.vjp(
            lambda t, v: je.embedding_dot(t, bags, v, **options), table, vectors
        )
        return scores, *pull_back(jnp.ones_like(scores))

    for (table, ids, offsets, vectors, _), got in on_both_paths(run, cases):
        want = np.full(ids.shape, np.nan), np.zeros(table.shape), np.zeros(vectors.shape)
        if starts := closed(ids, offsets):
            # The scores are the weights' gradient of a sum whose cotangents are the vectors.
            rule = {"mode": "sum", "padding_idx": options["padding_idx"], "out_of_range": "skip"}
            sums, gradient, scores = oracle.embedding_bag(table, ids, starts, vectors, **rule)
            for i, row in enumerate(ids.ravel()[: starts[-1]].tolist()):
                if options["out_of_range"] == "error" and not 0 <= row < len(table):
                    scores[i] = np.nan
            want = scores, gradient, sums
        jax.tree.map(assert_agrees, got, want)


@st.composite
def row_programs(draw):
    shapes = draw(
        st.lists(st.tuples(strategies.sizes(7), strategies.WIDTHS), min_size=1, max_size=3)
    )
    dtype, count = draw(strategies.FLOAT_TYPES), draw(strategies.sizes(12))
    id_type = draw(st.sampled_from(strategies.ID_TYPES))
    values = st.tuples(
        st.tuples(*(strategies.floats(shape, dtype) for shape in shapes)),
        st.tuples(*(strategies.ids(count, id_type, rows) for rows, _ in shapes)),
        st.tuples(*(strategies.floats((count, width), dtype, False) for _, width in shapes)),
    )
    return draw(strategies.options(shapes[0][0], modes=None)), draw(strategies.several(values))


@SHARE
@given(row_programs())
def test_the_lookups_of_single_rows(program):
    options, cases = program
    rule = {"out_of_range": options["out_of_range"]}

    def run(tables, ids, cotangents):
        rows, pull_back = jax.vjp(lambda t: je.embedding(t, ids[0], **options), tables[0])
        joined, split = jax.vjp(lambda t: je.multi_embedding(t, jnp.stack(ids, 1), **rule), tables)
        renormed = je.renorm_rows(tables[0], ids[0], 9.5, options["norm_type"], **rule)
        return (rows, *pull_back(cotangents[0])), joined, *split(jnp.hstack(cotangents)), renormed

    for case, (single, joined, gradients, renormed) in on_both_paths(run, cases):
        fields = list(zip(*case, strict=True))
        jax.tree.map(assert_agrees, single, oracle.embedding(*fields[0], **options))
        rows, sums = zip(*(oracle.embedding(*field, **rule) for field in fields), strict=True)
        assert_agrees(joined, np.hstack(rows))
        jax.tree.map(assert_agrees, gradients, sums)
        assert_agrees(renormed, oracle.renorm_rows(*fields[0][:2], 9.5, options["norm_type"]))


# Each with its first step from a gradient and a table.
STEPS = {
    "sgd": (je.optim.sgd(1.0, 0.5), lambda g, table: -g - table / 2),
    "adagrad": (je.optim.adagrad(1.0, 1.0, 0.0), lambda g, _: -g / np.sqrt(1 + g**2)),
    "adam": (je.optim.adam(1.0, 0.5, 0.75, 1.0), lambda g, _: -g / (1 + np.abs(g))),
    "rowwise_adagrad": (
        je.optim.rowwise_adagrad(1.0, 1.0, 0.0),
        lambda g, _: -g / np.sqrt(1 + (g**2).mean(1, keepdims=True)),
    ),
    "clipped wngrad": (
        optax.chain(je.optim.clip_by_global_norm(9.0), je.optim.wngrad(1.0, 2.0, 0.0)),
        lambda g, _: -g / 2 * min(1, 9 / np.linalg.norm(g)),
    ),
    "lazy": (je.optim.lazy(optax.sgd(1.0, momentum=0.5)), lambda g, _: -g),
}


@SHARE
@given(strategies.bag_programs(specials=False), st.sampled_from(list(STEPS)))
def test_a_step(program, name):
    (options, cases), (tx, first_step) = program, STEPS[name]

    def run(table, ids, offsets, cotangent, weights):
        def loss(table):
            return (pool(table, ids, offsets, weights, options) * cotangent).sum()

        return table + tx.update(je.sparse_grad(loss)(table), tx.init(table), table)[0]

    for (table, ids, offsets, cotangent, weights), got in on_both_paths(run, cases):
        want = table.astype(float)
        starts = closed(ids, offsets)
        in_table = starts and all(0 <= x < len(table) for x in ids.ravel()[: starts[-1]].tolist())
        if in_table or (starts and options["out_of_range"] == "skip"):
            _, gradient, _ = oracle.embedding_bag(table, ids, starts, cotangent, weights, **options)
            touched = oracle.touched(len(table), ids, starts, options["padding_idx"])
            want[touched] += first_step(gradient, want)[touched]
        assert_agrees(got, want)
