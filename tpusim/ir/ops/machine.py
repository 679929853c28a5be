"""Ops that only a kernel has: those on its memories, and those that the VLIW compiler makes."""

import numpy as np

from tpusim.errors import Error
from tpusim.ir.graph import Op
from tpusim.ir.ops.data_movement import Transpose
from tpusim.ir.ops.dots import Dot
from tpusim.ir.ops.elementwise import Cast, in_own_format
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, Format, HostArray

_PURE = frozenset({Trait.KERNEL_ONLY})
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


class DmaStart(Op):
    """Its windows are the source, the target and the semaphore. Its operand enables it."""

    opcode = "dma_start"
    traits = _EFFECT
    manual: bool | None = None  # whether it is the kernel's own, and not the pipeline's
    steps_ahead: int | None = None


class DmaWait(Op):
    """Its window is the semaphore, and its operand enables it."""

    opcode = "dma_wait"
    traits = _EFFECT | {Trait.TERMINATOR}


class Signal(Op):
    """Adds to a semaphore. It takes the amount, and perhaps the core."""

    opcode, variadic = "signal", True
    traits = _EFFECT


class Wait(Op):
    """Takes an amount from a semaphore, once that holds as much."""

    opcode = "wait"
    traits = _EFFECT | {Trait.TERMINATOR}


class Check(Op):
    """Faults unless its window is in bounds."""

    opcode, arity = "check", 0
    traits = _EFFECT | {Trait.IGNORES_ZERO_SIGN}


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
        shifts = np.arange(0, 32, 4, np.uint32)[:, None]
        nibbles = bits.reshape(-1, 1, shape[-1]) >> shifts[: source.bits // 4] & 15
        fields = nibbles.reshape(-1, fmt.bits // 4, shape[-1]) << shifts[: fmt.bits // 4]
        joined: HostArray = fields.sum(1, f"u{fmt.itemsize}")
        return joined.view(fmt.dtype).reshape(shape)


class Alu(Cast):
    """One function of the ALU, on words. `legalize` makes these of all elementwise ops."""

    opcode, variadic = "alu", True
    traits = _PURE
    function: alu.Function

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
