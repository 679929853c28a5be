"""One program on every chip of a mesh, as XLA's SPMD partitioner makes it. See `sharded_run`.

`partitioner` propagates shardings through the graph by the `sharding_rules`, and `reshard` inserts
the collectives. `collective_order` divides the result into steps, `shard_executor` runs those on
the emulator, and `step_schedule` places them in time.
"""
