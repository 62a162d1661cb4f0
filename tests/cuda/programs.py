"""Small programs that call every kernel between them, and a record of those calls."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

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


@dataclasses.dataclass(frozen=True)
class Call:
    target: str
    operands: list
    results: list
    aliases: dict | None
    attributes: dict

    def run(self, fill=np.zeros):
        arrays = [jnp.asarray(fill(x.shape).astype(x.dtype)) for x in self.operands]
        call = jax.ffi.ffi_call(
            self.target, self.results, input_output_aliases=self.aliases, has_side_effect=True
        )
        results = jax.jit(functools.partial(call, **self.attributes))(*arrays)
        return jax.block_until_ready(results)


@contextlib.contextmanager
def recording():
    """Collects the calls of the programs that are lowered inside."""
    calls, ffi_call = [], jax.ffi.ffi_call

    def record(target, results, input_output_aliases):
        def call(*operands, **attributes):
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
            calls.append(Call(target, types, results, input_output_aliases, attributes))
            real = ffi_call(target, results, input_output_aliases=input_output_aliases)
            return real(*operands, **attributes)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", record)
        yield calls
