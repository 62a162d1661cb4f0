import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_trees_close
from tests.transformations.operators import OPERATORS, each


@each(OPERATORS)
@pytest.mark.parametrize(
    ("floats", "integers"), [("float32", "int32"), ("float32", "int64"), ("float64", "int64")]
)
def test_x64_changes_only_what_is_given_wider(operator, floats, integers):
    operands = operator.operands()
    want = jax.jit(operator.value_and_grad)(*operands)
    with jax.enable_x64(True):
        wide = [x.astype(floats if x.dtype == np.float32 else integers) for x in operands]
        got = jax.jit(operator.value_and_grad)(*wide)
        assert {x.dtype for x in jax.tree.leaves(got)} == {jnp.dtype(floats)}
    assert_trees_close(want, got)


@each(OPERATORS)
def test_without_x64_wide_numpy_operands_are_narrowed(operator):
    operands = operator.operands()
    wide = [np.asarray(x, float if x.dtype == np.float32 else int) for x in operands]
    got = operator(*wide)
    assert {x.dtype for x in jax.tree.leaves(got)} == {np.dtype("float32")}
    assert_trees_close(got, operator(*operands))
