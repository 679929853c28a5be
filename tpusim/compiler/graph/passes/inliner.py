"""Puts each call's body in its place, and so the side of a branch that is known to be taken."""

from collections.abc import Sequence

from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import inline, recording


def inline_calls(region: Region) -> Region:
    with recording([value.type for value in region.parameters], in_kernel=False) as new:
        new.results = inline(region, new.parameters, _in_place)
    return new


def _in_place(op: Op) -> Sequence[Value] | None:
    if isinstance(op, ops.Call):
        return inline(op.regions[0], op.operands, _in_place)
    if isinstance(op, ops.Cond) and op.operands[0].constant is not None:
        return inline(op.regions[0 if op.operands[0].constant else 1], (), _in_place)
    if isinstance(op, ops.Loop) and op.operands[0].constant == 0:
        return op.operands[1:]
    return None
