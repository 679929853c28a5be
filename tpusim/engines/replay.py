"""Plays a kernel's event log on demand. A run keeps no log, since that would grow with its grid."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpusim.compiler.vliw.grid_spans import Span
from tpusim.compiler.vliw.program import Program
from tpusim.engines.dma_queues import DmaQueues
from tpusim.engines.event_log import Sink
from tpusim.engines.fast import run_in_lockstep
from tpusim.engines.fast.timing_pass import Timing
from tpusim.engines.kernel_launch import AnyLaunch, Arrays, KernelLaunch, lacks_arrays, with_aliases
from tpusim.ir import Op, Space, ops


class Transfer(NamedTuple):
    link: int
    start: int
    end: int
    bytes: int
    op: Op


@dataclass(frozen=True, eq=False)
class Replay:
    """Its cycles count from the start of the kernel."""

    program: Program
    spans: list[Span]
    inputs: Arrays  # copies of those that the kernel reads scalars from
    backlog: DmaQueues | None  # what was still in flight at the start, and what had been prefetched
    chip_index: int | None = None

    def play(self, sink: Sink) -> None:
        """Give `sink` the log, a batch at a time. A core's events of one kind come in order."""
        play_launch(self.launch(), sink)

    def transfers(self) -> list[Transfer]:
        """What the kernel sent from this chip to others, on each link of the way."""
        return []

    def launch(self) -> KernelLaunch:
        """It has outputs only if its timing depends on values."""
        program, kernel = self.program, self.program.kernel
        queues = self.backlog or DmaQueues(program.chip, len(self.spans))
        arrays: Arrays = [*self.inputs, *[None] * len(kernel.outputs)]
        if all(array is not None for array in self.inputs) and _reads_computed_scalars(program):
            outputs = [np.zeros(x.array.type.shape, x.array.type.dtype) for x in kernel.outputs]
            arrays = with_aliases(kernel, self.inputs, outputs)
        return KernelLaunch(program, self.spans, arrays, queues, chip_index=self.chip_index)


def play_launch(launch: AnyLaunch, sink: Sink) -> None:
    if lacks_arrays(launch):
        Timing(launch, sink=sink).advance()
        return
    from tpusim.engines.fast.value_pass import make_workers

    workers = make_workers(launch, is_visible=False)
    run_in_lockstep(Timing(launch, lockstep=True, sink=sink), workers, prints=False)


def make_replay(
    program: Program,
    spans: list[Span],
    inputs: Arrays,
    backlog: DmaQueues | None,
    chip_index: int | None = None,
) -> Replay:
    """`inputs` are as they were before the kernel ran."""
    pairs = zip(inputs, replayed_inputs(program), strict=True)
    kept = [array.copy() if array is not None and is_kept else None for array, is_kept in pairs]
    return Replay(program, spans, kept, backlog, chip_index)


def replayed_inputs(program: Program) -> list[bool]:
    """For each of a kernel's inputs, whether its replay needs it."""
    in_smem = {
        op.windows[0].buffer
        for op in program.symbols.ops
        if isinstance(op, ops.DmaStart) and op.windows[1].buffer.space is Space.SMEM
    }
    everything = _reads_computed_scalars(program)
    return [everything or operand.array in in_smem for operand in program.kernel.inputs]


def _reads_computed_scalars(program: Program) -> bool:
    symbols = program.symbols
    return any(
        op.windows[0].buffer.space is not Space.SMEM or op.windows[0].buffer in symbols.opaque
        for op in symbols.ops
        if isinstance(op, ops.Load) and op.result.is_scalar
    )
