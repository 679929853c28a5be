"""The stepped engine: the machine itself, one clock at a time.

It does not trust the scheduler. It keeps its own account of latencies, slots and ports, and stops
with a `ScheduleFault` at an instruction that comes too early.
"""

from collections.abc import Sequence

from tpusim.engines.kernel_launch import AnyLaunch, KernelLaunch, SliceLaunch
from tpusim.engines.kernel_record import Record
from tpusim.engines.stepped.machine import Machine
from tpusim.ici.links import Links


def run(launch: KernelLaunch, *, prints: bool) -> Record:
    """Every array must be there, since the machine always moves data."""
    return _run(launch, prints)[0]


def run_on_slice(launches: Sequence[KernelLaunch], links: Links, *, prints: bool) -> list[Record]:
    """A kernel that spans chips, from each chip's launch in the mesh's order."""
    return _run(SliceLaunch.of(launches, links), prints)


def _run(launch: AnyLaunch, prints: bool) -> list[Record]:
    machine = Machine(launch, prints=prints)
    machine.run_to()
    return machine.records()
