"""What an engine is given to run a kernel: its code, its arrays, and the chip's state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim import host
from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.engines.dma_queues import DmaQueues
from tpusim.engines.faults import Fault
from tpusim.engines.shadows import Shadows
from tpusim.engines.shared_state import MAX_PENDING, TRAFFIC, Control, Decoded, Pending
from tpusim.ir import Kernel, Space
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

    def addresses(self) -> NDArray[np.int64]:
        """Of the arrays, and then of their shadows."""
        shadows = self.shadows.of_arrays if self.shadows else [None] * len(self.arrays)
        memory = [*self.arrays, *(x.memory if x else None for x in shadows)]
        return np.array([0 if x is None else x.ctypes.data for x in memory], np.int64)


def make_control(launch: KernelLaunch) -> Control:
    """The state in the kernel's first cycle. It undoes any earlier attempt's use of the queues."""
    program, symbols, cores = launch.program, launch.program.symbols, len(launch.spans)
    semaphores, unwritten = symbols.words[Space.SEMAPHORE], [POISON_WORD, UNWRITTEN]
    host.require_memory(16 * cores * symbols.cell_count, "checking for races")
    launch.queues.roll_back()
    return Control(
        symbols.windows,
        launch.queues.pipes,
        launch.queues.routes[:cores],
        int(program.chip.signal_cycles),
        np.stack([program.sregs(span) for span in launch.spans]),
        np.tile(np.array(unwritten, np.int32), (cores, symbols.words[Space.SMEM], 1)),
        Pending.empty((cores, semaphores, MAX_PENDING)),
        np.zeros((cores, semaphores, 2), np.int64),
        np.eye(cores, dtype=np.int32),
        np.zeros((symbols.cell_count, cores, 2, 2), np.int32),
        np.zeros((cores, symbols.output_blocks), np.int32),
        np.zeros(len(TRAFFIC), np.int64),
        np.zeros((cores, len(symbols.ops)), np.int64),
        np.zeros((cores, len(program.basic_blocks)), np.int64),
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
