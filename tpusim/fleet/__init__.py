"""Many jobs and their faults: goodput and placement. Event-level, not clocked."""
