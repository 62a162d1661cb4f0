"""Times jax_embag beside plain JAX and PyTorch. Run it with `make bench`."""
