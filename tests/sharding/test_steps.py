"""A sparse training step on a mesh gives one device's result, and moves nothing table-sized."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.sharding.support import (
    KINDS,
    LAYOUTS,
    Placement,
    copies,
    exchanged,
    largest_buffer,
)
from tests.sparse.support import make_step
from tests.support import assert_close, assert_equal, assert_trees_close, needs_kernels

pytestmark = [needs_kernels, pytest.mark.cpu_kernels]
ROWS, WIDTH, BAGS, LENGTH = 8000, 16, 8, 12
optim = je.optim
OPTIMIZERS = {
    "clipped rowwise": optax.chain(optim.clip_by_global_norm(0.5), optim.rowwise_adagrad(0.1, 1.0)),
    "wngrad": optim.wngrad(1.0),
    "adam with decay": optim.adam(0.1, eps=0.1, weight_decay=0.1),
    "rowwise adam": optim.rowwise_adam(0.1, eps=0.1),
    "ftrl": optim.ftrl(0.1, 0.01),
    "lazy": optim.lazy(optax.sgd(0.1, momentum=0.9)),
}


def operands():
    rng = np.random.default_rng(0)
    ids = rng.choice([-1, 0, 1999, 2000, 4000, 7999, *range(3000, 7000, 99)], (2, BAGS, LENGTH))
    return rng.standard_normal((ROWS, WIDTH), np.float32), ids.astype("i4")


def loss(table, ids):
    pooled = je.embedding_bag(table, ids, out_of_range="skip")
    return jnp.sin(
        pooled * je.embedding_bag(table, ids[:, :3], mode="max", out_of_range="skip")
    ).sum()


def step(tables, states, ids):
    """Each optimizer has its own table, so that one program serves them all."""
    steps = [make_step(loss, tx) for tx in OPTIMIZERS.values()]
    new = [
        apply(table, state, ids) for apply, table, state in zip(steps, tables, states, strict=True)
    ]
    return tuple(map(list, zip(*new, strict=True)))


def start(place=jnp.asarray):
    tables = [place(operands()[0]) for _ in OPTIMIZERS]
    return tables, [tx.init(table) for tx, table in zip(OPTIMIZERS.values(), tables, strict=True)]


@functools.cache
def on_one_device():
    return functools.reduce(lambda old, ids: jax.jit(step)(*old, ids), operands()[1], start())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_buffers_and_collectives(layout, kind):
    place = Placement(layout, kind)
    with jax.set_mesh(place.mesh):
        trained, batches = start(place.table), [*map(place.batch, operands()[1])]
        program = jax.jit(step, donate_argnums=(0, 1)).lower(*trained, batches[0]).compile()
        before = [x.sharding for x in jax.tree.leaves(trained)]
        for ids in batches:
            trained = program(*trained, ids)
    assert_trees_close(trained, on_one_device())

    text = program.as_text()
    for x, sharding in zip(jax.tree.leaves(trained), before, strict=True):
        assert x.sharding.is_equivalent_to(sharding, x.ndim)
    assert max(exchanged(text)) < ROWS * WIDTH // 8
    if place.splits_table:
        assert largest_buffer(text) < ROWS * WIDTH
    assert 'custom_call_target="jax_embag_step_runs"' in text
    assert not copies(text, trained[0][0].sharding.shard_shape((ROWS, WIDTH)))


@pytest.mark.parametrize("layout", ["rows", "rows and columns"])
@pytest.mark.parametrize("kind", KINDS)
def test_what_sparse_rows_offers(layout, kind):
    table, (ids, _) = operands()

    @jax.jit
    def uses(table, ids):
        gradient = je.sparse_grad(loss)(table, ids)
        made = je.SparseRows.from_rows([5, 7000], np.ones((2, WIDTH), "f4"), table.shape)
        results = [table + made, je.renorm_rows(table, ids, 1.0, out_of_range="skip")]
        for tx in OPTIMIZERS.values():
            update, state = tx.update(gradient, tx.init(table), table)
            kept = [x[:20] for x in update.rows()]
            results += [kept, (update + made).todense(), tx.update(made, state, table)[1]]
        rows = jnp.ones((*ids.shape, WIDTH))
        return results, optim.sparse_wngrad_update(table, 2.0, ids, rows, 1.0, out_of_range="skip")

    assert_trees_close(uses(Placement(layout, kind).table(table), ids), uses(table, ids))


@pytest.mark.parametrize("kind", KINDS)
def test_stochastic_rounding_on_shards(kind):
    table, tx = jnp.ones((64, 128), "bfloat16"), optim.stochastic_rounding(0)
    half = je.SparseRows.from_rows(np.arange(64), np.full(table.shape, 2.0**-8, "f4"), table.shape)
    coins = jax.jit(lambda table: table + tx.update(half, tx.init(table), table)[0] > 1)
    assert_equal(coins(Placement("rows", kind).table(table)), coins(table))
    parts = np.split(np.asarray(coins(Placement("columns", kind).table(table))), 4, axis=1)
    assert np.abs(np.corrcoef(np.reshape(parts, (4, -1))) - np.eye(4)).max() < 4 / 2048**0.5


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_without_jit_compiles_once(name, caplog):
    (table, batches), place = operands(), Placement("batch, rows and columns", "explicit")
    step = make_step(loss, tx := OPTIMIZERS[name])
    with jax.set_mesh(place.mesh):
        trained = step(placed := place.table(table), tx.init(placed), place.batch(batches[0]))
        step(*trained, place.batch(batches[0]))  # `init` may have placed a scalar otherwise.
        with jax.log_compiles():
            trained = step(*trained, place.batch(batches[1]))
    assert not [x.message for x in caplog.records if "Compiling" in x.message]
    assert_close(trained[0], on_one_device()[0][list(OPTIMIZERS).index(name)])


def test_a_table_of_three_axes_must_be_split_by_rows():
    cube = Placement("columns", "explicit").table(np.zeros((4, 4, 2), "f4"))
    with pytest.raises(ValueError, match=r"split along the first alone\. Place it with P\(axis\)"):
        cube + je.SparseRows.from_rows([0], np.ones((1, 4, 2), "f4"), cube.shape)


def test_indexing_in_a_scan_stays_sparse():
    place, (table, batches) = Placement("batch and rows on two axes", "explicit"), operands()
    batches = np.abs(batches)

    def total(table, batches, **placing):
        def add(carry, ids):
            return carry + jnp.sin(table.at[ids].get(**placing)).sum() + loss(table, ids), None

        return jax.lax.scan(add, 0.0, batches)[0]

    with jax.set_mesh(place.mesh):
        gradient = je.sparse_grad(functools.partial(total, out_sharding=jax.P("x")))
        got = jax.jit(gradient)(place.table(table), jax.device_put(batches, jax.P(None, "x")))
        got = got.todense()
    assert_close(got, jax.jit(jax.grad(total))(table, batches))


@pytest.mark.parametrize("name", ["clipped rowwise", "adam with decay"])
def test_an_update_and_a_state_may_be_moved(name):
    place, (table, (ids, _)) = Placement("rows and columns", "explicit"), operands()
    tx = OPTIMIZERS[name]
    update = jax.jit(lambda t, state: tx.update(je.sparse_grad(loss)(t, ids), state, t)[0])
    read = jax.jit(lambda t, update: (t + update, optim.global_norm(update)))
    want = read(table, update(table, tx.init(table)))
    with jax.set_mesh(place.mesh):
        placed = place.table(table)
        (*others, last), layout = jax.tree.flatten(tx.init(placed))
        state = layout.unflatten([*others, jax.device_put(last, jax.P())])
        got = read(placed, jax.device_put(update(placed, state), jax.P()))
    assert_trees_close(got, want)


def test_per_example_gradients_of_a_sharded_batch():
    place, (table, (ids, _)) = Placement("batch and rows on two axes", "explicit"), operands()

    @jax.jit
    def total(table, ids):
        return table + jax.vmap(lambda i: je.sparse_grad(loss)(table, i[None]))(ids).sum(0)

    with jax.set_mesh(place.mesh):
        got = total(place.table(table), place.batch(ids))
    assert_close(got, total(table, ids))


@pytest.mark.parametrize("spec", [jax.P(), jax.P("x")])
def test_an_eager_step_with_decay_needs_no_mesh_to_be_set(spec):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    table, ids = (
        jax.device_put(x, jax.NamedSharding(mesh, axes))
        for x, axes in ((np.ones((4, 1), "f"), spec), (np.array([[1], [2]]), jax.P()))
    )
    tx = je.optim.sgd(0.5, weight_decay=0.5)
    gradient = je.sparse_grad(lambda t: je.embedding_bag(t, ids).sum())(table)
    new = table + tx.update(gradient, tx.init(table), table)[0]
    assert np.asarray(new).ravel().tolist() == [1, 0.25, 0.25, 1]


@pytest.mark.parametrize("places", [BAGS * LENGTH, ROWS])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_accumulation_keeps_every_micro_batch(layout, places):
    tx, place = optim.multi_steps(optim.sgd(1.0), 2, max_ids=places), Placement(layout, "explicit")
    step = jax.jit(make_step(lambda t, ids: je.embedding(t, ids, out_of_range="skip").sum(), tx))
    batches = operands()[1]
    with jax.set_mesh(place.mesh):
        table = place.table(np.zeros((ROWS, WIDTH), np.float32))
        state = tx.init(table)
        for ids in batches:
            table, state = step(table, state, place.batch(ids))
    counts = np.bincount(batches[batches >= 0], minlength=ROWS)
    assert_equal(table, np.tile(counts[:, None] / -2, WIDTH))


def test_vmap_over_a_split_batch_of_replicated_tables():
    ids, values = np.array([1, 3]), np.arange(24, dtype=np.float32).reshape(4, 2, 3)

    def updated(table, values):
        return je.renorm_rows(table + je.SparseRows.from_rows(ids, values, table.shape), ids, 9.0)

    args = np.ones((4, 5, 3), np.float32), values
    want = jax.vmap(updated)(*args)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        assert_close(jax.jit(jax.vmap(updated))(*jax.device_put(args, jax.P("x"))), want)
