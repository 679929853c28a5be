"""How much of the time of a long job survives faults."""
