"""Gives each instruction of a basic block its cycle.

Instructions are taken in order, and each goes in the earliest bundle where its operands are ready,
its unit can take it and a slot is free. That may be before instructions taken earlier.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.chips import Chip
from tpusim.compiler.vliw.alias_analysis import Cells
from tpusim.compiler.vliw.instruction_order import Indices
from tpusim.compiler.vliw.symbols import Symbols
from tpusim.core import isa
from tpusim.core.units import SLOTS, Units, window_count
from tpusim.errors import Error
from tpusim.jit import inlined, jit
from tpusim.memory.layout import MAX_RANK, SUBLANES
from tpusim.memory.windows import Window
from tpusim.mxu.unit import TRANSPOSED_COST
from tpusim.structs import Struct, StructArray

MAX_BASIC_BLOCK_CYCLES = 1 << 26

# For each vreg, scalar register and memory cell: when its value lands, and when it was last read.
_WRITTEN, _READ = range(2)
# For each group of 8 rows: when it comes out of the MXU, and when it is popped.
_OUT, _POPPED = range(2)


class _Ports(Struct):
    """For one MXU: the cycle from which each port is free, and its groups of 8 rows so far."""

    weights_free: int
    stream_free: int
    push_free: int
    pop_free: int
    pops: int  # in the cycle `pop_free`, so far
    switched: int
    launched: int
    popped: int


class _Mxu(NamedTuple):
    latency_cycles: int
    weights_per_cycle: int
    fifo_rows: int


@dataclass(frozen=True)
class Scheduler:
    chip: Chip
    units: Units
    symbols: Symbols

    def run(
        self, code: isa.Code, cells: Cells, ordered: Indices, lookahead: int = 0
    ) -> tuple[Indices, int]:
        """The cycle of each of the `ordered` instructions, by its place in `code`, and the length.

        With a `lookahead`, none issues before an instruction more than that many places earlier.
        """
        chip, lookahead = self.chip, lookahead or len(ordered)
        first_sreg = max(len(code), chip.vregs)
        first_cell = first_sreg + len(self.symbols.initial_sregs)
        pops, cycles = np.count_nonzero(code["op"] == isa.POP), np.zeros(len(code), np.int32)
        mxu = _Mxu(2 * chip.mxu_size - 1, chip.mxu_weights_per_cycle, chip.mxu_fifo_rows)
        problem = code, cells, ordered, cycles, self.units, self.symbols.windows, mxu
        room = 2 * len(code) + 4 * chip.mxu_size
        while True:
            times = np.zeros((first_cell + int(cells.max()) + 1, 2), np.int64)
            ports, groups = _Ports.zeros(chip.mxus), np.zeros((chip.mxus, pops, 2), np.int32)
            bundles = np.zeros((len(SLOTS), room), np.int32)
            reads = np.empty(5 + 6 * MAX_RANK, np.int64)
            scoreboard = times, first_sreg, first_cell, ports, groups, bundles, reads
            if (length := _schedule(*problem, *scoreboard, lookahead)) >= 0:
                return cycles, max(length, 1)
            if room >= MAX_BASIC_BLOCK_CYCLES:
                raise Error(
                    f"a basic block of the kernel takes more than {MAX_BASIC_BLOCK_CYCLES:,} "
                    "cycles on this chip; use smaller blocks"
                )
            room = min(4 * room, MAX_BASIC_BLOCK_CYCLES)


@jit
def _schedule(
    code: isa.Code,
    cells: Cells,
    ordered: Indices,
    cycles: Indices,
    units: Units,
    windows: StructArray[Window],
    mxu: _Mxu,
    times: NDArray[np.int64],
    first_sreg: int,
    first_cell: int,
    ports: StructArray[_Ports],
    groups: NDArray[np.int32],
    bundles: NDArray[np.int32],
    reads: NDArray[np.int64],
    lookahead: int,
) -> int:
    """Gives the basic block's length, or -1 if `bundles` is too short."""
    length = last_in_order = floor = 0
    for place, i in enumerate(ordered):
        if place >= lookahead:
            floor = max(floor, cycles[ordered[place - lookahead]])
        ins, op = code[i], code[i].op
        bank = first_sreg if op < isa.LOAD else 0
        count = 0
        for register, offset in ((ins.a, bank), (ins.b, bank), (ins.c, bank), (ins.s, first_sreg)):
            if register != isa.NONE:
                reads[count] = register + offset
                count += 1
        for window in range(ins.imm, ins.imm + window_count(ins)):
            for axis in range(MAX_RANK):
                reads[count] = first_sreg + windows[window].starts[axis]
                reads[count + 1] = first_sreg + windows[window].lengths[axis]
                count += 1 + (windows[window].lengths[axis] != isa.NONE)
        writes = (bank + ins.dst, bank + ins.dst)
        if op == isa.STORE:
            writes = (first_cell + cells[i, 0], first_cell + cells[i, 1])
        elif cells[i, 0] != isa.NONE:
            reads[count], reads[count + 1] = first_cell + cells[i, 0], first_cell + cells[i, 1]
            count += 2
        written = 2 if op == isa.STORE else 0 if ins.dst == isa.NONE else 1

        now = floor
        for k in range(count):
            now = max(now, times[reads[k], _WRITTEN])
        for k in range(written):
            now = max(max(now, times[writes[k], _WRITTEN]), times[writes[k], _READ])
        if op >= isa.WEIGHTS:
            now = max(now, _mxu_ready(ins, ports[ins.unit], groups[ins.unit], mxu))
        elif isa.SCALAR < op < isa.LOAD:
            now = max(now, length if op < isa.DMA_START else last_in_order)
        slot = units.slot[op]
        period = units.period_cycles[slot]
        now = _take_slot(bundles[slot], -(-now // period), units.slot_count[slot]) * period
        if now < 0:
            return -1

        cycles[i], landed = now, now + units.latency_cycles[op]
        for k in range(count):
            times[reads[k], _READ] = max(times[reads[k], _READ], now)
        for k in range(written):
            times[writes[k], _WRITTEN] = landed
        if op >= isa.WEIGHTS:
            _mxu_issue(ins, ports[ins.unit], groups[ins.unit], mxu, now)
        elif isa.DMA_START <= op < isa.LOAD:
            last_in_order = now
        length = max(length, landed)
    return length


@inlined
def _take_slot(bundles: NDArray[np.int32], earliest: int, slots: int) -> int:
    """A bundle holds the count of its slots taken or, once full, minus a later one to try."""
    now = earliest
    while now < len(bundles) and bundles[now] < 0:
        now = -bundles[now]
    if now >= len(bundles):
        return -1
    while earliest != now:
        following = -bundles[earliest]
        bundles[earliest], earliest = -now, following
    bundles[now] = bundles[now] + 1 if bundles[now] + 1 < slots else -now - 1
    return now


@inlined
def _mxu_ready(ins: isa.Instruction, port: _Ports, groups: NDArray[np.int32], mxu: _Mxu) -> int:
    if ins.op == isa.WEIGHTS:
        return max(port.weights_free, port.switched)
    if ins.op == isa.POP:
        return max(port.pop_free, groups[port.popped, _OUT])
    ready = port.push_free
    if ins.flags & isa.SWITCH:
        ready = max(ready, port.weights_free)
    if ins.flags & isa.LAST:
        ready = max(ready, port.stream_free)
        room = (mxu.fifo_rows + mxu.latency_cycles * ins.imm) // SUBLANES
        must_have_left = port.launched + ins.rows // SUBLANES - room
        if must_have_left > 0:
            ready = max(ready, groups[must_have_left - 1, _POPPED])
    return ready


@inlined
def _mxu_issue(
    ins: isa.Instruction, port: _Ports, groups: NDArray[np.int32], mxu: _Mxu, now: int
) -> None:
    if ins.op == isa.WEIGHTS:
        load = ins.rows * ins.lanes * (TRANSPOSED_COST if ins.flags & isa.TRANSPOSED else 1)
        port.weights_free = now + (load - 1) // mxu.weights_per_cycle + 1
    elif ins.op == isa.POP:
        port.pops = port.pops + 1 if now == port.pop_free else 1
        port.pop_free, port.pops = now + port.pops // ins.imm, port.pops % ins.imm
        if ins.flags & isa.LAST:
            groups[port.popped, _POPPED] = now
            port.popped += 1
    else:
        port.push_free = now + 1
        if ins.flags & isa.SWITCH:
            port.switched = now
        if ins.flags & isa.LAST:
            port.stream_free = now + (ins.rows - 1) // ins.imm + 1
            for row in range(SUBLANES - 1, ins.rows, SUBLANES):
                groups[port.launched, _OUT] = now + row // ins.imm + mxu.latency_cycles
                port.launched += 1
