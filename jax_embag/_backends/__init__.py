"""The kernels twice, as `native` calls and in `pure` JAX, and the choice between them."""
