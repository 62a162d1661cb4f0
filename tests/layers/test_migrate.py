"""`migrate_tables`: training goes on as if the new tables had always been there, or it raises."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from jax_embag import TableSpec, optim
from tests.sharding.support import Placement
from tests.support import assert_equal, assert_trees_close

OLD = {"a": TableSpec(100, 2), "b": TableSpec(12, 2), "c": TableSpec(5, 1)}
NEW = OLD | {"a": TableSpec(120, 2), "aa": TableSpec(10, 2), "b": TableSpec(30, 2)}


def tables_of(specs, sign=1):
    """Each row has a value of its own, which does not depend on its table's height."""
    return {
        name: sign * (sum(name.encode()) + jnp.arange(spec.num_embeddings)[:, None] / 128)
        + jnp.zeros(spec.features)
        for name, spec in specs.items()
    }


def stored(specs, stacked, sign=1):
    return je.TableStack(specs).stack(tables_of(specs, sign)) if stacked else tables_of(specs, sign)


def assert_trees_equal(got, want):
    jax.tree.map(assert_equal, got, want)


OPTIMIZERS = {
    "adam": optim.adam(0.1),
    "rowwise_adagrad": optim.rowwise_adagrad(0.1, 0.5),
    "rowwise_adam": optim.rowwise_adam(0.1),
    "ftrl": optim.ftrl(0.1, 0.01),
    "wngrad": optim.wngrad(0.1, 1.0),
    # With 12 places, `b` is held by row until it has grown. With 150, only the new stack is tall.
    "multi_steps by id": optim.multi_steps(optim.adam(0.1), 3, max_ids=4),
    "multi_steps by row": optim.multi_steps(optim.sgd(0.1), 3, max_ids=50),
}


@functools.cache
def trainer(optimizer, is_new, stacked):
    """The first parameters and state, and a step that touches two rows of each old table."""
    specs, tx = NEW if is_new else OLD, OPTIMIZERS[optimizer]
    params, stack = stored(specs, stacked), je.TableStack(specs)

    @jax.jit
    def step(run, number):
        rows = {name: [np.zeros(0, "i4")] for name in run[0]}
        for table, spec in OLD.items():
            name, first = stack.locate(table) if stacked else (table, 0)
            rows[name].append(first + jnp.array([spec.num_embeddings - 1, number]))
        ids = {name: jnp.concatenate(x) for name, x in rows.items()}
        grads = {k: je.SparseRows.from_rows(ids[k], x[ids[k]], x.shape) for k, x in run[0].items()}
        updates, state = tx.update(grads, run[1], run[0])
        return optax.apply_updates(run[0], updates), state

    return (params, tx.init(params)), step


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("was_stacked", [False, True], ids=["from separate", "from stacked"])
@pytest.mark.parametrize("stacked", [False, True], ids=["to separate", "to stacked"])
def test_training_goes_on(optimizer, was_stacked, stacked):
    start, old_step = trainer(optimizer, False, was_stacked)
    fresh, step = trainer(optimizer, True, stacked)
    got = je.migrate_tables(functools.reduce(old_step, range(4), start), fresh, old=OLD, new=NEW)
    got, want = (
        functools.reduce(step, (4, 4), got),
        functools.reduce(step, (0, 1, 2, 3, 4, 4), fresh),
    )
    assert_trees_close(got[0], want[0])
    assert_trees_close(*(getattr(x[1], "inner_opt_state", x[1]) for x in (got, want)))


def test_waiting_gradients_survive_a_larger_max_ids():
    start, step = trainer("multi_steps by id", False, True)
    fresh, next_step = trainer("multi_steps by row", False, True)
    saved = step(start, 0)
    saved = saved[0], saved[1]._replace(inner_opt_state=fresh[1].inner_opt_state)
    got = functools.reduce(next_step, (1, 2), je.migrate_tables(saved, fresh))
    assert_trees_close(got[0], functools.reduce(next_step, range(3), fresh)[0])


def moved(new, old=OLD, given=None, **options):
    """The tables after a move between stacks. Those of `fresh` are negative."""
    given = {"old": old, "new": new} if given is None else given
    got = je.migrate_tables(stored(old, True), stored(new, True, -1), **given, **options)
    return je.TableStack(new).unstack(got)


def test_new_rows_and_tables_keep_their_fresh_values():
    signs = {name: np.sign(x[:, 0]).tolist() for name, x in moved(NEW).items()}
    assert signs == {
        "a": [1] * 100 + [-1] * 20,
        "aa": [-1] * 10,
        "b": [1] * 12 + [-1] * 18,
        "c": [1] * 5,
    }


