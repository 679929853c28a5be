"""Gives each gather and scatter the form in which it runs.

One that takes a single element from each row of a computed array, as a loss takes its labels,
becomes a comparison with an iota and a select. Those fuse, so the array need never be stored. Any
other stays a kernel of its own, which takes its array as that lies in memory.
"""

import math
from collections.abc import Sequence

import numpy as np

from tpusim.compiler.graph.passes.rewriter import Rewriter
from tpusim.compiler.graph.tiling.scatter_kernels import combined
from tpusim.ir import IndexingSource, Op, Region, Trait, Value, ops
from tpusim.ir.builder import emit
from tpusim.ir.evaluator import evaluate_op
from tpusim.ir.types import Ints
from tpusim.numerics.formats import BOOL, INT4, INT8, INT16, INT32, HostArray
from tpusim.trace import hlo
from tpusim.trace.data_movement import bitcast, broadcast_to, reshape, transpose
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

_SHORT_ROW = 512  # elements, which stream past in about the time that a DMA takes to start
_MAX_KNOWN_SIZE, _MAX_KNOWN_DEPTH = 1 << 24, 32
_INTEGERS = {fmt.bits: fmt for fmt in (INT4, INT8, INT16, INT32)}


def lower_indexing(region: Region) -> Region:
    if not any(op.has(Trait.INDIRECT) for op in region.walk()):
        return region
    return _Indexing(region).run(region)


class _Indexing(Rewriter):
    def __init__(self, region: Region) -> None:
        super().__init__()
        # An array that is read and then updated, as by `p[rows, labels] -= 1`, is stored anyway.
        indexed = [op for op in region.walk() if op.has(Trait.INDIRECT)]
        read, updated = (
            {op.operands[0] for op in indexed if isinstance(op, kind)}
            for kind in (ops.Gather, ops.Scatter)
        )
        stored = read & updated
        self._on_stored = {op.result for op in indexed if op.operands[0] in stored}
        self._known: dict[Value, HostArray | None] = {}

    def replace(self, op: Op) -> Value | None:
        if isinstance(op, ops.Slice):
            return self.part(op)
        if not isinstance(op, ops.Gather | ops.Scatter) or op.has(Trait.PHYSICAL):
            return None
        x, *others = op.operands
        if times := self.repeats(op):
            rest, count = x.type.shape[len(op.indices) :], math.prod(op.lengths)
            spread = broadcast_to(reshape(Array(x), (count, 1, *rest)), (count, times, *rest))
            spread = spread if times > 1 else Array(x)
            return reshape(spread, op.result.type.shape).value
        if (axis := self.free_axis(op)) is None:
            return self.along(op)
        cast = self.producer(x, ops.Convert) if isinstance(op, ops.Gather) else None
        if cast and cast.operands[0].type.format.bits < x.type.format.bits:
            return self.emit(cast.on(self.emit(op.on(*cast.operands, *others))))
        fuses = self.is_computed(x) and op.result not in self._on_stored
        if fuses or x.type.shape[axis] <= _SHORT_ROW:
            return _one_hot(op, axis).value
        return self.along(op)

    def part(self, op: ops.Slice) -> Value | None:
        """XLA's indices are stacked, only to be taken apart again."""
        stack = self.producer(op.operands[0], ops.Concatenate)
        if not stack or set(op.steps) != {1}:
            return None
        start = 0
        for part in stack.operands:
            if start == op.starts[stack.axis] and part.type == op.result.type:
                return part
            start += part.type.shape[stack.axis]
        return None

    def along(self, op: ops.Gather | ops.Scatter) -> Value:
        """With no transpose that only brings the indexed axes to the front."""
        x, picked = Array(op.operands[0]), len(op.indices)
        order = list(range(x.ndim))
        if (turn := self.producer(x.value, ops.Transpose)) and _is_needless(turn, op):
            x, order = Array(turn.operands[0]), list(turn.axes)
        axes = tuple(order[:picked])
        if isinstance(op, ops.Gather):
            rows = emit(ops.GatherAlong((x.value, *op.indices), axes=axes))
            return reshape(Array(rows), op.result.type.shape).value
        updates = Array(op.operands[1])
        updates = reshape(updates, -1) if picked == x.ndim else updates
        operands = x.value, updates.value, *op.indices
        new = ops.ScatterAlong(
            operands, axes=axes, function=op.function, orders_zeros=op.orders_zeros
        )
        return transpose(Array(emit(new)), order).value

    def repeats(self, op: ops.Gather | ops.Scatter) -> int:
        """If it takes every row in order, each as often, as an image's resize does: how often."""
        times, rest = divmod(op.indices[0].type.size, math.prod(op.lengths))
        if isinstance(op, ops.Scatter) or rest:
            return 0
        found = [x.ravel() for index in op.indices if (x := self.known(index)) is not None]
        if len(found) < len(op.indices):
            return 0
        rows = np.indices(op.lengths).reshape(len(found), -1)
        return times * np.array_equal(found, rows.repeat(times, axis=1))

    def free_axis(self, op: ops.Gather | ops.Scatter) -> int | None:
        """The axis, if any, such that the op takes one element of each row along it, in order."""
        shape, count = op.operands[0].type.shape, op.indices[0].type.size
        if not 1 < len(shape) == len(op.indices):
            return None
        for axis in reversed(range(len(shape))):
            if count * shape[axis] == op.operands[0].type.size and self.counts(
                op.indices, shape, axis
            ):
                return axis
        return None

    def counts(self, indices: Sequence[Value], shape: Ints, free: int) -> bool:
        """Whether the indices for all axes but one are known to run through every place."""
        rows = (*shape[:free], 1, *shape[free + 1 :])
        places = enumerate(zip(indices, np.indices(rows, sparse=True), strict=True))
        return all(
            (found := self.known(index)) is not None and (found.reshape(rows) == wanted).all()
            for axis, (index, wanted) in places
            if axis != free
        )

    def known(self, value: Value, depth: int = 0) -> HostArray | None:
        """Values that follow from iotas and literals alone."""
        if value not in self._known:
            self._known[value] = self._evaluated(value, depth)
        return self._known[value]

    def _evaluated(self, value: Value, depth: int) -> HostArray | None:
        if value.constant is not None:
            return self.uniform(value)
        op, kind = self.producer(value, Op), value.type
        if not op or kind.size > _MAX_KNOWN_SIZE:
            return None
        if op.has(Trait.TRANSCENDENTAL) and not isinstance(op, ops.Divide):
            return None  # the machine's last bit may not be NumPy's
        is_plain = op.has(Trait.ELEMENTWISE) or op.has(Trait.DATA_MOVEMENT)
        if not (is_plain or isinstance(op, ops.Iota | ops.Literal)) or depth > _MAX_KNOWN_DEPTH:
            return None
        found = [array for x in op.operands if (array := self.known(x, depth + 1)) is not None]
        return evaluate_op(op, found) if len(found) == len(op.operands) else None

    def is_computed(self, value: Value) -> bool:
        """Whether what makes it could fuse with what reads it."""
        while view := self.producer(value, ops.Reshape) or self.producer(value, ops.Transpose):
            (value,) = view.operands
        op = self.producer(value, Op)
        return op is not None and (op.has(Trait.ELEMENTWISE) or isinstance(op, ops.Broadcast))


