"""The argument `sparse`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests.sparse.support import assert_as_dense, is_sparse

IDS = np.array([[4, 1]])
PARAMS = {
    "tables": {
        name: jnp.arange(12.0).reshape(6, 2) for name in ("read", "tied", "first", "unused")
    },
    "head": jnp.ones(2),
    "scale": jnp.ones(()),
}


def loss(params):
    tables = params["tables"]
    rows = je.embedding_bag(tables["read"], IDS) + tables["tied"][IDS] + tables["first"][0]
    return params["scale"] * jnp.sin(rows @ params["head"]).sum() + jnp.sin(tables["tied"]).sum()


def choice(**tables):
    choices = dict.fromkeys(PARAMS["tables"]) | {"tied": False} | tables
    return {"tables": choices, "head": None, "scale": None}


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("sparse", "names"),
    [
        (False, []),
        ({"tables": False, "head": None, "scale": False}, []),
        (choice(), ["read"]),
        (choice(read=False, first=True, unused=True), ["first", "unused"]),
    ],
)
def test_the_chosen_leaves_are_sparse_and_nothing_warns(transform, sparse, names, recwarn):
    got = transform(je.sparse_value_and_grad(loss, sparse=sparse))(PARAMS)
    assert_as_dense(got, jax.value_and_grad(loss)(PARAMS))
    assert [name for name, x in got[1]["tables"].items() if is_sparse(x)] == names
    assert not recwarn


def test_an_unused_table_that_must_be_sparse_touches_no_row():
    gradient = je.sparse_grad(loss, sparse=choice(unused=True))(PARAMS)
    assert (gradient["tables"]["unused"].rows()[0] == 6).all()


def test_none_decides_by_the_lookups_and_warns():
    with pytest.warns(je.DenseGradientWarning, match="tied.*sparse=False"):
        je.sparse_grad(loss, sparse=choice(tied=None))(PARAMS)


def test_several_arguments_take_one_choice_or_a_tuple():
    def both(a, b):
        return (a[IDS] * b[IDS]).sum()

    for sparse, want in (True, [True, True]), ((False, True), [False, True]):
        gradients = je.sparse_grad(both, (0, 1), sparse=sparse)(jnp.ones(6), jnp.ones(6))
        assert [*map(is_sparse, gradients)] == want


@pytest.mark.parametrize(
    ("sparse", "error", "message"),
    [
        (choice(tied=True), ValueError, r"params\['tables'\]\['tied'\].*also used whole.*`mul`"),
        (choice() | {"head": True}, ValueError, r"params\['head'\].*used whole.*`dot_general`"),
        (choice() | {"scale": True}, ValueError, r"params\['scale'\].*it is float32\[\]"),
        ({"tabels": True}, ValueError, "sparse must be a tree prefix.*tabels"),
        ("tables", TypeError, "each leaf of sparse"),
    ],
)
def test_a_choice_that_cannot_be_met(sparse, error, message):
    with pytest.raises(error, match=message):
        je.sparse_grad(loss, sparse=sparse)(PARAMS)
