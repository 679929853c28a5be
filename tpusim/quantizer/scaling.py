"""Symmetric scaling: the largest magnitude in each group becomes the format's largest value."""

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.memory.layout import ceil_div
from tpusim.numerics.casts import SMALLEST_NORMAL
from tpusim.numerics.formats import F32, Format
from tpusim.quantizer.weights import Stack
from tpusim.trace import hlo
from tpusim.trace.data_movement import along, reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


class Scaled(NamedTuple):
    """`values * scales` stands for an array. With no scales, it is the array as it was."""

    values: Array
    scales: Array | None = None  # of size 1 along the axes that share one


def largest(fmt: Format) -> float:
    if not fmt.is_float:
        return fmt.maximum
    return float(ml_dtypes.finfo(fmt.dtype).max)  # type: ignore[no-untyped-call]


def scaled_activation(x: Array, fmt: Format, axes: Sequence[int]) -> Scaled:
    """One reciprocal for each scale spares the chip a division for each element."""
    x = x.astype(F32)
    scales = _scales(x, fmt, axes)
    return Scaled(_rounded(as_array(x * (1 / scales)), fmt), scales)


def scaled_weight(stack: Stack, fmt: Format, axes: Sequence[int]) -> Scaled:
    """Prepared before the program starts. `axes` count from the end."""
    x = stack.array.astype(F32)
    scales = _scales(x, fmt, axes)
    parts = _rounded(as_array(x / scales), fmt), scales
    return Scaled(*(stack.picked(Array(emit(ops.Offline((part.value,))))) for part in parts))


def _scales(x: Array, fmt: Format, axes: Sequence[int]) -> Array:
    """A group of zeros gets the least scale. A NaN or an infinity makes its whole group NaN."""
    peak = abs(x).max(axis=tuple(axes), keepdims=True)
    return as_array(np.maximum(peak / largest(fmt), SMALLEST_NORMAL))


def _rounded(x: Array, fmt: Format) -> Array:
    return as_array(x if fmt.is_float else np.rint(x)).astype(fmt)


def in_blocks(x: Array, axis: int, block: int) -> Array:
    """With `axis` padded with zeros, and split into blocks and their elements."""
    axis %= x.ndim
    count = ceil_div(x.shape[axis], block)
    x = hlo.pad_axis(x, axis, 0, (0, count * block - x.shape[axis]))
    return reshape(x, (*x.shape[:axis], count, block, *x.shape[axis + 1 :]))


def restored(x: Scaled, axis: int, length: int, fmt: Format) -> Array:
    """The array that blocks stand for, in `fmt`. `axis` counts from the end, as it was."""
    assert x.scales is not None
    wide = as_array(x.values.astype(F32) * x.scales).astype(fmt)
    at = wide.ndim + axis - 1
    merged = reshape(wide, (*wide.shape[:at], -1, *wide.shape[at + 2 :]))
    return along(merged, at, slice(length))
