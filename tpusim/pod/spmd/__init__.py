"""One program on every chip: shardings propagate through its graph, and collectives join it."""
