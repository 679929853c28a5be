"""Goes to a cycle with the fast engine, and hands the machine over to the stepped one there.

Each core is handed over where its pipelines are empty: at the start of a basic block, or at a wait.
From there it is stepped, alone if need be, up to the cycle that was asked for.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.core import isa
from tpusim.core.units import SCALAR_CAUSE
from tpusim.engines.diagnosis import NeedsValues
from tpusim.engines.fast import keep_in_step
from tpusim.engines.fast.timing_pass import FINISHED, Timing
from tpusim.engines.fast.value_pass import Worker, team
from tpusim.engines.kernel_record import scheduled_causes
from tpusim.engines.shared_state import POISON, WORD, pending_dmas
from tpusim.engines.stepped.dma import land
from tpusim.engines.stepped.machine import Machine
from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.memory.poison import UNWRITTEN

# Gives a program, its spans and its arrays, with the outputs as they are before it starts.
Launch = Callable[[], tuple[Program, list[Span], list[Any]]]

_NEAR_CYCLES = 1024  # about as quick to step as a hand-over is to try


def machine_before(launch: Launch, cycle: int) -> Machine:
    """A stepped machine that is ready to run on to `cycle`, or is at its end. Nothing is printed.

    The fast engine meets some faults sooner than the machine does. So a fault is never raised here:
    the machine is handed over shortly before it, to meet it in its own cycle.
    """
    with suppress(Error):
        return _machine_before(launch, cycle)
    clean, faulty = 0, cycle
    while faulty - clean > _NEAR_CYCLES:
        middle = min((clean + faulty) // 2, 2 * clean + _NEAR_CYCLES)  # `cycle` may be far too late
        try:
            _machine_before(launch, middle)
            clean = middle
        except Error:
            faulty = middle
    return _machine_before(launch, clean)


def _machine_before(launch: Launch, stop: int) -> Machine:
    while stop > 0:
        timing, workers = _timing(launch, stop_cycle=stop)
        early = [int(core["began"]) for core in timing.cores if _acts_before(timing, core, stop)]
        if not early or len(timing.cores) == 1:
            return _hand_over(timing, workers or team(timing.program, timing.spans, timing.arrays))
        stop = min(early)  # other cores have met the pipes without this one: stop them sooner
    return Machine(*launch(), prints=False)


def cycle_of_step(launch: Launch, indices: tuple[int, ...]) -> tuple[int, int]:
    """The cycle in which a grid step begins, and the core that runs it."""
    program, spans, _ = launch()
    for core, span in enumerate(spans):
        if (step := span.step_of(program.kernel, indices)) is not None:
            return int(_timing(launch, stop_step=(core, step))[0].cores["began"][core]), core
    raise Error(f"{indices} is no step of the grid {program.kernel.grid}")


def _timing(launch: Launch, **stop: Any) -> tuple[Timing, list[Worker] | None]:
    """A timing pass that has run to its stop, and the workers that it needed, if any."""
    program, spans, arrays = launch()
    if not any(isinstance(op, ops.Signal) for op in program.symbols.ops):
        timing = Timing(program, spans, arrays, **stop)
        try:
            timing.advance()
            return timing, None
        except NeedsValues:
            pass
    timing, workers = (
        Timing(program, spans, arrays, lockstep=True, **stop),
        team(program, spans, arrays),
    )
    keep_in_step(timing, workers, prints=False)
    return timing, workers


def _acts_before(timing: Timing, core: Any, stop: int) -> bool:
    """Whether a core is parked before something that others can see, and that is due by `stop`."""
    if core["state"] == FINISHED or core["waiting"]:
        return False
    code = timing.code[core["pc"] : timing.basic_blocks["end"][core["basic_block"]]]
    seen = (code["op"] == isa.DMA_START) | (code["op"] == isa.SIGNAL)
    return bool(np.any(seen & (core["began"] + code["cycle"] < stop)))


def _hand_over(timing: Timing, workers: list[Worker]) -> Machine:
    program, control = timing.program, timing.control
    machine = Machine(program, timing.spans, timing.arrays, prints=False, control=control)  # type: ignore[arg-type]
    machine.causes[:] = scheduled_causes(program, control)
    for number, (parked, core, worker) in enumerate(
        zip(timing.cores, machine.cores, workers, strict=True)
    ):
        basic_block, waiting = int(parked["basic_block"]), bool(parked["waiting"])
        worker.run(basic_blocks=int(control.runs[number].sum()) + waiting)
        _copy_memory(worker, machine, number)
        core["basic_block"], core["following"] = basic_block, basic_block + 1
        core["began"] = core["resumes"] = parked["began"]
        if waiting:  # all of it is done but the wait's own cycle
            core["pc"], core["tick"] = (
                timing.places[parked["pc"]],
                program.basic_blocks["cycles"][basic_block] - 1,
            )
            core["began"] = core["resumes"] = parked["reached"]
            machine.causes[number] += program.basic_block_causes[basic_block]
            machine.causes[number, SCALAR_CAUSE] -= 1
        elif parked["state"] != FINISHED:
            core["pc"] = program.basic_blocks["first"][basic_block]
    # The value pass puts some copies off until their waits.
    for number, dma in pending_dmas(control):
        if workers[number].defers(dma["window"]):
            land(
                dma, number, control, machine.memories, *(rows[0] for rows in machine.workspace[1:])
            )
    unfinished = machine.cores["resumes"][timing.cores["state"] != FINISHED]
    machine.cycle = int(unfinished.min() if len(unfinished) else machine.cores["resumes"].max())
    return machine


def _copy_memory(worker: Worker, machine: Machine, core: int) -> None:
    program, arena = machine.program, worker.arena
    machine.control.sregs[core] = worker.sregs
    machine.control.sregs[core, worker.sregs[:, POISON] != 0, WORD] = -1
    counters = dict(program.staged.values())
    for buffer in arena.table.places:
        words, codes = worker.memory(buffer)
        if 0 < len(words) < buffer.type.size:  # folded: it holds the slot that is in use
            depth = buffer.type.shape[0]
            slots = np.full((depth, len(codes)), UNWRITTEN, np.uint8)
            slots[worker.sregs[counters[buffer], WORD] % depth] = codes
            words, codes = np.tile(words, depth), slots
        if len(words):
            machine.buffers.write(core, buffer, words, codes)
    for value, spill_slot in program.spill_slots.items():
        block = worker.blocks[arena.table.numbers[value]]
        place = slice(block["start"], block["start"] + block["size"])
        machine.buffers.write(
            core,
            spill_slot.buffer,
            arena.words[place],
            arena.poison[place] * bool(block["poisoned"]),
        )
