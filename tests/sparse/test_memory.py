"""What the compiled step costs: nothing in it grows with the table."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.sparse.support import make_step
from tests.support import assert_equal, compiled, kernels_called, needs_kernels

pytestmark = [needs_kernels, pytest.mark.inspects]
optim = je.optim
BAGS, LENGTH, WIDTH = 64, 32, 128

FACTORED = {
    "sgd": optim.sgd(0.1),
    "sgd with decay": optax.chain(optim.sgd(0.1, 0.01), optim.stochastic_rounding(0)),
    "wngrad": optim.wngrad(0.1),
    "clipped rowwise": optax.chain(optim.clip_by_global_norm(1.0), optim.rowwise_adagrad(0.1)),
    "adagrad": optim.adagrad(0.1),
    "adam with decay": optim.adam(0.1, weight_decay=0.01),
    "rowwise adam": optax.chain(optim.rowwise_adam(0.1), optim.stochastic_rounding(0)),
    "ftrl": optim.ftrl(0.1, 0.1),
}
OPTIMIZERS = FACTORED | {"lazy": optim.lazy(optax.adamw(0.1))}


def weighted(p, ids):
    pooled = je.embedding_bag(p["table"], ids, per_sample_weights=p["weights"], mode="sum")
    return jnp.sin(pooled).sum()


def in_scan(model):
    def loss(p, ids):
        return jax.lax.scan(lambda c, i: (c + model(p, i), None), 0.0, jnp.stack([ids, ids]))[0]

    return loss


def branching(p, ids):
    return jax.lax.cond(ids[0, 0] > 0, weighted, lambda p, i: 2 * weighted(p, i + 1), p, ids)


MODELS = {
    "max": lambda p, i: je.embedding_bag(p["table"], i, mode="max", max_norm=1.0).sum(),
    "indexing": lambda p, i: (p["table"][i] * p["weights"][..., None]).sum(),
    "a constant cotangent": lambda p, i: je.embedding_bag(p["table"], i).sum(),
    "multi_embedding": lambda p, i: jnp.sin(je.multi_embedding([p["table"]] * 2, i[:, :2])).sum(),
    "three axes": lambda p, i: jnp.sin(p["cube"][i]).sum() + weighted(p, i),
    "remat": jax.checkpoint(weighted),
    "scan": in_scan(weighted),
    "cond": branching,
    "remat in scan": in_scan(jax.checkpoint(weighted)),
    "cond in scan": in_scan(branching),
    "cond in remat in scan": in_scan(jax.checkpoint(branching)),
    "cond in scan, no weights": in_scan(
        lambda p, i: jax.lax.cond(
            i[0, 0] > 0, lambda: jnp.sin(je.embedding_bag(p["table"], i)).sum(), lambda: 0.0
        )
    ),
}


def arguments(tx, height, dtype, cube=False):
    params = {
        "table": jax.ShapeDtypeStruct((height, WIDTH), dtype),
        "weights": jax.ShapeDtypeStruct((BAGS, LENGTH), "float32"),
    }
    if cube:
        params["cube"] = jax.ShapeDtypeStruct((height, 2, 3), dtype)
    return params, jax.eval_shape(tx.init, params), jax.ShapeDtypeStruct((BAGS, LENGTH), "int32")


def checked_program(step, tx, dtype="float32", cube=False):
    """Compiles it for two heights, which must change nothing but the parameters' sizes."""
    programs = [
        compiled(step, *arguments(tx, height, dtype, cube), donate_argnums=(0, 1))
        for height in (100_003, 1_000_003)
    ]
    small, large = (program.memory_analysis() for program in programs)
    assert large.temp_size_in_bytes == small.temp_size_in_bytes
    assert large.output_size_in_bytes - large.alias_size_in_bytes < 1000
    assert not re.search(r"\[1000003\b[^\n=]* (copy|fusion)\(", programs[1].as_text())
    return programs[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_works_in_place(name, dtype):
    program = checked_program(make_step(weighted, OPTIMIZERS[name]), OPTIMIZERS[name], dtype)
    if name in FACTORED:
        shapes = re.findall(r"[fsu](?:16|32)\[([\d,]+)\]", program.as_text())
        sizes = {
            math.prod(map(int, shape.split(","))) for shape in shapes if "1000003" not in shape
        }
        assert max(sizes) < BAGS * LENGTH * WIDTH // 4
        assert program.memory_analysis().temp_size_in_bytes < 100 * BAGS * LENGTH


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_works_in_place(name):
    tx = FACTORED["clipped rowwise"]
    checked_program(make_step(MODELS[name], tx), tx, cube=name == "three axes")


@pytest.mark.parametrize(
    "inner",
    [
        optim.adam(0.1, weight_decay=0.1),
        optim.lazy(optax.apply_if_finite(optax.adamw(0.1), 3)),
        optax.partition(
            {"frozen": optax.set_to_zero(), "trained": optim.sgd(0.1)},
            {"table": "frozen", "weights": "trained"},
        ),
    ],
    ids=["ours", "lazy", "frozen"],
)
def test_accumulation_works_in_place(inner):
    tx = optim.multi_steps(inner, 3, max_ids=BAGS * LENGTH)
    checked_program(make_step(weighted, tx), tx)


@pytest.mark.parametrize(
    "inner",
    [
        optax.noisy_sgd(0.1, key=0),
        optax.set_to_zero(),
        optax.apply_if_finite(optax.set_to_zero(), 3),
        optax.contrib.schedule_free_adamw(0.1),
        optax.chain(optax.clip_by_global_norm(1.0), optim.rowwise_adagrad(0.1)),
    ],
    ids=["noise", "zeros", "zeros in a branch", "schedule-free", "ours"],
)
def test_lazy_makes_nothing_as_large_as_the_table(inner):
    checked_program(make_step(weighted, optim.lazy(inner)), optim.lazy(inner))


def test_a_keyed_batch_that_counts_its_ids_needs_memory_linear_in_them():
    def scratch(count):
        names = [f"feature {i}" for i in range(count)]
        stack = je.TableStack({"table": je.TableSpec(50_000, 16, feature_names=names)})

        def loss(params, ids, offsets):
            keyed = je.KeyedBags(names, je.Bags(ids, offsets))
            return jnp.sin(
                stack.lookup(params, keyed, scale_grad_by_freq=True, concatenate=True)
            ).sum()

        params = jax.eval_shape(stack.stack, {"table": jax.ShapeDtypeStruct((50_000, 16), "f4")})
        batch = (jax.ShapeDtypeStruct((n,), "int32") for n in (count * 5120, count * 512 + 1))
        tx = FACTORED["sgd"]
        program = compiled(make_step(loss, tx), params, tx.init(params), *batch, donate_argnums=0)
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(40) < 5 * scratch(10)


def test_features_are_counted_together_only_while_their_ids_fit_32_bits():
    """The table is too tall for a test to hold, so this counts the calls in place of the values."""
    stack = je.TableStack({"table": je.TableSpec(2**30 - 1, 1, feature_names=["a", "b", "c"])})

    def loss(params, ids):
        return sum(
            stack.lookup(params, dict.fromkeys("abc", ids), scale_grad_by_freq=True).values()
        ).sum()

    params = {stack.locate("table")[0]: jax.ShapeDtypeStruct((2**30, 1), "float32")}
    assert (
        kernels_called(je.sparse_grad(loss), params, np.ones((2, 2), "int32")).count("id_counts")
        == 2
    )


def test_rounding_inside_lazy_makes_nothing_as_large_as_the_table():
    tx = optim.lazy(optax.chain(optax.sgd(0.1), optim.stochastic_rounding(0)))
    checked_program(make_step(weighted, tx), tx, "bfloat16")


@pytest.mark.parametrize(
    "inner", ["sgd", pytest.param("adam with decay", marks=pytest.mark.cpu_kernels)]
)
def test_stock_apply_if_finite_works_in_place(inner):
    """It uses a `cond`, for which XLA's GPU compiler copies any state. The manual says so."""
    tx = optax.apply_if_finite(OPTIMIZERS[inner], 3)
    checked_program(make_step(weighted, tx), tx)


def test_a_table_frozen_by_stock_optax_is_not_copied():
    parts = {"frozen": optax.set_to_zero(), "trained": optim.sgd(0.1)}
    tx = optax.partition(parts, {"table": "frozen", "weights": "trained"})
    checked_program(make_step(weighted, tx), tx)


@pytest.mark.parametrize("norm_first", [True, False])
def test_the_norm_of_a_decayed_update_can_be_logged(norm_first):
    tx = OPTIMIZERS["sgd with decay"]

    def step(params, state, ids):
        updates, state = tx.update(je.sparse_grad(weighted)(params, ids), state, params)
        if norm_first:
            return optim.global_norm(updates), optax.apply_updates(params, updates), state
        return optax.apply_updates(params, updates), optim.global_norm(updates), state

    checked_program(step, tx)


def test_a_rowwise_update_that_is_read_still_stores_no_rows():
    tx = optim.rowwise_adagrad(0.1)

    def step(params, state, ids):
        updates, state = tx.update(je.sparse_grad(weighted)(params, ids), state, params)
        return optax.apply_updates(params, updates), optim.global_norm(updates), state

    assert checked_program(step, tx).memory_analysis().temp_size_in_bytes < 100 * BAGS * LENGTH


def test_a_mapped_step_with_decay_computes_no_unused_rows():
    """A lookup for the decay would change no value, so this counts the lookups."""
    tx = optim.sgd(0.1, 0.01)
    params, state, _ = arguments(tx, 1000, "float32")
    mapped = jax.vmap(make_step(weighted, tx), (None, None, 0))
    called = kernels_called(mapped, params, state, jax.ShapeDtypeStruct((2, BAGS, LENGTH), "int32"))
    assert called.count("pool") == 1


def test_clipping_costs_one_more_pass():
    """Clipping adds one pass for the norms, and shares the step's sort. No value shows that."""
    tx = FACTORED["clipped rowwise"]
    called = kernels_called(make_step(weighted, tx), *arguments(tx, 9999, "float32"))
    assert (called.count("sort"), called.count("step_runs")) == (1, 2)
    assert len(called) == len(set(called)) + 1, called


@pytest.mark.cpu_kernels
def test_a_table_that_is_shorter_than_its_ids_is_not_sorted():
    """No value shows the cost of a sort."""
    tx = FACTORED["clipped rowwise"]
    called = kernels_called(make_step(weighted, tx), *arguments(tx, 100, "float32"))
    assert "sort" not in called


def test_gradient_and_update_may_be_separate_programs():
    tx = FACTORED["clipped rowwise"]

    def apply(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state, ids = arguments(tx, 1_000_003, "float32")
    first = compiled(je.sparse_grad(weighted), params, ids)
    grads = jax.eval_shape(je.sparse_grad(weighted), params, ids)
    second = compiled(apply, params, state, grads, donate_argnums=(0, 1))
    assert first.memory_analysis().output_size_in_bytes < 100 * BAGS * LENGTH
    assert all(
        x.memory_analysis().temp_size_in_bytes < 100 * BAGS * LENGTH for x in (first, second)
    )


def skipping(tx):
    def step(params, state, ids):
        loss, grads = je.sparse_value_and_grad(weighted)(params, ids)

        def apply(params, state):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        times = jnp.isfinite(loss).astype("int32")
        return jax.lax.fori_loop(0, times, lambda _, old: apply(*old), (params, state))

    return step


@pytest.mark.parametrize("name", ["sgd with decay", "clipped rowwise", "adam with decay", "lazy"])
def test_a_step_with_a_nan_loss_can_be_skipped(name, rng):
    tx = OPTIMIZERS[name]
    checked_program(skipping(tx), tx, "bfloat16")

    params = {"table": rng.standard_normal((9, 4), np.float32), "weights": np.ones((2, 2), "f4")}
    step = jax.jit(skipping(tx))
    moved = step(params, tx.init(params), np.array([[1, 2], [3, 4]]))
    assert (moved[0]["table"] != params["table"]).any(axis=1).sum() == 4
    jax.tree.map(assert_equal, step(*moved, np.array([[1, 2], [3, 9]])), moved)


def test_many_steps_in_one_scan():
    tx = FACTORED["clipped rowwise"]

    def steps(params, state, ids):
        def body(carry, ids):
            return make_step(weighted, tx)(*carry, ids), None

        return jax.lax.scan(body, (params, state), jnp.stack([ids] * 3))[0]

    checked_program(steps, tx)


def step_on_many_ids(loss, widths):
    tx = optim.rowwise_adagrad(0.1)
    tables = [jax.ShapeDtypeStruct((1_000_003, width), "float32") for width in widths]
    ids = [jax.ShapeDtypeStruct((2**12, 2**6), "int32")] * len(widths)
    operands = tables, jax.eval_shape(tx.init, tables), ids
    return compiled(make_step(loss, tx), *operands, donate_argnums=(0, 1))


def test_a_table_that_chooses_anothers_ids_in_the_backward_pass_is_not_copied():
    @jax.checkpoint
    def routed(router, table, ids):
        return je.embedding_bag(table, je.embedding(router, ids).argmax(-1)).sum()

    def loss(tables, ids):
        return routed(*tables, ids[1]) + je.embedding_bag(tables[0], ids[0]).sum()

    program = step_on_many_ids(loss, (4, 8))
    assert not re.search(r"\[1000003\b[^\n=]* (copy|fusion)\(", program.as_text())


@pytest.mark.cpu_kernels
def test_unsorted_entries_are_freed_before_the_backward_pass_ends():
    def loss(tables, ids):
        return jnp.sin(jnp.hstack([*map(je.embedding_bag, tables, ids)])).sum()

    program = step_on_many_ids(loss, (4, 8, 12))
    # It is 26 bytes for each id, and 31 if they are kept.
    assert program.memory_analysis().temp_size_in_bytes < 28 * 3 * 2**18
