"""tpusim's speed and memory, each beside its peer in the same run: `python -m benchmarks`.

A family of targets is a module whose `measure()` yields rows, and whose arguments are its sizes.
Its `TINY` has the arguments with which the tests run it.
"""

FAMILIES = (
    *("matmul", "attention", "memory", "timing", "stepping", "seeking", "tuning", "startup"),
    *("models", "topology", "embedding", "pod", "goodput", "placement", "scaling"),
)
