"""Each kind of product, traced with scaled narrow operands.

Scales for whole channels and tokens multiply the product's result. Those for blocks of K differ
within a sum, so they multiply the operands as these enter the MXU. To scale each block's own sum
would let the MXU run at a narrow format's rate, but the vector unit could not keep up with it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpusim.chips import Chip
from tpusim.chips.model import mxu_formats
from tpusim.errors import Error
from tpusim.ir import Op, ops
from tpusim.ir.builder import emit
from tpusim.ir.source_locations import warn
from tpusim.memory.layout import ceil_div
from tpusim.numerics.formats import BF16, F32, INT32, Format
from tpusim.quantizer.operands import Operand, Scaled, largest
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, reshape, transpose
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


@dataclass(frozen=True)
class Products:
    chip: Chip
    block: int | None

    def dot(self, op: ops.DotGeneral, *operands: Operand) -> Array:
        shapes = [x.type.shape for x in op.operands]
        batch = [shapes[0][axis] for axis in op.batch[0]]
        free = [[shapes[side][axis] for axis in op.free_axes(side)] for side in (0, 1)]
        # A weight belongs in the MXU, unless that means turning a larger activation.
        is_swapped = operands[0].is_weight and math.prod(free[1]) <= math.prod(free[0])
        first, second = (1, 0) if is_swapped else (0, 1)
        rows = [*op.free_axes(first), *op.contracting[first]], [*free[first], op.depth]
        columns = [*op.contracting[second], *op.free_axes(second)], [op.depth, -1]
        a = _arranged(operands[first], op, first, *rows)
        b = _arranged(operands[second], op, second, *columns)
        result = reshape(self._matmul(op, a, b, batch), (*batch, *free[first], *free[second]))
        lead, turn = len(batch), len(batch) + len(free[first]) * is_swapped
        return transpose(result, [*range(lead), *range(turn, result.ndim), *range(lead, turn)])

    def _matmul(self, op: ops.DotGeneral, a: Operand, b: Operand, batch: Sequence[int]) -> Array:
        """Of [*batch, *rows, k] and [*batch, k, n]."""

        def spread(x: Array) -> Array:
            return broadcast_to(x, (*batch, *x.shape[len(batch) :]))

        if block := self._block_of(op.depth):
            x, w = a.restored(-1, block, b), b.restored(-2, block, a)
        else:
            x, w = a.scaled([-1]), b.scaled([-2])
        left, right = map(spread, self._for_mxu(op, x, w, op.depth))
        inner = [left.ndim - 1], [len(batch)]
        result = hlo.dot_general(left, right, inner, [range(len(batch))] * 2)
        if w.scales is not None:
            *lead, _, n = w.scales.shape
            w = w._replace(scales=reshape(w.scales, (*lead, *[1] * (left.ndim - 1 - len(lead)), n)))
        return _rescaled(result, x, w)

    def convolution(self, op: ops.Convolution, *operands: Operand) -> Array:
        """A window spans many pixels, so an image has one scale. Blocks are of input channels."""
        (images, filters), rank = _whole(op, operands), op.result.type.ndim
        if block := self._block_of(filters.stack.shape[-2]):
            x = images.restored(-1, block, filters, shared=range(1 - rank, -1))
            w = filters.restored(-2, block, images, shared=range(-rank, -2))
        else:
            x, w = images.scaled(range(1 - rank, 0)), filters.scaled(range(-rank, -1))
        values = tuple(y.value for y in self._for_mxu(op, x, w, op.depth))
        return _rescaled(Array(emit(replace(op, operands=values))), x, w)

    def ragged_dot(self, op: ops.RaggedDot, *operands: Operand) -> Array:
        """Its kernel applies the scales, since only that knows each row's group."""
        (rows, matrices), block = _whole(op, operands), self._block_of(op.depth)
        if op.contracting == 2:
            matrices = matrices._replace(stack=matrices.stack.transposed([0, 2, 1]))
        size = block or op.depth
        x, w = rows.in_blocks(-1, size), matrices.in_blocks(-2, size)
        if rows.has_scales and not matrices.has_scales:  # the op takes the rows' only after these
            shape = op.groups, ceil_div(op.depth, size), op.result.type.shape[1]
            w = w._replace(scales=broadcast_to(1.0, shape))
        arrays = (*self._for_mxu(op, x, w, size), Array(op.operands[2]), w.scales, x.scales)
        values = tuple(y.value for y in arrays if y is not None)
        block = block if values[3:] else None
        return Array(emit(replace(op, operands=values, contracting=1, block=block)))

    def _block_of(self, depth: int) -> int | None:
        return self.block if self.block and self.block < depth else None

    def _for_mxu(self, op: Op, a: Scaled, b: Scaled, depth: int) -> tuple[Array, Array]:
        """In bf16, which holds them exactly, if the chip refuses them or int32 could overflow."""
        x, w = a.values, b.values
        formats = x.type.format, w.type.format
        if self._takes(*formats):
            are_integers = not any(fmt.is_float for fmt in formats)
            overflows = are_integers and depth * math.prod(map(largest, formats)) > INT32.maximum
            return x.astype(BF16) if overflows else x, w
        if not self._takes(BF16, BF16):
            return x, w  # the compiler will say what it does take
        problem = f"the MXU of {self.chip.name} does not multiply {formats[0]} by {formats[1]}"
        warn(f"{problem}, so they are widened and run at the rate of bf16", op.source)
        left, right = (y.astype(BF16) if y.type.format.bits <= 8 else y for y in (x, w))
        return left, right

    def _takes(self, left: Format, right: Format) -> bool:
        try:
            mxu_formats(self.chip).chosen(left, right)
        except Error:
            return False
        return True


def _arranged(
    x: Operand, op: ops.DotGeneral, side: int, axes: Sequence[int], sizes: Sequence[int]
) -> Operand:
    """With its batch axes first, still of size 1 if they are broadcast, and then `sizes`."""
    batch, full = op.batch[side], op.operands[side].type.shape
    stack = x.stack.transposed([*batch, *axes])
    lead = stack.shape[: len(batch)]
    stack = stack.spread((*lead, *(full[axis] for axis in axes)))
    return x._replace(stack=stack.reshaped((*lead, *sizes)))


def _whole(op: Op, operands: Sequence[Operand]) -> list[Operand]:
    pairs = zip(operands, op.operand_types, strict=False)
    return [x._replace(stack=x.stack.spread(kind.shape)) for x, kind in pairs]


def _rescaled(result: Array, *operands: Scaled) -> Array:
    for x in operands:
        if x.scales is not None:
            result = as_array(result.astype(F32) * x.scales)
    return result


RULES: dict[type[Op], Callable[[Products, Any, Operand, Operand], Array]] = {
    ops.DotGeneral: Products.dot,
    ops.Convolution: Products.convolution,
    ops.RaggedDot: Products.ragged_dot,
}
