"""Times jax_embag beside plain JAX, PyTorch and FBGEMM. Run it with `make bench`."""
