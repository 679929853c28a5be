"""Ops that only a kernel has: those on its memories, and those that the VLIW compiler makes."""

from tpusim.errors import Error
from tpusim.ir.graph import Op
from tpusim.ir.ops.dots import Dot
from tpusim.ir.ops.elementwise import Cast
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics import alu
from tpusim.numerics.formats import Format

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
