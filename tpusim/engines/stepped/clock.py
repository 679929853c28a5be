"""One cycle: each core issues its bundle, then its MXUs step, and then the pipes serve DMAs.

A result is stored when its instruction issues and marked with the cycle in which it lands. To read
or overwrite it sooner is a fault, so a bundle never sees its own results.
"""

import numpy as np
from numpy.typing import NDArray

from tpusim.compiler.vliw.program import BlockExtent
from tpusim.core import isa
from tpusim.core import units as unit
from tpusim.engines import control_instructions as instructions
from tpusim.engines import faults
from tpusim.engines.shared_state import POISON, WORD, Control
from tpusim.engines.stepped.dma import access_run, enqueue, retire, serve
from tpusim.engines.stepped.matrix import use_mxu
from tpusim.engines.stepped.state import Core, Cycles, DmaEngines, Memories, Tiles
from tpusim.engines.stepped.vector import access_memory, compute
from tpusim.jit import inlined, jit, wide
from tpusim.memory.layout import MAX_RANK, SEMAPHORE
from tpusim.memory.windows import Window, first_element
from tpusim.mxu.unit import Mxus, Poison, is_busy, is_streaming, step
from tpusim.numerics.words import Words
from tpusim.structs import StructArray

Slots = NDArray[np.int64]  # a count for each kind of slot


@jit
def run_cycles(
    now: int,
    until: int,
    code: isa.Code,
    basic_blocks: StructArray[BlockExtent],
    patterns: NDArray[np.int8],
    units: unit.Units,
    cores: StructArray[Core],
    control: Control,
    memories: Memories,
    mxus: Mxus,
    dma_engines: DmaEngines,
    causes: Cycles,
    slots_taken: Slots,
    words: Words,
    poison: Poison,
) -> int:
    """Run until cycle `until`, the end, a print or a fault, and give the cycle reached."""
    fault, mxus_a_core, goes_on = control.fault[0], len(mxus.ports) // len(cores), True
    while now < until and goes_on:
        began_running = running = blocked = printed = 0
        for number in range(len(cores)):
            core, sregs, tiles = cores[number], control.sregs[number], memories.tiles[number]
            began_running += core.basic_block < len(basic_blocks)
            if core.basic_block == len(basic_blocks) or now < core.resumes:
                running += core.basic_block < len(basic_blocks)
                continue
            sregs_ready, rows_ready = memories.sregs_ready[number], memories.rows_ready[number]
            vregs, vregs_ready = tiles[memories.first_vreg :], rows_ready[memories.first_vreg :, 0]
            for slot in range(len(slots_taken)):
                slots_taken[slot] = 0

            stall = problem = detail = 0
            while core.pc < basic_blocks[core.basic_block].end and code[core.pc].cycle == core.tick:
                ins, op = code[core.pc], code[core.pc].op
                landed, slot = now + units.latency_cycles[op], units.slot[op]
                slots_taken[slot] += 1
                is_full = slots_taken[slot] > units.slot_count[slot]
                if is_full or core.tick % units.period_cycles[slot]:
                    problem = faults.NO_SLOT
                elif _claim(ins, control.windows, sregs_ready, vregs_ready, landed) > now:
                    problem = faults.NOT_READY
                elif op == isa.SCALAR:
                    instructions.run_scalar(ins, sregs)
                elif op >= isa.WEIGHTS:
                    mxu = number * mxus_a_core + ins.unit
                    detail = use_mxu(ins, mxus, mxu, now, vregs, words, poison)
                    problem = faults.MXU_REFUSED if detail else 0
                    core.mxu_landed = max(core.mxu_landed, landed)
                elif op >= isa.LOAD:
                    word = 0 if ins.s == isa.NONE else sregs[ins.s, WORD]
                    if op <= isa.TRANSPOSE:
                        at = ins.imm + word
                        problem = access_memory(ins, at, tiles, vregs, rows_ready, now, landed)
                    else:
                        taint = 0 if ins.s == isa.NONE else sregs[ins.s, POISON]
                        compute(ins, vregs, word, taint, patterns, words, poison)
                    core.vector_landed = max(core.vector_landed, landed)
                elif op < isa.DMA_START and core.landed > now:
                    problem = faults.NOT_DRAINED
                elif not instructions.is_skipped(ins, sregs):
                    ready = instructions.execute(ins, number, now, control)
                    if fault.kind:
                        return now
                    if ready > now:
                        stall = unit.SYNC_WAIT_CAUSE if op == isa.WAIT else unit.DMA_WAIT_CAUSE
                        blocked += control.decoded[0].shortfall > 0
                        control.stalls[number, ins.source] += 1
                        break
                    if op == isa.BRANCH:
                        core.following = ins.imm
                    elif control.decoded[0].leg_count:
                        problem = 0 if enqueue(control, dma_engines) else faults.QUEUE_FULL
                    elif op == isa.PRINT:
                        core.prints, printed = ins.source + 1, 1
                    elif op == isa.SCALAR_LOAD or op == isa.SCALAR_STORE:
                        _access_scalar(ins, number, control, tiles, words[0], poison[0])
                if problem:
                    break
                core.landed, core.pc = max(core.landed, landed), core.pc + 1

            streaming = busy = False
            for mxu in range(number * mxus_a_core, (number + 1) * mxus_a_core):
                streaming |= is_streaming(mxus, mxu, now)
                busy |= is_busy(mxus, mxu, now)
                step(mxus, mxu, now)
            cause = stall or _cause(core, now, streaming, busy, slots_taken, units.slot_count)
            causes[number, cause] += 1

            core.tick += not stall
            extent = basic_blocks[core.basic_block]
            ends, last = core.tick == extent.cycles, extent.end - 1
            if ends and not problem and (busy or core.landed > now + 1 or core.pc <= last):
                problem = faults.NOT_DRAINED
            if problem:
                source = wide(code[min(core.pc, last)].source)
                faults.report(fault, problem, number, source, 0, 0, detail, fault.origin)
                return now
            if ends:
                control.runs[number, core.basic_block] += 1
                core.basic_block, core.following, core.tick = core.following, core.following + 1, 0
                if core.basic_block < len(basic_blocks):
                    core.pc = basic_blocks[core.basic_block].first
            running += core.basic_block < len(basic_blocks)

        for number in range(len(control.pipes)):
            queue = dma_engines.queues[number]
            if queue.done < queue.started:
                serve(number, control, dma_engines, now)
                retire(number, control, dma_engines, memories, now, words[0], poison[0])

        # A core that has just finished may have signalled with its last bundle.
        for number in range(len(cores) if 0 < blocked == began_running else 0):
            if cores[number].basic_block < len(basic_blocks):
                instructions.report_deadlock(code[cores[number].pc], number, control)
        if fault.kind:
            return now
        now, goes_on = now + 1, running > 0 and not printed
    return now


