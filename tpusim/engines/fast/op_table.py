"""Turns a program into the table that the value pass runs: a row for each op on blocks.

Buffers and blocks lie in one *arena* of words, row-major. Rows have the instruction format, and
control instructions are the machine's own; in the others, registers are numbers of blocks.

The multiple buffering of an operand that only the pipeline copies is *collapsed*: its slots share
one place, and its blocks are fetched when they are waited for. That halves the arena, and a block
is used while it is in the host's cache.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tpusim.compiler.vliw.basic_blocks import BasicBlock, is_vector
from tpusim.compiler.vliw.program import Program
from tpusim.core import isa
from tpusim.errors import Error
from tpusim.ir import Buffer, Op, Space, Value, Window, ops
from tpusim.ir.types import row_major
from tpusim.memory import windows as layout
from tpusim.memory.layout import as_matrices, ceil_div
from tpusim.numerics import alu
from tpusim.numerics.gemm import workspace_words
from tpusim.numerics.reduction import accumulator_count
from tpusim.structs import Struct, StructArray

# Besides the machine's LOAD, STORE, SPLAT, IOTA, VECTOR and REDUCE:
BEGIN = isa.POP + 1  # a basic block starts
ALIAS = isa.POP + 2  # another name for a block
COPY = isa.POP + 3  # a strided copy
DOT = isa.POP + 4
BITCAST = isa.POP + 5  # from the format `imm`
GATHER = isa.POP + 6  # by the indices `b`, or else a rotate by `s`

MAY_VIEW = 1  # a flag of a load: the block may stay where it is
DEFERRED = 1 << 16  # a flag of a window: its DMA is carried out at its wait

RANK = 12  # the most dimensions of a strided copy
SOURCE, TARGET = range(2)

_ALIGNMENT = 16  # words in a cache line
_IN_ARENA = (Space.VMEM, Space.SMEM, Space.CMEM)
_Copy = ops.Broadcast | ops.Slice | ops.Transpose | ops.Concatenate


class Block(Struct):
    """An array value, in the arena."""

    start: int
    own: int  # its own storage; `start` differs while it is a view of a buffer
    size: int
    rows: int
    columns: int
    poisoned: int


class Strides(Struct):
    """A slice, broadcast or transpose of a block, or part of a concatenation, as a strided copy."""

    rank: int
    sizes: Annotated[NDArray[np.int64], (RANK,)]  # the last dimension first
    firsts: Annotated[NDArray[np.int64], (2,)]  # in the source and in the target
    steps: Annotated[NDArray[np.int64], (2, RANK)]


@dataclass(frozen=True)
class Table:
    code: isa.Code
    windows: StructArray[layout.Window]
    strides: StructArray[Strides]
    blocks: StructArray[Block]
    numbers: dict[Value, int]  # of the blocks
    places: dict[Buffer, slice]  # in the arena
    buffer_starts: NDArray[np.int64]  # by buffer number; the last is room for a row of HBM
    arena_words: int
    idle_words: int  # of the arena, which are touched only by poison
    workspace_words: int


def build_table(program: Program) -> Table:
    builder = _TableBuilder(program)
    firsts = []
    for basic_block in program.cfg.basic_blocks:
        firsts.append(len(builder.rows))
        builder.basic_block(basic_block)
    code = isa.as_code(np.array(builder.rows, np.int32))
    branches = code["op"] == isa.BRANCH
    code["imm"][branches] = np.array([*firsts, len(code)])[code["imm"][branches]]
    dmas = (op for op in program.symbols.ops if isinstance(op, ops.DmaStart))
    widest = max((end.sizes[-1] for dma in dmas for end in dma.windows[:2]), default=1)
    starts = [*(place.start for place in builder.places.values()), builder.reserve(widest)]
    return Table(
        code,
        _collapsed_windows(program, builder.collapsed),
        Strides.from_rows(builder.strides),
        Block.from_rows(builder.blocks),
        builder.numbers,
        builder.places,
        np.array(starts, np.int64),
        builder.used,
        builder.idle,
        builder.workspace,
    )


def _collapsed_windows(program: Program, collapsed: set[Buffer]) -> StructArray[layout.Window]:
    symbols = program.symbols
    windows = symbols.windows.copy()
    for op in symbols.ops:
        for number, window in enumerate(op.windows, symbols.first_window[op]):
            if window.buffer in collapsed:
                windows["starts"][number, windows["first_axis"][number]] = symbols.sreg(0)
                if isinstance(op, ops.DmaStart) and window.buffer.role == "input":
                    windows["flags"][number] |= DEFERRED
    return windows


class _TableBuilder:
    def __init__(self, program: Program) -> None:
        self.symbols, self.program = program.symbols, program
        self.rows: list[list[int]] = []
        self.blocks: list[tuple[int, ...]] = []
        self.strides: list[tuple[object, ...]] = []
        self.numbers: dict[Value, int] = {}
        self.used = self.idle = self.workspace = 0
        self.free: defaultdict[int, list[int]] = defaultdict(list)  # starts, by size
        self.collapsed = {
            buffer
            for operand, (buffer, _) in program.staged.items()
            if not self.symbols.watched & {buffer, operand.array}
        }
        self.places: dict[Buffer, slice] = {}
        spill_slots = {slot.buffer for slot in self.symbols.spill_slots.values()}
        for buffer in self.symbols.buffers:
            size = self.symbols.stored_type(buffer).size // (
                buffer.type.shape[0] if buffer in self.collapsed else 1
            )
            size = size if buffer.space in _IN_ARENA and buffer not in spill_slots else 0
            start = self.reserve(size)
            self.places[buffer] = slice(start, start + size)
        self.shared = set(program.cfg.shared)
        for value in program.cfg.shared:
            self.define(value, self.reserve(value.type.size))

    def reserve(self, size: int, *, idle: bool = False) -> int:
        if self.free[size] and not idle:
            return self.free[size].pop()
        start = self.used
        self.used += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        self.idle += size if idle else 0
        return start

    def define(self, value: Value, start: int) -> None:
        _, rows, columns = as_matrices(value.type.shape)
        self.numbers[value] = len(self.blocks)
        self.blocks.append((start, start, value.type.size, rows, columns, 0))

    def basic_block(self, basic_block: BasicBlock) -> None:
        owner: dict[Value, Value] = {}  # the block whose words a block uses
        last_use: dict[Value, int] = {}
        for place, op in enumerate(basic_block):
            is_alias = isinstance(op, ops.Widen | ops.Reshape)
            if is_alias and self.shared.isdisjoint((op.result, op.operands[0])):
                owner[op.result] = owner.get(op.operands[0], op.operands[0])
            last_use.update({owner.get(x, x): place for x in op.operands})

        self.add_row({"op": BEGIN})
        expiring = defaultdict(list)
        for place, op in enumerate(basic_block):
            fields = {"source": self.symbols.sources[op]}
            if not is_vector(op):
                self.add_row(self.symbols.control_fields(op) | fields)
                continue
            for result in op.results:
                if result in owner:
                    fields["op"] = ALIAS
                    self.define(result, 0)
                elif result not in self.shared:
                    live = basic_block[place : last_use.get(result, place) + 1]
                    views = isinstance(op, ops.Load) and _can_view(op.windows[0], live)
                    start = self.reserve(result.type.size, idle=views)
                    self.define(result, start)
                    if views:
                        fields["flags"] = MAY_VIEW
                    else:
                        expiring[last_use.get(result, place)].append((result.type.size, start))
                fields["dst"] = self.numbers[result]
            for row in self.rows_of(op):
                self.add_row(row | fields)
            for size, start in expiring[place]:
                self.free[size].append(start)

    def add_row(self, fields: dict[str, int]) -> None:
        self.rows.append([fields.get(*entry) for entry in zip(isa.FIELDS, isa.BLANK, strict=True)])

    def rows_of(self, op: Op) -> Iterator[dict[str, int]]:
        if isinstance(op, ops.Broadcast) and op.operands[0].is_scalar:
            yield dict(op=isa.SPLAT, s=self.symbols.sreg(op.operands[0]))
            return
        blocks = [self.numbers[operand] for operand in op.operands if not operand.is_scalar]
        sources = dict(zip("abc", blocks, strict=False))
        if isinstance(op, ops.Iota):
            shape, axis = op.result.type.shape, op.axis
            yield dict(op=isa.IOTA, imm=shape[axis], stride=math.prod(shape[axis + 1 :]))
        elif isinstance(op, ops.Load | ops.Store):
            opcode = isa.LOAD if isinstance(op, ops.Load) else isa.STORE
            yield dict(op=opcode, imm=self.symbols.first_window[op], **sources)
        elif isinstance(op, ops.Dot):
            (m, k), n = op.operands[0].type.shape, op.result.type.shape[1]
            size = self.program.chip.mxu_size
            self.workspace = max(self.workspace, workspace_words(m, k, n, size))
            yield dict(op=DOT, imm=size, format=op.result.type.format.code, **sources)
        elif isinstance(op, ops.Reduce):
            shape, axis = op.operands[0].type.shape, op.axis
            width, inner = accumulator_count(axis, len(shape)), math.prod(shape[axis + 1 :])
            self.workspace = max(self.workspace, width * inner)
            extents = dict(rows=shape[axis], lanes=width, stride=inner)
            yield dict(op=isa.REDUCE, imm=op.function.code, **extents, **sources)
        elif isinstance(op, ops.BitcastRows):
            self.workspace = max(self.workspace, 2 * op.result.type.shape[-1])
            source = op.operands[0].type.format
            yield dict(op=BITCAST, imm=source.code, format=op.format.code, **sources)
        elif isinstance(op, ops.DynamicGather | ops.Rotate):
            shift = self.symbols.sreg(op.operands[1]) if isinstance(op, ops.Rotate) else isa.NONE
            yield dict(op=GATHER, lane=op.axis == op.result.type.ndim - 1, s=shift, **sources)
        elif isinstance(op, _Copy):
            for part, (block, strides) in enumerate(zip(blocks, _strided_copies(op), strict=True)):
                self.strides.append(strides)
                yield dict(op=COPY, a=block, imm=len(self.strides) - 1, at=part)
        else:
            function = op.function if isinstance(op, ops.Alu) else alu.function("copy")
            yield dict(op=isa.VECTOR, imm=function.code, **sources)


def _can_view(window: Window, while_live: list[Op]) -> bool:
    """Whether a window is contiguous, and its buffer stays as it is while it is in use."""
    first = next((axis for axis, size in enumerate(window.sizes) if size > 1), len(window.sizes))
    contiguous = window.sizes[first + 1 :] == window.buffer.type.shape[first + 1 :]
    stores = (op for op in while_live if isinstance(op, ops.Store))
    contiguous = contiguous and window.view is None
    return contiguous and all(op.windows[0].buffer is not window.buffer for op in stores)


def _strided_copies(op: _Copy) -> Iterator[tuple[object, ...]]:
    """A `Strides` row for each operand."""
    shape, placed = op.result.type.shape, 0
    for operand in op.operands:
        own = operand.type.shape
        sizes, first, steps, offset = shape, 0, list(row_major(own)), 0
        if isinstance(op, ops.Broadcast):
            steps = [step if size > 1 else 0 for step, size in zip(steps, own, strict=True)]
        elif isinstance(op, ops.Transpose):
            steps = [steps[axis] for axis in op.axes]
        elif isinstance(op, ops.Slice):
            first = int(np.dot(op.starts, steps))
            steps = np.multiply(op.steps, steps).tolist()
        else:
            axis = op.axis
            sizes, offset, placed = own, placed * row_major(shape)[axis], placed + own[axis]
        axes = [axis for axis, size in enumerate(sizes) if size > 1][::-1] or [0]
        if len(axes) > RANK:
            raise Error(f"{op.source}: a block can have {RANK} dimensions above 1, not {len(axes)}")
        padded = [
            [values[axis] for axis in axes] + [0] * (RANK - len(axes))
            for values in (sizes, steps, row_major(shape))
        ]
        yield len(axes), padded[0], (first, offset), padded[1:]
