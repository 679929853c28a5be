"""What each unit of a core does within each basic block, read from the static schedule."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tpusim.compiler.vliw.program import Program, basic_block_numbers, issue_cycles
from tpusim.core import isa
from tpusim.core.units import SLOTS, units_of

# The units after the MXUs: what kind of work each does, and its slots.
_UNITS = {
    "VPU": ("compute", ("vector",)),
    "XLU/EUP": ("compute", ("xlu", "transpose", "eup")),
    "Load/store": ("memory", ("load", "store")),
    "Scalar": ("compute", ("scalar", "dma")),
}


class Burst(NamedTuple):
    """A stretch of one unit's work, in cycles from its basic block's start."""

    unit: int
    start: int
    end: int
    busy: int
    op: int  # the one with the most instructions in it


class Activity:
    """An MXU is busy while rows enter it, and another unit while it holds an issue slot."""

    def __init__(self, program: Program) -> None:
        code, core, blocks = program.code, units_of(program.chip), program.basic_blocks
        self.lengths = blocks["cycles"]
        self.units = {f"MXU {number}": "compute" for number in range(program.chip.mxus)}
        self.units |= {name: kind for name, (kind, _) in _UNITS.items()}

        slots, names = core.slot[code["op"]], list(self.units)
        unit_of_slot = np.full(len(SLOTS), -1)
        for name, (_, own) in _UNITS.items():
            unit_of_slot[list(map(SLOTS.index, own))] = names.index(name)
        launches = (code["op"] == isa.ROWS) & (code["flags"] & isa.LAST != 0)
        streaming = -(-code["rows"] // np.maximum(code["imm"], 1))
        self._program, self._unit = program, np.where(launches, code["unit"], unit_of_slot[slots])

        # With the basic blocks end to end, `before` is a running sum of each unit's busy cycles.
        self.offsets = np.cumsum(self.lengths) - self.lengths
        basic_block = basic_block_numbers(blocks)
        held = np.where(launches, streaming, core.period_cycles[slots])
        self._starts = issue_cycles(code, blocks)
        self._ends = np.minimum(self._starts + held, (self.offsets + self.lengths)[basic_block])
        size = int(self.lengths.sum()) + 1
        self.before = np.zeros((size, len(names)), np.int32)
        for unit in range(len(names)):
            starts, ends = self._starts[self._unit == unit], self._ends[self._unit == unit]
            steps = np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size)
            self.before[1:, unit] = np.cumsum(np.cumsum(steps) > 0)[:-1]
        self.totals = self.before[self.offsets + self.lengths] - self.before[self.offsets]

    def bursts(self, basic_block: int, most: int) -> list[Burst]:
        """At most `most` for each unit, split at the longest pauses and then by source line."""
        first, end, _ = self._program.basic_blocks[[basic_block]].tolist()[0]
        symbols, offset, found = self._program.symbols, self.offsets[basic_block], []
        for unit in np.flatnonzero(self.totals[basic_block]).tolist():
            places = first + np.flatnonzero(self._unit[first:end] == unit)
            starts, ends = self._starts[places], np.maximum.accumulate(self._ends[places])
            ops = self._program.code["source"][places]
            distinct, which = np.unique(ops, return_inverse=True)
            sources = [symbols.ops[op].source for op in distinct.tolist()]
            lines = np.array(list(map(sources.index, sources)))[which]

            breaks = 2 * (starts[1:] - ends[:-1]) + (lines[1:] != lines[:-1])
            least = max(np.sort(breaks)[-most], 0) if len(breaks) >= most else 0
            for low, high in pairwise([0, *(np.flatnonzero(breaks > least) + 1), len(places)]):
                start, stop = starts[low], ends[high - 1]
                busy = self.before[stop, unit] - self.before[start, unit]
                op = distinct[np.bincount(lines[low:high]).argmax()]
                found.append(Burst(*map(int, (unit, start - offset, stop - offset, busy, op))))
        return found
