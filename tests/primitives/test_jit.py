import jax

import jax_embag as je
from tests import kernels
from tests.primitives.operators import OPERATORS, each
from tests.primitives.recording import recording
from tests.support import T, assert_trees_close, needs_kernels


@each(OPERATORS)
def test_traced_constant_and_eager_operands_agree(path, operator):
    operands = operator.operands()
    want = operator.value_and_grad(*operands)
    assert_trees_close(jax.jit(lambda *args: operator.value_and_grad(*args))(*operands), want)
    assert_trees_close(jax.jit(lambda: operator.value_and_grad(*operands))(), want)


@each(OPERATORS)
def test_the_programs_are_well_typed_and_leak_no_tracers(operator):
    with jax.enable_checks(True), jax.checking_leaks():
        program = jax.make_jaxpr(operator.value_and_grad)(*operator.operands(n=5))
    jax.extend.core.check_jaxpr(program.jaxpr)
    assert not program.effects


@needs_kernels
def test_a_compiled_program_is_not_reused_for_the_other_path():
    lookup = jax.jit(lambda table: je.embedding_bag(table, [[0, 1]]))
    with recording() as calls:
        with kernels.using("jax"):
            lookup(T)
        assert calls == []
        lookup(T)
        assert calls != []
