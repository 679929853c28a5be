"""Ops that move elements to places which are known while compiling."""

from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tpusim.errors import Error
from tpusim.ir.graph import Op
from tpusim.ir.traits import Trait
from tpusim.ir.types import Ints, Padding, Shape, Widths, permuted
from tpusim.numerics.formats import HostArray

_STRIDED = frozenset({Trait.DATA_MOVEMENT, Trait.STRIDED, Trait.NUMPY_VIEW, Trait.CHEAP})


class Broadcast(Op):
    """Of a scalar, or of an array with as many dimensions."""

    opcode = "broadcast"
    traits = _STRIDED
    shape: Ints

    def result_types(self) -> list[Shape]:
        return [Shape(self.shape, self.operands[0].type.format)]

    def verify(self) -> None:
        (x,) = self.operand_types
        stretches = all(old in (1, new) for old, new in zip(x.shape, self.shape, strict=False))
        holds = stretches and x.ndim in (0, len(self.shape))
        self.require(holds, "a scalar, or axes that keep their size or are 1")

    def evaluate(self, *operands: HostArray) -> HostArray:
        return np.broadcast_to(operands[0], self.shape)


class Reshape(Op):
    opcode = "reshape"
    traits = _STRIDED
    shape: Ints

    def result_types(self) -> list[Shape]:
        return [Shape(self.shape, self.operands[0].type.format)]

    def verify(self) -> None:
        holds = self.operands[0].type.size == self.result_types()[0].size
        self.require(holds, "as many elements as it gives")

    def evaluate(self, *operands: HostArray) -> HostArray:
        return operands[0].reshape(self.shape)


class Transpose(Op):
    """In a kernel it leaves the last axis alone, or swaps the last two."""

    opcode = "transpose"
    traits = _STRIDED
    axes: Ints

    def result_types(self) -> list[Shape]:
        x = self.operands[0].type
        return [Shape(permuted(x.shape, self.axes), x.format)]

    def verify(self) -> None:
        self.require(sorted(self.axes) == [*range(self.operands[0].type.ndim)], "each axis once")

    def evaluate(self, *operands: HostArray) -> HostArray:
        return operands[0].transpose(self.axes)


class Slice(Op):
    opcode = "slice"
    traits = _STRIDED | {Trait.ANY_LAYOUT}
    starts: Ints
    steps: Ints
    shape: Ints

    def result_types(self) -> list[Shape]:
        return [Shape(self.shape, self.operands[0].type.format)]

    def verify(self) -> None:
        x, parts = self.operands[0].type, (self.starts, self.steps, self.shape)
        holds = all(len(part) == x.ndim for part in parts) and all(
            step and 0 <= start < size and 0 <= start + (count - 1) * step < size
            for size, start, step, count in zip(x.shape, *parts, strict=True)
        )
        self.require(holds, "a start and a step for each axis, which stay inside its operand")

    def evaluate(self, *operands: HostArray) -> HostArray:
        onward = (slice(at, None, step) for at, step in zip(self.starts, self.steps, strict=True))
        return operands[0][tuple(onward)][tuple(map(slice, self.shape))]

    def transposed(self, order: Ints) -> Self:
        starts, steps, shape = (permuted(x, order) for x in (self.starts, self.steps, self.shape))
        return replace(self, starts=starts, steps=steps, shape=shape)


class Concatenate(Op):
    opcode, variadic = "concatenate", True
    traits = frozenset({Trait.DATA_MOVEMENT, Trait.ANY_LAYOUT})
    axis: int

    def result_types(self) -> list[Shape]:
        axis, types = self.axis, self.operand_types
        if len({(kind.ndim, with_size(kind, axis, 1)) for kind in types}) != 1:
            raise Error(f"cannot concatenate {types} along axis {axis}: their other sizes differ")
        return [with_size(types[0], axis, sum(kind.shape[axis] for kind in types))]

    def verify(self) -> None:
        holds = all(0 <= self.axis < x.ndim for x in self.operand_types)
        self.require(holds, "an axis of its operands")

    def evaluate(self, *operands: HostArray) -> HostArray:
        return np.concatenate(operands, self.axis)

    def transposed(self, order: Ints) -> Self:
        return replace(self, axis=order.index(self.axis))


class Pad(Op):
    """Takes an array, and the scalar to put around it."""

    opcode, arity = "pad", 2
    traits = frozenset({Trait.GRAPH_ONLY, Trait.DATA_MOVEMENT, Trait.ANY_LAYOUT})
    widths: Padding

    def result_types(self) -> list[Shape]:
        (x, fill), widths = self.operand_types, self.widths
        if fill != Shape((), x.format) or len(widths) != x.ndim or min(map(min, widths)) < 0:
            raise Error(f"cannot pad {x} by {widths} with {fill}")
        return [Shape([n + lo + hi for n, (lo, hi) in zip(x.shape, widths, strict=True)], x.format)]

    def verify(self) -> None:
        self.require(self.operands[0].type.ndim > 0, "an array with an axis")

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, fill = operands
        return pad(x, fill, self.widths)

    def transposed(self, order: Ints) -> Self:
        return replace(self, widths=permuted(self.widths, order))


def pad(x: HostArray, fill: ArrayLike, widths: Widths) -> HostArray:
    axes = list(zip(x.shape, widths, strict=True))
    padded = np.full([lo + size + hi for size, (lo, hi) in axes], fill, x.dtype)
    padded[tuple(slice(lo, lo + size) for size, (lo, _) in axes)] = x
    return padded


def with_size(kind: Shape, axis: int, size: int) -> Shape:
    return Shape((*kind.shape[:axis], size, *kind.shape[axis + 1 :]), kind.format)
