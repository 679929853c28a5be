"""One cycle: each core issues its bundle, then its MXUs step, and then the pipes serve DMAs.

A result is stored when its instruction issues and marked with the cycle in which it lands. To read
or overwrite it sooner is a fault, so a bundle never sees its own results.
"""

from typing import Any

from tpusim.core import isa
from tpusim.core import units as unit
from tpusim.engines import faults
from tpusim.engines.control_instructions import (
    execute,
    is_skipped,
    note_deadlock,
    run_scalar,
    tagged,
)
from tpusim.engines.shared_state import NEVER, POISON, WORD
from tpusim.engines.stepped.dma import enqueue, land, serve, touch
from tpusim.engines.stepped.vector import access_memory, compute, use_mxu
from tpusim.jit import inlined, jit, wide
from tpusim.memory.layout import LANES, MAX_RANK
from tpusim.memory.windows import LAST, VMEM, buffer_row
from tpusim.mxu.unit import is_busy, is_streaming, step


@jit
def run_cycles(
    now: int,
    until: int,
    code: Any,
    basic_blocks: Any,
    patterns: Any,
    units: Any,
    cores: Any,
    control: Any,
    memories: Any,
    mxus: Any,
    queues: Any,
    tickets: Any,
    causes: Any,
    slots_taken: Any,
    words: Any,
    poison: Any,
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
                if (
                    slots_taken[slot] > units.slot_count[slot]
                    or core.tick % units.period_cycles[slot]
                ):
                    problem = faults.NO_SLOT
                elif not _claim(ins, control.windows, sregs_ready, vregs_ready, now, landed):
                    problem = faults.NOT_READY
                elif op == isa.SCALAR:
                    run_scalar(ins, sregs)
                elif op >= isa.WEIGHTS:
                    detail = use_mxu(
                        ins, mxus, number * mxus_a_core + ins.unit, now, vregs, words, poison
                    )
                    problem = faults.MXU_REFUSED if detail else 0
                    core.mxu_landed = max(core.mxu_landed, landed)
                elif op >= isa.LOAD:
                    word, taint = (
                        (0, 0) if ins.s == isa.NONE else (sregs[ins.s, WORD], sregs[ins.s, POISON])
                    )
                    if op <= isa.TRANSPOSE:
                        problem = access_memory(
                            ins, ins.imm + word, tiles, vregs, rows_ready, now, landed
                        )
                    else:
                        compute(ins, vregs, word, taint, patterns, words, poison)
                    core.vector_landed = max(core.vector_landed, landed)
                elif op < isa.DMA_START and core.landed > now:
                    problem = faults.NOT_DRAINED
                elif not is_skipped(ins, sregs):
                    ready = execute(ins, number, now, control)
                    if fault.kind:
                        return now
                    if ready > now:
                        stall = unit.SYNC_WAIT_CAUSE if op == isa.WAIT else unit.DMA_WAIT_CAUSE
                        blocked += op == isa.WAIT and ready == NEVER
                        control.stalls[number, ins.source] += 1
                        break
                    if op == isa.BRANCH:
                        core.following = ins.imm
                    elif op == isa.DMA_START:
                        enqueue(number, control, queues, tickets)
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
            core.cause = stall or _cause(core, now, streaming, busy, slots_taken, units.slot_count)
            causes[number, core.cause] += 1

            core.tick += not stall
            ends, last = (
                core.tick == basic_blocks[core.basic_block].cycles,
                basic_blocks[core.basic_block].end - 1,
            )
            if ends and not problem and (busy or core.landed > now + 1 or core.pc <= last):
                problem = faults.NOT_DRAINED
            if problem:
                source = wide(code[min(core.pc, last)].source)
                faults.note(fault, problem, number, source, 0, 0, detail, fault.origin)
                return now
            if ends:
                control.runs[number, core.basic_block] += 1
                core.basic_block, core.following, core.tick = core.following, core.following + 1, 0
                core.began = now + 1
                if core.basic_block < len(basic_blocks):
                    core.pc = basic_blocks[core.basic_block].first
            running += core.basic_block < len(basic_blocks)

        for number in range(len(queues)):
            pipe, queue = control.pipes[number], queues[number]
            if queue.done < queue.started:
                serve(pipe, queue, tickets[number], control.pending, now)
            while queue.done < queue.started:
                ticket = tickets[number, queue.done % tickets.shape[1]]
                if ticket.channels_left:
                    break
                dma = control.pending[ticket.core, ticket.semaphore, ticket.place]
                land(dma, wide(ticket.core), control, memories, words[0], poison[0])
                dma.done = pipe.last_done = max(pipe.last_done, now + 1)
                queue.done += 1

        # A core that has just finished may have signalled with its last bundle.
        for number in range(len(cores) if 0 < blocked == began_running else 0):
            if cores[number].basic_block < len(basic_blocks):
                note_deadlock(code[cores[number].pc], number, control)
        if fault.kind:
            return now
        now, goes_on = now + 1, running > 0 and not printed
    return now


@inlined
def _claim(
    ins: Any, windows: Any, sregs_ready: Any, vregs_ready: Any, now: int, landed: int
) -> Any:
    """Whether all the registers that an instruction names are ready. Marks its result's."""
    latest = 0 if ins.s == isa.NONE else sregs_ready[ins.s]
    for register in (ins.a, ins.b, ins.c, ins.dst):
        if register != isa.NONE:
            latest = max(
                latest, sregs_ready[register] if ins.op < isa.LOAD else vregs_ready[register]
            )
    for window in range(ins.imm, ins.imm + unit.window_count(ins)):
        for axis in range(MAX_RANK):
            latest = max(latest, sregs_ready[windows[window].starts[axis]])
    if ins.dst != isa.NONE and ins.op < isa.LOAD:
        sregs_ready[ins.dst] = landed
    elif ins.dst != isa.NONE:
        vregs_ready[ins.dst] = landed
    return latest <= now


@inlined
def _access_scalar(ins: Any, core: int, control: Any, tiles: Any, words: Any, poison: Any) -> None:
    window, origin, sregs = (
        control.windows[ins.imm],
        control.notes[0].origins[0],
        control.sregs[core],
    )
    stores, at = ins.op == isa.SCALAR_STORE, origin[LAST] % LANES if window.space == VMEM else 0
    if stores:
        words[at], poison[at] = sregs[ins.a, WORD], sregs[ins.a, POISON]
    touch(
        stores,
        window,
        buffer_row(window, origin, 0),
        origin[LAST],
        1,
        tiles,
        control.smem[core],
        words,
        poison,
    )
    if not stores:
        sregs[ins.dst, WORD], sregs[ins.dst, POISON] = words[at], tagged(poison[at], window.tag)


@inlined
def _cause(core: Any, now: int, streaming: bool, busy: bool, taken: Any, slot_count: Any) -> int:
    if streaming:
        return unit.MXU_CAUSE
    for slot in unit.VECTOR_SLOTS:
        if taken[slot] == slot_count[slot]:
            return unit.VECTOR_CAUSE
    if busy or core.mxu_landed > now:
        return unit.MXU_LATENCY_CAUSE
    return unit.VECTOR_CAUSE if core.vector_landed > now else unit.SCALAR_CAUSE
