"""A program's symbol table: numbers its ops, registers and windows, and places its buffers."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tpusim.compiler.vliw.addresses import skipped_lanes
from tpusim.compiler.vliw.basic_blocks import ControlFlowGraph
from tpusim.compiler.vliw.pipeline import Pipelined
from tpusim.compiler.vliw.window_flags import access_flags
from tpusim.core import isa
from tpusim.ir import Buffer, Kernel, Op, Shape, Source, Space, Value, View, Window, ops
from tpusim.ir.memory_effects import replicated_outputs, spans_chips
from tpusim.memory import pipes, windows
from tpusim.memory.layout import LANES, MAX_RANK, ceil_div, hbm_tile_rows, strip_tiles
from tpusim.memory.poison import site_tag
from tpusim.memory.vmem import VmemPlan
from tpusim.numerics import alu
from tpusim.numerics.formats import INT32, Format

_COPY = alu.function("copy").code
CONTROL_OPCODES = {
    ops.Branch: isa.BRANCH,
    ops.DmaStart: isa.DMA_START,
    ops.DmaWait: isa.DMA_WAIT,
    ops.Signal: isa.SIGNAL,
    ops.Wait: isa.WAIT,
    ops.ChipIndex: isa.SCALAR,
    ops.Check: isa.CHECK,
    ops.Print: isa.PRINT,
    ops.Load: isa.SCALAR_LOAD,
    ops.Store: isa.SCALAR_STORE,
}


def plan_buffers(kernel: Kernel) -> VmemPlan:
    """The VMEM that a kernel's blocks and scratch take, which is known before it is compiled."""
    plan = VmemPlan()
    for operand in kernel.operands:
        block, depth = operand.block, max(operand.depth, 1)
        if block is not operand.array and block.space is Space.VMEM:
            contents = f"{block.role}, {depth} x {block.type}"
            plan.place(block.name, contents, block.type.shape, block.type.format, depth)
    for buffer in kernel.scratch:
        if buffer.space is Space.VMEM:
            kind = buffer.type
            plan.place(buffer.name, f"{buffer.role}, {kind}", kind.shape, kind.format)
    return plan


