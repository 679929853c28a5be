"""Where a run's cycles and energy went, read from its schedule and its event log."""
