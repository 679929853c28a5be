"""One program for every chip of a mesh, as XLA's SPMD partitioner makes it.

`propagation` spreads the `annotations` through the graph by the `sharding_rules`, `partitioner`
rewrites each op for a chip's shards, `reshard` inserts the collectives, and `collective_order`
moves them so that they overlap with compute. `sharded_program` does that for a run on a slice.
"""
