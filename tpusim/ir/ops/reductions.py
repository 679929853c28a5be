"""Ops that combine elements: along a whole axis, or under a window that slides."""

from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from functools import reduce
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from tpusim.errors import Error
from tpusim.ir.graph import Op
from tpusim.ir.ops.data_movement import pad, with_size
from tpusim.ir.traits import Trait
from tpusim.ir.types import Axes, Box, Ints, Padding, Shape, Widths, permuted
from tpusim.numerics import alu
from tpusim.numerics.formats import HostArray, format_of

REDUCERS = ("add", "multiply", "maximum", "minimum")

_REDUCTION = frozenset({Trait.REDUCTION, Trait.ROUNDS, Trait.PASSES_ZERO_SIGN})


class Reduce(Op):
    """Keeps `axis`, with size 1. The order of its sum depends on where that axis is."""

    opcode = "reduce"
    traits = _REDUCTION
    function: alu.Function = field(metadata={"choices": REDUCERS})
    axis: int

    def result_types(self) -> list[Shape]:
        return [with_size(self.operands[0].type, self.axis, 1)]

    def verify(self) -> None:
        (x,) = self.operand_types
        is_wide = x.format is x.format.wide
        holds = 0 <= self.axis < x.ndim and is_wide and self.function.name in REDUCERS
        self.require(holds, f"32 bits, one of its axes, and one of {', '.join(REDUCERS)}")

    def evaluate(self, *operands: HostArray) -> HostArray:
        (x,), ufunc = operands, getattr(np, self.function.name)
        reduced: HostArray = ufunc.reduce(x, self.axis, x.dtype, keepdims=True)
        return reduced

    @property
    def scalar_function(self) -> str:
        return self.function.name


class ReduceWindow(Op):
    """Its padding holds the function's identity."""

    opcode = "reduce_window"
    # A window of one element passes a subnormal on.
    traits = _REDUCTION | {Trait.GRAPH_ONLY, Trait.ANY_LAYOUT, Trait.KEEPS_SUBNORMALS}
    function: str = field(metadata={"choices": REDUCERS})
    window: Ints
    strides: Ints
    padding: Padding
    dilations: Ints

    def result_types(self) -> list[Shape]:
        (x,) = self.operand_types
        require_function(self, REDUCERS)
        if x.format is not x.format.wide:
            raise Error(f"reduce_window takes f32, int32 or uint32, not {x}")
        places = window_places(
            self.opcode, x.shape, self.window, self.strides, self.padding, self.dilations
        )
        return [Shape(places, x.format)]

    def verify(self) -> None:
        self.require(self.operands[0].type.ndim > 0, "an array with an axis")

    def evaluate(self, *operands: HostArray) -> HostArray:
        (x,) = operands
        return reduce_window(
            x, self.function, self.window, self.strides, self.padding, self.dilations
        )

    def transposed(self, order: Ints) -> Self:
        """The bits stay only if the axes on which the window is longer than 1 keep their order."""
        return replace(
            self,
            window=permuted(self.window, order),
            strides=permuted(self.strides, order),
            padding=permuted(self.padding, order),
            dilations=permuted(self.dilations, order),
        )

    @property
    def scalar_function(self) -> str:
        return self.function


def reduce_window(
    x: HostArray, function: str, window: Axes, strides: Axes, padding: Widths, dilations: Axes
) -> HostArray:
    x = pad(x, identity(function, x.dtype), padding)
    taps = (x[box] for box in tap_slices(x.shape, window, strides, dilations))
    return np.array(reduce(getattr(np, function), taps))


def identity(function: str, dtype: DTypeLike) -> float:
    """The number that a reducer leaves others unchanged by."""
    fmt = format_of(dtype).wide
    low, high = (-np.inf, np.inf) if fmt.is_float else (fmt.minimum, fmt.maximum)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[function]


def require_function(op: Op, known: Sequence[str]) -> None:
    if op.scalar_function not in known:
        raise Error(f"{op.opcode} takes {', '.join(known)}, not {op.scalar_function!r}")


def tap_slices(shape: Axes, window: Axes, strides: Axes, dilations: Axes) -> Iterator[Box]:
    """For each tap of a window, the elements that it meets as the window slides."""
    for taps in np.ndindex(*window):
        axes = zip(taps, shape, window, strides, dilations, strict=True)
        yield tuple(slice(at * gap, n - (w - 1 - at) * gap, step) for at, n, w, step, gap in axes)


def window_places(
    opcode: str, sizes: Ints, window: Ints, strides: Ints, padding: Padding, dilations: Ints
) -> list[int]:
    """How many places a window has along each axis."""
    if any(len(part) != len(sizes) for part in (window, strides, padding, dilations)):
        raise Error(f"{opcode} needs a window, stride, padding and dilation for {len(sizes)} axes")
    if min(*window, *strides, *dilations) < 1 or min(map(min, padding)) < 0:
        raise Error(f"{opcode} needs windows, strides and dilations from 1, and padding from 0")
    spare = [
        size + sum(zeros) - (taps - 1) * gap - 1
        for size, zeros, taps, gap in zip(sizes, padding, window, dilations, strict=True)
    ]
    if min(spare) < 0:
        raise Error(f"a window of {tuple(window)} does not fit in {tuple(sizes)}; pad it")
    return [room // stride + 1 for room, stride in zip(spare, strides, strict=True)]
