"""vmap means the same as a Python loop, and shares what is not batched."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.primitives.operators import LOOKUPS, OPERATORS, each, stacked
from tests.support import MODES, T, assert_equal, assert_trees_close, needs_kernels, temporary_bytes


def elements(operator, mapped, seeds):
    """Operands for each seed. Those that are not mapped are the same in all."""
    shared = operator.operands()
    return [
        [x if m else s for x, s, m in zip(operator.operands(seed), shared, mapped, strict=True)]
        for seed in seeds
    ]


def batch_of(elements, mapped):
    """The mapped operands are stacked on their last axis."""
    columns = zip(zip(*elements, strict=True), mapped, strict=True)
    return [jnp.stack(xs, -1) if m else xs[0] for xs, m in columns]


def axes_of(mapped):
    return tuple(-1 if m else None for m in mapped)


def subsets(operator):
    count = len(operator.floats) + len(operator.integers)
    return list(itertools.product([False, True], repeat=count))[1:]


@each(OPERATORS)
def test_results_and_per_example_gradients_over_every_subset(operator):
    single = jax.jit(operator.value_and_grad)
    for mapped in subsets(operator):
        loop = elements(operator, mapped, range(3))
        got = jax.jit(jax.vmap(single, axes_of(mapped)))(*batch_of(loop, mapped))
        assert_trees_close(got, stacked([single(*x) for x in loop]))


@each(OPERATORS)
def test_the_gradient_of_a_mapped_function(path, operator):
    single = jax.jit(lambda *args: operator.value_and_grad(*args)[1])
    every = subsets(operator)
    for mapped in (every[len(every) // 2 - 1], every[-1]):  # all but the first operand, and all
        loop = elements(operator, mapped, range(3))

        def total(*args, mapped=mapped):
            return jax.vmap(operator.loss, axes_of(mapped))(*args).sum()

        got = jax.jit(jax.grad(total, operator.trained))(*batch_of(loop, mapped))
        per_element = zip(stacked([single(*x) for x in loop]), mapped, strict=False)
        assert_trees_close(
            got, tuple(np.moveaxis(g, 0, -1) if m else g.sum(0) for g, m in per_element)
        )


@each(OPERATORS)
@pytest.mark.parametrize("first_is_outer", [True, False])
def test_nested(operator, first_is_outer):
    single = jax.jit(operator.value_and_grad)
    firsts = [operator.operands(seed)[0] for seed in range(2)]
    rests = [operator.operands(seed)[1:] for seed in range(3)]
    axes = [(0, *[None] * len(rests[0])), (None, *[0] * len(rests[0]))]
    outer, inner = axes if first_is_outer else axes[::-1]
    got = jax.jit(jax.vmap(jax.vmap(single, inner), outer))(stacked(firsts), *stacked(rests))
    want = stacked([stacked([single(first, *rest) for rest in rests]) for first in firsts])
    assert_trees_close(
        got, want if first_is_outer else jax.tree.map(lambda x: x.swapaxes(0, 1), want)
    )


@each(OPERATORS)
def test_an_empty_batch(operator):
    operands = operator.operands()
    got = jax.vmap(operator.value_and_grad)(*(jnp.zeros((0, *x.shape), x.dtype) for x in operands))
    assert [g.shape for g in got[1]] == [(0, *operands[i].shape) for i in operator.trained]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "tables", [T, np.stack([T, 2 * T, 3 * T, 4 * T])], ids=["shared", "stacked"]
)
def test_bad_values_stay_in_their_element(path, mode, tables):
    ids = np.array([[0, 1, 99], [5, 2, 3], [1, 2, 3], [4, -1, 0]])
    offsets = np.array([[0, 1, 2], [0, 1, 3], [0, 2, 1], [0, 1, 3]])

    @jax.jit
    def single(table, ids, offsets):
        out, pull_back = jax.vjp(
            lambda t: je.embedding_bag(t, je.Bags(ids, offsets), mode=mode), table
        )
        return out, *pull_back(jnp.ones_like(out))

    got = jax.jit(jax.vmap(single, (0 if tables.ndim == 3 else None, 0, 0)))(tables, ids, offsets)
    loop = map(single, np.broadcast_to(tables, (4, 5, 2)), ids, offsets)
    assert_trees_close(got, stacked(list(loop)))
    assert_equal(np.isnan(got[0][..., 0]), [[0, 0], [1, 0], [1, 1], [0, 1]])


@needs_kernels
@each(LOOKUPS)
@pytest.mark.parametrize("forward_mode", [False, True])
def test_a_shared_table_is_not_copied_and_has_one_gradient(operator, forward_mode):
    table, *rest = operator.operands()
    table = jax.ShapeDtypeStruct((100_000, table.shape[1]), table.dtype)
    mapped = [x.ndim == 1 or x.dtype == np.int32 for x in rest]
    rest = [
        jnp.broadcast_to(x, (8, 8, *x.shape)) if m else x for x, m in zip(rest, mapped, strict=True)
    ]
    axes = (None, *(0 if m else None for m in mapped))

    def total(*args):
        loss = jax.jit(lambda *args: operator.loss(*args, forward_mode=forward_mode))
        return jax.vmap(jax.vmap(loss, axes), axes)(*args).sum()

    assert temporary_bytes(jax.value_and_grad(total, operator.trained), table, *rest) < 100_000


def test_stacked_tables_past_32_bit_ids_are_refused():
    tables = jax.ShapeDtypeStruct((4, 2**30, 1), "float32")
    with pytest.raises(ValueError, match="4294967296 rows under vmap"):
        jax.eval_shape(jax.vmap(lambda table: je.embedding(table, [0])), tables)
