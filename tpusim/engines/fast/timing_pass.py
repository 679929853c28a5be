"""The timing pass. A basic block's length is fixed, so only control instructions run.

The core that is furthest behind runs until it would act after another core might, so cores use
pipes and semaphores in the order of time. A DMA's end is known the moment it starts.
"""

import numpy as np
from numpy.typing import NDArray

from tpusim.compiler.vliw.program import BlockExtent
from tpusim.core import isa
from tpusim.engines import control_instructions as instructions
from tpusim.engines.diagnosis import raise_fault
from tpusim.engines.dma_queues import reserve_pipes
from tpusim.engines.event_log import BASIC_BLOCK, DMA, HOP, STALL, Event, Events, Sink
from tpusim.engines.hbm import Addresses, stored_bits
from tpusim.engines.kernel_exit import check_finish
from tpusim.engines.kernel_launch import AnyLaunch, addresses_of, cores_of, make_control
from tpusim.engines.kernel_record import Record, make_records, scheduled_causes
from tpusim.engines.shared_state import NEVER, POISON, WORD, Control, Scalars, chip_of
from tpusim.ir import Op
from tpusim.jit import inlined, jit, jitable, wide
from tpusim.memory import windows as layout
from tpusim.memory.layout import SEMAPHORE, SMEM
from tpusim.memory.poison import PADDING, POISON_WORD, UNKNOWN, UNWRITTEN
from tpusim.memory.windows import Origin, Window
from tpusim.numerics.codec import decode
from tpusim.structs import Struct, StructArray

_BASIC_BLOCKS_A_CALL = 1 << 20  # so that Ctrl-C is heard
_EVENTS_A_CALL = 1 << 16
_OVER, _AGAIN = -1, -2  # what `_advance` gives, unless a core has paused

RUNNING, BLOCKED, PARKED, FINISHED = range(4)


class CoreTiming(Struct):
    state: int
    basic_block: int
    pc: int
    began: int  # the cycle in which the basic block began, plus its stalls so far
    reached: int  # the core's clock
    entered: int  # whether the basic block has begun
    waiting: int  # whether it has stopped at a wait
    start: int  # the cycle in which the basic block began
    remaining: int  # grid steps, as of then


class _Settings(Struct):
    lockstep: int
    stop_cycle: int
    stop_core: int
    stop_runs: int
    stop_basic_block: int
    remaining_sreg: int
    logged: int  # events so far


class Timing:
    """With `stop_cycle`, a core *parks* at the start of the basic block that would run in that
    cycle, or at a wait that lasts until then. With `stop_step`, a core and the number of a step of
    its span, that core parks at the start of that step and the pass ends."""

    def __init__(
        self,
        launch: AnyLaunch,
        *,
        lockstep: bool = False,
        stop_cycle: int = NEVER,
        stop_step: tuple[int, int] | None = None,
        sink: Sink | None = None,
    ) -> None:
        starts = [chip.start for chip, _ in cores_of(launch)]
        self.launch, program, cores = launch, launch.program, len(starts)
        self.places = np.flatnonzero(program.code["op"] < isa.LOAD)  # of the control instructions
        self.code = isa.take(program.code, self.places)
        self.basic_blocks = program.basic_blocks.copy()
        for edge in ("first", "end"):
            self.basic_blocks[edge] = np.searchsorted(self.places, self.basic_blocks[edge])
        self.cores, self.control = CoreTiming.zeros(cores), make_control(launch)
        self.cores["began"] = self.cores["reached"] = starts
        stops = (stop_cycle, *(stop_step or (-1, 0)), program.cfg.loop_headers[0])
        self._settings = _Settings.from_rows([(lockstep, *stops, program.remaining_sreg, 0)])
        self._addresses, self._sink = addresses_of(launch), sink
        overshoot = len(self.control.legs) * cores * (len(self.code) + 1)
        self._log = Event.empty(_EVENTS_A_CALL + overshoot if sink else 0)

    def advance(self) -> tuple[int, Op] | None:
        """Run to the end or, in lockstep, just past an op that the value pass must reach too."""
        core = _AGAIN
        while core == _AGAIN:
            tables = self.code, self.basic_blocks, self._addresses, self._settings
            core = _advance(*tables, self.cores, self.control, self._log)
            if self._sink:
                self._sink(self._log[: self._settings["logged"][0]])
                self._settings["logged"] = 0
            if self.control.fault["kind"][0]:
                raise_fault(self.launch, self.control.fault[0])
        if core == _OVER:
            return None
        source = self.code["source"][self.cores["pc"][core] - 1]
        return core, self.launch.program.symbols.ops[source]

    def finish(self) -> list[Record]:
        """One for each chip."""
        self.advance()
        check_finish(self.launch, self.control)
        causes = scheduled_causes(self.launch.program, self.control)
        return make_records(self.launch, causes, self.control)


