"""The instruction set. A stream of instructions is one NumPy structured array.

`dst`, `a`, `b` and `c` are scalar registers in control instructions and vregs in the others; `s` is
always a scalar register. A register field that is not used holds NONE. docs/instructions.md says
what each instruction does with its fields.
"""

import numpy as np
from numpy.typing import NDArray

from tpusim.structs import Int32, Struct, StructArray

OPCODES = (
    *("scalar", "branch", "dma.wait", "wait", "print"),
    *("dma.start", "signal", "scalar.load", "scalar.store", "check"),
    *("load", "store", "transpose"),
    *("splat", "iota", "vector", "unpack", "pack", "shuffle", "eup", "permute", "reduce"),
    *("mxu.weights", "mxu.rows", "mxu.pop"),
)
# Kinds of instruction are ranges, so that a comparison tells them apart.
SCALAR = 0
BRANCH, DMA_WAIT, WAIT, PRINT = range(1, 5)  # these end a basic block, once all else has completed
DMA_START, SIGNAL, SCALAR_LOAD, SCALAR_STORE, CHECK = range(5, 10)  # these keep their order
LOAD, STORE, TRANSPOSE = range(10, 13)  # all from here on touch vregs, and these touch VMEM
SPLAT, IOTA, VECTOR, UNPACK, PACK, SHUFFLE, EUP, PERMUTE, REDUCE = range(13, 22)
WEIGHTS, ROWS, POP = range(22, 25)

# Flags. The last two only label loads and stores: those of a spill, and of a transpose's input.
LAST, SWITCH, UNLESS, SPILL, STAGED = 1, 2, 4, 8, 16
TRANSPOSED = 32  # of mxu.weights: the vreg's rows go to the MXU's columns
ACROSS = 64  # of dma.start and signal: the core that it names may be another chip's
NONE = -1

# With ACROSS, a core is named by its chip times this, plus 1 + its number, or 0 for the sender's.
CORES_PER_CHIP_ID = 256


class Instruction(Struct):
    dst: Int32
    a: Int32
    b: Int32
    c: Int32
    s: Int32
    op: Int32
    flags: Int32
    imm: Int32
    format: Int32
    unit: Int32
    row: Int32
    rows: Int32
    lane: Int32
    lanes: Int32
    at: Int32
    stride: Int32
    source: Int32  # the op that it came from, as an index into the program's list
    cycle: Int32  # when it issues, counted from the start of its basic block


Code = StructArray[Instruction]
FIELDS = tuple(Instruction.__annotations__)
BLANK = np.array([NONE] * 5 + [0] * (len(FIELDS) - 5), np.int32)


def as_table(code: Code) -> NDArray[np.int32]:
    """The same memory, a row for each instruction. NumPy moves rows faster than records."""
    return code.view(np.int32).reshape(len(code), len(FIELDS))


def as_code(table: NDArray[np.int32]) -> Code:
    return Instruction.view(table.reshape(-1))


def take(code: Code, indices: NDArray[np.integer]) -> Code:
    return as_code(as_table(code).take(indices, axis=0))


def concatenate(streams: list[Code]) -> Code:
    return as_code(np.concatenate([as_table(code) for code in streams]))
