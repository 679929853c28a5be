"""The fast engine: one pass for time, at the level of events, and one for values, by blocks.

Time goes first, since it also checks every address. Where time depends on values, or cores on one
another, the two passes go in lockstep instead: at each such point the timing pass pauses, and that
core's values catch up.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tpusim.engines.diagnosis import NeedsValues, PoisonedOutput
from tpusim.engines.fast.timing_pass import Timing
from tpusim.engines.kernel_launch import KernelLaunch
from tpusim.engines.kernel_record import Record
from tpusim.ir import ops

if TYPE_CHECKING:
    from tpusim.engines.fast.value_pass import Worker


def run(launch: KernelLaunch) -> Record:
    """If any array is missing, this gives timing alone."""
    if any(array is None for array in launch.arrays):
        return Timing(launch).finish()
    from tpusim.engines.fast import value_pass  # timing alone need not load the value pass

    symbols = launch.program.symbols
    if not symbols.needs_lockstep and not any(isinstance(op, ops.Print) for op in symbols.ops):
        try:
            record = Timing(launch).finish()
        except NeedsValues:
            pass
        else:
            value_pass.run_values(launch)
            return record
    timing, workers = Timing(launch, lockstep=True), value_pass.make_workers(launch)
    poisoned: dict[int, PoisonedOutput] = {}
    run_in_lockstep(timing, workers, poisoned=poisoned)
    record = timing.finish()
    for core, worker in enumerate(workers):
        if core in poisoned:
            raise poisoned[core]
        worker.run()
    return record


def run_in_lockstep(
    timing: Timing,
    workers: list[Worker],
    *,
    prints: bool = True,
    poisoned: dict[int, PoisonedOutput] | None = None,
) -> None:
    """Given `poisoned`, each core's first poisoned output goes there, and the run goes on."""
    while (paused := timing.advance()) is not None:
        core, op = paused
        while True:
            try:
                workers[core].catch_up()
                break
            except PoisonedOutput as error:
                if poisoned is None:
                    raise
                poisoned.setdefault(core, error)
                workers[core].fault["kind"] = 0
        if isinstance(op, ops.Print) and prints:
            workers[core].show(op)
        for register in map(timing.launch.program.symbols.sreg, op.results):
            timed, computed = timing.control.sregs[core, register], workers[core].sregs[register]
            timed[:] = computed[:] = timed if op.windows[0].buffer.is_semaphore else computed
