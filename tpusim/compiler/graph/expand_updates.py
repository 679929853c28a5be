"""Where no SparseCores will update a table, gathers and scatters on the TensorCores do it."""

from collections.abc import Sequence

import numpy as np

from tpusim.chips import Chip
from tpusim.compiler.graph.passes.rewriter import retrace
from tpusim.ir import Op, Region, Shape, Trait, Value, ops
from tpusim.ir.builder import emit
from tpusim.ir.source_locations import located_errors
from tpusim.numerics.formats import HostArray
from tpusim.sparsecore.checks import checked_bags
from tpusim.sparsecore.graph_op import options_of
from tpusim.sparsecore.traced_bags import bag_numbers, gains, group_totals
from tpusim.trace import hlo
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


class CheckedBags(Op):
    """Takes ids and offsets, and gives the ids. The host checks them, as for the SparseCores."""

    opcode, arity = "checked_bags", 2
    traits = frozenset({Trait.GRAPH_ONLY, Trait.PHYSICAL})
    rows: int

    def result_types(self) -> list[Shape]:
        return self.operand_types[:1]

    def evaluate(self, *operands: HostArray) -> HostArray:
        with located_errors(self.source):
            checked_bags(operands[0], operands[1], self.rows)
        return operands[0].copy()


def expand_updates(region: Region, chip: Chip) -> Region:
    def rewrite(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.TableUpdate):
            return None
        with located_errors(op.source):
            return None if options_of(op) and chip.sparse_cores else _expanded(op)

    has_updates = any(isinstance(op, ops.TableUpdate) for op in region.walk())
    return retrace(region, rewrite) if has_updates else region


def _expanded(op: ops.TableUpdate) -> list[Value]:
    """Each id works out its whole row, so one that repeats writes the same row again."""
    table, _, offsets, gradients, rate, *_ = map(Array, op.operands)
    ids = Array(emit(CheckedBags(op.operands[1:3], rows=len(table))))
    weights = next(map(Array, op.operands[op.arity :]), None)
    by_id = hlo.gather(gradients, [bag_numbers(ids, offsets)])
    terms = as_array(gains(ids, offsets, weights, op.combiner)[:, None] * by_id)
    places = hlo.iota(ids.shape, 0)
    # A row's terms are summed in order, at the place of its last id.
    lasts = hlo.scatter(np.zeros(len(table), np.int32, like=ids), [ids], places, "copy")
    steps, others = group_totals(terms, hlo.gather(lasts, [ids]), len(ids)), []
    if isinstance(op, ops.Adagrad):
        accumulator = Array(op.operands[5])
        totals = hlo.gather(accumulator, [ids]) + steps * steps
        steps = as_array(np.where(totals == 0, 0, steps / np.sqrt(totals)))
        others.append(hlo.scatter(accumulator, [ids], totals, "copy").value)
    rows = as_array(hlo.gather(table, [ids]).astype(np.float32) - rate * steps)
    return [hlo.scatter(table, [ids], rows.astype(table.dtype), "copy").value, *others]
