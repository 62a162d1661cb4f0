"""`embedding_bag` against its peers: time, then temporary memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_embag as je
from benchmarks.contenders import Lookup, in_jax, in_torch, with_gradient
from benchmarks.report import OURS, PLAIN, Effort, measure, print_table, print_times
from benchmarks.workloads import BAG_WORKLOADS


def _ours(table: jax.Array, ids: jax.Array) -> jax.Array:
    return je.embedding_bag(table, ids, mode="sum")


def _plain(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False).sum(axis=1)


@functools.cache
def _offsets(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(shape[0] + 1, dtype=dtype) * shape[1]


def _torch(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    # Given the closing offset as well, PyTorch has no offsets to build or copy.
    return torch.nn.functional.embedding_bag(
        ids.view(-1), table, _offsets(ids.shape, ids.dtype), mode="sum", include_last_offset=True
    )


def _temporary_megabytes(lookup: Lookup, bags: int, width: int) -> str:
    shapes = [
        ((100_000, width), jnp.float32),
        ((bags, 32), jnp.int32),
        ((bags, width), jnp.float32),
    ]
    operands = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
    memory: Any = jax.jit(with_gradient(lookup)).lower(*operands).compile().memory_analysis()
    return f"{memory.temp_size_in_bytes / 1e6:.1f}"


def run(effort: Effort) -> None:
    tasks = {"forward": "Forward", "with_gradient": "Forward and dense gradient"}
    results = {}
    for workload in BAG_WORKLOADS:
        data = workload.data()
        contenders = in_jax({OURS: _ours, PLAIN: _plain}, data) | in_torch(_torch, data)
        results[str(workload)] = measure(str(workload), contenders, list(tasks), effort)
    for task, title in tasks.items():
        print_times(title, {name: times[task] for name, times in results.items()})
    print_table(
        "Temporary memory of forward and dense gradient: megabytes",
        ["Ids", "Width", OURS, PLAIN],
        [
            [
                str(32 * bags),
                str(width),
                *(_temporary_megabytes(f, bags, width) for f in (_ours, _plain)),
            ]
            for bags in (2048, 20480)
            for width in (16, 128, 1024)
        ],
    )
