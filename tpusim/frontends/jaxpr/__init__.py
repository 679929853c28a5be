"""Programs from JAX functions, with their Pallas kernels."""
