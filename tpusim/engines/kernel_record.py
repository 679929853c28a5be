"""What an engine reports of one kernel's run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tpusim.compiler.vliw.program import Program
from tpusim.core.units import CAUSES, DMA_WAIT_CAUSE, SYNC_WAIT_CAUSE
from tpusim.engines.kernel_launch import AnyLaunch, SliceLaunch
from tpusim.engines.shared_state import TRAFFIC, Control, one_chip
from tpusim.engines.wiring import keep
from tpusim.ir import ops
from tpusim.memory.pipes import HBM_ROUTE


@dataclass(frozen=True, eq=False)
class Record:
    """Each array has a row for each core that had work."""

    causes: NDArray[np.int64]  # cycles, by cause
    basic_block_runs: NDArray[np.int64]
    stalls: NDArray[np.int64]  # cycles, by the op that waited
    traffic: dict[str, int]
    pipe_cycles: float  # in which the busiest HBM pipe was moving data, averaged over its channels
    unused_prefetch_bytes: int = 0  # of those that it was offered

    @cached_property
    def last_core(self) -> int:
        return int(self.causes.sum(axis=1).argmax())

    @property
    def breakdown(self) -> dict[str, int]:
        return dict(zip(CAUSES, self.causes[self.last_core].tolist(), strict=True))

    @property
    def cycles(self) -> int:
        return int(self.causes[self.last_core].sum())


def make_records(launch: AnyLaunch, causes: NDArray[np.int64], control: Control) -> list[Record]:
    """One for each chip of a kernel that has finished."""
    if isinstance(launch, SliceLaunch):
        keep(control.pipes, launch.links, [chip.queues for chip in launch.chips])
    records, rows = [], causes.reshape(len(launch.chips), control.chip_cores, -1)
    for number, chip in enumerate(launch.chips):
        own, queues = one_chip(control, number), chip.queues
        pipes = queues.pipes[queues.routes[: control.chip_cores, HBM_ROUTE]]
        traffic = dict(zip(TRAFFIC, own.traffic[0].tolist(), strict=True))
        busy, unused = (
            float((pipes["busy_cycles"] / pipes["channels"]).max()),
            queues.prefetched_bytes,
        )
        records.append(Record(rows[number], own.runs, own.stalls, traffic, busy, unused))
    return records


def mxu_passes(program: Program, record: Record) -> Iterator[tuple[ops.MxuPass, int]]:
    """Each MXU pass of a kernel, with the multiply-adds that it did over the whole run."""
    counts = record.basic_block_runs.sum(axis=0).tolist()
    for basic_block, runs in zip(program.cfg.basic_blocks, counts, strict=True):
        for op in (op for op in basic_block if isinstance(op, ops.MxuPass)):
            yield op, runs * op.result.type.size * op.operands[0].type.shape[1]


def scheduled_causes(program: Program, control: Control) -> NDArray[np.int64]:
    """Each core's cycles so far, from the basic blocks that it has finished and from its stalls."""
    causes = control.runs @ program.basic_block_causes
    signalled = np.array([isinstance(op, ops.Wait) for op in program.symbols.ops])
    causes[:, SYNC_WAIT_CAUSE] = control.stalls[:, signalled].sum(axis=1)
    causes[:, DMA_WAIT_CAUSE] = control.stalls[:, ~signalled].sum(axis=1)
    return causes
