"""Control instructions, which both engines carry out with this code.

What differs is left to the engine: when a DMA is done, and what data it moves.
"""

from tpusim.core import isa
from tpusim.core.units import window_count
from tpusim.engines import faults, semaphores, shared_state, transfers
from tpusim.engines.hazards import find_hazard, may_not_have_entered, shares_memory, visit_history
from tpusim.engines.shared_state import ADDED, POISON, TAKEN, WORD, Control, Pending, Scalars
from tpusim.jit import inlined, wide
from tpusim.memory import windows as layout
from tpusim.memory.layout import SEMAPHORE
from tpusim.memory.overlap import overlap
from tpusim.memory.poison import PADDING, POISON_WORD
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
def overruns(window: Window, origin: Origin, register: Scalars) -> bool:
    """Whether a scalar load is out of bounds. If so, as on a TPU, it gives garbage."""
    if not window.flags & layout.OVERRUNS or layout.is_inside(window, origin):
        return False
    register[WORD], register[POISON] = POISON_WORD, tagged(PADDING, window.tag)
    return True


@inlined
def named_core(ins: isa.Instruction, core: int, sregs: Scalars, chip_cores: int) -> int:
    """The core that a DMA or a signal goes to, or -1 if its chip has no such core."""
    register = ins.a if ins.op == isa.DMA_START else ins.b
    if register == isa.NONE:
        return core + 0
    chip, named = core // chip_cores, wide(sregs[register, WORD])
    if ins.flags & isa.ACROSS:
        chip, named = divmod(named, isa.CORES_PER_CHIP_ID)
        named = named - 1 if named else core % chip_cores
    return chip * chip_cores + named if 0 <= named < chip_cores else -1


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
    peer = decoded.owner = home = named_core(ins, core, sregs, control.chip_cores)
    decoded.shortfall = decoded.leg_count = 0
    if not problem and not 0 <= peer < len(control.ends):
        problem, at = faults.BAD_SIGNAL, count
    elif op == isa.DMA_START and control.windows[ins.imm].flags & layout.FENCE:
        decoded.owner = core
    while at < count and not problem:
        window, home = control.windows[ins.imm + at], decoded.owner if at else core
        problem, detail = _locate(ins, window, decoded.origins[at], core, home, control)
        at += 1
    at = max(at - 1, 0)
    if op == isa.DMA_START and not problem:
        source, target = control.windows[ins.imm], control.windows[ins.imm + 1]
        writes = source.flags & layout.MANUAL and target.flags & layout.WRITES
        meets = writes and shares_memory(target, core, home, control)
        if meets and overlap(source, decoded.origins[0], target, decoded.origins[1]):
            problem, at = faults.OVERLAPS_ITSELF, 1
        elif target.flags & layout.UNGUARDED and may_not_have_entered(core, home, control):
            problem, at = faults.NOT_ENTERED, 1

    if not problem and count and control.windows[ins.imm + at].space >= SEMAPHORE:
        window = control.windows[ins.imm + at]
        decoded.semaphore = window.base + layout.first_element(window, decoded.origins[at])
        if op == isa.DMA_START or op == isa.DMA_WAIT:
            amount = sregs[ins.s, WORD] * window.unit_bytes if window.unit_bytes else 1
        else:
            amount = 1 if ins.a == isa.NONE else sregs[ins.a, WORD]
        ends = control.ends[decoded.owner, decoded.semaphore]
        if amount < 0:
            problem = faults.BAD_SIGNAL
        elif op == isa.SCALAR_LOAD:
            sregs[ins.dst, WORD] = semaphores.held(core, decoded.semaphore, now, control)
            sregs[ins.dst, POISON] = 0
        elif op == isa.DMA_WAIT or op == isa.WAIT:
            ready = semaphores.take(core, decoded.semaphore, amount, now, control)
            if ready == now and window.flags & layout.BARRIER:
                control.barriers[core] = now
            if op == isa.DMA_WAIT and decoded.shortfall and not window.flags & layout.REMOTE:
                problem, detail = faults.NOTHING_TO_AWAIT, amount - decoded.shortfall
        elif ends[ADDED] - ends[TAKEN] == shared_state.MAX_PENDING:
            problem = faults.TOO_MANY_PENDING
        else:
            decoded.place = ends[ADDED] % shared_state.MAX_PENDING
            entry = newest(control)
            ends[ADDED] += 1
            entry.source, entry.sender, entry.remaining = ins.source, core, sregs[ins.c, WORD]
            entry.receiver = peer
            entry.started, entry.amount, entry.earliest = now, amount, now
            if op == isa.SIGNAL or decoded.owner != core:
                semaphores.release(entry, core, control)
            if op == isa.SIGNAL:
                entry.window, entry.earliest = isa.NONE, now + control.signal_cycles
                if window.flags & layout.TIMER:
                    entry.amount, entry.earliest = 1, now + amount
                transfers.start_signal(entry, control)
            else:
                transfers.start_dma(entry, ins.imm, control)
    if problem:
        source_op, steps = wide(ins.source), wide(sregs[ins.c, WORD])
        fault, origin = control.fault[0], decoded.origins[at]
        faults.report(fault, problem, core, source_op, steps, ins.imm + at, detail, origin)
        fault.home = home
    return ready


@inlined
def _locate(
    ins: isa.Instruction, window: Window, origin: Origin, core: int, home: int, control: Control
) -> tuple[int, int]:
    """Work out where a window is. Gives what is wrong with that, if anything, and a detail."""
    poison = layout.locate(window, control.sregs[core], origin)
    if poison:
        return faults.POISONED_CONTROL, poison
    if not layout.is_inside(window, origin):
        return 0 if window.flags & layout.OVERRUNS else faults.OUT_OF_BOUNDS, 0
    if not layout.is_aligned(window, origin):
        return faults.MISALIGNED, 0
    if not window.flags & layout.WATCHED:
        return 0, 0
    hazard = find_hazard(window, origin, core, home, control)
    if window.cells >= 0 and ins.op != isa.DMA_START:  # a DMA is recorded at its wait
        visit_history(window, origin, core, home, ins.source * faults.MAX_CORES + core, control)
    return hazard


@inlined
def newest(control: Control) -> Pending:
    """The DMA or the signal that `execute` has just issued."""
    decoded = control.decoded[0]
    return control.pending[decoded.owner, decoded.semaphore, decoded.place]


@inlined
def report_deadlock(ins: isa.Instruction, core: int, control: Control) -> None:
    """Call it for every core that waits."""
    remaining, origin = wide(control.sregs[core, ins.c, WORD]), control.decoded[0].origins[0]
    source, window = wide(ins.source), wide(ins.imm)
    faults.report(control.fault[0], faults.DEADLOCK, core, source, remaining, window, 0, origin)
    control.fault[0].waits[core] = source + 1
