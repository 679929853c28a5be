"""Many chips on a torus: collectives, sharded programs and plans. Event-level, not clocked."""
