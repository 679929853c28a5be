"""The reference for a table's update, in arithmetic that carries an error bound."""

import numpy as np

from tpusim.ir import ops
from tpusim.numerics.formats import HostArray
from tpusim.validator.error_bounds import summed_bags
from tpusim.validator.tracked_array import TrackedArray


def updated_tables(op: ops.TableUpdate, *operands: HostArray) -> list[HostArray]:
    """The operands are tracked. Rows that no id names stay exact, so they may not change at all."""
    table, ids, offsets, gradients, rate = operands[:5]
    ids, sizes = np.asarray(ids), np.diff(np.asarray(offsets))
    bags = np.repeat(np.arange(len(sizes)), sizes)
    gains = operands[-1] if len(operands) > op.arity else np.ones_like(gradients[bags, 0])
    if op.combiner != "sum":
        is_mean = op.combiner == "mean"
        totals = _summed(gains if is_mean else gains * gains, sizes)[bags]
        gains = np.where(totals == 0, 0, gains / (totals if is_mean else np.sqrt(totals)))
    rows, counts = np.unique(ids, return_counts=True)
    steps = _summed((gains[:, None] * gradients[bags])[np.argsort(ids)], counts)
    results = [operands[place].copy() for place in op.table_places]
    if isinstance(op, ops.Adagrad):
        results[1][rows] = totals = results[1][rows] + steps * steps
        steps = np.where(totals == 0, 0, steps / np.sqrt(totals))
    results[0][rows] = table[rows].astype(np.float32) - rate * steps
    return results


def _summed(terms: HostArray, sizes: HostArray) -> HostArray:
    assert isinstance(terms, TrackedArray)
    return TrackedArray(summed_bags(terms.interval, sizes), terms.mxu)
