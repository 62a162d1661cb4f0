"""From a data frame to a step: packing and admitting keys, beside the model that they feed."""

import functools
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from numpy.typing import NDArray

import jax_embag as je
from benchmarks.report import Report, progress
from benchmarks.timing import Call, Effort, race
from benchmarks.workloads import BATCHES

_EXAMPLES, _FEATURES, _ROWS, _WIDTH, _HIDDEN = 4096, 26, 100_000, 16, (256, 128)
_NEW_EVERY = 10  # Before each call of `admit`, one id in this many becomes an unseen key.


class _Ranker(nnx.Module):
    """A vocabulary for each feature, and a small MLP over their rows."""

    def __init__(self, names: list[str], stacked: bool, rngs: nnx.Rngs) -> None:
        tables = dict.fromkeys(names, je.TableSpec(_ROWS, _WIDTH, keys=je.VocabularyKeys()))
        self.tables = je.nnx.EmbeddingBagCollection(tables, stacked=stacked, rngs=rngs)
        sizes = zip((len(names) * _WIDTH, *_HIDDEN), (*_HIDDEN, 1), strict=True)
        layers = [x for shape in sizes for x in (nnx.Linear(*shape, rngs=rngs), jax.nn.relu)]
        self.head = nnx.Sequential(*layers[:-1])

    def loss(self, raw: je.KeyedBags) -> Any:
        logits = self.head(self.tables(raw, concatenate=True))
        return optax.sigmoid_binary_cross_entropy(logits, 0.25).mean()


def _admit(model: _Ranker, optimizer: nnx.Optimizer[Any], raw: je.KeyedBags) -> None:
    je.nnx.admit(model, optimizer, raw, key=jax.random.key(0))


def _train(model: _Ranker, optimizer: nnx.Optimizer[Any], raw: je.KeyedBags) -> None:
    optimizer.update(model, je.nnx.sparse_value_and_grad(_Ranker.loss)(model, raw)[1])


def _strings(numbers: NDArray[np.int64]) -> Any:
    import pyarrow as pa  # The other suites also run on GPU hosts, which may lack it.

    return pa.array(np.char.add("item-", numbers.astype(str)))


def _frame(examples: int, seed: int) -> Any:
    """Zipf keys, a million for each feature. Every other feature spells them as strings."""
    import pyarrow as pa

    keys = np.random.default_rng(seed).zipf(1.1, (_FEATURES, examples)) % 10**6 * 7919
    return pa.table({f"f{i:02}": _strings(x) if i % 2 else x for i, x in enumerate(keys)})


def _peak_megabytes(call: Callable[[], object]) -> float:
    """Of NumPy and Python. Arrow's allocator is not traced, and holds one column at a time."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _step_row(examples: int, stacked: bool, effort: Effort) -> dict[str, Any]:
    frames = [_frame(examples, seed) for seed in range(BATCHES)]
    pack = functools.partial(je.pack_features, raw=True)
    batches = [*map(pack, frames)]
    model = _Ranker(frames[0].schema.names, stacked, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, je.optim.rowwise_adagrad(0.01), wrt=nnx.Param)
    # The vocabularies start full, so that every new key evicts.
    _admit(model, optimizer, pack(dict.fromkeys(batches[0].names, -1 - np.arange(_ROWS))))
    graph, state = nnx.split((model, optimizer))

    def compiled(function: Callable[..., None]) -> Any:
        def pure(state: Any, raw: je.KeyedBags) -> Any:
            function(*(run := nnx.merge(graph, jax.tree.unflatten(tree, state))), raw)
            return jax.tree.leaves(nnx.state(run))

        return jax.jit(pure, donate_argnums=0).lower(arrays, batches[0]).compile()

    arrays, tree = jax.tree.flatten(state)
    admit, train = compiled(_admit), compiled(_train)

    def call(program: Any, number: int) -> None:
        if program is admit:
            batches[number].bags.indices.words[::_NEW_EVERY, 1] += 1
        arrays[:] = program(arrays, batches[number])
        jax.block_until_ready(arrays[0])

    calls: dict[str, Call] = {
        "pack": lambda number: pack(frames[number]),
        "admit": functools.partial(call, admit),
        "step": functools.partial(call, train),
    }
    times = race(calls, effort)
    return {
        "Batch": f"{examples} examples, {'stacked' if stacked else 'separate'}",
        **times,
        "(pack + admit) / step": (times["pack"] + times["admit"]) / times["step"],
        "pack, MB": _peak_megabytes(lambda: pack(frames[0])),
        "admit, MB": admit.memory_analysis().temp_size_in_bytes / 1e6,
    }


def _library_row(effort: Effort) -> dict[str, float]:
    """Packs one batch as each library holds it, and with one very long string or bag."""
    import polars as pl
    import pyarrow as pa

    frame = _frame(_EXAMPLES, 0)
    long_string = pa.array([*frame[1].to_pylist()[1:], "x" * 10**7])
    long_bag = pa.ListArray.from_arrays([*range(_EXAMPLES), 10**6], np.arange(10**6))
    frames = {
        "Arrow": frame,
        "pandas": frame.to_pandas(),
        "Polars": pl.from_arrow(frame),
        "a string of 10 MB": frame.set_column(1, "f01", long_string),
        "a bag of a million": frame.set_column(0, "f00", long_bag),
    }

    def pack(frame: Any, _: int) -> object:
        return je.pack_features(frame, raw=True)

    return race({name: functools.partial(pack, x) for name, x in frames.items()}, effort)


def _string_row(count: int, distinct: int, effort: Effort) -> dict[str, Any]:
    plain = _strings(np.random.default_rng(0).permutation(count) % distinct * 7919)
    encoded = plain.dictionary_encode()
    calls = {
        "Arrow encodes": lambda _: plain.dictionary_encode(),
        "plain": lambda _: je.raw_ids(plain),
        "dictionary": lambda _: je.raw_ids(encoded),
    }
    times = race(calls, effort)
    return {
        "Strings": f"{count}, {distinct} distinct",
        **times,
        "plain / Arrow": times["plain"] / times["Arrow encodes"],
        "dictionary, millions a second": count / times["dictionary"] / 1e3,
    }


def run(effort: Effort) -> Iterator[Report]:
    progress("[frames]")
    kinds = (_EXAMPLES, True), (10 * _EXAMPLES, True), (_EXAMPLES, False)
    title = f"frames: milliseconds for {_FEATURES} features, half of them strings"
    yield Report(title, [_step_row(*kind, effort) for kind in kinds])
    yield Report(f"frames: milliseconds to pack {_EXAMPLES} examples", [_library_row(effort)])
    sizes = (4096, 100), (4096, 4096), (10**6, 1000), (10**6, 10**5), (10**6, 10**6)
    yield Report("frames: milliseconds to hash strings", [_string_row(*x, effort) for x in sizes])
