"""Compiles a kernel: pipeline, legalize, flatten, then lower, order, allocate and schedule."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.compiler.vliw.backend import Backend
from tpusim.compiler.vliw.basic_blocks import ControlFlowGraph, flatten
from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.legalize import legalize
from tpusim.compiler.vliw.pipeline import pipeline
from tpusim.compiler.vliw.stall_causes import cycle_causes
from tpusim.compiler.vliw.symbols import Symbols, plan_buffers
from tpusim.core import isa
from tpusim.core.assembly import bundle_lines
from tpusim.core.units import CAUSES, units_of
from tpusim.errors import Error, format_bytes
from tpusim.ir import Buffer, Kernel, Operand, Space, ops
from tpusim.structs import Struct, StructArray

MAX_SEMAPHORES = 1024
_MAX_VMEM_BYTES = 1 << 37  # a row address has 31 bits


class BlockExtent(Struct):
    """Where a basic block's instructions are in the code, and how long it takes."""

    first: int
    end: int
    cycles: int


def basic_block_numbers(extents: StructArray[BlockExtent]) -> NDArray[np.int64]:
    """The basic block that each instruction is in."""
    return np.repeat(np.arange(len(extents)), extents["end"] - extents["first"])


def issue_cycles(code: isa.Code, extents: StructArray[BlockExtent]) -> NDArray[np.int64]:
    """When each instruction issues, with the basic blocks laid end to end."""
    starts = np.cumsum(extents["cycles"]) - extents["cycles"]
    issued: NDArray[np.int64] = starts[basic_block_numbers(extents)] + code["cycle"]
    return issued


@dataclass(frozen=True)
class Program:
    """What every core runs for one kernel."""

    kernel: Kernel
    chip: Chip
    cfg: ControlFlowGraph
    symbols: Symbols
    parameters: list[int]  # the registers that take a span's arguments
    remaining_sreg: int  # counts a span's steps down, this one included
    staged: dict[Operand, tuple[Buffer, int]]  # buffers, and the register that counts their blocks
    code: isa.Code  # basic block by basic block, each in order of issue
    basic_blocks: StructArray[BlockExtent]
    vmem_limit_bytes: int

    def sregs(self, span: Span, chip_index: int | None = None) -> NDArray[np.int32]:
        """The scalar registers at the start, as (word, poison)."""
        sregs = np.zeros((len(self.symbols.initial_sregs), 2), np.int32)
        sregs[:, 0] = self.symbols.initial_sregs
        sregs[[self.remaining_sreg, *self.parameters], 0] = span.steps, *span.arguments(self.kernel)
        if self.symbols.chip_sreg is not None:
            sregs[self.symbols.chip_sreg, 0] = chip_index or 0
        return sregs

    @cached_property
    def basic_block_causes(self) -> NDArray[np.int64]:
        """The cycles of each basic block, by cause."""
        lengths, numbers = self.basic_blocks["cycles"], np.arange(len(self.basic_blocks))
        issued = issue_cycles(self.code, self.basic_blocks)
        causes = cycle_causes(self.code, issued, lengths.sum(), self.chip, units_of(self.chip))
        bins = np.repeat(numbers * len(CAUSES), lengths) + causes
        return np.bincount(bins, minlength=len(numbers) * len(CAUSES)).reshape(-1, len(CAUSES))

    def assembly(self) -> str:
        lines = []
        for number, (first, end, cycles) in enumerate(self.basic_blocks.tolist()):
            lines += [f"piece {number}, {cycles} cycles", *bundle_lines(self.code[first:end])]
        return "\n".join(lines)


def compile_kernel(kernel: Kernel, chip: Chip, precision: str) -> Program:
    limit_bytes = kernel.vmem_limit_bytes or chip.vmem_limit_bytes
    if limit_bytes > chip.vmem_bytes:
        raise Error(
            f"{kernel.name} asks for {format_bytes(limit_bytes)} of VMEM and a core of {chip.name} "
            f"has {format_bytes(chip.vmem_bytes)}; lower vmem_limit_bytes"
        )
    limit_bytes = min(limit_bytes, _MAX_VMEM_BYTES)
    plan_buffers(kernel).require_fit(kernel.name, limit_bytes, chip.vmem_bytes)

    pipelined = pipeline(kernel)
    region = legalize(pipelined.region, chip, precision)
    cfg = flatten(region)
    symbols = Symbols(kernel, pipelined, cfg, chip.cores)
    parameters = [symbols.sreg(value) for value in region.parameters]
    (loop,) = (op for op in region.ops if isinstance(op, ops.Loop))
    remaining, *counts = map(symbols.sreg, loop.regions[0].parameters)
    buffered = zip((x for x in pipelined.buffers if x.depth), counts, strict=False)
    staged = {operand: (pipelined.buffers[operand], count) for operand, count in buffered}
    _require_fit(kernel, chip, symbols)
    symbols.vmem.require_fit(kernel.name, limit_bytes, chip.vmem_bytes)

    backend = Backend(chip, units_of(chip), symbols, remaining)
    streams, lengths, spill_tiles = zip(*map(backend.compile, cfg.basic_blocks), strict=True)
    symbols.vmem.reserve("spills", "vregs set aside", max(spill_tiles))
    symbols.vmem.require_fit(kernel.name, limit_bytes, chip.vmem_bytes)

    ends = np.cumsum([len(code) for code in streams]).tolist()
    extents = BlockExtent.from_rows(list(zip([0, *ends], ends, lengths, strict=False)))
    code = isa.concatenate(list(streams))
    return Program(
        kernel, chip, cfg, symbols, parameters, remaining, staged, code, extents, limit_bytes
    )


def _require_fit(kernel: Kernel, chip: Chip, symbols: Symbols) -> None:
    for space, capacity in ((Space.SMEM, chip.smem_bytes), (Space.CMEM, chip.cmem_bytes)):
        held = [buffer for buffer in symbols.buffers if buffer.space is space]
        needed = sum(buffer.type.size * buffer.type.format.itemsize for buffer in held)
        if needed > capacity:
            raise Error(
                f"{kernel.name} needs {format_bytes(needed)} of {space.name} for "
                f"{', '.join(buffer.name for buffer in held)}, and {chip.name} has "
                f"{format_bytes(capacity) if capacity else 'none'}; use less, or another chip"
            )
    if symbols.words[Space.SEMAPHORE] > MAX_SEMAPHORES:
        raise Error(f"{kernel.name} uses more than {MAX_SEMAPHORES} semaphores; share some")
