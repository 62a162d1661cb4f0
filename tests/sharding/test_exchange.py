"""The bytes that a sparse step leaves on each device, read from the compiled program."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.sharding.support import LAYOUTS, Placement, bytes_exchanged
from tests.sparse.support import make_step
from tests.support import ROOT, assert_trees_close, needs_kernels

pytestmark = [needs_kernels, pytest.mark.cpu_kernels]
ROWS, WIDTH, BAGS, LENGTH = 8192, 64, 32, 3
BY_COLUMNS = "batch and columns on one axis"
optim = je.optim
OPTIMIZERS = {
    "sgd": optim.sgd(0.1, weight_decay=0.1),
    "adagrad": optim.adagrad(0.1),
    "rowwise": optim.rowwise_adagrad(0.1, weight_decay=0.1),
    "adam": optim.adam(0.1),
    "wngrad": optim.wngrad(1.0),
    "lazy": optim.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))),
    "multi_steps": optim.multi_steps(optim.adagrad(0.1), 2, max_ids=BAGS * LENGTH),
}
PAGE = (ROOT / "docs/sharding.md").read_text("utf-8")
FORMULAS = dict(re.findall(r"(?m)^\| (\w[\w ,]*) \| `P.* \| `([^`]*)` \|$", PAGE))


def exchange_of(loss, tx, place, params, features):
    with jax.set_mesh(place.mesh):
        params = place.table(params)
        lowered = jax.jit(make_step(loss, tx)).lower(params, tx.init(params), place.batch(features))
    return bytes_exchanged(lowered.compile().as_text())


def loss_in(mode):
    return lambda table, ids: jnp.sin(je.embedding_bag(table, ids, mode=mode)).sum()


def zeros(rows=ROWS):
    return np.zeros((rows, WIDTH), "f4"), np.zeros((BAGS, LENGTH), "i4")


def test_the_manual_gives_the_exchange_of_every_layout():
    assert len(FORMULAS) == 8


@pytest.mark.parametrize("devices", [2, 4, 8])
@pytest.mark.parametrize("name", FORMULAS)
def test_the_bytes_exchanged_are_the_manuals(name, devices):
    layout, rows = ("batch", BAGS // 2) if name == "batch, short table" else (name, ROWS)
    two_axes = LAYOUTS[layout][0][1] > 1
    x, y = (
        (min(devices, 4), 2) if two_axes and devices < 8 else (2, 4) if two_axes else (devices, 1)
    )
    place, tx = Placement(layout, "explicit", (x, y)), optim.rowwise_adagrad(0.1)
    sizes = {"N": BAGS * LENGTH, "B": BAGS, "D": WIDTH, "V": rows, "X": x, "Y": y}
    assert exchange_of(loss_in("sum"), tx, place, *zeros(rows)) == eval(FORMULAS[name], sizes)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("mode", "devices"), [("sum", 2), ("mean", 8)])
def test_columns_meet_the_bound_with_every_optimizer_and_clipping(name, mode, devices):
    place = Placement(BY_COLUMNS, "explicit", (devices, 1))
    tx = optax.chain(optim.clip_by_global_norm(1.0), OPTIMIZERS[name])
    bound = 12 * BAGS * LENGTH + 8 * BAGS * WIDTH / devices
    assert exchange_of(loss_in(mode), tx, place, *zeros()) <= bound


@pytest.mark.parametrize("mode", ["max", "sqrtn"])
def test_other_modes_and_options_move_no_whole_batch_of_rows(mode):
    def loss(table, ids):
        weights = None if mode == "max" else 1 + ids
        pooled = je.embedding_bag(table, ids, mode=mode, per_sample_weights=weights, max_norm=1.0)
        return jnp.sin(pooled).sum()

    place, tx = Placement(BY_COLUMNS, "explicit", (8, 1)), optim.rowwise_adagrad(0.1)
    assert exchange_of(loss, tx, place, *zeros()) <= 20 * BAGS * LENGTH + 8 * BAGS * WIDTH / 8


@pytest.mark.parametrize("form", ["one size", "several sizes", "keyed"])
def test_a_stack_meets_the_bound(form):
    stack = je.TableStack({name: je.TableSpec(ROWS // 2, WIDTH, "mean") for name in "ab"})
    lengths = {"a": 3, "b": 3 if form == "one size" else 5}
    features = {name: np.zeros((BAGS, length), "i4") for name, length in lengths.items()}
    ids, bags = BAGS * sum(lengths.values()), 2 * BAGS
    if form == "keyed":
        features = je.pack_features(features, shards=8, capacity=ids // 8)

    def loss(params, features):
        return jnp.sin(stack.lookup(params, features, concatenate=True)).sum()

    place, tx = Placement(BY_COLUMNS, "explicit", (8, 1)), optim.rowwise_adagrad(0.1)
    got = exchange_of(loss, tx, place, {stack.locate("a")[0]: zeros()[0]}, features)
    assert got <= 12 * ids + 8 * bags * WIDTH / 8


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_short_table_keeps_its_untouched_rows(rng, mode):
    """Its dense gradient is exchanged, but Adam must still see which rows the batch touched."""
    table, tx = rng.standard_normal((12, 4), "f4"), optim.adam(0.1, weight_decay=0.1)
    ids = rng.choice([0, 3, 11, 99], (BAGS, 2)).astype("i4")

    def loss(table, ids):
        pooled = je.embedding_bag(table, ids, mode=mode, padding_idx=3, out_of_range="skip")
        return jnp.sin(pooled).sum() + 0 * je.embedding(table, ids[:, 0] * 0 + 5).sum()

    step, place = jax.jit(make_step(loss, tx)), Placement("batch", "explicit")
    with jax.set_mesh(place.mesh):
        got = step(placed := place.table(table), tx.init(placed), place.batch(ids))
        dense = jax.jit(jax.grad(loss))(placed, place.batch(ids))
    assert_trees_close(got, step(table, tx.init(table), ids))
    assert_trees_close(dense, jax.grad(loss)(table, ids))
    assert np.flatnonzero((np.asarray(got[0]) != table).any(axis=1)).tolist() == [0, 5, 11]
