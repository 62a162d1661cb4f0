"""Optax transformations that take array and `SparseRows` gradients, and Caffe2's operators."""

from jax_embag._base.exports import set_public_module as _set_public_module
from jax_embag.optim._adagrad import RowwiseAdagradState, adagrad, rowwise_adagrad
from jax_embag.optim._adam import RowwiseAdamState, adam, rowwise_adam
from jax_embag.optim._caffe2 import (
    SparseWngradUpdate,
    WngradUpdate,
    sparse_wngrad_update,
    wngrad_update,
)
from jax_embag.optim._clipping import clip_by_global_norm, global_norm
from jax_embag.optim._ftrl import FtrlState, ftrl
from jax_embag.optim._held_rows import HeldRows
from jax_embag.optim._lazy.transformation import lazy
from jax_embag.optim._multi_steps import multi_steps
from jax_embag.optim._reset_and_grow import grow_state, reset_rows
from jax_embag.optim._rounding import StochasticRoundingState, stochastic_rounding
from jax_embag.optim._sgd import sgd
from jax_embag.optim._wngrad import ScaleByWngradState, scale_by_wngrad, wngrad

__all__ = [
    "FtrlState",
    "HeldRows",
    "RowwiseAdagradState",
    "RowwiseAdamState",
    "ScaleByWngradState",
    "SparseWngradUpdate",
    "StochasticRoundingState",
    "WngradUpdate",
    "adagrad",
    "adam",
    "clip_by_global_norm",
    "ftrl",
    "global_norm",
    "grow_state",
    "lazy",
    "multi_steps",
    "reset_rows",
    "rowwise_adagrad",
    "rowwise_adam",
    "scale_by_wngrad",
    "sgd",
    "sparse_wngrad_update",
    "stochastic_rounding",
    "wngrad",
    "wngrad_update",
]
_set_public_module(__name__)
