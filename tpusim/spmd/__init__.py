"""One program for every chip of a mesh, as XLA's SPMD partitioner makes it.

`partitioner` propagates shardings through the graph by the `sharding_rules`, `reshard` inserts the
collectives, and `collective_order` moves them so that they overlap with compute.
"""
