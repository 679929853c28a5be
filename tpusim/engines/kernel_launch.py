"""What an engine is given to run a kernel: its code, its arrays, and the chip's state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim import host
from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.engines.dma_queues import DmaQueues
from tpusim.engines.faults import MAX_CORES, Fault
from tpusim.engines.shadows import Shadows
from tpusim.engines.shared_state import MAX_PENDING, TRAFFIC, Control, Decoded, Pending
from tpusim.engines.wiring import wire_chip, wire_slice
from tpusim.errors import Error
from tpusim.ici.links import Links
from tpusim.ir import Kernel, Space
from tpusim.ir.source_locations import located
from tpusim.memory.pipes import Leg
from tpusim.memory.poison import POISON_WORD, UNWRITTEN
from tpusim.numerics.formats import HostArray

Arrays = Sequence[HostArray | None]  # None where only the shape is known


class KernelLaunch(NamedTuple):
    program: Program
    spans: list[Span]  # one for each core that has work
    arrays: Arrays  # the inputs, and then the outputs
    queues: DmaQueues
    start: int = 0  # on the chip's clock, which the engines count in
    shadows: Shadows | None = None  # without them, HBM forgets poison
    chip_index: int | None = None  # in the mesh, on a slice

    @property
    def chips(self) -> Sequence["KernelLaunch"]:
        return (self,)

    def addresses(self) -> NDArray[np.int64]:
        """Of the arrays, and then of their shadows."""
        shadows = self.shadows.of_arrays if self.shadows else [None] * len(self.arrays)
        memory = [*self.arrays, *(x.memory if x else None for x in shadows)]
        return np.array([0 if x is None else x.ctypes.data for x in memory], np.int64)


class SliceLaunch(NamedTuple):
    """A kernel that spans chips. Each of them has as many cores in it."""

    chips: Sequence[KernelLaunch]  # in the mesh's order
    links: Links

    @classmethod
    def of(cls, launches: Sequence[KernelLaunch], links: Links) -> "SliceLaunch":
        cores = max(len(launch.spans) for launch in launches)  # a dynamic grid may vary by chip
        if cores * len(launches) > MAX_CORES:
            kernel = launches[0].program.kernel
            problem = (
                f"{kernel.name} spans {cores * len(launches):,} cores on {len(launches):,} chips, "
                f"and the limit is {MAX_CORES}; use a smaller slice, or collectives"
            )
            raise located(Error(problem), kernel.source)
        chips = [
            x._replace(spans=x.spans + [Span(0, 0)] * (cores - len(x.spans)), chip_index=number)
            for number, x in enumerate(launches)
        ]
        return cls(chips, links)

    @property
    def program(self) -> Program:
        return self.chips[0].program

    @property
    def start(self) -> int:
        return min(chip.start for chip in self.chips)


AnyLaunch = KernelLaunch | SliceLaunch


def cores_of(launch: AnyLaunch) -> list[tuple[KernelLaunch, Span]]:
    return [(chip, span) for chip in launch.chips for span in chip.spans]


def on_its_chip(launch: AnyLaunch, core: int) -> tuple[KernelLaunch, int]:
    """A core's chip, and its number there."""
    chip, number = divmod(core, len(launch.chips[0].spans))
    return launch.chips[chip], number


def lacks_arrays(launch: AnyLaunch) -> bool:
    """Then it can only be timed."""
    return any(array is None for chip in launch.chips for array in chip.arrays)


def addresses_of(launch: AnyLaunch) -> NDArray[np.int64]:
    return np.array([chip.addresses() for chip in launch.chips], np.int64)


def make_control(launch: AnyLaunch) -> Control:
    """The state in the kernel's first cycle. It undoes any earlier attempt's use of the queues."""
    program, symbols, chips = launch.program, launch.program.symbols, len(launch.chips)
    sregs = [chip.program.sregs(span, chip.chip_index) for chip, span in cores_of(launch)]
    cores, chip_cores = len(sregs), len(sregs) // chips
    semaphores, unwritten = symbols.words[Space.SEMAPHORE], [POISON_WORD, UNWRITTEN]
    host.require_memory(16 * cores * symbols.cell_count, "checking for races")
    for chip in launch.chips:
        chip.queues.roll_back()
    if isinstance(launch, SliceLaunch):
        wiring = wire_slice(launch.links, [(x.queues, x.start) for x in launch.chips], chip_cores)
    else:
        wiring = wire_chip(launch.queues, cores)
    return Control(
        *wiring,
        int(program.chip.signal_cycles),
        chip_cores,
        symbols.windows,
        np.stack(sregs),
        np.tile(np.array(unwritten, np.int32), (cores, symbols.words[Space.SMEM], 1)),
        Pending.empty((cores, semaphores, MAX_PENDING)),
        np.zeros((cores, semaphores, 2), np.int64),
        np.eye(cores, dtype=np.int32),
        np.zeros(cores, np.int64),
        np.zeros(len(symbols.ops), np.int64),
        np.zeros((chips, symbols.cell_count, chip_cores, 2, 2), np.int32),
        np.zeros((cores, symbols.output_blocks), np.int32),
        np.zeros((chips, len(TRAFFIC)), np.int64),
        np.zeros((cores, len(symbols.ops)), np.int64),
        np.zeros((cores, len(program.basic_blocks)), np.int64),
        Leg.zeros(2 + wiring.paths.shape[-1]),
        Decoded.zeros(1),
        Fault.zeros(1),
    )


def with_aliases(kernel: Kernel, inputs: Arrays, outputs: Arrays) -> Arrays:
    """A launch's arrays. An aliased output starts as a copy of its input, and stands for both."""
    arrays = [*inputs, *outputs]
    for source, target in kernel.aliases:
        if (output := outputs[target]) is not None and output is not arrays[source]:
            output[...], arrays[source] = arrays[source], output
    return arrays
