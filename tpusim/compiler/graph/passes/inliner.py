"""Inlines calls and branches on a constant, and removes loops that are never entered."""

from collections.abc import Sequence

from tpusim.compiler.graph.passes.rewriter import retrace
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import inline


def inline_calls(region: Region) -> Region:
    return retrace(region, _in_place)


def _in_place(op: Op) -> Sequence[Value] | None:
    if isinstance(op, ops.Call) or (isinstance(op, ops.Fusion) and not _computes_results(op)):
        return inline(op.regions[0], op.operands, _in_place)
    if isinstance(op, ops.Cond) and op.operands[0].constant is not None:
        return inline(op.regions[0 if op.operands[0].constant else 1], (), _in_place)
    if isinstance(op, ops.Loop) and op.operands[0].constant == 0:
        return op.operands[1:]
    return None


def _computes_results(fusion: ops.Fusion) -> bool:
    """One from graph text may return a parameter, a constant or a value twice, or nothing."""
    body = fusion.body
    made = {x for op in body.ops if not isinstance(op, ops.Constant) for x in op.results}
    return 0 < len(made.intersection(body.results)) == len(body.results)