RENAMED = {"a": OLD["a"], "B": OLD["b"], "c": OLD["c"]}


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (RENAMED, "is not in fresh"),
        (OLD | {"b": TableSpec(11, 2)}, "has lost rows"),
        (OLD | {"b": TableSpec(12, 1)}, "cannot move"),
    ],
)
def test_a_table_is_lost_only_if_drop_names_it(new, message):
    with pytest.raises(ValueError, match=f"table 'b' .*{message}.*drop=\\['b'\\]"):
        moved(new)
    want = tables_of(new, -1) | {name: tables_of(OLD)[name] for name in "ac"}
    assert_trees_equal(moved(new, drop=["b"]), want)


def test_a_table_is_renamed_in_two_calls():
    apart = je.migrate_tables(stored(OLD, True), tables_of(OLD, -1), old=OLD)
    apart["B"] = apart.pop("b")
    got = je.migrate_tables(apart, stored(RENAMED, True, -1), new=RENAMED)
    assert_equal(je.TableStack(RENAMED).unstack(got)["B"], tables_of(OLD)["b"])


def test_drop_takes_nothing_that_was_not_meant():
    tx, new = optim.wngrad(1.0, 7.0), {"a": OLD["a"]}
    saved, fresh = tx.init(stored(OLD, True)), optim.wngrad(1.0).init(stored(new, True))
    state = je.migrate_tables(saved, fresh, old=OLD, new=new, drop=["b", "c"])
    assert_equal(*state[0].b.values(), [7])

    saved = {"x": {"embedding": np.ones((3, 1))}, "y": {"embedding": np.ones((3, 1))}}
    fresh = {"x": {"embedding": np.zeros((2, 1))}, "y": {"embedding": np.zeros((3, 1))}}
    with pytest.raises(ValueError, match="'y/embedding' is named in drop, but has its place"):
        je.migrate_tables(saved, fresh, drop=["embedding"])
    got = je.migrate_tables(saved, fresh, drop=["x/embedding"])
    assert_trees_equal(got, fresh | {"y": saved["y"]})


def test_the_digests_tell_collections_apart():
    other = {"a": TableSpec(12, 2), "b": TableSpec(100, 2)}
    new = NEW | {"b": TableSpec(100, 2)}
    saved = {"x": stored(OLD, True), "y": stored(other, True) | {"b": 1.0}}
    fresh = {"x": stored(NEW, True, -1), "y": stored(new, True, -1) | {"b": 0.0}}
    got = je.migrate_tables(saved, fresh, old=[other, OLD], new=[NEW, new])
    assert_trees_equal(je.TableStack(NEW).unstack(got["x"]), moved(NEW))
    assert_trees_equal(je.TableStack(new).unstack(got["y"]), moved(new, other))
    assert got["y"]["b"] == 1  # A dense leaf may have the name of a table.


UNNAMED = {name[:-9]: x for name, x in stored(OLD, True).items()}


def test_a_stack_without_a_digest_moves_if_old_says_what_it_holds():
    assert_trees_equal(je.migrate_tables(UNNAMED, stored(OLD, True, -1)), stored(OLD, True))
    got = je.migrate_tables(UNNAMED, stored(NEW, True, -1), old=OLD, new=NEW)
    assert_trees_equal(je.TableStack(NEW).unstack(got), moved(NEW))


def migrating(saved, fresh, **options):
    return lambda: je.migrate_tables(saved, fresh, **options)


