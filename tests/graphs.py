"""Graphs from NumPy functions, for tests that need no machine."""

import numpy as np

from tpusim.ir.evaluator import evaluate
from tpusim.ir.types import Shape
from tpusim.ir.verifier import verify
from tpusim.trace.graph_tracer import tracing
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array


def listed(returned):
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def graph_of(fn, *args):
    """`args` are arrays or `Shape`s."""
    types = [Shape(x.shape, x.dtype) for x in args]
    with tracing(types) as region:
        region.results = tuple(map(as_value, listed(fn(*map(Array, region.parameters)))))
    verify(region)
    return region


def evaluated(fn, *args):
    results = evaluate(graph_of(fn, *args), args)
    return results[0] if len(results) == 1 else results


def assert_same_bits(ours, theirs):
    for x, y in zip(listed(ours), listed(theirs), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_array_equal(x.view(f"u{x.itemsize}"), y.view(f"u{y.itemsize}"))


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)
