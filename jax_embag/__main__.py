"""`python -m jax_embag`: says which kernels run, and checks them on this machine."""

import argparse
import sys

from jax_embag._selfcheck import main

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m jax_embag", description=__doc__).parse_args()
    sys.exit(main())
