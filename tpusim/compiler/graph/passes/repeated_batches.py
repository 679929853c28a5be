"""Turns the repeats of a dot's batch into rows of its other operand.

Grouped-query attention is often written by repeating each head of the keys for its queries. The
queries of one head are then rows of one product, which meets each key once. No sum changes.
"""

from typing import NamedTuple

import numpy as np

from tpusim.compiler.graph.passes.dce import eliminate_dead_code
from tpusim.compiler.graph.passes.rewriter import Rewriter
from tpusim.ir import Op, Region, Value, ops
from tpusim.trace import data_movement, hlo
from tpusim.trace.tracer import Array


class _Repeat(NamedTuple):
    source: Value  # with the elements of the repeated array, each once
    axis: int
    times: int


def share_repeated_batches(region: Region, *, through_transposes: bool = False) -> Region:
    """A repeat behind a transpose fuses as it is, unless the operand has to be stored first."""
    everything = list(region.walk())
    spread = {op.result for op in everything if isinstance(op, ops.Broadcast)}
    merges = (op for op in everything if isinstance(op, ops.Reshape) and op.operands[0] in spread)
    if not any(merges) or not any(isinstance(x, ops.DotGeneral) and x.batch[0] for x in everything):
        return region
    return eliminate_dead_code(_Sharing(through_transposes).run(region))


class _Sharing(Rewriter):
    def __init__(self, through_transposes: bool) -> None:
        super().__init__()
        self.through_transposes = through_transposes

    def replace(self, op: Op) -> Value | None:
        if not isinstance(op, ops.DotGeneral):
            return None
        for side in (1, 0):
            if (repeat := self.repeat(op.operands[side])) and repeat.axis in op.batch[side]:
                return _shared(op, side, repeat).value
        return None

    def repeat(self, value: Value) -> _Repeat | None:
        """How `value` is made, if `np.repeat` along one axis makes it."""
        if cast := self.producer(value, ops.Convert):
            found = self.repeat(cast.operands[0])
            return found and found._replace(source=self.emit(cast.on(found.source)))
        turn = self.producer(value, ops.Transpose) if self.through_transposes else None
        if turn and (found := self.repeat(turn.operands[0])):
            once = data_movement.transpose(_once(found, turn.operands[0]), turn.axes)
            return _Repeat(once.value, turn.axes.index(found.axis), found.times)
        merge = self.producer(value, ops.Reshape)
        spread = merge and self.producer(merge.operands[0], ops.Broadcast)
        if not spread or spread.operands[0].is_scalar:
            return None
        (source,), wide = spread.operands, spread.result.type.shape
        new = [axis for axis, n in enumerate(wide) if n != source.type.shape[axis]]
        if len(new) != 1 or not (at := new[0]):
            return None
        merged = (*wide[: at - 1], wide[at - 1] * wide[at], *wide[at + 1 :])
        return _Repeat(source, at - 1, wide[at]) if merged == value.type.shape else None


def _once(repeat: _Repeat, repeated: Value) -> Array:
    shape = list(repeated.type.shape)
    shape[repeat.axis] //= repeat.times
    return Array(repeat.source).reshape(shape)


def _shared(op: ops.DotGeneral, side: int, repeat: _Repeat) -> Array:
    """The repeated operand goes second, where the MXU holds it while the rows pass."""
    other, place = 1 - side, op.batch[side].index(repeat.axis)
    held, rows = _once(repeat, op.operands[side]), Array(op.operands[other])
    order = [*op.batch[other], *op.free_axes(other), *op.contracting[other]]
    rows, batches = data_movement.transpose(rows, order), len(op.batch[side])
    rows = rows.reshape(*rows.shape[:place], -1, repeat.times, *rows.shape[place + 1 :])
    rows = data_movement.moveaxis(rows, place + 1, batches)
    inner = range(rows.ndim - len(op.contracting[other]), rows.ndim)
    product = hlo.dot_general(
        rows, held, (inner, op.contracting[side]), (range(batches), op.batch[side])
    )
    product = data_movement.moveaxis(product, batches, place + 1)
    product = product.reshape(*product.shape[:place], -1, *product.shape[place + 2 :])
    free = np.roll(range(batches, product.ndim), len(op.free_axes(side)) * (side == 0))
    return data_movement.transpose(product, [*range(batches), *free.tolist()])