ONES, THIRDS = np.ones((4, 8), "f4"), np.full((4, 8), 1 / 3, "f4")
SWAPPED = OLD | {"a": OLD["b"], "b": OLD["a"]}
LONGER = OLD | {"a": TableSpec(101, 2)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moved(NEW, given={}), "Pass the saved tables as old"),
        (lambda: moved(NEW, given={"old": SWAPPED, "new": NEW}), "stacks of old,"),
        (lambda: moved(NEW, given={"old": OLD, "new": LONGER}), "stacks of new,"),
        (lambda: moved(NEW, drop="b"), "drop must be a list"),
        (lambda: moved(NEW, given={"old": {"a": 3}}), "In old: .*TableSpec"),
        (migrating(UNNAMED, stored(NEW, True)), "pass the tables as old and new"),
        (migrating(UNNAMED, stored(LONGER, True), old=OLD), "the present ones as new"),
        (migrating(UNNAMED, stored(LONGER, True), new=LONGER), "the saved tables as old"),
        (migrating(UNNAMED, stored(LONGER, True), old=OLD, new=OLD), "stacks of new,"),
        (migrating(UNNAMED, stored(NEW, True), old=[OLD, SWAPPED], new=NEW), "Exactly one"),
        (migrating({"head": {"bias": ONES}}, {}), "'head/bias'.* fresh has nothing"),
        (migrating({"kernel": ONES[:3]}, {"kernel": ONES}), r"'kernel' of shape \(3, 8\)"),
        (migrating({"x": ONES}, {"x": {"y": ONES}}), "another kind of node"),
        (migrating(THIRDS, ONES.astype(jnp.bfloat16)), "cannot hold its saved float32"),
        (migrating({"embedding": THIRDS[:1]}, {"embedding": ONES.astype("f2")}), "cannot hold"),
        (migrating(np.array(2**31, "u4"), jnp.array(0)), "cannot hold its saved uint32"),
        (migrating(je.quantize(ONES, 4), ONES), "quantized"),
        (migrating(je.quantize(ONES[:, :7], 4), je.quantize(ONES, 4)), r"width \(4, 7\)"),
        (migrating(je.Vocabulary.empty(5), je.Vocabulary.empty(4)), "has lost rows"),
        (migrating(je.Vocabulary.empty(4, min_count=2), je.Vocabulary.empty(4)), "min_count"),
        (migrating({}, {"x": jax.ShapeDtypeStruct((), "f4")}), "is abstract"),
    ],
)
def test_nothing_is_lost_or_misplaced_in_silence(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_state_that_has_no_rows_cannot_be_merged():
    saved = {name: jnp.float32(i) for i, name in enumerate(OLD)}
    with pytest.raises(ValueError, match="must be kept by row"):
        je.migrate_tables(saved, dict.fromkeys(stored(OLD, True), jnp.float32(0)), new=OLD)


def test_other_leaves_take_the_fresh_type_and_share_no_memory():
    saved = {"x": jnp.ones(2), "wide": jnp.ones(2, jnp.bfloat16), "n": 3, "key": jax.random.key(1)}
    fresh = {"x": jnp.zeros(2), "wide": jnp.zeros(2), "n": jnp.array(0), "key": jax.random.key(0)}
    got = je.migrate_tables(saved, fresh)
    assert all(
        got[name].dtype == fresh[name].dtype and got[name] is not saved[name] for name in got
    )
    assert all((got[name] == saved[name]).all() for name in got)
    assert got["x"].unsafe_buffer_pointer() != saved["x"].unsafe_buffer_pointer()
    assert_equal(je.migrate_tables(saved, jax.eval_shape(lambda: fresh))["wide"], [1, 1])


@pytest.mark.parametrize("min_count", [1, 2])
def test_a_vocabulary_grows(min_count):
    saved, fresh = (je.Vocabulary.empty(rows, min_count=min_count) for rows in (2, 3))
    saved = saved.insert(je.raw_ids(["x", "y", "x", "y"]))[0]
    _, rows, _ = je.migrate_tables(saved, fresh).insert(je.raw_ids(["z", "z", "y", "x"]))
    assert rows.tolist() == [2, 2, 1, 0]


def test_quantized_tables_move_as_they_are():
    def quantized(tables):
        return {name: je.quantize(x, 8, refine=False) for name, x in tables.items()}

    fresh = quantized(stored(NEW, True))
    got = je.migrate_tables(quantized(tables_of(OLD, -1)), fresh, old=OLD, new=NEW)
    assert_equal(
        je.TableStack(NEW).unstack(got)["b"].dequantize()[11:13, 0], [-98 - 11 / 128, 98 + 12 / 128]
    )


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_the_result_is_sharded_as_fresh_is(kind):
    place, tx = Placement("rows", kind), optim.rowwise_adagrad(0.1)
    params = Placement("rows", kind, (2, 1)).table(stored(OLD, True))
    saved, params = (params, tx.init(params)), place.table(stored(NEW, True, -1))
    with jax.set_mesh(place.mesh):
        fresh = params, tx.init(params)
        got = je.migrate_tables(saved, fresh, old=OLD, new=NEW)
    assert [x.sharding for x in jax.tree.leaves(got)] == [
        x.sharding for x in jax.tree.leaves(fresh)
    ]
    assert_trees_equal(je.TableStack(NEW).unstack(jax.device_get(got[0])), moved(NEW))


@pytest.mark.parametrize("height", [90, 110])
def test_a_stack_without_a_digest_whose_tables_end_elsewhere_needs_old_and_new(height):
    new = OLD | {"a": TableSpec(height, 2)}
    saved = {name.rpartition("_")[0]: x for name, x in stored(OLD, True).items()}
    with pytest.raises(ValueError, match="seems to hold other tables"):
        je.migrate_tables(saved, stored(new, True))
    if height > 100:
        got = je.migrate_tables(saved, stored(new, True, -1), old=OLD, new=new)
        assert_equal(je.TableStack(new).unstack(got)["b"], tables_of(OLD)["b"])


def test_a_dropped_vocabulary_starts_empty_even_if_it_fits():
    vocabulary, *_ = je.Vocabulary.empty(3).insert(je.raw_ids(["tea"]))
    got = je.migrate_tables({"keys": vocabulary}, {"keys": je.Vocabulary.empty(3)}, drop=["keys"])
    assert got["keys"].lookup(je.raw_ids("tea")) == -1
