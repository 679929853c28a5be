"""Symmetric scaling: the largest magnitude in each group becomes the format's largest value.

Axes count from the end, so that they hold for a stack of weights as for one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.memory.layout import LANES, ceil_div
from tpusim.numerics.casts import SMALLEST_NORMAL
from tpusim.numerics.formats import BF16, F32, Format
from tpusim.quantizer.weights import Stack
from tpusim.trace import hlo
from tpusim.trace.data_movement import along, broadcast_to, reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


class Scaled(NamedTuple):
    """`values` times `scales` stands for an array. With no scales, it is the array itself."""

    values: Array
    scales: Array | None = None


def largest(fmt: Format) -> float:
    if not fmt.is_float:
        return fmt.maximum
    return float(ml_dtypes.finfo(fmt.dtype).max)  # type: ignore[no-untyped-call]


def stored_block(block: int) -> int:
    """How many rows share a stored scale. It is repeated if its block would straddle tiles."""
    return block if block.bit_count() == 1 else math.gcd(block, LANES)


class Operand(NamedTuple):
    stack: Stack
    narrow: Format | None = None  # the format that it is to take, if any
    is_weight: bool = False  # so it is scaled before the program starts
    has_scales: bool = False

    def scaled(self, axes: Sequence[int]) -> Scaled:
        """With scales of size 1 along `axes`."""
        if not self.has_scales:
            return self._cast()
        return Scaled(*map(self._delivered, self._narrowed(self.stack.array, axes)))

    def in_blocks(self, axis: int, block: int) -> Scaled:
        """With a scale for each block along `axis`."""
        if not self.has_scales:
            return self._cast()
        values, scales = self._narrowed(_split(self.stack.array, axis, block), [axis])
        values, scales = _merged(values, axis, self.stack.shape[axis]), _merged(scales, axis)
        return Scaled(self._delivered(values), self._delivered(scales))

    def restored(
        self, axis: int, block: int, other: "Operand", shared: Sequence[int] = ()
    ) -> Scaled:
        """Narrowed by blocks of `axis`, and widened again to meet `other`.

        The `shared` axes come before `axis`, and have one scale.
        """
        if not self.has_scales:
            return self._cast()
        length, axes = self.stack.shape[axis], [*(at - 1 for at in shared), axis]
        values, scales = self._narrowed(_split(self.stack.array, axis, block), axes)
        if self.is_weight and (step := stored_block(block)) < block:
            values = _split(_merged(values, axis), axis, step)
            repeats = ops.with_size(scales.type, scales.ndim + axis, block // step).shape
            scales = _split(_merged(broadcast_to(scales, repeats), axis), axis, 1)
        values, scales = self._delivered(values), self._delivered(scales)
        wide = _merged(as_array(values.astype(F32) * scales), axis, length)
        # Only beside a whole f32 operand would more digits than bf16's count.
        is_wide = not other.narrow and all(x.stack.array.type.format is F32 for x in (self, other))
        return Scaled(wide.astype(F32 if is_wide else BF16))

    def _cast(self) -> Scaled:
        x = self.stack.array
        return Scaled(self._delivered(x.astype(self.narrow)) if self.narrow else x)

    def _narrowed(self, x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
        """A group of zeros gets the least scale. A NaN or an infinity spoils its whole group."""
        assert self.narrow
        x = x.astype(F32)
        peak = abs(x).max(axis=tuple(axes), keepdims=True)
        scales = as_array(np.maximum(peak / largest(self.narrow), SMALLEST_NORMAL))
        # One reciprocal for each scale spares the chip a division for each element.
        ratios = x / scales if self.is_weight else x * (1 / scales)
        rounded = as_array(ratios if self.narrow.is_float else np.rint(ratios))
        return rounded.astype(self.narrow), scales

    def _delivered(self, x: Array) -> Array:
        return self.stack.picked(Array(emit(ops.Offline((x.value,))))) if self.is_weight else x


def _split(x: Array, axis: int, block: int) -> Array:
    """With `axis` padded with zeros, and split into blocks and their elements."""
    at, count = x.ndim + axis, ceil_div(x.shape[axis], block)
    x = hlo.pad_axis(x, at, 0, (0, count * block - x.shape[at]))
    return reshape(x, (*x.shape[:at], count, block, *x.shape[at + 1 :]))


def _merged(x: Array, axis: int, length: int | None = None) -> Array:
    at = x.ndim + axis - 1
    return along(reshape(x, (*x.shape[:at], -1, *x.shape[at + 2 :])), at, slice(length))
