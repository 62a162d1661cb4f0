"""The releases 44e7884 and dbd8887 wrote `format_1` and `format_2`. Both must always resume."""

import functools
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_embag as je
from tests.support import assert_equal, assert_trees_close

pytest.importorskip("flax")
import orbax.checkpoint as ocp
from flax import serialization

from tests.released import runs_1, runs_2

FOLDER = Path(__file__).parent
RUNS = {1: runs_1, 2: runs_2}
CASES = [(number, name) for number, runs in RUNS.items() for name in runs.RUNS]
# Format 2 has one accumulator for a stack, where there is now one for each table.
WNGRAD = 2, "stacked_wngrad"


def by_path(tree):
    """The leaves, under the names that format 2 gave them."""
    return {
        re.sub(r"(embedding_stack_\d+)_\w{8}", r"\1", name): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        for name in [jax.tree_util.keystr(path, simple=True, separator="/")]
    }


def layout(tree):
    return {name: (leaf.shape, leaf.dtype) for name, leaf in by_path(tree).items()}


@functools.cache
def run(number, name):
    return RUNS[number].RUNS[name]()


@functools.cache
def stored(number):
    """Without a target, which would convert a type that has changed, and say nothing."""
    return ocp.StandardCheckpointer().restore(FOLDER / f"format_{number}" / "checkpoint")


def opened(number, name):
    """The run after two steps. One with a stack takes the upgrade step, and no other needs it."""
    start, saved = run(number, name)[0], stored(number)["second"][name]
    if any("embedding_stack" in path for path in by_path(start)):
        return je.migrate_tables(saved, start)
    return restored(number)[name]


@functools.cache
def restored(number):
    """The runs without stacks, as Orbax restores them into a target."""
    target = stored(number)["second"].copy()
    for name in target:
        if not any("embedding_stack" in path for path in by_path(target[name])):
            target[name] = run(number, name)[0]
    checkpoint = FOLDER / f"format_{number}" / "checkpoint"
    both = ocp.StandardCheckpointer().restore(checkpoint, {"second": target, "third": target})
    return both["second"]


@pytest.mark.parametrize(("number", "name"), [case for case in CASES if case != WNGRAD])
def test_it_opens_whole_and_resumes_to_the_same_next_step(number, name):
    (start, step), second = run(number, name), opened(number, name)
    saved, want = (stored(number)[key][name] for key in ("second", "third"))
    assert layout(start) == layout(second) == layout(saved)
    for tree in second, je.migrate_tables(saved, start):
        jax.tree.map(assert_equal, by_path(tree), by_path(saved))

    got = jax.jit(step)(second, RUNS[number].batch(3))
    assert layout(got) == layout(want)
    assert_trees_close(by_path(got), by_path(want))
    if name == "stacked_stochastic_rounding":  # Other draws would be close too.
        for path in "params/embedding_stack_1", "params/embedding_stack_10":
            assert_equal(by_path(got)[path], by_path(want)[path])


def test_a_stack_under_wngrad_resumes_as_separate_tables_would():
    second, saved = opened(*WNGRAD), stored(2)["second"][WNGRAD[1]]
    for path, leaf in by_path(second).items():
        assert_equal(leaf, np.broadcast_to(by_path(saved)[path], leaf.shape))

    start, step = run(2, "separate_wngrad")
    apart = functools.partial(je.migrate_tables, fresh=start, old=runs_2.TABLES, new=runs_2.TABLES)
    got = jax.jit(run(*WNGRAD)[1])(second, runs_2.batch(3))
    assert_trees_close(apart(got), jax.jit(step)(apart(saved), runs_2.batch(3)))


def test_flax_serialization_needs_the_same_upgrade_step():
    start, data = run(2, "linen")[0], (FOLDER / "format_2" / "linen.msgpack").read_bytes()
    with pytest.raises(ValueError, match="embedding_stack"):
        serialization.from_bytes(start, data)
    got = je.migrate_tables(serialization.msgpack_restore(data), start)
    jax.tree.map(assert_equal, got, opened(2, "linen"))


@pytest.mark.parametrize(
    "stored",
    [
        "optim._adagrad.RowwiseAdagradState",
        "optim._held_rows.HeldRows",
        "optim._rounding.StochasticRoundingState",
        "optim._wngrad.ScaleByWngradState",
        "_formats.quantized.QuantizedTable",
        "_primitives.insert_keys.VocabularyArrays",
        "_raw.vocabulary.Vocabulary",
    ],
)
def test_a_pickled_checkpoint_finds_its_classes(stored):
    """These are the names under which 0.2.0 pickled them."""
    module, _, name = stored.rpartition(".")
    assert pickle.loads(f"cjax_embag.{module}\n{name}\n.".encode()).__name__ == name
