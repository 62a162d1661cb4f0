"""Optimizers for embedding tables: optax gradient transformations, and Caffe2's operators."""

from jax_embag.optim._caffe2 import (
    SparseWngradUpdate,
    WngradUpdate,
    sparse_wngrad_update,
    wngrad_update,
)
from jax_embag.optim._wngrad import ScaleByWngradState, scale_by_wngrad, wngrad

__all__ = [
    "ScaleByWngradState",
    "SparseWngradUpdate",
    "WngradUpdate",
    "scale_by_wngrad",
    "sparse_wngrad_update",
    "wngrad",
    "wngrad_update",
]
