"""A direct call of a handler with the wrong operands is an error, and never a crash."""

import dataclasses
import functools
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_embag._ffi import selection
from tests.kernels import CPU_ONLY, ON_CUDA, ON_GPU
from tests.primitives.operators import PROGRAMS
from tests.primitives.recording import recording
from tests.support import needs_kernels, output_of

pytestmark = [needs_kernels, pytest.mark.kernels]
Array = jax.ShapeDtypeStruct
GIVES_NOTHING = {"gives_table": False, "gives_updates": False, "gives_norms": False}


@functools.cache
def calls():
    """A call of each kernel as the library makes it."""
    with recording() as made:
        for function, operator in PROGRAMS.values():
            jax.jit(functools.partial(function)).lower(*operator.operands())
    prefix = selection.SERVED["cuda" if ON_GPU else "cpu"].prefix
    return {call.target.removeprefix(prefix): call for call in made}


def changed(kernel, operands=(), results=(), **fields):
    """With other arrays at some positions. None takes one out."""
    call = calls()[kernel]
    for name, changes in {"operands": operands, "results": results}.items():
        merged = dict(enumerate(getattr(call, name))) | dict(changes)
        fields[name] = [x for x in merged.values() if x is not None]
    return dataclasses.replace(call, **fields)


def ints(*shape):
    return Array(shape, "int32")


def floats(*shape):
    return Array(shape, "float32")


def test_every_kernel_runs_as_it_is_called():
    assert calls().keys() == selection.cpu.registrations().keys() - (CPU_ONLY if ON_CUDA else set())
    for call in calls().values():
        call.run()


@pytest.mark.parametrize(
    ("kernel", "change", "message"),
    [
        ("pool", {"operands": {4: None}}, "as many operands and results as its kernel"),
        ("pool", {"results": {0: floats(99, 3)}}, "the result must have a row per bag"),
        ("pool", {"attributes": {}}, "bits must be given, with its kernel's type"),
        ("pool", {"operands": {2: floats(0, 2**31)}}, r"the table must have at most 2\^31 - 1 col"),
        ("pool", {"operands": {2: floats(2**32, 0)}}, r"the table must have at most 2\^32 - 1 row"),
        ("step_runs", {"operands": {6: floats(0, 2**40)}}, r"the values must have at most 2\^31"),
        ("bag_sizes", {"operands": {2: floats(0, 2**32)}}, "the height must be the shape"),
        ("id_counts", {"results": {1: Array((8,), "uint8")}}, "scratch buffer must be large"),
        ("id_counts", {"results": {1: Array((99_999,), "int8")}}, "a scratch buffer of uint8"),
        ("id_counts", {"aliases": {0: 0}}, "not alias an operand that"),
        ("put_rows", {"aliases": None}, "must alias its result"),
        ("step_runs", {"operands": {10: floats(6)}}, "the constants must have the size"),
        ("step_runs", {"attributes": {"rule": "x"}}, "the rule must be one of"),
        ("step_runs", {"attributes": {"rule": "adam"}}, "gives_table must be given"),
        ("step_runs", {"attributes": {"rule": "adam", **GIVES_NOTHING}}, "as many operands and"),
        (
            "multi_take",
            {"operands": {0: ints(2**40, 0), 1: None, 2: None}, "results": {0: floats(2**40, 0)}},
            "as many operands and results as its kernel",
        ),
    ],
)
def test_a_call_that_does_not_fit_says_why(kernel, change, message):
    call = changed(kernel, **change)
    with (
        jax.enable_x64(True),
        pytest.raises(jax.errors.JaxRuntimeError, match=f"jax_embag: .*{message}"),
    ):
        call.run()


@pytest.mark.cpu_kernels
def test_features_must_cover_each_column_once():
    attributes = dict(calls()["pool_columns"].attributes)
    attributes["starts"] = np.zeros_like(attributes["starts"])
    with pytest.raises(jax.errors.JaxRuntimeError, match="must cover each column once"):
        changed("pool_columns", attributes=attributes).run()


def test_no_bags_of_an_absurd_length():
    call = changed("bag_sizes", {0: ints(0, 2**40), 1: ints(0)}, {0: ints(0)})
    assert call.run()[0].shape == (0,)


TYPES = ("float32", "float64", "bfloat16", "int32", "int64", "uint32", "uint8", "bool")


@st.composite
def near_misses(draw):
    call = calls()[draw(st.sampled_from(sorted(calls())))]
    lists = [list(call.operands), list(call.results)]
    for _ in range(draw(st.integers(1, 2))):
        arrays = draw(st.sampled_from(lists))
        index = draw(st.integers(0, len(arrays) - 1))
        shape, dtype = arrays[index].shape, arrays[index].dtype
        resized = st.tuples(*(st.sampled_from([n + 1, n // 2, n, 0, 1, 40 * n]) for n in shape))
        arrays[index] = draw(
            st.builds(Array, resized, st.just(dtype))
            | st.builds(Array, st.just(shape), st.sampled_from(TYPES))
            | st.sampled_from([Array(shape[1:], dtype), Array((*shape, 2), dtype)])
        )
    operands, results = lists
    aliases = {i: j for i, j in (call.aliases or {}).items() if operands[i] == results[j]}
    return dataclasses.replace(call, operands=operands, results=results, aliases=aliases)


@settings(max_examples=6 * settings.default.max_examples)
@given(near_misses(), st.integers(0, 2**32))
def test_any_call_near_a_right_one_is_served_or_refused(call, seed):
    rng = np.random.default_rng(seed)
    with jax.enable_x64(True):
        try:
            outcome = len(call.run(lambda shape: rng.integers(-1, 7, shape)))
        except jax.errors.JaxRuntimeError as error:
            outcome = str(error)
    assert outcome == len(call.results) or "INVALID_ARGUMENT: jax_embag: " in outcome


# A million ids in one bag need a thousand partial rows, of 4 MB each.
WITHOUT_MEMORY = """
import re, resource, jax, jax.numpy as jnp, jax_embag as je
table, ids = jnp.ones((1, 2**20)), jnp.zeros(2**20, "int32")
pool = jax.jit(je.embedding_bag).lower(table, ids).compile()
used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, -1))
try:
    pool(table, ids).block_until_ready()
except Exception as error:
    print(error)
print(je.embedding_bag(table, ids[:9], mode="sum")[0])
"""


@pytest.mark.cpu_kernels
@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
def test_a_failed_allocation_is_an_error_and_the_process_goes_on():
    output = output_of("-c", WITHOUT_MEMORY)
    assert "RESOURCE_EXHAUSTED: jax_embag: out of host memory" in output
    assert output.endswith("\n9.0\n")
