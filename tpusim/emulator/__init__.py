"""Runs the Pallas kernels of unchanged JAX code, and of its tests, on the simulator."""
