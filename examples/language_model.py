"""Trains a small language model with hashed n-gram tables, densely and then sparsely.

    python examples/language_model.py
    python examples/language_model.py --text book.txt --cpu-devices 4

The model predicts the next byte. Each layer hashes the last 2, 3 and 4 bytes to rows of a table,
and adds those rows to its input. The layers run inside `scan` and `remat`, and the table is split
by columns over a mesh. It is plain JAX apart from the hash, and the two runs differ only in the
optimizer and the gradient that `main` passes.

By default the text is the language reference that comes with Python.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jax_embag as je

LAYERS, WIDTH, HIDDEN, ORDERS = 2, 32, 128, (2, 3, 4)
BATCH, LENGTH, RATE = 16, 64, 0.01
BY_COLUMNS, BY_SAMPLES = P(None, "devices"), P("devices")
LABELS = {"ngrams": "table", "bytes": "rest", "layers": "rest", "head": "rest"}

Params = dict[str, Any]


def initial_params(rows: int) -> Params:
    keys = iter(jax.random.split(jax.random.key(0), 4))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape) / jnp.sqrt(shape[-2])

    return {
        "bytes": normal(256, WIDTH),
        "ngrams": jnp.zeros(
            (rows, WIDTH), device=jax.NamedSharding(jax.sharding.get_mesh(), BY_COLUMNS)
        ),
        "layers": {"up": normal(LAYERS, WIDTH, HIDDEN), "down": normal(LAYERS, HIDDEN, WIDTH)},
        "head": normal(WIDTH, 256),
    }


def loss_fn(params: Params, text: jax.Array) -> jax.Array:
    """The mean number of bits for each byte after the first few."""
    context = max(ORDERS)
    # `history[k]` holds the byte that came k + 1 places before each target.
    history = [text[:, context - 1 - k : -1 - k] for k in range(context)]
    table = jax.lax.with_sharding_constraint(params["ngrams"], BY_COLUMNS)

    @jax.checkpoint
    def layer(x: jax.Array, inputs: tuple[jax.Array, Params]) -> tuple[jax.Array, None]:
        number, weights = inputs
        for order in ORDERS:  # The layer's number is hashed too, so each layer has its own rows.
            x += table[je.hash_ids((number, *history[:order]), len(table))]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"], None

    x, _ = jax.lax.scan(layer, params["bytes"][history[0]], (jnp.arange(LAYERS), params["layers"]))
    logits = jax.nn.standardize(x) @ params["head"]
    nats: jax.Array = optax.softmax_cross_entropy_with_integer_labels(logits, text[:, context:])
    return nats.mean() / jnp.log(2)


def train(
    name: str, tx: Any, value_and_grad: Callable[..., Any], text: bytes, rows: int, steps: int
) -> float:
    """Prints the loss on a held-out tenth of the text, and returns the time of a step."""

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Params, state: Any, batch: jax.Array) -> tuple[Params, Any]:
        _, grads = value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    pieces = np.frombuffer(text, np.uint8, len(text) // LENGTH * LENGTH).reshape(-1, LENGTH)
    held_out, training = pieces[::10].astype(np.int32), np.delete(pieces, np.s_[::10], 0)
    params, rng, seconds = initial_params(rows), np.random.default_rng(0), []
    state = tx.init(params)
    for _ in range(steps):
        batch = jax.device_put(rng.choice(training, BATCH).astype(np.int32), BY_SAMPLES)
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, batch))
        seconds.append(time.perf_counter() - start)
    bits, median = jax.jit(loss_fn)(params, held_out[:2048]), statistics.median(seconds)
    print(f"{name:>6}: {bits:.3f} bits a byte on held-out text, {1e3 * median:.1f} ms a step")
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the n-gram table")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--cpu-devices", type=int, choices=[1, 2, 4, 8, 16], default=2)
    given = parser.parse_args()
    text = given.text.read_bytes() if given.text else "".join(topics.values()).encode()
    if len(text) < 2 * LENGTH or given.steps < 1:
        parser.error(f"it needs a step, and at least {2 * LENGTH} bytes of text")
    jax.config.update("jax_num_cpu_devices", given.cpu_devices)
    print(
        f"{len(text)} bytes of text, {given.rows} x {WIDTH} n-grams, {jax.device_count()} devices"
    )
    rate, sizes = optax.cosine_decay_schedule(RATE, given.steps), (given.rows, given.steps)
    # Most n-grams are rare, and a sparse row stops moving between its batches. With momentum, it
    # would take only a tenth of each step.
    tx = optax.partition(
        {"table": je.optim.rowwise_adam(rate, b1=0), "rest": je.optim.adam(rate)}, LABELS
    )
    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), ("devices",))):
        dense = train("dense", optax.adam(rate), jax.value_and_grad, text, *sizes)
        sparse = train("sparse", tx, je.sparse_value_and_grad, text, *sizes)
    print(f"The sparse step takes {sparse / dense:.3f} of the dense one's time.")


if __name__ == "__main__":
    main()
