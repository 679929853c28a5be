"""Runs a compiled program on a chip: `run`, `compile` and `Result`."""
