"""The check that `python -m jax_embag` runs."""
