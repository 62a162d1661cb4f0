"""Fused embedding bags for JAX."""

import importlib as _importlib
import pkgutil as _pkgutil
import types as _module_types
import typing as _typing

# From the root of a checkout, this folder shadows the installed package, which alone holds the
# compiled extension. This lets the import find it there.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jax_embag import optim, tree
from jax_embag._autodiff.sparse_grad import sparse_grad, sparse_value_and_grad
from jax_embag._base.exports import set_public_module as _set_public_module
from jax_embag._checkpoints.flax_serialization import register_with_flax as _register_with_flax
from jax_embag._checkpoints.migrate_tables import migrate_tables
from jax_embag._ffi.selection import BackendInfo, backend_info, export_checks
from jax_embag._formats.bags import Bags
from jax_embag._formats.keyed_bags import KeyedBags
from jax_embag._formats.packing import pack_bags, pack_features
from jax_embag._formats.quantized import QuantizedTable
from jax_embag._formats.raw_ids import RawIds, raw_ids
from jax_embag._host.host_tables import HostTables
from jax_embag._layers.key_specs import HashedKeys, VocabularyKeys
from jax_embag._layers.specs import TableSpec
from jax_embag._layers.table_stack import TableStack
from jax_embag._ops.embedding import embedding
from jax_embag._ops.embedding_bag import embedding_bag
from jax_embag._ops.embedding_dot import embedding_dot
from jax_embag._ops.multi_embedding import multi_embedding
from jax_embag._ops.multiply import multiply
from jax_embag._ops.quantize import quantize
from jax_embag._ops.renorm import renorm_rows
from jax_embag._raw.hash_ids import hash_ids
from jax_embag._raw.vocabulary import Vocabulary
from jax_embag._sparse.advice import DenseGradientWarning
from jax_embag._sparse.sparse_rows import SparseRows

_register_with_flax()

__version__ = "0.3.0"

__all__ = [
    "BackendInfo",
    "Bags",
    "DenseGradientWarning",
    "HashedKeys",
    "HostTables",
    "KeyedBags",
    "QuantizedTable",
    "RawIds",
    "SparseRows",
    "TableSpec",
    "TableStack",
    "Vocabulary",
    "VocabularyKeys",
    "backend_info",
    "embedding",
    "embedding_bag",
    "embedding_dot",
    "export_checks",
    "hash_ids",
    "migrate_tables",
    "multi_embedding",
    "multiply",
    "optim",
    "pack_bags",
    "pack_features",
    "quantize",
    "raw_ids",
    "renorm_rows",
    "sparse_grad",
    "sparse_value_and_grad",
    "tree",
]
_set_public_module(__name__)

if _typing.TYPE_CHECKING:
    from jax_embag import linen as linen
    from jax_embag import nnx as nnx
else:

    def __getattr__(name: str) -> _module_types.ModuleType:
        """Imports the Flax layers on first use, since Flax is optional."""
        if name in ("linen", "nnx"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
