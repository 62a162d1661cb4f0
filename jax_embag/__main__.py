"""`python -m jax_embag`: says which kernels run, and checks them on this machine."""

import argparse
import sys

from jax_embag._base.promotion import FLOAT_TYPES
from jax_embag._selfcheck.compare import main

_NARROWEST = 8  # The check's workload needs a table with at least this many columns.

if __name__ == "__main__":
    types = {dtype.name: dtype for dtype in FLOAT_TYPES}
    parser = argparse.ArgumentParser(prog="python -m jax_embag", description=__doc__)
    parser.add_argument("--type", choices=types, nargs="+", default=types, help="by default, all")
    parser.add_argument(
        "--width", type=int, nargs="+", default=(), help="by default 83, and on a GPU also 88"
    )
    given = parser.parse_args()
    if min(given.width, default=_NARROWEST) < _NARROWEST:
        parser.error(f"a width must be at least {_NARROWEST}")
    sys.exit(main([types[name] for name in given.type], given.width))
