"""Goes to a cycle with the fast engine, and hands the machine over to the stepped one there.

Each core is handed over where its pipelines are empty: at the start of a basic block, or at a wait.
From there it is stepped, alone if need be, up to the cycle that was asked for.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tpusim.core import isa
from tpusim.core.units import SCALAR_CAUSE
from tpusim.engines.diagnosis import NeedsValues
from tpusim.engines.fast import run_in_lockstep
from tpusim.engines.fast.timing_pass import FINISHED, CoreTiming, Timing
from tpusim.engines.fast.value_pass import Worker, make_workers
from tpusim.engines.kernel_launch import AnyLaunch
from tpusim.engines.kernel_record import scheduled_causes
from tpusim.engines.shared_state import NEVER, POISON, WORD, pending_dmas
from tpusim.engines.stepped.dma import land
from tpusim.engines.stepped.machine import Machine
from tpusim.errors import Error
from tpusim.memory.poison import UNWRITTEN, has_real_bits

# Each call gives the same launch, with the outputs as they are before it starts.
Relaunch = Callable[[], AnyLaunch]

_NEAR_CYCLES = 1024  # about as quick to step as a hand-over is to try


def machine_before(relaunch: Relaunch, cycle: int) -> Machine:
    """A stepped machine that is ready to run on to `cycle`, or is at its end. Nothing is printed.

    The fast engine meets some faults sooner than the machine does. So a fault is never raised here:
    the machine is handed over shortly before it, to meet it in its own cycle.
    """
    with suppress(Error):
        return _machine_before(relaunch, cycle)
    start = relaunch().start
    clean, faulty = 0, cycle - start
    while faulty - clean > _NEAR_CYCLES:
        middle = min((clean + faulty) // 2, 2 * clean + _NEAR_CYCLES)  # `cycle` may be far too late
        try:
            _machine_before(relaunch, start + middle)
            clean = middle
        except Error:
            faulty = middle
    return _machine_before(relaunch, start + clean)


def _machine_before(relaunch: Relaunch, stop: int) -> Machine:
    while stop > (launch := relaunch()).start:
        timing, workers = _run_timing(launch, stop_cycle=stop)
        early = [int(core["began"]) for core in timing.cores if _acts_before(timing, core, stop)]
        if not early or len(timing.cores) == 1:
            return _hand_over(timing, workers or make_workers(launch))
        stop = min(early)  # other cores have used the pipes ahead of this one: stop them sooner
    return Machine(launch, prints=False)


def cycle_of_step(launch: AnyLaunch, indices: tuple[int, ...], chip: int = 0) -> tuple[int, int]:
    """The cycle in which a grid step begins on one of the chips, and its core that runs it."""
    kernel, spans = launch.chips[chip].program.kernel, launch.chips[chip].spans
    for core, span in enumerate(spans):
        if (step := span.step_of(kernel, indices)) is not None:
            number = chip * len(spans) + core
            timing, _ = _run_timing(launch, stop_step=(number, step))
            return int(timing.cores["began"][number]), core
    raise Error(f"{indices} is no step of the grid {kernel.grid}")


def _run_timing(
    launch: AnyLaunch, stop_cycle: int = NEVER, stop_step: tuple[int, int] | None = None
) -> tuple[Timing, list[Worker] | None]:
    """A timing pass that has run to its stop, and the workers that it needed, if any."""
    if not launch.program.symbols.needs_lockstep:
        with suppress(NeedsValues):
            timing = Timing(launch, stop_cycle=stop_cycle, stop_step=stop_step)
            timing.advance()
            return timing, None
    timing = Timing(launch, lockstep=True, stop_cycle=stop_cycle, stop_step=stop_step)
    run_in_lockstep(timing, workers := make_workers(launch), prints=False)
    return timing, workers


def _acts_before(timing: Timing, core: CoreTiming, stop: int) -> bool:
    """Whether a core is parked before something that others can see, and that is due by `stop`."""
    if core["state"] == FINISHED or core["waiting"]:
        return False
    code = timing.code[core["pc"] : timing.basic_blocks["end"][core["basic_block"]]]
    seen = (code["op"] == isa.DMA_START) | (code["op"] == isa.SIGNAL)
    return bool(np.any(seen & (core["began"] + code["cycle"] < stop)))


def _hand_over(timing: Timing, workers: list[Worker]) -> Machine:
    program, control = timing.launch.program, timing.control
    machine = Machine(timing.launch, prints=False, control=control)
    machine.causes[:] = scheduled_causes(program, control)
    for number, worker in enumerate(workers):
        parked, core = timing.cores[number], machine.cores[number]
        basic_block, waiting = int(parked["basic_block"]), bool(parked["waiting"])
        worker.run(basic_blocks=int(control.runs[number].sum()) + waiting)
        _copy_memory(worker, machine, number)
        core["basic_block"], core["following"] = basic_block, basic_block + 1
        core["resumes"] = parked["began"]
        if waiting:  # all of it is done but the wait's own cycle
            core["pc"] = timing.places[parked["pc"]]
            core["tick"] = program.basic_blocks["cycles"][basic_block] - 1
            core["resumes"] = parked["reached"]
            machine.causes[number] += program.basic_block_causes[basic_block]
            machine.causes[number, SCALAR_CAUSE] -= 1
        elif parked["state"] != FINISHED:
            core["pc"] = program.basic_blocks["first"][basic_block]
    # The value pass puts some copies off until their waits.
    for number, dma in pending_dmas(control):
        if workers[number].defers(dma["window"]):
            land(dma, number, control, machine.memories, machine.words[0], machine.poison[0])
    unfinished = machine.cores["resumes"][timing.cores["state"] != FINISHED]
    machine.cycle = int(unfinished.min() if len(unfinished) else machine.cores["resumes"].max())
    return machine


def _copy_memory(worker: Worker, machine: Machine, core: int) -> None:
    program, arena = machine.program, worker.arena
    machine.control.sregs[core] = worker.sregs
    marks = worker.sregs[:, POISON]  # under inherited poison, the words are real
    machine.control.sregs[core, (marks != 0) & ~np.vectorize(has_real_bits)(marks), WORD] = -1
    counters = dict(program.staged.values())
    for buffer in arena.table.places:
        words, codes = worker.memory(buffer)
        if (
            0 < len(words) < program.symbols.stored_type(buffer).size
        ):  # collapsed to the slot that is in use
            depth = buffer.type.shape[0]
            slots = np.full((depth, len(codes)), UNWRITTEN, np.uint8)
            slots[worker.sregs[counters[buffer], WORD] % depth] = codes
            words, codes = np.tile(words, depth), slots
        if len(words):
            machine.write_buffer(core, buffer, words, codes)
    for value, spill_slot in program.symbols.spill_slots.items():
        block = worker.blocks[arena.table.numbers[value]]
        place = slice(block["start"], block["start"] + block["size"])
        codes = arena.poison[place] * bool(block["poisoned"])
        machine.write_buffer(core, spill_slot.buffer, arena.words[place], codes)
