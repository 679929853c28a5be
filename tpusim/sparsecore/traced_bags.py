"""The bags and the gains of an op's ids, worked out on the TensorCores from ordinary ops."""

import numpy as np

from tpusim.trace import hlo
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


def bag_numbers(ids: Array, offsets: Array) -> Array:
    """The bag of each id."""
    return as_array(np.cumsum(hlo.scatter(np.zeros_like(ids), [offsets[1:]], 1)))


def gains(ids: Array, offsets: Array, weights: Array | None, combiner: str) -> Array:
    """Each id's weight, over its bag's divisor."""
    found = as_array(np.ones_like(ids, np.float32)) if weights is None else weights
    if combiner == "sum":
        return found
    terms = found if combiner == "mean" else as_array(found * found)
    totals = group_totals(terms, bag_numbers(ids, offsets), len(offsets) - 1)
    divisors = totals if combiner == "mean" else np.sqrt(totals)
    return as_array(np.where(totals == 0, 0, found / divisors))


def group_totals(terms: Array, groups: Array, count: int) -> Array:
    """For each term, the sum of its group's, in order."""
    zeros = np.zeros((count, *terms.shape[1:]), np.float32, like=terms)
    return hlo.gather(hlo.scatter(zeros, [groups], terms), [groups])
