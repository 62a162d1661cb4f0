"""Wraps a lookup written in JAX or PyTorch as calls that can be checked and timed.

Each library allocates its own copy of the tables, as it would for a user.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.timing import Call
from benchmarks.workloads import Data

# Takes the table, or a list of tables, and one batch of ids.
Lookup = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class Contender:
    forward: Call
    with_gradient: Call  # returns the result and the dense gradient of the table


def with_gradient(lookup: Lookup) -> Callable[[Any, Any, Any], Any]:
    def run(table: Any, ids: jax.Array, cotangent: jax.Array) -> Any:
        result, pull_back = jax.vjp(lambda table: lookup(table, ids), table)
        return result, *pull_back(cotangent)

    return run


def in_jax(lookups: Mapping[str, Lookup], data: Data) -> dict[str, Contender]:
    table, cotangent = jax.tree.map(jnp.copy, (data.table, data.cotangent))
    ids = [jnp.copy(batch) for batch in data.ids]

    def contender(lookup: Lookup) -> Contender:
        forward, both = jax.jit(lookup), jax.jit(with_gradient(lookup))

        def run_both(batch: int) -> Any:
            results = both(table, ids[batch], cotangent)
            results[0].block_until_ready()  # A program's results are all ready at once.
            return results

        return Contender(lambda batch: forward(table, ids[batch]).block_until_ready(), run_both)

    return {name: contender(lookup) for name, lookup in lookups.items()}


def in_torch(lookup: Lookup, data: Data) -> dict[str, Contender]:
    """One contender for each id type, since which is faster depends on the workload."""
    frozen = jax.tree.map(torch.tensor, data.table)
    trained = jax.tree.map(lambda table: table.detach().requires_grad_(), frozen)
    leaves = jax.tree.leaves(trained)
    cotangent = torch.tensor(data.cotangent)

    def contender(id_type: torch.dtype) -> Contender:
        ids = [torch.tensor(batch, dtype=id_type) for batch in data.ids]

        def run_both(batch: int) -> Any:
            result = lookup(trained, ids[batch])
            return result.detach(), torch.autograd.grad(result, leaves, cotangent)

        return Contender(lambda batch: lookup(frozen, ids[batch]), run_both)

    return {"torch/int32": contender(torch.int32), "torch/int64": contender(torch.int64)}


def check_agreement(contenders: Mapping[str, Contender]) -> None:
    """Raises unless all give the first one's results, up to the order of float32 sums."""
    expected = None
    for name, contender in contenders.items():
        results = jax.tree.leaves((contender.forward(0), contender.with_gradient(0)))
        expected = expected or results
        for got, want in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
            if not np.abs(got - want).max() <= 1e-4 * np.abs(want).max():
                raise AssertionError(f"{name} disagrees with {next(iter(contenders))}")
