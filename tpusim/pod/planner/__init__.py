"""A transformer's training step on a slice, and the ranking of the ways to shard it."""