@inlined
def _claim(
    ins: isa.Instruction, windows: StructArray[Window], sregs: Cycles, vregs: Cycles, landed: int
) -> int:
    """When the registers that an instruction names are all ready. Marks when its result's is."""
    latest = 0 if ins.s == isa.NONE else sregs[ins.s]
    for register in (ins.a, ins.b, ins.c, ins.dst):
        if register != isa.NONE:
            latest = max(latest, sregs[register] if ins.op < isa.LOAD else vregs[register])
    for window in range(ins.imm, ins.imm + unit.window_count(ins)):
        for axis in range(MAX_RANK):
            latest = max(latest, sregs[windows[window].starts[axis]])
            if windows[window].lengths[axis] != isa.NONE:
                latest = max(latest, sregs[windows[window].lengths[axis]])
    if ins.dst != isa.NONE and ins.op < isa.LOAD:
        sregs[ins.dst] = landed
    elif ins.dst != isa.NONE:
        vregs[ins.dst] = landed
    return latest


@inlined
def _access_scalar(
    ins: isa.Instruction, core: int, control: Control, tiles: Tiles, words: Words, poison: Poison
) -> None:
    window, origin = control.windows[ins.imm], control.decoded[0].origins[0]
    sregs, smem = control.sregs[core], control.smem[core]
    if window.space >= SEMAPHORE:  # `execute` has read it
        return
    if instructions.overruns(window, origin, sregs[ins.dst]):
        return
    stores = ins.op == isa.SCALAR_STORE
    if stores:
        words[0], poison[0] = sregs[ins.a, WORD], sregs[ins.a, POISON]
    access_run(stores, window, first_element(window, origin), 1, tiles, smem, words, poison)
    if not stores:
        sregs[ins.dst, WORD] = words[0]
        sregs[ins.dst, POISON] = instructions.tagged(poison[0], window.tag)


@inlined
def _cause(
    core: Core, now: int, streaming: bool, busy: bool, taken: Slots, slot_count: Slots
) -> int:
    if streaming:
        return unit.MXU_CAUSE
    for slot in unit.VECTOR_SLOTS:
        if taken[slot] == slot_count[slot]:
            return unit.VECTOR_CAUSE
    if busy or core.mxu_landed > now:
        return unit.MXU_LATENCY_CAUSE
    return unit.VECTOR_CAUSE if core.vector_landed > now else unit.SCALAR_CAUSE
