"""The checkpoint in `format_1` was written by the release 44e7884. It must always resume."""

import pickle
from pathlib import Path

import jax
import pytest

import jax_embag as je
from tests.support import assert_trees_close

pytest.importorskip("flax")
import orbax.checkpoint as ocp

from tests.released.runs_1 import RUNS, batch

CHECKPOINT = Path(__file__).parent / "format_1" / "checkpoint"


def layout(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): (leaf.shape, leaf.dtype)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@pytest.fixture(scope="module")
def runs():
    return {name: make() for name, make in RUNS.items()}


@pytest.fixture(scope="module")
def restored(runs):
    starts = {name: start for name, (start, _) in runs.items()}
    return ocp.StandardCheckpointer().restore(CHECKPOINT, {"second": starts, "third": starts})


def test_names_shapes_and_types_are_the_stored_ones(runs):
    """Restoring into a target would convert a type that has changed, and say nothing."""
    stored = ocp.StandardCheckpointer().metadata(CHECKPOINT).item_metadata.tree["second"]
    assert layout({name: start for name, (start, _) in runs.items()}) == layout(stored)


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_to_the_same_next_step(runs, restored, name):
    got = jax.jit(runs[name][1])(restored["second"][name], batch(3))
    assert layout(got) == layout(restored["third"][name])
    assert_trees_close(got, restored["third"][name])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_adagrad", "RowwiseAdagradState"),
        ("_rounding", "StochasticRoundingState"),
        ("_wngrad", "ScaleByWngradState"),
    ],
)
def test_a_pickled_state_finds_its_class(module, name):
    reference = f"cjax_embag.optim.{module}\n{name}\n."
    assert pickle.loads(reference.encode()) is getattr(je.optim, name)
