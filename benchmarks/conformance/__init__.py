"""How much of other projects' code runs here: `python -m benchmarks.conformance`."""
