"""Takes one basic block from ops to bundles: lower, order, allocate, schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpusim.chips import Chip
from tpusim.compiler.vliw.alias_analysis import Cells, memory_cells
from tpusim.compiler.vliw.basic_blocks import BasicBlock
from tpusim.compiler.vliw.instruction_order import Indices, by_time, dependences_of, order
from tpusim.compiler.vliw.lower import lower
from tpusim.compiler.vliw.register_allocator import allocate
from tpusim.compiler.vliw.scheduler import schedule
from tpusim.compiler.vliw.symbols import Symbols
from tpusim.core import isa
from tpusim.core.units import Units
from tpusim.ir import Value, Window

# Instructions for each vreg. The first suits softmax; long chains of arithmetic need more.
_LOOKAHEADS = (6, 24, 96)
_CLOSE_ENOUGH = 1.1  # times the length with unlimited vregs
_SLOW = [isa.EUP, isa.PERMUTE, isa.REDUCE, isa.TRANSPOSE]


class Bundles(NamedTuple):
    code: isa.Code
    cycles: int
    spill_tiles: int


@dataclass(frozen=True)
class Backend:
    chip: Chip
    units: Units
    symbols: Symbols
    spill_slots: dict[Value, Window]
    remaining_sreg: int

    def compile(self, basic_block: BasicBlock) -> Bundles:
        stream = lower(basic_block, self.chip, self.symbols, self.spill_slots)
        code = stream.code()
        if not len(code):
            return Bundles(code, 1, 0)
        # So that a fault can name its grid step.
        code["c"][(code["op"] > isa.SCALAR) & (code["op"] < isa.LOAD)] = self.remaining_sreg
        cells = memory_cells(code)
        if code["op"].max() < isa.LOAD:
            best = self._bundled(code, cells, 0)
        else:
            candidates = self._candidates(
                code, cells, self.symbols.vmem.tiles + stream.scratch_tiles
            )
            best = min(candidates, key=lambda bundles: bundles.cycles)
        in_order = isa.take(best.code, np.argsort(best.code["cycle"], kind="stable"))
        return Bundles(in_order, best.cycles, stream.scratch_tiles + best.spill_tiles)

    def _candidates(self, code: isa.Code, cells: Cells, first_spill: int) -> Iterator[Bundles]:
        """Schedules from orders that overlap more and more work, until that stops paying."""

        def allocated(ordered: Indices) -> Bundles:
            return self._bundled(*allocate(code, cells, ordered, self.chip.vregs, first_spill))

        dependences, mxu = dependences_of(code, cells), np.flatnonzero(code["op"] >= isa.WEIGHTS)
        mxu = mxu[np.argsort(code["cycle"][mxu], kind="stable")]
        # A trial with unlimited vregs shows how far the pushes run ahead of the pops. Ordered by
        # those times, the real vregs are shared as the machine will use them.
        ordered = order(code, dependences, mxu)
        trial, ideal = self._schedule(code, cells, ordered)
        mxu = mxu[np.argsort(trial[mxu], kind="stable")]
        if not np.bincount(code["op"], minlength=len(isa.OPCODES))[_SLOW].any():
            yield (last := allocated(order(code, dependences, mxu) if len(mxu) else ordered))
            if last.cycles <= _CLOSE_ENOUGH * ideal:
                return
        ordered = order(code, dependences, mxu, spread=True)
        for lookahead in _LOOKAHEADS:
            trial, _ = self._schedule(code, cells, ordered, lookahead * self.chip.vregs)
            yield (last := allocated(by_time(code, dependences, ordered, trial, self.units)))
            if last.cycles <= _CLOSE_ENOUGH * ideal or last.spill_tiles:
                return

    def _bundled(self, code: isa.Code, cells: Cells, spill_tiles: int) -> Bundles:
        code["cycle"], length = self._schedule(code, cells, np.arange(len(code), dtype=np.int32))
        return Bundles(code, length, spill_tiles)

    def _schedule(
        self, code: isa.Code, cells: Cells, ordered: Indices, lookahead: int = 0
    ) -> tuple[Indices, int]:
        windows, sregs = self.symbols.windows, len(self.symbols.initial_sregs)
        return schedule(code, cells, ordered, self.chip, self.units, windows, sregs, lookahead)
