"""Ops that only a kernel has: those on its memories and vregs, and those the compiler makes."""

import numpy as np

from tpusim.errors import Error
from tpusim.ir.graph import Op
from tpusim.ir.ops.data_movement import Transpose
from tpusim.ir.ops.dots import Dot
from tpusim.ir.ops.elementwise import Cast, in_own_format
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.numerics import alu, alu_arrays
from tpusim.numerics.formats import BOOL, INT32, Format, HostArray

_PURE = frozenset({Trait.KERNEL_ONLY})
_MOVES = _PURE | {Trait.DATA_MOVEMENT}
_EFFECT = _PURE | {Trait.SIDE_EFFECT}


class Access(Op):
    checked: bool | None = None  # whether its window moves, and so may be out of bounds


class Load(Access):
    opcode, arity = "load", 0
    traits = _PURE | {Trait.READS_MEMORY}
    steps_ahead: int | None = None  # of the grid, where an index map reads for a later step

    def result_types(self) -> list[Shape]:
        return [self.windows[0].type]


class Store(Access):
    opcode = "store"
    traits = _EFFECT

    def result_types(self) -> list[Shape]:
        window, value = self.windows[0], self.operands[0]
        if window.type != value.type:
            raise Error(
                f"cannot store {value.type} in {window.type} of {window.buffer.name}; "
                f"cast it with .astype({window.buffer.name}.dtype)"
            )
        return []


class Dma(Op):
    """Its last window is the semaphore, and its last operand enables it.

    With `unit_bytes`, the semaphore counts bytes: that many, times that operand. Otherwise it
    counts copies, which suits the pipeline, whose every wait is for one whole block.
    """

    unit_bytes: int | None = None


class DmaStart(Dma):
    """Its first windows are the source and the target. An operand before the last names another
    core, whose target and semaphore are meant, or for a fence, where the DMA before it goes."""

    opcode = "dma_start"
    traits = _EFFECT
    manual: bool | None = None  # whether it is the kernel's own, and not the pipeline's
    steps_ahead: int | None = None
    fence: bool | None = None  # it moves nothing, and so is done with the DMA before it
    trusted: bool | None = None  # the compiler wrote it, so a run need not look for its hazards
    across: bool | None = None  # the core is named with its chip, as `isa.CORES_PER_CHIP_ID` says

    @property
    def is_remote(self) -> bool:
        return len(self.operands) == 2 and not self.fence


class DmaWait(Dma):
    opcode = "dma_wait"
    traits = _EFFECT | {Trait.TERMINATOR}
    or_one_copy: bool | None = None  # it may count copies, if the kernel runs no other way


class Signal(Op):
    """Adds to a semaphore. It takes the amount, and perhaps the core."""

    opcode, variadic = "signal", True
    traits = _EFFECT
    timer: bool | None = None  # it adds 1, after as many cycles as its operand says
    across: bool | None = None  # as for a DMA


class Wait(Op):
    """Takes an amount from a semaphore, once that holds as much."""

    opcode = "wait"
    traits = _EFFECT | {Trait.TERMINATOR}


class ChipIndex(Op):
    """The number of the chip that runs the kernel, in its mesh's row-major order."""

    opcode, arity = "chip_index", 0
    traits = _PURE

    def result_types(self) -> list[Shape]:
        return [Shape((), INT32)]


class Check(Op):
    """Faults unless its window is in bounds."""

    opcode, arity = "check", 0
    traits = _EFFECT | {Trait.IGNORES_ZERO_SIGN}
    problem: str | None = None  # what to say then, if the window stands for a condition


class Print(Op):
    opcode, arity = "print", 0
    traits = _EFFECT | {Trait.TERMINATOR}
    text: str  # with braces for each window


