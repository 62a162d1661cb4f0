"""Two things that compilers for GPUs do, and the CPU's does not, must not change a result."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_embag as je
from tests import kernels
from tests.cuda import offline
from tests.primitives.operators import PROGRAMS
from tests.support import rounded_to


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_pure_path_negates_no_integer(name):
    """In a chain of maxima of negated integers, ptxas 13.0 can drop some of the negations."""
    function, operator = PROGRAMS[name]
    with kernels.using("jax"):
        text = jax.jit(lambda *args: function(*args)).lower(*operator.operands()).as_text()
    assert "stablehlo." in text
    assert not re.search(r"stablehlo\.(negate|abs) .*[<x]u?i\d+>", text)


@pytest.mark.inspects
@pytest.mark.skipif(not offline.ENABLED, reason="`make test-gpu-compiler` runs it")
@pytest.mark.parametrize(("dtype", "short"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_a_rounding_that_is_widened_again_is_kept(dtype, short):
    """XLA may keep excess precision, by dropping a cast to 16 bits and the cast back."""

    def is_kept(function):
        text = offline.compiled(function, np.ones((3, 5), np.float32)).as_text()
        # Some fusion gives the rounded values as its result.
        return bool(re.search(rf"ROOT \S+ = {short}\[3,5\]\S* convert\(", text))

    def stochastic(step):
        tx, param = je.optim.stochastic_rounding(0), jnp.ones(step.shape, dtype)
        return tx.update(step, tx.init(param), param)

    assert not is_kept(lambda x: 3 * x.astype(dtype).astype(np.float32))
    assert is_kept(lambda x: 3 * rounded_to(x, dtype).astype(np.float32))
    assert is_kept(stochastic)
