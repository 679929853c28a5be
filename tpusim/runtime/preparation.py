"""Computes a program's prepared weights, on the host."""

import zlib
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from tpusim.host import in_threads
from tpusim.ir import Op, Region, Shape, Value, ops
from tpusim.ir.evaluator import evaluate_in_float32, evaluate_op
from tpusim.ir.graph import last_reads
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import F32, HostArray

Results = list[HostArray | None]

# For a model that is compiled once: its weights' checksums at its last run, and what they gave.
_earlier: WeakKeyDictionary[Region, tuple[list[int], Results]] = WeakKeyDictionary()


def prepare(preparation: Region, args: Sequence[HostArray | Shape]) -> Results:
    """Its results, with None for those that come of a shape."""
    weights = [op.array for op in preparation.ops if isinstance(op, ops.Weight | ops.Literal)]
    reads = {x for op in preparation.ops for x in op.operands}
    is_model = any(isinstance(op, ops.Weight) for op in preparation.ops)
    if not is_model or not reads.isdisjoint(preparation.parameters):
        return _computed(preparation, args)
    checksums = in_threads(_checksum, weights)  # a weight may have been changed in place
    if preparation not in _earlier or _earlier[preparation][0] != checksums:
        _earlier[preparation] = checksums, _computed(preparation, args)
    return _earlier[preparation][1]


def _checksum(array: HostArray | None) -> int:
    return 0 if array is None else zlib.crc32(np.ravel(array).view(np.uint8).data)


def _computed(preparation: Region, args: Sequence[HostArray | Shape]) -> Results:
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
