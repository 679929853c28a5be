"""The stepped engine: the machine itself, one clock at a time.

It does not trust the scheduler. It keeps its own account of latencies, slots and ports, and stops
with a `ScheduleFault` at an instruction that comes too early.
"""

from tpusim.engines.kernel_launch import AnyLaunch, KernelLaunch
from tpusim.engines.kernel_record import Record
from tpusim.engines.stepped.machine import Machine


def run(launch: KernelLaunch, *, prints: bool) -> Record:
    """Every array must be there, since the machine always moves data."""
    return run_on_slice(launch, prints=prints)[0]


def run_on_slice(launch: AnyLaunch, *, prints: bool) -> list[Record]:
    """The same for any number of chips, with a record for each."""
    machine = Machine(launch, prints=prints)
    machine.run_to()
    return machine.records()
