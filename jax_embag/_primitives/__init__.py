"""The kernels as JAX primitives, with rules for differentiation, `vmap` and `checkify`."""
