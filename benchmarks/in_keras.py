"""Keras's `fit` with its own Adam, and with the recipe in the manual."""

import functools
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jax_embag as je
from benchmarks.report import Report, progress
from benchmarks.timing import Effort

_BATCH, _LENGTH, _WIDTH, _STEPS = 256, 32, 32, 50


def _milliseconds(keras: Any, kind: Any, optimizer: Any, rows: int, effort: Effort) -> float:
    """The median over epochs of an epoch's time for each step. The first epoch compiles."""
    ids, layers = keras.Input((_LENGTH,), dtype="int32"), keras.layers
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(rows, _WIDTH)(ids))
    model = kind(ids, layers.Dense(1)(layers.Dense(64, activation="relu")(pooled)))
    model.compile(optimizer, loss="mse")
    x, ends = np.random.default_rng(0).integers(rows, size=(_STEPS * _BATCH, _LENGTH)), []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(x, x[:, 0] % 2, _BATCH, effort.rounds + 1, verbose=0, callbacks=[clock])
    return float(1e3 * statistics.median(np.diff(ends)) / _STEPS)


def run(effort: Effort) -> Iterator[Report]:
    page = (Path(__file__).parent.parent / "docs" / "keras.md").read_text("utf-8")
    recipe: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], recipe)
    keras, table = recipe["keras"], []
    for rows in 100_000, 1_000_000, 4_000_000:
        progress(f"[keras] {rows} rows")
        timed = functools.partial(_milliseconds, keras, rows=rows, effort=effort)
        ours = timed(recipe["SparseModel"], recipe["Optax"](je.optim.adam, 0.001))
        theirs = timed(keras.Model, keras.optimizers.Adam(0.001))
        table.append({"Rows": rows, "the recipe": ours, "Keras": theirs, "Ratio": theirs / ours})
    yield Report("keras: milliseconds for each step of fit", table)
