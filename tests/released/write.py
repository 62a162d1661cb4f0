"""Records a release: `python -m tests.released.write FORMAT`, with that release installed."""

import importlib
import json
import sys
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from flax import serialization

from tests.released.signatures import public_interface


def write(number):
    """The checkpoint holds each run after two steps, and after the third."""
    runs = importlib.import_module(f"tests.released.runs_{number}")
    folder, batch = Path(__file__).resolve().parent / f"format_{number}", runs.batch
    saved = {"second": {}, "third": {}}
    for name, make in runs.RUNS.items():
        start, step = make()
        step = jax.jit(step)
        saved["second"][name] = step(step(start, batch(1)), batch(2))
        saved["third"][name] = step(saved["second"][name], batch(3))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", jax.device_get(saved))
    (folder / "checkpoint/commit_success.txt").write_text("")  # It names the writer's folder.
    (folder / "linen.msgpack").write_bytes(serialization.to_bytes(saved["second"]["linen"]))
    (folder / "signatures.json").write_text(json.dumps(public_interface(), indent=1) + "\n")


if __name__ == "__main__":
    write(int(sys.argv[1]))