class Symbols:
    def __init__(
        self, kernel: Kernel, pipelined: Pipelined, cfg: ControlFlowGraph, cores: int
    ) -> None:
        self.vmem = VmemPlan()
        self.words: Counter[Space] = Counter()  # taken in SMEM, in CMEM and of the semaphores
        self.buffers: dict[Buffer, int] = {}
        self.bases: dict[Buffer, int] = {}
        self.moved: Mapping[Buffer, Space] = {}  # arrays that the memory plan keeps on the chip
        self.ops = list(dict.fromkeys(op for block in cfg.basic_blocks for op in block))
        self.sources = {op: number for number, op in enumerate(self.ops)}
        self.sites: dict[tuple[Buffer, Source | None], int] = {}
        self.initial_sregs: list[int] = []
        self._sregs: dict[Value | int, int] = {}
        self._patterns: dict[bytes, int] = {}

        for operand, staged in pipelined.buffers.items():
            self.declare(staged, operand.block.type, max(operand.depth, 1))
        for buffer in kernel.scratch:
            self.declare(buffer)
        for number, operand in enumerate(kernel.operands):
            self.buffers[operand.array], self.bases[operand.array] = len(self.buffers), number
        self.aliased = {kernel.inputs[i].array: kernel.outputs[o].array for i, o in kernel.aliases}
        for buffer in (window.buffer for op in self.ops for window in op.windows):
            if buffer not in self.buffers:
                self.declare(buffer)

        # Each block that the pipeline writes back has a mark, which its write-back sets.
        self.visits: dict[Buffer, int] = {}
        self.output_blocks = 0
        for out in (out for out in kernel.outputs if out.is_tiled):
            self.visits[out.array] = self.output_blocks
            self.output_blocks += math.prod(map(ceil_div, out.array.type.shape, out.block_sizes))

        self._narrowest: dict[Buffer, Format] = {}
        self._views: dict[View | None, int] = {None: 0}
        for window in (window for op in self.ops for window in op.windows if window.view):
            self._views.setdefault(window.view, len(self._views))
            fmt, buffer = window.type.format, window.buffer
            if buffer.space is Space.VMEM and fmt.bits < self.stored_type(buffer).format.bits:
                self._narrowest[buffer] = fmt

        remote = [op for op in self.ops if isinstance(op, ops.DmaStart) and op.is_remote]
        fences = (op for op in self.ops if isinstance(op, ops.DmaStart) and op.fence)
        # A fence takes the pipes of the copy before it, and so ends after that.
        self._fenced: dict[Op, Op] = {op: self._copy_before(op) for op in fences}
        self._reached = dict.fromkeys(w.buffer for op in remote for w in op.windows[1:])
        self.spans_chips = spans_chips(kernel)
        self._skips_device_barrier = kernel.skips_device_barrier
        self.reads_chip_index = any(isinstance(op, ops.ChipIndex) for op in self.ops)
        self._chip_index = Value(Shape((), INT32))  # its register is set before the run
        self.chip_sreg = self.sreg(self._chip_index) if self.reads_chip_index else None
        # Whether values depend on time, or one core's values on another's.
        self.needs_lockstep = bool(remote) or any(
            isinstance(op, ops.Signal)
            or (isinstance(op, ops.Load) and op.windows[0].buffer.is_semaphore)
            for op in self.ops
        )

        # Memory that cores could race on has a cell of history for each part of each row.
        copies = [op.windows[:2] for op in self.ops if isinstance(op, ops.DmaStart) and op.manual]
        shared = [b for b in self.buffers if b.space is Space.CMEM or b in self.aliased.values()]
        shared += [out.array for out in kernel.outputs if not out.is_tiled]
        self.cells: dict[Buffer, int] = {}
        self.cell_count = 0
        for buffer in dict.fromkeys(shared):
            self.cells[buffer] = self.cell_count
            self.cell_count += cell_count(buffer)
        self._core_cells: dict[Buffer, int] = {}
        for buffer in (b for b in self._reached if b.space in (Space.VMEM, Space.SMEM)):
            self._core_cells[buffer] = cell_count(replace(buffer, type=self.stored_type(buffer)))
            self.cells[buffer] = self.cell_count
            self.cell_count += cores * self._core_cells[buffer]
        copied = (window.buffer for ends in copies for window in ends)
        self.watched = {*copied, *shared, *self.aliased} - replicated_outputs(kernel, cores)
        # SMEM that the timing pass cannot fill, because its contents are computed elsewhere.
        self.opaque = {
            op.windows[1].buffer
            for op in self.ops
            if isinstance(op, ops.DmaStart) and not self._is_fixed(op.windows[0].buffer)
        }

        self.first_window: dict[Op, int] = {}
        records: list[tuple[object, ...]] = []
        for op in self.ops:
            self.first_window[op] = len(records)
            records += (self._window_record(op, side) for side in range(len(op.windows)))
        self.windows = windows.Window.from_rows(records)
        # Where in VMEM the blocks that pass between basic blocks are kept.
        self.spill_slots = {value: self._spill_slot(value) for value in cfg.shared}

    def with_arrays_in(self, moved: Mapping[Buffer, Space]) -> "Symbols":
        """A copy in which these arrays are on the chip, so that their DMAs take other pipes."""
        other = copy.copy(self)
        other.moved, other.windows = moved, self.windows.copy()
        for op in (op for op in self.ops if isinstance(op, ops.DmaStart)):
            first = self.first_window[op]
            other.windows["route"][first : first + 2] = _route(other._spaces(op))
        return other

    def counting_copies(self) -> "Symbols":
        """A copy in which every wait takes one whole DMA, whatever their sizes."""
        other = copy.copy(self)
        other.windows = self.windows.copy()
        other.windows["unit_bytes"] = 0
        return other

    def stored_type(self, buffer: Buffer) -> Shape:
        """A buffer as the fast engine keeps it: in the narrowest format that it is seen in."""
        if (fmt := self._narrowest.get(buffer)) is None:
            return buffer.type
        *leading, rows, columns = buffer.type.shape
        return Shape((*leading, rows * buffer.type.format.bits // fmt.bits, columns), fmt)

    def _copy_before(self, fence: Op) -> Op:
        earlier = (self.ops[at] for at in reversed(range(self.sources[fence])))
        return next(op for op in earlier if isinstance(op, ops.DmaStart))

    def _spaces(self, op: Op) -> list[Space]:
        return spaces_of(self._fenced.get(op, op), self.moved)

    def _is_fixed(self, buffer: Buffer) -> bool:
        return buffer.space is Space.HBM and buffer.role == "input" and buffer not in self.aliased

    def declare(self, buffer: Buffer, block: Shape | None = None, depth: int = 1) -> None:
        """Place a buffer, which may be a stack of `depth` blocks."""
        self.buffers[buffer], kind = len(self.buffers), block or buffer.type
        if buffer.space is Space.VMEM:
            contents = f"{buffer.role}, {depth} x {kind}" if block else f"{buffer.role}, {kind}"
            self.bases[buffer] = self.vmem.place(
                buffer.name, contents, kind.shape, kind.format, depth
            )
        else:
            space = Space.SEMAPHORE if buffer.space is Space.DMA_SEMAPHORE else buffer.space
            self.bases[buffer] = self.words[space]
            self.words[space] += buffer.type.size

    def _spill_slot(self, value: Value) -> Window:
        self.declare(buffer := Buffer("(value)", value.type, Space.VMEM, "temporary"))
        zero, shape = Value(Shape((), INT32), constant=0), value.type.shape
        return Window(buffer, (zero,) * len(shape), shape, tuple(range(len(shape))))

    def sreg(self, scalar: Value | int) -> int:
        """The register of a value or a constant word. Constants are set before the run."""
        if isinstance(scalar, Value) and scalar.constant is not None:
            scalar = scalar.constant
        if scalar not in self._sregs:
            self._sregs[scalar] = len(self.initial_sregs)
            self.initial_sregs.append(0 if isinstance(scalar, Value) else scalar)
        return self._sregs[scalar]

    def pattern(self, picks: NDArray[np.integer]) -> int:
        """The number of a shuffle's pattern."""
        padded = picks.astype(np.int8).tobytes().ljust(LANES, b"\xff")
        return self._patterns.setdefault(padded, len(self._patterns))

    def pattern_table(self) -> NDArray[np.int8]:
        return np.frombuffer(bytearray(b"".join(self._patterns)), np.int8).reshape(-1, LANES)

    def _window_record(self, op: Op, side: int) -> tuple[object, ...]:
        window = op.windows[side]
        buffer, (kind, strides) = window.buffer, window.seen
        memory, site, unused = self.aliased.get(buffer, buffer), 0, MAX_RANK - kind.ndim
        if isinstance(op, ops.Load):
            site = self.sites.setdefault((buffer, op.source), len(self.sites))
        is_flat = buffer.space in (Space.SMEM, Space.CMEM)  # its words suit every 32-bit format
        stored = kind.format if is_flat else self.stored_type(buffer).format
        tiled = buffer.type if window.view is None or kind.ndim < 3 else kind
        lengths = {axis: self.sreg(length) for axis, length in window.lengths}
        return (
            self.buffers[memory],
            buffer.space,
            *(kind.format.code, kind.format.bits, stored.code, stored.bits),
            buffer.type.shape[-1],
            self.bases[buffer],
            strip_tiles(buffer.type.shape, buffer.type.format),
            max(
                hbm_tile_rows(tiled.shape, tiled.format) * tiled.format.bits // kind.format.bits, 1
            ),
            self._flags(op, side),
            skipped_lanes(window) if isinstance(op, ops.Access) else 0,
            (op.unit_bytes or 0) if isinstance(op, ops.Dma) else 0,
            site_tag(site),
            _route(spaces := self._spaces(op)),
            _end_route(spaces, side),
            self.visits.get(buffer, isa.NONE),
            self.cells.get(memory, isa.NONE),
            self._core_cells.get(buffer, 0),
            self._views[window.view],
            unused,
            (1,) * unused + kind.shape,
            (0,) * unused + strides,
            (self.sreg(0),) * unused + tuple(map(self.sreg, window.starts)),
            (1,) * unused + window.sizes,
            [lengths.get(axis, isa.NONE) for axis in range(-unused, kind.ndim)],
        )

    def _flags(self, op: Op, side: int) -> int:
        buffer, flags = op.windows[side].buffer, access_flags(op, side)
        copies = isinstance(op, ops.DmaStart)
        is_trusted = isinstance(op, ops.DmaStart) and op.trusted
        conditions = {
            windows.WATCHED: buffer in self.watched and not is_trusted,
            windows.OPAQUE: buffer.space is not Space.SMEM or buffer in self.opaque,
            windows.REMOTE: buffer in self._reached,
            windows.UNGUARDED: self._skips_device_barrier and copies and flags & windows.WRITES,
        }
        return flags + sum(flag for flag, holds in conditions.items() if holds)

    def control_fields(self, op: Op) -> dict[str, int]:
        """The one instruction for an op that touches no vreg."""
        given = (self._chip_index,) if isinstance(op, ops.ChipIndex) else op.operands
        operands = [self.sreg(operand) for operand in given]
        fields = {"op": CONTROL_OPCODES.get(type(op), isa.SCALAR), "imm": self.first_window[op]}
        if isinstance(op, ops.Branch | ops.DmaStart | ops.DmaWait):
            fields["s"] = operands.pop()
        if isinstance(op, ops.Branch):
            fields.update(imm=op.target, flags=isa.UNLESS * op.unless)
        elif isinstance(op, ops.DmaStart | ops.Signal) and op.across:
            fields["flags"] = isa.ACROSS
        elif fields["op"] == isa.SCALAR:
            fields["imm"] = op.function.code if isinstance(op, ops.Alu) else _COPY
        if op.results:
            fields["dst"] = self.sreg(op.result)
        return fields | dict(zip("abc", operands, strict=False))


def cell_count(buffer: Buffer) -> int:
    return math.prod(buffer.type.shape[:-1]) * ceil_div(
        buffer.type.shape[-1], windows.cell_lanes(buffer.space)
    )


def spaces_of(op: Op, moved: Mapping[Buffer, Space]) -> list[Space]:
    """The memories of a copy's source and target."""
    return [moved.get(window.buffer, window.buffer.space) for window in op.windows[:2]]


def _end_route(spaces: list[Space], side: int) -> int:
    """An end of a copy between chips takes the pipe that it would if the other were in VMEM."""
    if side == 0:
        return _route([spaces[0], Space.VMEM])
    return _route([Space.VMEM, spaces[1]]) if side == 1 else 0


def _route(spaces: list[Space]) -> int:
    if Space.HBM in spaces:
        return pipes.HBM_ROUTE
    if Space.CMEM in spaces:
        return pipes.CMEM_WRITE_ROUTE if spaces[-1] is Space.CMEM else pipes.CMEM_READ_ROUTE
    return pipes.LOCAL_ROUTE
