import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jax_embag as je
from tests.primitives.operators import OPERATORS, each
from tests.support import T, assert_trees_close, output_of

CHECKED = {name: op for name, op in OPERATORS.items() if {"ids", "pairs"} & set(op.integers)}


def message(function, *args):
    return jax.jit(checkify.checkify(function))(*args)[0].get()


@each(OPERATORS)
def test_good_input_passes_unchanged(operator):
    operands = operator.operands()
    error, got = jax.jit(
        checkify.checkify(operator.value_and_grad, checkify.float_checks | checkify.user_checks)
    )(*operands)
    assert error.get() is None
    assert_trees_close(got, operator.value_and_grad(*operands))


@each(CHECKED)
def test_a_bad_id_is_reported(operator):
    operands = list(operator.operands())
    ids = operands[len(operator.floats)]
    operands[len(operator.floats)] = ids.at[(0,) * ids.ndim].set(6)
    gradient = jax.grad(operator.loss, operator.trained)
    mapped = jax.vmap(lambda *args: operator(*args)), [x[None] for x in operands]
    for function, args in ((operator, operands), (gradient, operands), mapped):
        assert "0] is 6, but the table has 6 rows" in message(function, *args)


def test_the_message_names_the_position_and_the_fields_own_table():
    got = message(lambda ids: je.multi_embedding([T, T[:2]], ids), np.array([[4, 1], [4, 2]]))
    assert got.startswith("indices[1 1] is 2, but the table has 2 rows")


@pytest.mark.parametrize("out_of_range", ["error", "skip"])
def test_bad_offsets_are_reported(path, out_of_range):
    def pool(offsets):
        return je.embedding_bag(T, [0, 1, 2], offsets, out_of_range=out_of_range)

    assert message(pool, np.array([0, 2, 1])).startswith("offsets must start at 0")


def test_ids_that_are_not_read_are_not_reported():
    ids = np.array([1, -1])
    assert message(lambda ids: je.embedding_bag(T, je.Bags(ids, [0, 1])), ids) is None
    assert message(lambda ids: je.embedding_bag(T, ids, out_of_range="skip"), ids) is None


def test_an_earlier_error_comes_first():
    def function(ids):
        checkify.check(ids[0] > 9, "earlier")
        return je.embedding(T, ids)

    assert message(function, np.array([7])).startswith("earlier")


def test_a_bad_id_inside_scan():
    got = message(lambda ids: jax.lax.map(lambda i: je.embedding(T, i), ids), np.array([[1], [8]]))
    assert got.startswith("indices[0] is 8")


# It stands for a release of JAX whose private table of rules no longer takes ours.
WITHOUT_THE_RULE_TABLE = """
import types, jax, numpy as np
from jax._src import checkify as private
from jax.experimental import checkify
private.error_checks = types.MappingProxyType(private.error_checks)

import jax_embag as je
lookup = checkify.checkify(lambda ids: je.embedding(np.ones((5, 1), "float32"), ids))
print(jax.jit(lookup)(np.array([123]))[0].get())
"""


def test_a_jax_without_the_rule_table_still_reports():
    assert "indices[0] is 123" in output_of("-c", WITHOUT_THE_RULE_TABLE)
