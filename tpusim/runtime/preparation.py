"""Computes a program's prepared weights, on the host."""

from collections.abc import Sequence

import numpy as np

from tpusim.ir import Op, Region, Shape, Value, ops
from tpusim.ir.evaluator import evaluate_in_float32, evaluate_op
from tpusim.ir.graph import last_reads
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import F32, HostArray


def prepare(preparation: Region, args: Sequence[HostArray | Shape]) -> list[HostArray | None]:
    """Its results, with None for those that come of a shape."""
    pairs = zip(preparation.parameters, args, strict=True)
    known: dict[Value, HostArray] = {x: arg for x, arg in pairs if not isinstance(arg, Shape)}
    dying = last_reads(preparation)
    for op in preparation.ops:
        is_blank = isinstance(op, ops.Weight) and op.array is None
        if not is_blank and all(x in known for x in op.operands):
            known[op.result] = _result(op, [known[x] for x in op.operands])
        for value in dying[op]:
            known.pop(value, None)
    return [known.get(x) for x in preparation.results]


def _result(op: Op, operands: Sequence[HostArray]) -> HostArray:
    if isinstance(op, ops.Offline):
        return np.asarray(operands[0], order="C")
    if isinstance(op, ops.Convert):
        return cast(operands[0], op.format)
    return (evaluate_in_float32 if op.result.type.format is F32 else evaluate_op)(op, operands)
