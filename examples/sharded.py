"""Trains a table whose rows are split over all the devices, of one process or of several.

    python examples/sharded.py
    python examples/sharded.py --coordinator 127.0.0.1:7777 --processes 2 --process 0  # and 1

Each bag's target is the mean of hidden values of its ids, which the model has to find.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jax_embag as je

WIDTH, BAGS, BAG_SIZE = 16, 256, 8
TX = optax.chain(je.optim.clip_by_global_norm(1.0), je.optim.rowwise_adagrad(0.1, 1e-6))


def loss(table: jax.Array, ids: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean((je.embedding_bag(table, ids).sum(axis=1) - targets) ** 2)


@jax.jit(donate_argnums=(0, 1))
def step(table: jax.Array, state: Any, ids: jax.Array, targets: jax.Array) -> Any:
    value, gradient = je.sparse_value_and_grad(loss)(table, ids, targets)
    updates, state = TX.update(gradient, state, table)
    return optax.apply_updates(table, updates), state, value


def train(rows: int, steps: int) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Explicit,))
    split = jax.NamedSharding(mesh, P("devices"))

    def place(array: Any) -> jax.Array:
        """Each process hands over only what its own devices hold."""
        return jax.make_array_from_callback(array.shape, split, lambda part: array[part])

    rng = np.random.default_rng(0)  # Every process draws the same batches.
    with jax.set_mesh(mesh):
        table = jnp.zeros((rows, WIDTH), out_sharding=split)
        state = TX.init(table)
        print(f"{rows} rows, {split.shard_shape(table.shape)[0]} on each of {mesh.size} devices")
        for number in range(1, steps + 1):
            ids = (rng.zipf(1.3, (BAGS, BAG_SIZE)) % rows * 7919 % rows).astype(np.int32)
            targets = np.sin(ids).mean(axis=1, dtype=np.float32)
            table, state, value = step(table, state, place(ids), place(targets))
            value.block_until_ready()
            if number == 1 or number % 50 == 0:
                print(f"step {number}: loss {value:.6f}")
        print(f"the table's norm: {jnp.sqrt(jnp.sum(table**2)):.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a table that is sharded by rows.")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--cpu-devices", type=int, default=4, help="in each process")
    parser.add_argument("--coordinator", help="the first process's address and port")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0, help="this one's number")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", arguments.cpu_devices)
    if arguments.coordinator:
        jax.distributed.initialize(
            arguments.coordinator,
            arguments.processes,
            arguments.process,
            coordinator_bind_address=arguments.coordinator,
            cluster_detection_method="deactivate",
        )
    train(arguments.rows, arguments.steps)


if __name__ == "__main__":
    main()