@jit
def _advance(
    code: isa.Code,
    basic_blocks: StructArray[BlockExtent],
    addresses: NDArray[np.int64],
    settings: StructArray[_Settings],
    cores: StructArray[CoreTiming],
    control: Control,
    log: Events,
) -> int:
    budget, setting, fault = _BASIC_BLOCKS_A_CALL, settings[0], control.fault[0]
    logs = len(log) > 0
    while budget > 0:
        number, horizon = _next_core(cores, setting.stop_cycle)
        if number < 0:
            for blocked in range(len(cores) if horizon == NEVER else 0):
                if cores[blocked].state == BLOCKED:
                    instructions.report_deadlock(code[cores[blocked].pc], blocked, control)
            return _OVER
        core, sregs, yields = cores[number], control.sregs[number], False
        basic_block, pc, began = core.basic_block, core.pc, core.began
        core.waiting = 0
        while core.state == RUNNING and budget > 0 and not yields:
            following, end = basic_block + 1, basic_blocks[basic_block].end
            if not core.entered:
                watched = basic_block == setting.stop_basic_block and number == setting.stop_core
                if watched and control.runs[number, basic_block] == setting.stop_runs:
                    core.state, core.began = PARKED, began
                    return _OVER
                if began + basic_blocks[basic_block].cycles > setting.stop_cycle:
                    core.state = PARKED
                    break
                core.entered, core.start = 1, began
                core.remaining = sregs[setting.remaining_sreg, WORD]
            while pc < end:
                ins = code[pc]
                if ins.op == isa.SCALAR:
                    pc = _run_scalars(code, pc, end, sregs)
                    continue
                if instructions.is_skipped(ins, sregs):
                    pass
                elif ins.op == isa.BRANCH and not sregs[ins.s, POISON]:
                    following = ins.imm
                else:
                    now = core.reached = began + ins.cycle
                    yields = now > horizon
                    if yields:
                        break
                    ready = instructions.execute(ins, number, now, control)
                    if fault.kind:
                        return _OVER
                    if ready >= setting.stop_cycle:
                        core.state, yields = BLOCKED if ready == NEVER else PARKED, True
                        core.waiting = 1
                        break
                    if ready > now:
                        control.stalls[number, ins.source] += ready - now
                        began += ready - now
                        if logs:
                            op, steps = wide(ins.source), core.remaining
                            _log(log, setting, STALL, number, now, ready, op, steps)
                        continue
                    pauses = _take_effect(ins, number, addresses, control)
                    if ins.op == isa.DMA_START and logs:
                        _log_dma(log, setting, core.remaining, control)
                    owner = control.decoded[0].owner
                    if ins.op == isa.SIGNAL or owner != number:
                        woken, horizon = cores[owner], now  # which may be further behind
                        woken.state = RUNNING if woken.state == BLOCKED else woken.state
                    if pauses and setting.lockstep:
                        core.basic_block, core.pc, core.began = basic_block, pc + 1, began
                        return number
                pc += 1
            if not yields:
                control.runs[number, basic_block] += 1
                core.entered = 0
                began += basic_blocks[basic_block].cycles
                if logs:
                    start, steps = core.start, core.remaining
                    _log(log, setting, BASIC_BLOCK, number, start, began, basic_block, steps)
                basic_block = following
                budget = 0 if setting.logged >= _EVENTS_A_CALL else budget - 1
                if basic_block == len(basic_blocks):
                    core.state = FINISHED
                else:
                    pc = basic_blocks[basic_block].first
        core.basic_block, core.pc, core.began = basic_block, pc, began
    return _AGAIN


@jitable
def _run_scalars(code: isa.Code, pc: int, end: int, sregs: Scalars) -> int:
    """Most instructions are these. On its own, their loop stays in the host's registers."""
    while pc < end and code[pc].op == isa.SCALAR:
        instructions.run_scalar(code[pc], sregs)
        pc += 1
    return pc


@jitable
def _log(
    log: Events, state: _Settings, kind: int, core: int, start: int, end: int, what: int, steps: int
) -> None:
    event = log[state.logged]
    event.kind, event.core, event.start, event.end = kind, core, start, end
    event.what, event.remaining = what, steps
    event.pipe = event.bytes = event.pipe_cycles = 0
    state.logged += 1