class BitcastRows(Cast):
    """Reads a block's vregs in another format, which scales the dimension before the last.

    Of the rows that share a word, the first is in its lowest bits.
    """

    opcode = "bitcast_rows"
    traits = _PURE

    def result_types(self) -> list[Shape]:
        kind, fmt = self.operands[0].type, self.format
        if BOOL in (kind.format, fmt) or not kind.ndim:
            raise Error(f"cannot bitcast {kind} to {fmt}; a bitcast takes a block, and no bool")
        if kind.format.bits == fmt.bits:
            return [Shape(kind.shape, fmt)]
        if kind.ndim < 2 or kind.shape[-2] * kind.format.bits % fmt.bits:
            raise Error(
                f"cannot bitcast {kind} to {fmt}, which scales the dimension before the last by "
                f"{kind.format.bits}/{fmt.bits}; reshape it so that this gives whole rows"
            )
        *leading, rows, columns = kind.shape
        return [Shape((*leading, rows * kind.format.bits // fmt.bits, columns), fmt)]

    def evaluate(self, *operands: HostArray) -> HostArray:
        source, (shape, fmt) = self.operands[0].type.format, (self.result.type.shape, self.format)
        bits = in_own_format(operands[0], source).view(f"u{source.itemsize}").astype(np.uint32)
        shifts = np.arange(0, 32, 4, dtype=np.uint32)[:, None]
        nibbles = bits.reshape(-1, 1, shape[-1]) >> shifts[: source.bits // 4] & 15
        fields = nibbles.reshape(-1, fmt.bits // 4, shape[-1]) << shifts[: fmt.bits // 4]
        joined: HostArray = fields.sum(1, f"u{fmt.itemsize}")
        return joined.view(fmt.dtype).reshape(shape)


class DynamicGather(Op):
    """`np.take_along_axis` on one of the last two axes. An index wraps around its axis."""

    opcode, arity = "dynamic_gather", 2
    traits = _MOVES
    axis: int

    def result_types(self) -> list[Shape]:
        x, indices = self.operand_types
        return [Shape(indices.shape, x.format)]

    def verify(self) -> None:
        x, indices = self.operand_types
        holds = indices.format is INT32 and indices.ndim == x.ndim
        holds = holds and max(x.ndim - 2, 0) <= self.axis < x.ndim
        others = (axis for axis in range(x.ndim) if axis != self.axis)
        holds = holds and all(x.shape[axis] == indices.shape[axis] for axis in others)
        self.require(holds, "one of the last two axes, and int32 indices that match on the others")

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, indices = operands
        return np.take_along_axis(x, indices % x.shape[self.axis], self.axis)


class Rotate(Op):
    """`np.roll` by a scalar, on an axis for which `can_rotate` holds."""

    opcode, arity = "rotate", 2
    traits = _MOVES
    axis: int

    def result_types(self) -> list[Shape]:
        return [self.operands[0].type]

    def verify(self) -> None:
        x, shift = self.operand_types
        holds = shift == Shape((), INT32) and can_rotate(x, self.axis)
        self.require(holds, "an int32 shift, and an axis of one vreg or of whole vregs")

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, shift = operands
        return np.roll(x, int(shift), self.axis)


def can_rotate(kind: Shape, axis: int) -> bool:
    """Whether `axis` runs along lanes or sublanes, within one vreg or over whole ones."""
    width = {-1: LANES, -2: SUBLANES}.get(axis - kind.ndim)
    if width is None or axis < 0:
        return False
    return kind.shape[axis] <= width or kind.shape[axis] % width == 0


class Alu(Cast):
    """One function of the ALU, on words. `legalize` makes these of all elementwise ops."""

    opcode, variadic = "alu", True
    traits = _PURE
    function: alu.Function

    def evaluate(self, *operands: HostArray) -> HostArray:
        words = (
            x.astype(v.type.format.wide.dtype) for x, v in zip(operands, self.operands, strict=True)
        )
        return alu_arrays.apply(self.function, *words).view(self.format.wide.dtype)

    @property
    def scalar_function(self) -> str:
        return self.function.name


class Widen(Cast):
    """A cast that keeps each word as it is."""

    opcode = "widen"
    traits = _PURE


class MxuPass(Dot):
    """A dot that takes one pass of the MXUs. `legalize` makes one or several of each dot."""

    formats: tuple[Format, ...]  # in which the MXU takes the operands
    rows_per_cycle: int
    useful: bool  # or else it multiplies the low terms of f32 operands
    weights_transposed: bool = False  # its weights come from a WeightTranspose


class WeightTranspose(Transpose):
    """A transpose that the MXU's weight port does, for the pass that follows."""

    opcode = "weight_transpose"
    traits = _PURE


class WeightCast(Alu):
    """A cast of integers to floats that the MXU's weight port does, for the pass that follows."""

    opcode = "weight_cast"


class Branch(Op):
    """Goes to the basic block `target` if its operand holds or, with `unless`, if it does not."""

    opcode = "branch"
    traits = _EFFECT | {Trait.TERMINATOR}
    unless: bool
    target: int


class Move(Op):
    """Copies a value. With `carried`, its result is a variable that a branch or a loop sets."""

    opcode = "move"
    traits = _PURE
    carried: bool
