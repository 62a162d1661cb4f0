"""`embedding` and `multi_embedding` against their peers, forward and gradient together."""

import itertools
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_embag as je
from benchmarks.contenders import Lookup, check_agreement, in_jax, in_torch
from benchmarks.report import OURS, PLAIN, Effort, measure, print_table, print_times
from benchmarks.timing import race
from benchmarks.workloads import BATCHES, LOOKUP_WORKLOADS, MULTI_WORKLOADS, LookupWorkload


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
    _compare("embedding and its gradient", LOOKUP_WORKLOADS, (je.embedding, _take, _torch), effort)


def run_skewed(effort: Effort) -> None:
    """Races `embedding` against itself, on varied ids and on ids that many samples share."""
    rows = []
    for height, width in itertools.product((1000, 30_000), (8, 64, 256)):
        workloads = {
            "uniform ids": LookupWorkload(height, width),
            "all ids equal": LookupWorkload(height, width, "equal"),
            "a table of 3 rows": LookupWorkload(3, width),
        }
        print(f"timing skewed ids beside {workloads['uniform ids']}", file=sys.stderr, flush=True)
        calls = {}
        for name, workload in workloads.items():
            contenders = in_jax({OURS: je.embedding, PLAIN: _take}, workload.data())
            check_agreement(contenders)
            calls[name] = contenders[OURS].with_gradient
        times = race(calls, BATCHES, effort.rounds, effort.seconds)
        rows.append([f"{height} x {width}", *(f"{ms:.3g}" for ms in times.values())])
    print_table("embedding and its gradient on skewed ids: milliseconds", ["Table", *calls], rows)


def run_multi(effort: Effort) -> None:
    lookups = (je.multi_embedding, _multi_take, _multi_torch)
    _compare("multi_embedding and its gradient", MULTI_WORKLOADS, lookups, effort)
