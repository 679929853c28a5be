"""The fast engine: one pass for time, at the level of events, and one for values, by blocks.

Time goes first, since it also checks every address. Where time depends on values, or cores on one
another, the two passes go in lockstep instead: at each such point the timing pass pauses, and that
core's values catch up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.engines.diagnosis import NeedsValues, PoisonedOutput
from tpusim.engines.fast.timing_pass import Timing
from tpusim.engines.kernel_record import Record
from tpusim.ir import ops

if TYPE_CHECKING:
    from tpusim.engines.fast.value_pass import Worker

Arrays = Sequence[NDArray[Any] | None]  # a kernel's inputs and outputs; None where there is no data


def run(program: Program, spans: list[Span], arrays: Arrays) -> Record:
    """If any array is missing, this gives timing alone."""
    if any(array is None for array in arrays):
        return Timing(program, spans, arrays).finish()
    from tpusim.engines.fast import value_pass  # timing alone need not load the value pass

    if not any(isinstance(op, ops.Signal | ops.Print) for op in program.symbols.ops):
        try:
            record = Timing(program, spans, arrays).finish()
        except NeedsValues:
            pass
        else:
            value_pass.run_values(program, spans, arrays)
            return record
    timing, workers = (
        Timing(program, spans, arrays, lockstep=True),
        value_pass.team(program, spans, arrays),
    )
    poisoned: dict[int, PoisonedOutput] = {}
    keep_in_step(timing, workers, poisoned=poisoned)
    record = timing.finish()
    for core, worker in enumerate(workers):
        if core in poisoned:
            raise poisoned[core]
        worker.run()
    return record


def keep_in_step(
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
        for register in map(timing.program.symbols.sreg, op.results):
            timing.control.sregs[core, register] = workers[core].sregs[register]
