"""Control instructions, which both engines carry out with this code.

What differs is left to the engine: when a DMA is done, and what data it moves.
"""

import numpy as np
from numpy.typing import NDArray

from tpusim.core import isa
from tpusim.core.units import window_count
from tpusim.engines import faults, shared_state
from tpusim.engines.hazards import find_hazard, visit_history
from tpusim.engines.shared_state import ADDED, NEVER, POISON, TAKEN, WORD, Control, Pending, Scalars
from tpusim.jit import inlined, wide
from tpusim.memory import windows as layout
from tpusim.memory.layout import CMEM, HBM, LANES, MAX_RANK, SEMAPHORE, SUBLANES
from tpusim.memory.pipes import HBM_ROUTE, LOCAL_ROUTE
from tpusim.memory.poison import PADDING
from tpusim.memory.windows import Origin, Window
from tpusim.numerics.alu import SELECT, decides, evaluate


@inlined
def run_scalar(ins: isa.Instruction, sregs: Scalars) -> None:
    a = ins.a
    b = a if ins.b == isa.NONE else ins.b
    c = a if ins.c == isa.NONE else ins.c
    second = sregs[c if ins.imm == SELECT and sregs[a, WORD] == 0 else b, POISON]
    worst = second if second > sregs[a, POISON] else sregs[a, POISON]
    if worst and not (sregs[a, POISON] and second):
        clean = b if sregs[a, POISON] else a
        worst = 0 if decides(ins.imm, sregs[clean, WORD]) else worst
    sregs[ins.dst, POISON] = worst
    sregs[ins.dst, WORD] = evaluate(ins.imm, sregs[a, WORD], sregs[b, WORD], sregs[c, WORD])


@inlined
def is_skipped(ins: isa.Instruction, sregs: Scalars) -> bool:
    """Whether a clean predicate turns an instruction off, or leaves a branch untaken."""
    if ins.s == isa.NONE or sregs[ins.s, POISON]:
        return False
    is_set: bool = sregs[ins.s, WORD] != 0
    return is_set == (ins.flags & isa.UNLESS != 0)


@inlined
def tagged(code: int, tag: int) -> int:
    """Poison as a load passes it on."""
    return code + tag if 0 < code <= PADDING else code + 0


@inlined
def execute(ins: isa.Instruction, core: int, now: int, control: Control) -> int:
    """Carry out a control instruction that is not SCALAR and not skipped, or report its fault.

    A wait that must stall does nothing, and gives the cycle in which to try again, or NEVER if that
    is not known yet. The origins of the instruction's windows are left in `control.decoded`.
    """
    op, sregs, decoded = ins.op, control.sregs[core], control.decoded[0]
    count, at, problem, detail, ready = window_count(ins), 0, 0, 0, now
    for register in (ins.s, ins.a, ins.b):
        if register != isa.NONE and op != isa.SCALAR_STORE and sregs[register, POISON]:
            problem, detail = faults.POISONED_CONTROL, sregs[register, POISON]
    while at < count and not problem:
        problem, detail = _locate(control.windows[ins.imm + at], decoded.origins[at], core, control)
        at += 1
    at = max(at - 1, 0)
    if op == isa.DMA_START and not problem and control.windows[ins.imm].flags & layout.MANUAL:
        source, target = control.windows[ins.imm], control.windows[ins.imm + 1]
        if layout.overlap(source, decoded.origins[0], target, decoded.origins[1]):
            problem, at = faults.OVERLAPS_ITSELF, 1

    if not problem and count and control.windows[ins.imm + at].space >= SEMAPHORE:
        window, origin = control.windows[ins.imm + at], decoded.origins[at]
        decoded.semaphore = window.base + layout.element_number(window, origin, 0)
        amount = 1 if ins.a == isa.NONE else sregs[ins.a, WORD]
        owner = core if ins.b == isa.NONE else sregs[ins.b, WORD]
        if amount < 0 or not 0 <= owner < len(control.ends):
            problem = faults.BAD_SIGNAL
        elif op == isa.DMA_WAIT or op == isa.WAIT:
            ready = _wait(core, decoded.semaphore, amount, now, control)
            is_unused = not control.ends[core, decoded.semaphore, ADDED]
            if op == isa.DMA_WAIT and ready == NEVER and is_unused:
                problem = faults.NOTHING_TO_AWAIT
        else:
            ends = control.ends[owner, decoded.semaphore]
            if ends[ADDED] - ends[TAKEN] == shared_state.MAX_PENDING:
                problem = faults.TOO_MANY_PENDING
            else:
                decoded.place = ends[ADDED] % shared_state.MAX_PENDING
                entry = control.pending[owner, decoded.semaphore, decoded.place]
                ends[ADDED] += 1
                entry.source, entry.remaining = ins.source, sregs[ins.c, WORD]
                entry.started, entry.amount = now, amount
                if op == isa.SIGNAL:
                    _signal(entry, core, now + control.signal_cycles, control.clocks)
                else:
                    detail = _start_dma(entry, ins.imm, core, control)
                    if detail >= 0:
                        problem, at = faults.REVISITED, 1
    if problem:
        source_op, steps = wide(ins.source), wide(sregs[ins.c, WORD])
        fault, origin = control.fault[0], decoded.origins[at]
        faults.report(fault, problem, core, source_op, steps, ins.imm + at, detail, origin)
    return ready


