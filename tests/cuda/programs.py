"""Small programs that call every kernel between them."""

import functools

import jax
import optax

import jax_embag as je
from tests.transformations.operators import LOOKUPS, OPERATORS

IN_PLACE = ("renorm_rows", "sparse_wngrad_update")
OPTIMIZERS = {
    "sgd": je.optim.sgd(0.1, weight_decay=0.1),
    "rowwise_adagrad": je.optim.rowwise_adagrad(0.1, 1.0),
    "adagrad": je.optim.adagrad(0.1),
    "adam": je.optim.adam(0.1, eps=1.0),
    "lazy": je.optim.lazy(optax.sgd(0.1, momentum=0.9)),
}


def step(tx, table, *rest):
    gradient = je.sparse_grad(OPERATORS["weighted sqrtn"].loss)(table, *rest)
    update, state = tx.update(gradient, tx.init(table), table)
    return table + update, jax.tree.leaves(state), gradient.rows()


# Each is a function, and the operator whose operands it takes.
PROGRAMS = {
    **{name: (operator.value_and_grad, operator) for name, operator in LOOKUPS.items()},
    **{name: (OPERATORS[name].function, OPERATORS[name]) for name in IN_PLACE},
    **{
        name: (functools.partial(step, tx), OPERATORS["weighted sqrtn"])
        for name, tx in OPTIMIZERS.items()
    },
}
