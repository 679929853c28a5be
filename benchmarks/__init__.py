"""tpusim's speed and memory, each beside its peer in the same run: `python -m benchmarks`.

A family of targets is a module whose `measure()` yields rows, and whose arguments are its sizes.
Its `TINY` has the arguments with which the tests run it.
"""

# Each family's name, as `make bench BENCH=...` takes it, and its module.
FAMILIES = {
    **{name: name for name in ("matmul", "attention", "memory")},
    "timing": "cycle_counts",
    "stepping": "stepped_engine",
    "seeking": "debugger_seek",
    "tuning": "tile_sweep",
    **{name: name for name in ("startup", "models", "topology", "embedding", "pod", "goodput")},
    "torch": "torch_models",
    "collective": "collective_matmul",
    **{name: name for name in ("placement", "scaling", "floors")},
}