@inlined
def _locate(window: Window, origin: Origin, core: int, control: Control) -> tuple[int, int]:
    """Work out where a window is. Gives what is wrong with that, if anything, and a detail."""
    poison = layout.locate(window, control.sregs[core], origin)
    if poison:
        return faults.POISONED_CONTROL, poison
    if not layout.is_inside(window, origin):
        return faults.OUT_OF_BOUNDS, 0
    if not layout.is_aligned(window, origin):
        return faults.MISALIGNED, 0
    if window.flags & layout.WATCHED:
        return find_hazard(window, origin, core, control)
    return 0, 0


@inlined
def _signal(entry: Pending, core: int, arrives: int, clocks: NDArray[np.int32]) -> None:
    entry.window, entry.due, entry.done = isa.NONE, arrives, arrives
    for other in range(len(clocks)):
        entry.clock[other] = clocks[core, other]
    clocks[core, core] += 1


@inlined
def _start_dma(dma: Pending, first_window: int, core: int, control: Control) -> int:
    """Describe a DMA and count its traffic. Gives the core that wrote its block before, or -1."""
    origins, source = control.decoded[0].origins, control.windows[first_window]
    dma.window, dma.done, dma.pipe = first_window, NEVER, control.routes[core, source.route]
    tile_bytes = SUBLANES * LANES * source.itemsize
    tiles = runs = written = dma.first_channel = 0
    for side in range(2):
        window, origin = control.windows[first_window + side], origins[side]
        for axis in range(window.first_axis, MAX_RANK):
            dma.origins[side, axis] = origin[axis]
        in_hbm = window.space == HBM
        if in_hbm or window.space == CMEM or (side == 1 and not tiles):
            count, own_runs, first = layout.hbm_tiles(window, origin)
            # The route of an array that the memory plan keeps on the chip is not HBM's.
            if (in_hbm or window.space == CMEM) and source.route != LOCAL_ROUTE:
                is_off_chip = in_hbm and source.route == HBM_ROUTE
                control.traffic[side + (0 if is_off_chip else 2)] += count * tile_bytes
            if in_hbm:  # a copy within HBM crosses the pipe twice
                written, tiles = side * count, count + (tiles if runs else 0)
                runs, dma.first_channel = runs + own_runs, first
            elif not tiles:
                tiles = count
    pipe = control.pipes[dma.pipe]
    channels, dma.bytes = pipe.channels, tiles * tile_bytes
    dma.begins = dma.started + (pipe.write_latency_cycles if written else pipe.latency_cycles)
    dma.tile_cost_bytes = tile_bytes * (1 + (pipe.write_cost - 1) * written / tiles)
    dma.channels, dma.first_channel = min(tiles, channels), dma.first_channel % channels
    dma.tiles_each, dma.tiles_over = divmod(tiles, channels)
    dma.runs_each, dma.runs_over = divmod(runs, channels)

    target = control.windows[first_window + 1]
    if target.visits < 0:
        return -1
    mark = target.visits + layout.block_number(target, origins[1])
    earlier, control.visits[mark] = control.visits[mark] - 1, core + 1
    return int(earlier)


@inlined
def _wait(core: int, semaphore: int, amount: int, now: int, control: Control) -> int:
    """Take `amount` from a semaphore, oldest first, if it has arrived. Gives when it has."""
    ends, ring = control.ends[core, semaphore], control.pending[core, semaphore]
    ready, short, place = now, amount, ends[TAKEN]
    while short > 0 and place < ends[ADDED]:
        entry = ring[place % shared_state.MAX_PENDING]
        ready, short, place = max(ready, entry.done), short - entry.amount, place + 1
    if short > 0 or ready > now:
        return NEVER if short > 0 else ready

    while ends[TAKEN] < place:
        entry = ring[ends[TAKEN] % shared_state.MAX_PENDING]
        for other in range(len(control.clocks) if entry.window < 0 else 0):
            control.clocks[core, other] = max(control.clocks[core, other], entry.clock[other])
        for side in range(2 if entry.window >= 0 else 0):
            window = control.windows[entry.window + side]
            if window.cells >= 0:
                visit_history(window, entry.origins[side], core, entry.source, control)
        if ends[TAKEN] == place - 1 and short < 0:
            entry.amount = -short
            return now
        ends[TAKEN] += 1
    if ends[TAKEN] == ends[ADDED]:  # starting the ring again keeps it in the cache
        ends[TAKEN] = ends[ADDED] = 0
    return now


@inlined
def newest_dma(core: int, control: Control) -> Pending:
    """The DMA that `execute` has just started."""
    return control.pending[core, control.decoded[0].semaphore, control.decoded[0].place]


@inlined
def report_deadlock(ins: isa.Instruction, core: int, control: Control) -> None:
    remaining, origin = wide(control.sregs[core, ins.c, WORD]), control.decoded[0].origins[0]
    source, window = wide(ins.source), wide(ins.imm)
    faults.report(control.fault[0], faults.DEADLOCK, core, source, remaining, window, 0, origin)
