"""Fused embedding bags for JAX."""

import pkgutil

# From the root of a checkout, this folder shadows the installed package, which alone holds the
# compiled extension. This lets the import find it there.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_embag import optim
from jax_embag._backends.selection import BackendInfo, backend_info
from jax_embag._bags import Bags, pack_bags
from jax_embag._ops.embedding_bag import embedding_bag

__version__ = "0.1.0"

__all__ = ["BackendInfo", "Bags", "backend_info", "embedding_bag", "optim", "pack_bags"]
