"""A small program that calls every kernel, as users' programs call them.

Its numbers are small multiples of powers of two, so most sums are exact in any order. One bag and
one row's run of entries are long enough that the kernels sum them in pieces.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_embag as je
from jax_embag._base.types import Array, DType, PyTree
from jax_embag._formats.quantized import scale_type
from jax_embag._primitives.kernel import KERNELS
from jax_embag.optim._step_kernel import RowStepKernel, StepKernel

_ROWS, _IDS = 300, 3000


def run(dtype: DType, width: int) -> None:
    """Makes the calls for a table of this type and width. It is meant to be traced."""
    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.integers(-128, 128, (_ROWS, width)) / 16, dtype)
    ids = np.maximum(rng.integers(-_ROWS, _ROWS, _IDS, np.int32), 0)
    weights = (rng.integers(1, 5, _IDS) / 2).astype(dtype)
    ragged, fixed = je.Bags(ids, [0, 5, 5, 2400, 2401, 2900], weights), ids.reshape(-1, 10)
    stack = je.TableStack(
        {name: je.TableSpec(_ROWS, x) for name, x in {"a": width, "b": 5}.items()}
    )

    def in_one_table(table: PyTree) -> list[Array]:
        return [
            je.embedding_bag(table, ragged, padding_idx=7, max_norm=64.0, scale_grad_by_freq=True),
            je.embedding_bag(table, fixed, mode="max"),
            je.embedding_dot(table, fixed, np.ones((len(fixed), width), dtype)),
        ]

    def in_many_tables(table: Array) -> list[Array]:
        params = stack.stack({"a": table, "b": table[:, :5]})
        return [
            je.multi_embedding([table[:, :5], table], ids.reshape(-1, 2)),
            stack.lookup(params, {"a": ragged, "b": fixed[:5]}, concatenate=True),
            je.embedding_bag(table, fixed, padding_idx=0),
        ]

    for lookups in in_one_table, in_many_tables:
        jax.vjp(lookups, table)[1](lookups(table))
    je.renorm_rows(table, ids[:9], 8.0)
    for mode, bags in ("sum", ragged), ("max", fixed), ("sum", np.tile(fixed, 11)):
        _train(table, functools.partial(je.embedding_bag, indices=bags, mode=mode))
    for bits in (8, 4, 2) if dtype == np.float32 else ():
        codes = rng.integers(0, 256, (_ROWS, -(-width * bits // 8)), np.uint8)
        scales = (rng.integers(-2, 3, (_ROWS, 2)) / 16).astype(scale_type(bits))
        in_one_table(je.QuantizedTable(np.hstack([codes, scales.view(np.uint8)]), bits, width))

    # The second insertion finds the vocabulary full, and evicts.
    vocabulary, *_ = je.Vocabulary.empty(150, min_count=2).insert(je.raw_ids(ids[:750]))
    vocabulary.insert(je.raw_ids(ids[750:]))[0].lookup(je.raw_ids(ids))


def _train(table: Array, lookup: PyTree) -> None:
    gradient = je.sparse_grad(lambda table: (lookup(table) ** 2).sum())(table)
    wide = abs(table).astype(jnp.promote_types(table.dtype, np.float32))
    for kernel in KERNELS:
        if isinstance(kernel, StepKernel):
            state = wide[:, 0] if isinstance(kernel, RowStepKernel) else wide
            constants = jnp.linspace(0.5, 1, kernel.num_constants, dtype=wide.dtype)
            step: PyTree = kernel.step(gradient, [state] * kernel.num_states, constants)[0]
            (step + step).rows()
    tx = optax.chain(je.optim.sgd(0.5, weight_decay=0.5), je.optim.stochastic_rounding(7))
    optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])
