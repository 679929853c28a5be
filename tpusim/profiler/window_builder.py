"""Builds a `CycleWindow` from the kernels that run in it.

The event log says when each basic block ran, and the static schedule says what is in it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tpusim.compiler.vliw.program import issue_cycles
from tpusim.compiler.vliw.stall_causes import cycle_causes
from tpusim.core import isa
from tpusim.core.assembly import instruction_text
from tpusim.core.units import DMA_WAIT_CAUSE, SLOTS, SYNC_WAIT_CAUSE, units_of
from tpusim.engines.event_log import BASIC_BLOCK, DMA, Event, Events
from tpusim.engines.replay import Replay
from tpusim.ir import Op, ops
from tpusim.memory.pipes import make_pipes
from tpusim.profiler import stall_reasons
from tpusim.profiler.collective_runs import CollectiveRun
from tpusim.profiler.cycle_window import (
    Choice,
    Copy,
    CoreCycles,
    CycleWindow,
    Instruction,
    Stall,
    Visit,
)
from tpusim.profiler.dma_tracks import BETWEEN_CHIPS, copy_name, is_between_chips, queue_tracks
from tpusim.profiler.mxu_wavefronts import Wavefronts
from tpusim.profiler.timeline_builder import Runs, lookup_waits


def make_window(
    runs: Runs,
    starts: Sequence[int],
    run_cycles: int,
    cores: int,
    choice: Choice,
    collectives: Sequence[CollectiveRun] = (),
) -> CycleWindow:
    chip, cycles = runs[0][0].program.chip, choice.cycles
    blank = [
        CoreCycles([-1] * len(cycles), [Wavefronts() for _ in range(chip.mxus)])
        for _ in range(cores)
    ]
    window = CycleWindow(*choice, chip.mxu_size, blank, [])
    ends = [start + record.cycles for start, (_, record) in zip(starts, runs, strict=True)]
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if start < cycles.stop and cycles.start < end:
            _KernelReader(runs[number][0], number, start, window).read()
    gaps = lookup_waits(list(zip(starts, ends, strict=True)), collectives, run_cycles)
    stalls = [Stall(*gap, *stall_reasons.LOOKUP) for gap in gaps]
    stalls += (
        Stall(x.end - x.stall_cycles, x.end, *stall_reasons.collective_reason(x))
        for x in collectives
    )
    for stall in stalls:
        for core in window.cores if _shown(cycles, stall.start, stall.end) else ():
            _add_stall(core, cycles, stall, SYNC_WAIT_CAUSE)
    for core in window.cores:
        core.stalls.sort(key=lambda stall: stall.start)
    return window


def _shown(window: range, start: int, end: int) -> range:
    """The cycles from `start` to `end` that are in the window."""
    return range(max(start, window.start), min(end, window.stop))


def _add_stall(core: CoreCycles, window: range, stall: Stall, cause: int) -> None:
    core.stalls.append(stall)
    for cycle in _shown(window, stall.start, stall.end):
        core.causes[cycle - window.start] = cause


class _KernelReader:
    """Adds the part of one kernel that falls in a window."""

    def __init__(self, replay: Replay, number: int, start: int, window: CycleWindow) -> None:
        self.replay, self.number, self.start, self.window = replay, number, start, window
        self.program, self.units = replay.program, units_of(replay.program.chip)
        self.pipes = make_pipes(self.program.chip, len(replay.spans))[0]
        # When each queue's last DMA so far is done, in the kernel's own cycles.
        self.last_done = (replay.backlog.pipes if replay.backlog else self.pipes)[
            "last_done"
        ].copy()
        self.copies: list[tuple[Op, Copy]] = []
        self.instructions: dict[int, Instruction] = {}  # by place in the code

    def read(self) -> None:
        low, high = self.window.cycles.start - self.start, self.window.cycles.stop - self.start
        kept: list[Event] = []
        remote = [at for at, op in enumerate(self.program.symbols.ops) if is_between_chips(op)]

        def sink(events: Events) -> None:
            over = events[(events["kind"] == DMA) & (events["end"] <= low)]
            over = over[~np.isin(over["what"], remote)]
            np.maximum.at(self.last_done, over["pipe"], over["end"])
            kept.extend(events[(events["end"] > low) & (events["start"] < high)])

        self.replay.play(sink)
        for event in (event for event in kept if event["kind"] == DMA):
            self._add_copy(event)
        for event in (event for event in kept if event["kind"] == BASIC_BLOCK):
            self._add_basic_block(event)

    @cached_property
    def _causes(self) -> list[list[int]]:
        """Of each cycle of each basic block."""
        code, extents = self.program.code, self.program.basic_blocks
        ends, issued = np.cumsum(extents["cycles"]), issue_cycles(code, extents)
        causes = cycle_causes(code, issued, int(ends[-1]), self.program.chip, self.units)
        return [part.tolist() for part in np.split(causes, ends[:-1])]

    def _add_copy(self, event: Event) -> None:
        fields = ("start", "end", "core", "pipe", "bytes")
        started, done, core, pipe, size_bytes = (int(event[name]) for name in fields)
        op = self.program.symbols.ops[event["what"]]
        name = copy_name(op, self.program.symbols)
        cycles = self.start + started, self.start + done
        if is_between_chips(op):
            copy = Copy(*cycles, core, name, BETWEEN_CHIPS.name, size_bytes, op.source, 0, 0)
            self.window.copies.extend([copy] if size_bytes else [])
            self.copies.append((op, copy))
            return
        latency = min(int(self.pipes["latency_cycles"][pipe]), done - started)
        queued = max(int(self.last_done[pipe]) - started - latency, 0)
        self.last_done[pipe] = done
        queue = queue_tracks(self.replay)[pipe].name
        copy = Copy(*cycles, core, name, queue, size_bytes, op.source, latency, queued)
        if isinstance(op, ops.DmaStart) and op.fence:  # a wait for it is for the DMA before it
            copy = next((x for _, x in reversed(self.copies) if x.core == core), copy)
        else:
            self.window.copies.append(copy)
        self.copies.append((op, copy))

    def _add_basic_block(self, event: Event) -> None:
        program, window = self.program, self.window.cycles
        number, basic_block = int(event["core"]), int(event["what"])
        core, span = self.window.cores[number], self.replay.spans[number]
        start, end = self.start + int(event["start"]), self.start + int(event["end"])
        first, last, length = program.basic_blocks.item(basic_block)
        done_steps, step = span.steps - int(event["remaining"]), None
        if done_steps < span.steps and basic_block >= program.cfg.loop_headers[0]:
            step = span.indices(program.kernel, done_steps)
        core.visits.append(Visit(start, end, self.number, basic_block, step))

        # A wait is alone in its basic block's last cycle, and a stall comes just before that.
        code, stalled = program.code[first:last], start + length - 1
        cycles = np.where(code["cycle"] < length - 1, start + code["cycle"].astype(int), end - 1)
        for at in np.flatnonzero((window.start <= cycles) & (cycles < window.stop)).tolist():
            cycle = int(cycles[at])
            core.bundles[cycle] = (*core.bundles.get(cycle, ()), self._instruction(first + at))
        for cycle in _shown(window, start, end):
            cause = self._causes[basic_block][min(cycle - start, length - 1)]
            core.causes[cycle - window.start] = cause
        if _shown(window, stalled, end - 1):
            edges = done_steps == 0, done_steps == span.steps
            self._add_wait(number, last - 1, stalled, end - 1, edges)

        waits = len(code) > 0 and code["op"][-1] in (isa.DMA_WAIT, isa.WAIT)
        for unit, mxu in enumerate(core.mxus):
            own = np.flatnonzero((code["op"] >= isa.WEIGHTS) & (code["unit"] == unit))
            if len(own):
                mxu.add(isa.take(code, own), start, stalled + (not waits), program.chip, window)

    def _add_wait(
        self, core: int, place: int, start: int, end: int, edges: tuple[bool, bool]
    ) -> None:
        wait = self.program.symbols.ops[self.program.code["source"][place]]
        awaited = [
            (op, copy)
            for op, copy in self.copies
            if copy.done == end and op.windows[-1].buffer is wait.windows[0].buffer
        ]
        op, copy = min(awaited, key=lambda pair: pair[1].core != core, default=(None, None))
        if copy and isinstance(op, ops.DmaStart) and op.across:
            reason = stall_reasons.remote_copy_reason(copy, op, start)
        elif copy and isinstance(op, ops.DmaStart):
            is_first, is_last = edges
            reason = stall_reasons.copy_reason(copy, start, is_first and not op.manual, is_last)
        else:
            reason = stall_reasons.semaphore_reason(self.program, wait)
        stall = Stall(start, end, *reason, self._instruction(place), copy)
        cause = SYNC_WAIT_CAUSE if isinstance(wait, ops.Wait) else DMA_WAIT_CAUSE
        _add_stall(self.window.cores[core], self.window.cycles, stall, cause)

    def _instruction(self, place: int) -> Instruction:
        if place not in self.instructions:
            code = self.program.code
            unit = SLOTS[self.units.slot[code["op"][place]]]
            source = self.program.symbols.ops[code["source"][place]].source
            self.instructions[place] = Instruction(
                instruction_text(code[[place]].tolist()[0]), unit, source
            )
        return self.instructions[place]