@jitable
def _log_dma(log: Events, state: _Settings, steps: int, control: Control) -> None:
    dma, decoded = instructions.newest(control), control.decoded[0]
    is_fence = control.windows[dma.window].flags & layout.FENCE
    for number in range(1 if is_fence else decoded.leg_count):
        leg, event = control.legs[number], log[state.logged]
        if number < 2:
            core = dma.receiver if number else dma.sender
            _log(log, state, DMA, core, dma.started, dma.done, dma.source, steps)
        else:
            _log(log, state, HOP, dma.sender, leg.due - leg.cycles, leg.due, dma.source, steps)
        event.pipe, event.bytes, event.pipe_cycles = leg.pipe, leg.bytes, leg.cycles


@inlined
def _next_core(cores: StructArray[CoreTiming], stop_cycle: int) -> tuple[int, int]:
    """The running core that is furthest behind, and the last cycle in which it is sure to be first.

    With none running, the cycle is NEVER unless a parked core might yet wake a blocked one.
    """
    number, horizon, parked = -1, NEVER, False
    for other in range(len(cores)):
        parked |= cores[other].state == PARKED
        is_earlier = number < 0 or cores[other].reached < cores[number].reached
        if cores[other].state == RUNNING and is_earlier:
            number = other
    if number < 0:
        return number, stop_cycle if parked else NEVER
    for other in range(len(cores)):
        if other != number and cores[other].state == RUNNING:
            horizon = min(horizon, cores[other].reached - (other < number))  # lower cores go first
    return number, horizon


@inlined
def _take_effect(
    ins: isa.Instruction, number: int, addresses: NDArray[np.int64], control: Control
) -> bool:
    """The timing pass's part of an instruction. Gives whether the value pass must reach it too."""
    op, sregs, smem = ins.op, control.sregs[number], control.smem[number]
    decoded = control.decoded[0]
    if decoded.leg_count:
        entry = instructions.newest(control)
        reserve_pipes(control.pipes, entry, control)
        entry.done = entry.due
    if op == isa.DMA_START:
        dma, own = instructions.newest(control), addresses[chip_of(number, control)]
        source, target = control.windows[ins.imm], control.windows[ins.imm + 1]
        if not target.flags & layout.OPAQUE:
            _fill_smem(source, target, dma.origins, own, control.smem[decoded.owner])
        if source.space == SMEM and source.flags & layout.RELEASES:
            first = source.base + layout.first_element(source, dma.origins[0])
            count = layout.row_count(source, dma.origins[0]) * source.sizes[layout.LAST]
            for at in range(first, first + count):
                smem[at, POISON] = UNWRITTEN
        return ins.a != isa.NONE and not source.flags & layout.FENCE
    if op == isa.SCALAR_LOAD or op == isa.SCALAR_STORE:
        window = control.windows[ins.imm]
        if instructions.overruns(window, decoded.origins[0], sregs[ins.dst]):
            return window.flags & layout.OPAQUE != 0
        if window.flags & layout.OPAQUE:
            if op == isa.SCALAR_LOAD and window.space < SEMAPHORE:
                sregs[ins.dst, POISON] = UNKNOWN
            return op == isa.SCALAR_LOAD
        cell = smem[window.base + layout.first_element(window, decoded.origins[0])]
        if op == isa.SCALAR_LOAD:
            sregs[ins.dst, WORD] = cell[WORD]
            sregs[ins.dst, POISON] = instructions.tagged(cell[POISON], window.tag)
        else:
            cell[WORD], cell[POISON] = sregs[ins.a, WORD], sregs[ins.a, POISON]
    return op == isa.SIGNAL or op == isa.PRINT


@inlined
def _fill_smem(
    source: Window, target: Window, origins: Origin, addresses: Addresses, smem: Scalars
) -> None:
    """Copy from an input in HBM, whose address is 0 if it is only a shape."""
    address, inside = addresses[source.base], layout.extent(source, origins[0], layout.LAST)
    for row in range(layout.row_count(source, origins[0])):
        start = layout.row_start(source, origins[0], row)
        first, count = start + origins[0, layout.LAST], inside if start >= 0 else 0
        at = target.base + layout.row_start(target, origins[1], row) + origins[1, layout.LAST]
        for i in range(layout.size(origins[0], layout.LAST)):
            cell = smem[at + i]
            cell[WORD], cell[POISON] = (
                POISON_WORD,
                PADDING if i >= count else 0 if address else UNKNOWN,
            )
            if not cell[POISON]:
                cell[WORD] = decode(source.format, stored_bits(addresses, source, first + i))
