"""`embedding` and `multi_embedding` against their peers, forward and gradient together."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_embag as je
from benchmarks.contenders import Lookup, in_jax, in_torch
from benchmarks.report import OURS, PLAIN, Effort, measure, print_times
from benchmarks.workloads import LOOKUP_WORKLOADS, MULTI_WORKLOADS, SKEWED_WORKLOADS


def _take(table: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.take(table, ids, axis=0, mode="clip")  # the mode that checks least


def _torch(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.embedding(ids, table)


def _multi_take(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
    return jnp.concatenate([_take(table, ids[:, f]) for f, table in enumerate(tables)], axis=1)


def _multi_torch(tables: list[torch.Tensor], ids: torch.Tensor) -> torch.Tensor:
    return torch.cat([_torch(table, ids[:, f]) for f, table in enumerate(tables)], dim=1)


def _compare(
    title: str, workloads: Iterable[Any], lookups: tuple[Lookup, Lookup, Lookup], effort: Effort
) -> None:
    ours, plain, peer = lookups
    times = {}
    for workload in workloads:
        data = workload.data()
        contenders = in_jax({OURS: ours, PLAIN: plain}, data) | in_torch(peer, data)
        name = str(workload)
        times[name] = measure(name, contenders, ["with_gradient"], effort)["with_gradient"]
    print_times(title, times)


def run_single(effort: Effort) -> None:
    lookups = (je.embedding, _take, _torch)
    _compare("embedding and its gradient", LOOKUP_WORKLOADS, lookups, effort)
    _compare("The same, when many samples share an id", SKEWED_WORKLOADS, lookups, effort)


def run_multi(effort: Effort) -> None:
    lookups = (je.multi_embedding, _multi_take, _multi_torch)
    _compare("multi_embedding and its gradient", MULTI_WORKLOADS, lookups, effort)
