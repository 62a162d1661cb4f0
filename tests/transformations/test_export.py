import jax
import numpy as np

import jax_embag as je
from tests.support import T, assert_equal, assert_trees_close
from tests.transformations.operators import OPERATORS, each


def round_trip(function, *shapes):
    exported = jax.export.export(jax.jit(function), disabled_checks=je.export_checks())(*shapes)
    return jax.export.deserialize(exported.serialize())


@each(OPERATORS)
def test_a_symbolic_batch(path, operator):
    def function(*args):
        return jax.tree.leaves((operator(*args), operator.value_and_grad(*args)))

    (n,) = jax.export.symbolic_shape("n")
    shapes = [
        jax.ShapeDtypeStruct([n if size == 9 else size for size in x.shape], x.dtype)
        for x in operator.operands(n=9)
    ]
    operands = operator.operands(n=7)
    assert_trees_close(round_trip(function, *shapes).call(*operands), jax.jit(function)(*operands))


def test_bags_with_symbolic_ids_bags_and_rows(path):
    bags = je.pack_bags([[0, 2], [], [4]], [[1.0, 1.0], [], [3.0]])
    shapes = jax.export.symbolic_args_specs((T, bags), ("v, _", je.Bags("n", "b + 1", "n")))
    exported = round_trip(je.embedding_bag, *shapes)
    assert_equal(exported.call(T, bags), [[2, 20], [0, 0], [5, 50]])


def test_a_symbolic_vmap(path):
    function = jax.vmap(lambda ids, offsets: je.embedding_bag(T, ids, offsets))
    operands = np.array([[0, 2, 4], [1, 1, 3]], np.int32), np.array([[0, 2], [0, 0]], np.int32)
    exported = round_trip(function, *jax.export.symbolic_args_specs(operands, "n, _"))
    assert_equal(exported.call(*operands), function(*operands))
