"""The stepped engine: the machine itself, one clock at a time.

It does not trust the scheduler. It keeps its own account of latencies, slots and ports, and stops
with a `ScheduleFault` at an instruction that comes too early.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.engines.diagnosis import PoisonedOutput
from tpusim.engines.kernel_record import Record
from tpusim.engines.stepped.machine import Machine


def run(
    program: Program, spans: list[Span], arrays: Sequence[NDArray[Any]], *, prints: bool
) -> Record:
    """`arrays` are the kernel's inputs and outputs."""
    machine = Machine(program, spans, arrays, prints=prints)
    poisoned: dict[int, PoisonedOutput] = {}  # each core's first
    while True:
        try:
            machine.run_to(None)
            break
        except PoisonedOutput as error:
            fault = machine.control.fault[0]
            poisoned.setdefault(int(fault["core"]), error)
            fault["kind"], machine.cycle = 0, machine.cycle + 1  # it is noted as a cycle ends
    if poisoned:
        raise poisoned[min(poisoned)]
    return machine.record()
