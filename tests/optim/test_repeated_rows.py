"""A row that `reset_rows` is given more than once gets the last of its values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jax_embag import optim
from jax_embag._primitives.put_rows import put_rows
from jax_embag._sparse import touched_rows
from tests.support import assert_equal


@pytest.mark.parametrize("rows", [[3, 1, -1, 3, 0, 1, 3], []])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_last_value_wins(rows, as_on_a_gpu, path, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(jax.lax, "platform_dependent", take_the_default)
        monkeypatch.setattr(touched_rows, "put_rows", put_backwards)
    # This optimizer's initial state is a copy of the parameters.
    tx = optax.GradientTransformation(lambda params: params, optax.identity().update)
    table = jnp.zeros((5, 2))
    values = np.arange(1.0, 2 * len(rows) + 1).reshape(-1, 2)
    want = np.zeros(table.shape)
    for row, value in zip(rows, values, strict=True):
        if row >= 0:
            want[row] = value
    reset = jax.jit(lambda rows: optim.reset_rows(tx, table, tx.init(table), rows, values))
    for got in reset(np.array(rows, int)):
        assert_equal(got, want)


def take_the_default(*operands, default, **_):
    return default(*operands)


def put_backwards(table, ids, rows):
    """A GPU may write the rows in any order."""
    return put_rows(table, ids[::-1], rows[::-1])
