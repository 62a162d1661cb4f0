"""On a GPU, XLA's scatter adds with atomics, in any order. The native path must not need it."""

import re

import pytest

from tests.primitives.operators import PROGRAMS
from tests.support import compiled, needs_kernels

pytestmark = [needs_kernels, pytest.mark.inspects]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_program_scatters_floats(name, dtype):
    function, operator = PROGRAMS[name]
    text = compiled(function, *operator.operands(dtype=dtype)).as_text()
    # These two have no CUDA kernel. Every other program must be on the native path.
    assert name in ("stack", "vocabulary") or 'custom_call_target="jax_embag_' in text
    assert not re.search(r"f\d+\[\S* scatter\(", text)
