"""The fast engine: one pass for time, at the level of events, and one for values, by blocks.

Time goes first, since it also checks every address. Where time depends on values, or cores on one
another, the two passes go in lockstep instead: at each such point the timing pass pauses, and that
core's values catch up.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tpusim import host
from tpusim.engines.diagnosis import NeedsValues
from tpusim.engines.fast.timing_pass import Timing
from tpusim.engines.kernel_launch import AnyLaunch, KernelLaunch, lacks_arrays
from tpusim.engines.kernel_record import Record
from tpusim.ir import Op, ops

if TYPE_CHECKING:
    from tpusim.engines.fast.value_pass import Worker


def run(launch: KernelLaunch) -> Record:
    """If any array is missing, this gives timing alone."""
    return run_on_slice(launch)[0]


def run_on_slice(launch: AnyLaunch) -> list[Record]:
    """The same for any number of chips, with a record for each."""
    if lacks_arrays(launch):
        return Timing(launch).finish()
    from tpusim.engines.fast import chip_threads, value_pass  # timing alone need not load these

    symbols = launch.program.symbols
    prints = any(isinstance(op, ops.Print) for op in symbols.ops)
    if isinstance(launch, KernelLaunch) and not (symbols.needs_lockstep or prints):
        try:
            records = (timing := Timing(launch)).finish()
        except NeedsValues:
            pass
        else:
            value_pass.run_values(launch, timing.control)
            return records
    if len(launch.chips) > 1 and host.thread_count() > 1:
        workers = value_pass.make_workers(launch, is_visible=prints)
        return chip_threads.run_chips(Timing(launch, lockstep=True), workers, _exchange)
    with value_pass.dot_helpers() as pool:
        workers = value_pass.make_workers(launch, pool, is_visible=prints)
        return finish_in_lockstep(Timing(launch, lockstep=True), workers)


def finish_in_lockstep(
    timing: Timing, workers: list[Worker], *, prints: bool = True
) -> list[Record]:
    run_in_lockstep(timing, workers, prints=prints)
    records = timing.finish()
    for worker in workers:
        worker.run()
    return records


def run_in_lockstep(timing: Timing, workers: list[Worker], *, prints: bool = True) -> None:
    while (paused := timing.advance()) is not None:
        core, op = paused
        workers[core].catch_up()
        if prints or not isinstance(op, ops.Print):
            _exchange(timing, workers[core], op)


def _exchange(timing: Timing, worker: Worker, op: Op) -> None:
    """Both passes are just past `op`. Each gives the other the scalars that only it knows."""
    if isinstance(op, ops.Print):
        worker.show(op)
    for register in map(timing.launch.program.symbols.sreg, op.results):
        timed, computed = timing.control.sregs[worker.core, register], worker.sregs[register]
        timed[:] = computed[:] = timed if op.windows[0].buffer.is_semaphore else computed
