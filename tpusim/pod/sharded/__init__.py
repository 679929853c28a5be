"""`pod.run`: a sharded program, event by event, on any number of chips.

`segments` divides a chip's program into steps, `shard_executor` runs those on the emulator, and
`step_schedule` places them in time.
"""