def _is_needless(turn: ops.Transpose, op: ops.Gather | ops.Scatter) -> bool:
    """Whether DMAs can take the op's rows from the array as it was before the transpose.

    Taking one sublane from each tile is slow, so an op that wants most of them keeps it.
    """
    rest, lanes = turn.axes[len(op.indices) :], len(turn.axes) - 1
    if not rest:
        return True
    is_sparse = 2 * op.indices[0].type.size <= math.prod(op.lengths)
    return list(rest) == sorted(rest) and lanes in rest and (lanes - 1 in rest or is_sparse)


def _one_hot(op: ops.Gather | ops.Scatter, axis: int) -> Array:
    x, index = Array(op.operands[0]), op.indices[axis]
    length, rows = x.shape[axis], ops.with_size(x.type, axis, 1).shape
    if isinstance(op.source, IndexingSource):
        index = emit(ops.CheckedIndex((index,), length=length))
    at, places = reshape(Array(index), rows), hlo.iota(x.shape, axis)
    if isinstance(op, ops.Scatter):
        new = broadcast_to(reshape(Array(op.operands[1]), rows), x.shape)
        return as_array(np.where(places == at, combined(op, x, new), x))
    # Only a sum of integers keeps every bit of a NaN, a subnormal and −0.
    fmt = x.type.format
    integers = fmt if fmt is BOOL else _INTEGERS[fmt.bits]
    words = bitcast(x, integers.dtype).astype(np.int32)
    total = np.where(places == np.clip(at, 0, length - 1), words, 0).sum(axis, keepdims=True)
    return reshape(bitcast(as_array(total, integers.dtype), fmt.dtype), op.result.type.shape)
