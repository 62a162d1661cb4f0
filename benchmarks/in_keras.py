"""Keras's `fit` with its own Adam, and with the recipe in the manual."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jax_embag as je
from benchmarks.report import Report, progress
from benchmarks.timing import Call, Effort, race

_BATCH, _LENGTH, _WIDTH, _STEPS = 256, 32, 32, 50


def _epoch(keras: Any, kind: Any, optimizer: Any, rows: int) -> Call:
    ids, layers = keras.Input((_LENGTH,), dtype="int32"), keras.layers
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(rows, _WIDTH)(ids))
    model = kind(ids, layers.Dense(1)(layers.Dense(64, activation="relu")(pooled)))
    model.compile(optimizer, loss="mse")
    x = np.random.default_rng(0).integers(rows, size=(_STEPS * _BATCH, _LENGTH))
    return lambda _: model.fit(x, x[:, 0] % 2, _BATCH, verbose=0)


def run(effort: Effort) -> Iterator[Report]:
    page = (Path(__file__).parent.parent / "docs" / "keras.md").read_text("utf-8")
    recipe: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], recipe)
    keras, table = recipe["keras"], []
    for rows in 100_000, 1_000_000, 4_000_000:
        progress(f"[keras] {rows} rows")
        calls = {
            "ours": _epoch(
                keras, recipe["SparseModel"], recipe["Optax"](je.optim.adam, 1e-3), rows
            ),
            "theirs": _epoch(keras, keras.Model, keras.optimizers.Adam(1e-3), rows),
        }
        calls["ours"](0)  # It compiles, which would end the warm-up.
        ours, theirs = (ms / _STEPS for ms in race(calls, effort).values())
        table.append({"Rows": rows, "the recipe": ours, "Keras": theirs, "Ratio": theirs / ours})
    yield Report("keras: milliseconds for each step of fit", table)
