"""Optimizers for embedding tables, as optax gradient transformations."""

from jax_embag.optim._wngrad import ScaleByWngradState, scale_by_wngrad, wngrad

__all__ = ["ScaleByWngradState", "scale_by_wngrad", "wngrad"]
