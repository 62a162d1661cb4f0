"""Training steps on many tables: stacked, separate, and in the peers."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jax_embag as je
from benchmarks import bare, in_jax, in_torch
from benchmarks.contenders import BARE, DEFAULT_PAGES, FBGEMM, PLAIN, Contender, Task
from benchmarks.report import Report, measure, progress
from benchmarks.timing import Call, Effort
from benchmarks.workloads import LARGE_MODELS, Data, Feature, Workload

STACKED, KEYED, SEPARATE = "stacked", "stacked, KeyedBags", "separate"
_FORMS = STACKED, KEYED, SEPARATE
_LOSS = "JAX's share"


def _keyed(names: list[str], batch: list[Feature]) -> je.KeyedBags:
    ids = np.concatenate([x.ids.ravel() for x in batch])
    lengths = np.concatenate([np.diff(x.closed_offsets()) for x in batch])
    return je.KeyedBags(names, je.Bags.from_lengths(ids, lengths))


def _by_name(names: list[str], batch: list[Feature]) -> dict[str, Any]:
    bags = (x.ids if x.offsets is None else je.Bags(x.ids, x.offsets) for x in batch)
    return dict(zip(names, bags, strict=True))


def ours(data: Data, form: str) -> Contender:
    names = [f"{i:03}" for i in range(len(data.tables))]
    tables = dict(zip(names, data.tables, strict=True))
    layer = je.linen.EmbeddingBagCollection.from_pretrained(tables, stacked=form != SEPARATE)
    batches = jax.device_put(
        [(_keyed if form == KEYED else _by_name)(names, x) for x in data.batches]
    )
    target = jax.device_put(np.hstack(data.targets))

    def loss(variables: Any, _: None, features: Any, target: jax.Array) -> Any:
        pooled: Any = layer.apply(variables, features, concatenate=True)
        return ((pooled - target) ** 2).sum() / 2

    def tables_of(variables: Any) -> list[Any]:
        return jax.tree.leaves(layer.apply(variables, method="to_tables"))

    variables = layer.init(jax.random.key(0), {})
    arguments = [(None, batch, target) for batch in batches]
    return in_jax.training(Task.ROWWISE, data, loss, variables, arguments, tables_of)


def _loss(data: Data) -> Call:
    """What a stacked step costs outside this library: the call, the loss and its cotangent."""
    names = [f"{i:03}" for i in range(len(data.tables))]
    batches = jax.device_put([_by_name(names, x) for x in data.batches])
    target = jax.device_put(np.hstack(data.targets))
    pooled = [target + 1]

    @jax.jit(donate_argnums=0, keep_unused=True)
    def step(pooled: jax.Array, _: Any, target: jax.Array) -> Any:
        return jax.value_and_grad(lambda x: ((x - target) ** 2).sum() / 2)(pooled)

    def call(batch: int) -> None:
        value, pooled[0] = step(pooled[0], batches[batch], target)
        value.block_until_ready()

    return call


def _contenders(workload: Workload, data: Data) -> dict[str, Contender]:
    """A GPU has neither FBGEMM nor the bare loop, so plain JAX joins in on the large workloads."""
    contenders = {form: ours(data, form) for form in _FORMS}
    for make in (in_torch.fbgemm, bare.step, *([in_jax.plain] if workload in LARGE_MODELS else [])):
        contenders |= make(Task.ROWWISE, workload, data)
    return contenders


def run(suite: str, workloads: Sequence[Workload], effort: Effort) -> Iterator[Report]:
    times, ratios = [], []
    for workload in workloads:
        progress(f"[{suite}] {workload}")
        data = workload.data()
        results = measure(_contenders(workload, data), effort, order=2, beside={_LOSS: _loss(data)})
        order = *_FORMS, PLAIN, FBGEMM, f"{FBGEMM}, {DEFAULT_PAGES}", BARE, _LOSS
        own = {name: results[name].milliseconds for name in order if name in results}
        compiles = {f"{x}, compile s": results[x].compile_seconds for x in _FORMS}
        times.append({"Workload": str(workload), **own, **compiles})
        pairs = [(peer, form) for peer in (PLAIN, FBGEMM) for form in _FORMS]
        pairs += [(form, BARE) for form in (STACKED, KEYED, _LOSS)]
        ratios.append({f"{a} / {b}": own[a] / own[b] for a, b in pairs if {a, b} <= own.keys()})
    yield Report(f"{suite}: {Task.ROWWISE.value}", times)
    means = {name: statistics.geometric_mean(row[name] for row in ratios) for name in ratios[0]}
    named = zip([*map(str, workloads), "Geometric mean"], [*ratios, means], strict=True)
    yield Report(f"{suite}: ratios of times", [{"Workload": name, **row} for name, row in named])
