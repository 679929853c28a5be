"""From NumPy to the IR: a tracer, and one rule for each NumPy function."""
