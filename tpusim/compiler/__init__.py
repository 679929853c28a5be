"""From a graph to kernels (`graph`), and from a kernel to VLIW bundles (`vliw`)."""
