"""`embedding` and `multi_embedding` against their peers, forward and dense gradient together."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_embag as je
from benchmarks import in_torch, machine
from benchmarks.contenders import OURS, PLAIN, TORCH, Contender, check_agreement
from benchmarks.in_jax import take
from benchmarks.report import Report, measure, progress, time_table
from benchmarks.timing import Effort, race
from benchmarks.workloads import BATCHES, draw_floats, draw_ids, short

_SAMPLES = 16384


class _Data(NamedTuple):
    tables: list[Any]
    batches: list[Any]  # ids [samples, tables]
    cotangent: Any


def _data(shapes: Sequence[Any], samples: int, distribution: str) -> _Data:
    rng = np.random.default_rng(0)
    ids = [draw_ids(rng, rows, (BATCHES, samples), distribution) for rows, _ in shapes]
    cotangent = draw_floats(rng, (samples, sum(width for _, width in shapes)))
    return _Data([draw_floats(rng, shape) for shape in shapes], [*np.stack(ids, -1)], cotangent)


def _ours(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
    return (
        je.multi_embedding(tables, ids) if len(tables) > 1 else je.embedding(tables[0], ids[:, 0])
    )


def _plain(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
    return jnp.concatenate([take(table, ids[:, f]) for f, table in enumerate(tables)], axis=1)


def _in_jax(lookup: Callable[..., jax.Array], data: _Data) -> Contender:
    tables, batches, cotangent = jax.tree.map(jnp.copy, data)

    @jax.jit
    def run(tables: Any, ids: jax.Array, cotangent: jax.Array) -> Any:
        result, pull_back = jax.vjp(lambda tables: lookup(tables, ids), tables)
        return result, *pull_back(cotangent)

    def call(batch: int) -> Any:
        results = run(tables, batches[batch], cotangent)
        results[0].block_until_ready()
        return results

    return Contender(call)


def _in_torch(data: _Data, id_type: torch.dtype) -> Contender:
    tables = [torch.tensor(table, requires_grad=True) for table in data.tables]
    batches = [[torch.tensor(column, dtype=id_type) for column in ids.T] for ids in data.batches]
    cotangent = torch.tensor(data.cotangent)

    def call(batch: int) -> Any:
        rows = list(map(torch.embedding, tables, batches[batch]))
        result = rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)
        return result, *torch.autograd.grad(result, tables, cotangent)

    return Contender(machine.awaited(call), in_torch.arrays)


def _compare(title: str, workloads: dict[str, tuple[Any, ...]], effort: Effort) -> Report:
    results = {}
    for name, arguments in workloads.items():
        progress(f"[{title}] {name}")
        data = _data(*arguments)
        contenders = {OURS: _in_jax(_ours, data), PLAIN: _in_jax(_plain, data)}
        contenders |= {f"{TORCH}/{k}": _in_torch(data, t) for k, t in in_torch.ID_TYPES.items()}
        results[name] = measure(contenders, effort)
    return time_table(f"{title}: forward and dense gradient", results, (PLAIN, TORCH))


def run_single(effort: Effort) -> Iterator[Report]:
    shapes = itertools.product((10, 1000, 30_000, 1_000_000), (8, 64, 256))
    workloads = {f"{short(s[0])} x {s[1]}": ([s], _SAMPLES, "uniform") for s in shapes}
    yield _compare("embedding", workloads, effort)


def run_multi(effort: Effort) -> Iterator[Report]:
    """Heights rise from 3 and widths from 1 to 32, each by a constant ratio."""
    workloads = {}
    for (count, tallest), samples in itertools.product(((10, 1000), (20, 100_000)), (256, 4096)):
        shapes = np.geomspace((3, 1), (tallest, 32), count).round().astype(int).tolist()
        name = f"{count} tables up to {short(tallest)} x 32, {samples} samples"
        workloads[name] = (shapes, samples, "zipf")
    yield _compare("multi_embedding", workloads, effort)


def run_skewed(effort: Effort) -> Iterator[Report]:
    """Races `embedding` against itself, on varied ids and on ids that many samples share."""
    rows = []
    for height, width in itertools.product((1000, 30_000), (8, 64, 256)):
        progress(f"[skew] {height} x {width}")
        calls = {}
        for name, (own_height, distribution) in {
            "uniform ids": (height, "uniform"),
            "all ids equal": (height, "equal"),
            "a table of 3 rows": (3, "uniform"),
        }.items():
            data = _data([(own_height, width)], _SAMPLES, distribution)
            contenders = {OURS: _in_jax(_ours, data), PLAIN: _in_jax(_plain, data)}
            check_agreement(contenders, 1e-4)
            calls[name] = contenders[OURS].call
        rows.append({"Table": f"{height} x {width}", **race(calls, effort)})
    yield Report("skew: embedding and its dense gradient", rows)
