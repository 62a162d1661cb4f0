"""What the NNX and Linen layers share. Importing it does not import Flax."""

import importlib.util


def require_flax() -> None:
    if importlib.util.find_spec("flax") is None:
        raise ImportError("jax_embag's layers need Flax. Install it with `pip install flax`.")
