"""A small product-key memory, whose top-k scores are the trained weights of a bag.

A query's two halves each score a set of sub-keys. A pair of sub-keys names one row of a large table
of values, and the output is the softmax-weighted sum of the best rows. That sum is an embedding
bag, and the gradient of its weights is what trains the keys and the query network.

The method is from Lample et al., "Large Memory Layers with Product Keys", 2019.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_embag as je

TOKENS, WIDTH, HEADS, HALF_QUERY, SUB_KEYS, TOP_K = 1024, 256, 4, 16, 128, 16
STEPS = 30

Params = dict[str, jax.Array]
Pool = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def fused(values: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    return je.embedding_bag(values, ids, mode="sum", per_sample_weights=weights)


def plain(values: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.einsum("tk,tkd->td", weights, values[ids])


def initial_params(key: jax.Array) -> Params:
    query, keys, values = jax.random.split(key, 3)
    return {
        "query": jax.random.normal(query, (WIDTH, HEADS, 2, HALF_QUERY)) / WIDTH**0.5,
        "keys": jax.random.normal(keys, (HEADS, 2, SUB_KEYS, HALF_QUERY)) / HALF_QUERY**0.5,
        "values": jax.random.normal(values, (SUB_KEYS**2, WIDTH)) / WIDTH**0.5,
    }


def memory(params: Params, tokens: jax.Array, pool: Pool) -> jax.Array:
    queries = jnp.einsum("td,dhsq->thsq", tokens, params["query"])
    half_scores, half_ids = jax.lax.top_k(
        jnp.einsum("thsq,hskq->thsk", queries, params["keys"]), TOP_K
    )

    # The best pairs are among the pairs of each half's best.
    def pairs(first: jax.Array, second: jax.Array) -> jax.Array:
        return (first[..., :, None] + second[..., None, :]).reshape(len(tokens), HEADS, -1)

    scores, best = jax.lax.top_k(pairs(half_scores[:, :, 0], half_scores[:, :, 1]), TOP_K)
    ids = jnp.take_along_axis(pairs(half_ids[:, :, 0] * SUB_KEYS, half_ids[:, :, 1]), best, axis=-1)
    weights = jax.nn.softmax(scores)
    return pool(params["values"], ids.reshape(len(tokens), -1), weights.reshape(len(tokens), -1))


def train(name: str, pool: Pool) -> None:
    """Teaches the memory a random output for each token."""
    tokens, targets = jax.random.normal(jax.random.key(0), (2, TOKENS, WIDTH))
    params, tx = initial_params(jax.random.key(1)), je.optim.wngrad(2e4)

    def step(params: Params, state: Any, tokens: jax.Array, targets: jax.Array) -> Any:
        def loss(params: Params) -> jax.Array:
            return jnp.mean((memory(params, tokens, pool) - targets) ** 2)

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    state = tx.init(params)
    program: Any = jax.jit(step, donate_argnums=0).lower(params, state, tokens, targets).compile()
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        params, state, value = program(params, state, tokens, targets)
        losses.append(float(value))
        seconds.append(time.perf_counter() - start)
    print(
        f"{name:>13}: {program.memory_analysis().temp_size_in_bytes / 1e6:6.1f} MB temporary, "
        f"{1e3 * statistics.median(seconds):6.1f} ms a step, "
        f"loss {losses[0]:.3f} -> {losses[-1]:.3f}"
    )


if __name__ == "__main__":
    print(f"{SUB_KEYS**2} x {WIDTH} values, {TOKENS} tokens, {HEADS} heads of {TOP_K} rows each")
    train("embedding_bag", fused)
    train("plain JAX", plain)
