"""Each kind of product, traced with scaled narrow operands.

Scales for whole channels and tokens multiply the product's result. Those for blocks of K differ
within a sum, so they multiply the operands as these enter the MXU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpusim.chips import Chip
from tpusim.chips.model import mxu_formats
from tpusim.errors import Error
from tpusim.ir import Op, ops
from tpusim.ir.builder import emit
from tpusim.ir.source_locations import warn
from tpusim.numerics.formats import BF16, F32, INT32, Format
from tpusim.quantizer.scaling import (
    Scaled,
    in_blocks,
    largest,
    restored,
    scaled_activation,
    scaled_weight,
)
from tpusim.quantizer.weights import Stack
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, reshape, transpose
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


class Operand(NamedTuple):
    stack: Stack
    narrow: Format | None = None  # the format that it is to take
    is_weight: bool = False

    def scaled(self, axes: Sequence[int]) -> Scaled:
        """With one scale for all of `axes`, which count from the end."""
        if not self.narrow:
            return Scaled(self.stack.array)
        if self.is_weight:
            return scaled_weight(self.stack, self.narrow, axes)
        return scaled_activation(self.stack.array, self.narrow, axes)

    def in_blocks(self, axis: int, block: int) -> "Operand":
        blocks = in_blocks(self.stack.array, axis, block)
        return self._replace(stack=Stack(blocks, self.stack.picks))

    def through_blocks(self, axis: int, block: int, fmt: Format, shared: Sequence[int]) -> Scaled:
        """Narrowed by blocks of `axis`, and widened again. The `shared` axes come before it."""
        if not self.narrow:
            return Scaled(self.stack.array)
        scaled = self.in_blocks(axis, block).scaled([*(at - 1 for at in shared), axis])
        return Scaled(restored(scaled, axis, self.stack.shape[axis], fmt))


@dataclass(frozen=True)
class Products:
    chip: Chip
    block: int | None

    def dot(self, op: ops.DotGeneral, left: Operand, right: Operand) -> Array:
        """As [*batch, *rows, k] times [*batch, k, n]."""
        shapes = [x.type.shape for x in op.operands]
        batch, k = [shapes[0][axis] for axis in op.batch[0]], op.depth
        free = [[shapes[side][axis] for axis in op.free_axes(side)] for side in (0, 1)]
        # A weight belongs in the MXU, unless that means turning a larger activation.
        is_swapped = left.is_weight and math.prod(free[1]) <= math.prod(free[0])
        first, second = (1, 0) if is_swapped else (0, 1)
        a, b = (left, right)[first], (left, right)[second]
        a = _arranged(
            a, op, first, [*op.free_axes(first), *op.contracting[first]], [*free[first], k]
        )
        b = _arranged(b, op, second, [*op.contracting[second], *op.free_axes(second)], [k, -1])
        if self.block and self.block < k:
            x = a.through_blocks(-1, self.block, _widened(a, b), ())
            w = b.through_blocks(-2, self.block, _widened(b, a), ())
        else:
            x, w = a.scaled([-1]), b.scaled([-2])
        rows, columns = (
            broadcast_to(y, (*batch, *y.shape[len(batch) :])) for y in self._for_mxu(op, x, w)
        )
        pairs = [range(len(batch))] * 2
        result = hlo.dot_general(rows, columns, ([rows.ndim - 1], [len(batch)]), pairs)
        if w.scales is not None:
            shape = (*w.scales.shape[:-2], *[1] * len(free[first]), w.scales.shape[-1])
            w = Scaled(w.values, reshape(w.scales, shape))
        result = reshape(_rescaled(result, x, w), (*batch, *free[first], *free[second]))
        if not is_swapped:
            return result
        lead, turn = len(batch), len(batch) + len(free[first])
        return transpose(result, [*range(lead), *range(turn, result.ndim), *range(lead, turn)])

    def convolution(self, op: ops.Convolution, left: Operand, right: Operand) -> Array:
        """A window spans many pixels, so an image has one scale. Blocks are of input channels."""
        images, filters = (
            x._replace(stack=x.stack.spread(value.type.shape))
            for x, value in zip((left, right), op.operands, strict=True)
        )
        rank = op.result.type.ndim
        if self.block and self.block < filters.stack.shape[-2]:
            x = images.through_blocks(
                -1, self.block, _widened(images, filters), range(1 - rank, -1)
            )
            w = filters.through_blocks(-2, self.block, _widened(filters, images), range(-rank, -2))
        else:
            x, w = images.scaled(range(1 - rank, 0)), filters.scaled(range(-rank, -1))
        operands = tuple(y.value for y in self._for_mxu(op, x, w))
        return _rescaled(Array(emit(replace(op, operands=operands))), x, w)

    def _for_mxu(self, op: ops.Contraction, a: Scaled, b: Scaled) -> tuple[Array, Array]:
        """In bf16, which holds them exactly, if the chip refuses them or int32 could overflow."""
        x, w = a.values, b.values
        formats = x.type.format, w.type.format
        if self._takes(*formats):
            are_integers = not any(fmt.is_float for fmt in formats)
            overflows = op.depth * math.prod(map(largest, formats)) > INT32.maximum
            return (x.astype(BF16) if are_integers and overflows else x), w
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


def _widened(x: Operand, other: Operand) -> Format:
    """The format in which blocks meet the other operand: f32 only if it might keep its digits."""
    is_wide = not other.narrow and other.stack.array.type.format is F32
    return F32 if is_wide and x.stack.array.type.format is F32 else BF16


def _rescaled(result: Array, *operands: Scaled) -> Array:
    for x in operands:
        if x.scales is not None:
            result = as_array(result.astype(F32) * x.scales)
    return result


RULES: dict[type[Op], Callable[[Products, Any, Operand, Operand], Array]] = {
    ops.DotGeneral: Products.dot,
    ops.Convolution: Products.convolution,
}
