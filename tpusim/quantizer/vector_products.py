"""Finds the products of an f32 matrix and a vector, which XLA writes as a multiply and a sum."""

from collections.abc import Sequence
from typing import NamedTuple

from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import inline, recording
from tpusim.numerics.formats import F32
from tpusim.quantizer.weights import Weights
from tpusim.trace import hlo
from tpusim.trace.data_movement import reshape, transpose
from tpusim.trace.tracer import Array


class _Product(NamedTuple):
    matrix: Value
    vector: Value  # of size 1 along the matrix's free axes
    inner: list[int]


def with_vector_products(region: Region) -> Region:
    """The same region, with a dot for each such product of a weight."""
    weights = Weights(region)
    sums = [op for op in region.walk() if isinstance(op, ops.Reduce)]
    found = {op.result: x for op in sums if (x := _product(op, weights))}
    if not found:
        return region
    current: dict[Value, Value] = {}

    def rewrite(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.Reduce) or op.result not in found:
            return None
        matrix, vector, inner = found[op.result]
        dot = _dot(Array(current.get(matrix, matrix)), Array(current.get(vector, vector)), inner)
        return [reshape(dot, op.result.type.shape).value]

    with recording([x.type for x in region.parameters], nested=True) as new:
        new.results = inline(region, new.parameters, rewrite, current)
    return new


def _product(last: ops.Reduce, weights: Weights) -> _Product | None:
    op: Op | None = last
    inner = []
    while isinstance(op, ops.Reduce) and op.function.name == "add":
        inner.append(op.axis)
        op = weights.producers.get(op.operands[0])
    if not isinstance(op, ops.Multiply) or op.result.type.format is not F32:
        return None
    matrix, spread = op.operands[0], weights.producers.get(op.operands[1])
    if not isinstance(spread, ops.Broadcast) or not weights.kind(matrix):
        return None
    (vector,), shape = spread.operands, matrix.type.shape
    is_summed = not vector.is_scalar and all(vector.type.shape[at] == shape[at] for at in inner)
    return _Product(matrix, vector, sorted(inner)) if is_summed else None


def _dot(matrix: Array, vector: Array, inner: list[int]) -> Array:
    """Its axes are those of the matrix that are not summed, in their order."""
    free = [at for at in range(matrix.ndim) if vector.shape[at] < matrix.shape[at]]
    batch = [at for at in range(matrix.ndim) if at not in (*free, *inner)]
    dot = hlo.dot_general(vector, matrix, (inner, inner), (batch, batch))
    dot = reshape(dot, [matrix.shape[at] for at in (*batch, *free)])
    return transpose(dot, [(*batch, *free).index(at) for at in sorted((*batch, *free))])
