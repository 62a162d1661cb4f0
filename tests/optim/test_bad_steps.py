"""A step whose gradient is NaN changes no row that the batch did not name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_embag as je
from tests.sparse.support import make_step
from tests.support import assert_equal

# Their dense steps leave a row without a gradient where it is, too.
STILL = {
    "clipped sgd": optax.chain(je.optim.clip_by_global_norm(1.0), je.optim.sgd(0.1)),
    "wngrad": je.optim.wngrad(0.1),
    "adagrad": je.optim.adagrad(0.1),
    "rowwise_adagrad": je.optim.rowwise_adagrad(0.1),
}
MOVING = {
    "adam": optax.chain(je.optim.adam(0.1, weight_decay=0.1), je.optim.stochastic_rounding(0)),
    "lazy": je.optim.lazy(optax.rmsprop(0.1)),
}


@pytest.mark.parametrize(
    ("name", "grad"),
    [*((name, je.sparse_grad) for name in STILL | MOVING), *((name, jax.grad) for name in STILL)],
)
def test_rows_and_their_state_stay_unless_they_are_named(path, rng, name, grad):
    def loss(table, ids):
        if grad is jax.grad:  # A bad id makes its bag NaN, and with it the loss.
            return jnp.log((je.embedding_bag(table, ids) ** 2).sum())
        return jnp.log((je.embedding_bag(table, ids, out_of_range="skip") ** 2).sum() * jnp.nan)

    tx, table = (STILL | MOVING)[name], rng.standard_normal((6, 4)).astype(jnp.bfloat16)
    step, before = jax.jit(make_step(loss, tx, grad)), (table, tx.init(table))
    # Wrapping would give the last row or the first, and so would clipping.
    after = step(*before, np.array([[2, -1], [6, 2], [-(2**31), 2**31 - 1]]))
    after = step(*after, np.array([[3, 3]] * 3))
    assert np.isnan(after[0][2]).all()
    for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
        if old.shape[:1] == (6,):
            assert_equal(np.delete(new, [2, 3], 0), np.delete(old, [2, 3], 0))
