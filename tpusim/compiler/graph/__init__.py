"""From a graph to kernels: passes, fusion, tiling, rematerialisation and the memory plan."""
