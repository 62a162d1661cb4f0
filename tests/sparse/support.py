"""What the tests of row-sparse gradients share."""

import warnings

import jax
import numpy as np
import optax

import jax_embag as je
from tests.support import assert_close, assert_equal, assert_trees_close


def is_sparse(leaf):
    return isinstance(leaf, je.SparseRows)


def densified(tree):
    return jax.tree.map(lambda x: x.todense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def touched(gradient):
    ids = np.asarray(gradient.rows()[0])
    return ids[ids < gradient.shape[0]].tolist()


def checked_gradient(loss, params, *args):
    """The sparse gradient and its warnings, after comparing it with `jax.grad`'s under `jit`."""

    def both(params, *args):
        value, gradient = je.sparse_value_and_grad(loss)(params, *args)
        return gradient, (value, densified(gradient)), jax.value_and_grad(loss)(params, *args)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradient, got, want = jax.jit(both)(params, *args)
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, want)
    jax.tree.map(assert_close, got, want)
    assert all(w.category is je.DenseGradientWarning for w in caught)
    return gradient, [str(w.message) for w in caught]


def make_step(loss, tx, grad=je.sparse_grad):
    def step(params, state, *batch):
        updates, state = tx.update(grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(loss, tx, params, batches, grad=je.sparse_grad):
    step, state = jax.jit(make_step(loss, tx, grad)), tx.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


def assert_as_dense(got, want):
    assert_trees_close(je.tree.map(lambda x: x.todense() if is_sparse(x) else x, got), want)


def assert_given_up(value, gradient):
    """What a bad batch gives: NaN, and zeros that touch no row."""
    assert np.isnan(value).all()
    for leaf in je.tree.leaves(gradient):
        if is_sparse(leaf):
            assert (leaf.rows()[0] == leaf.shape[0]).all()
            leaf = leaf.todense()
        assert_equal(leaf, np.zeros(leaf.shape))
