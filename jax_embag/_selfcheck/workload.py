"""A small program that calls every kernel, as users' programs call them.

Its numbers are small multiples of powers of two, so most sums are exact in any order. One bag and
one row's run of entries are long enough that the kernels sum them in pieces.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_embag as je
from jax_embag._base.types import Array, DType, PyTree
from jax_embag._formats.quantized import scale_type
from jax_embag._primitives.step_rule import RULES, StepRule
from jax_embag.optim import _steps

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
            stack.lookup(params, dict.fromkeys("ab", fixed), concatenate=True, max_norm=64.0),
            je.embedding_bag(table, fixed, padding_idx=0),
        ]

    for lookups in in_one_table, in_many_tables:
        jax.vjp(lookups, table)[1](lookups(table))
    je.renorm_rows(table, ids[:9], 8.0)
    rules = [rule for rule in RULES if rule.num_states or rule.has_row_state]
    tall = jnp.tile(table, (11, 1))  # Its gradient has fewer entries than it has rows.
    _train(tall, functools.partial(je.embedding_bag, indices=ragged, mode="sum"), rules)
    for mode, bags in ("max", fixed), ("sum", np.tile(fixed, 11)):
        _train(table, functools.partial(je.embedding_bag, indices=bags, mode=mode), rules[:1])
    for bits in (8, 4, 2) if dtype == np.float32 else ():
        codes = rng.integers(0, 256, (_ROWS, -(-width * bits // 8)), np.uint8)
        scales = (rng.integers(-2, 3, (_ROWS, 2)) / 16).astype(scale_type(bits))
        in_one_table(je.QuantizedTable(np.hstack([codes, scales.view(np.uint8)]), bits, width))

    # The second insertion finds the vocabulary full, and evicts.
    vocabulary, *_ = je.Vocabulary.empty(150, min_count=2).insert(je.raw_ids(ids[:750]))
    vocabulary.insert(je.raw_ids(ids[750:]))[0].lookup(je.raw_ids(ids))
    keyed = je.TableStack(dict.fromkeys("ab", je.TableSpec(150, width, keys=je.VocabularyKeys())))
    raw = je.pack_features({"a": fixed[:40], "b": fixed[40:80]}, raw=True)
    vocabularies, _ = keyed.insert(keyed.vocabularies(), raw)
    keyed.lookup(keyed.stack(dict.fromkeys("ab", table[:150])), raw, vocabularies=vocabularies)


def _train(table: Array, lookup: PyTree, rules: Sequence[StepRule]) -> None:
    gradient = je.sparse_grad(lambda table: (lookup(table) ** 2).sum())(table)
    wide = abs(table).astype(jnp.promote_types(table.dtype, np.float32))
    for rule in rules:
        states = [wide] * rule.num_states + [wide[:, 0]] * rule.has_row_state
        constants = np.linspace(0.5, 1, rule.num_constants).tolist()
        step: PyTree = _steps.apply(rule, gradient, states, constants, table)[0]
        optax.apply_updates(table, step * 0.5)
    (step + step).rows()
    je.optim.global_norm(gradient)
    tx = optax.chain(je.optim.sgd(0.5, weight_decay=0.5), je.optim.stochastic_rounding(7))
    optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])
