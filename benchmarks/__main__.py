"""The benchmark's command line."""

import argparse
import os
import platform

import jax
import torch

import jax_embag as je
from benchmarks import accuracy, bags, lookups
from benchmarks.report import Effort

_SUITES = {
    "bags": bags.run,
    "lookups": lookups.run_single,
    "skew": lookups.run_skewed,
    "multi": lookups.run_multi,
    "multiply": accuracy.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Times jax_embag beside plain JAX and PyTorch.")
    parser.add_argument("--suite", choices=_SUITES, help="run only this suite")
    parser.add_argument("--quick", action="store_true", help="one short round; noisier")
    arguments = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {je.backend_info().isa}; "
        f"jax {jax.__version__}, torch {torch.__version__} on {torch.get_num_threads()} threads"
    )
    effort = Effort(rounds=1, seconds=0.1) if arguments.quick else Effort(rounds=5, seconds=0.3)
    for name, run in _SUITES.items():
        if arguments.suite in (None, name):
            run(effort)


if __name__ == "__main__":
    main()
