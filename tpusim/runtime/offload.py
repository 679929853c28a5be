"""A program's lookups and updates on the SparseCores, which take one job at a time, in order.

A job is simulated only when the TensorCores first need its result, or a later job's. By then every
kernel that can compete with it for HBM has run, since they do nothing more until it ends.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tpusim import sparsecore
from tpusim.engines.event_log import DMA, Events
from tpusim.engines.kernel_record import Record
from tpusim.engines.replay import Replay
from tpusim.ir import Op, ops
from tpusim.ir.source_locations import located_errors
from tpusim.numerics.formats import HostArray
from tpusim.runtime.options import Options
from tpusim.sparsecore.graph_op import options_of, work_of
from tpusim.sparsecore.tasks import Ints

# Called with an op that has run, its operands and its results.
Watch = Callable[[Op, list[Any], list[Any]], None]


class RetiredKernel(NamedTuple):
    op: Op
    start: int
    replay: Replay
    record: Record

    @property
    def end(self) -> int:
        return self.start + self.record.cycles


@dataclass(eq=False)
class Offload:
    """Lookups in different tables that were issued together, and so are one job; or updates."""

    layout: sparsecore.Options
    start: int  # until it has run, when it was issued
    ops: list[Op] = field(default_factory=list)
    load: Ints | None = None
    job: sparsecore.Job = field(init=False)  # once it has run
    record: sparsecore.Record = field(init=False)

    @property
    def end(self) -> int:
        return self.start + self.record.cycles

    @property
    def lookups(self) -> list[sparsecore.Lookup]:
        return self.job.lookups


@dataclass(eq=False)
class Future:
    """Stands for a result of the SparseCores until the TensorCores read it."""

    offload: Offload
    array: HostArray | None = None  # once that has run, unless it is only timed


class _Issued(NamedTuple):
    op: ops.BagOp
    operands: Sequence[HostArray | Future | None]
    results: list[Future]

    @property
    def arrays(self) -> list[HostArray | None]:
        return [x.array if isinstance(x, Future) else x for x in self.operands]


class SparseCoreQueue:
    def __init__(self, options: Options, kernels: Sequence[RetiredKernel]) -> None:
        self.options, self.kernels = options, kernels
        self.jobs: list[Offload] = []
        self._waiting: dict[Offload, list[_Issued]] = {}  # the last of the jobs, in order
        self._loads: dict[int, Ints] = {}  # on HBM, by the kernel's number

    def issue(
        self, op: ops.BagOp, operands: Sequence[HostArray | Future | None], now: int
    ) -> list[Future]:
        """An operand may be an earlier job's result, for which the TensorCores need not wait."""
        layout = options_of(op)
        assert layout
        if not self._joins_last(op, operands, layout, now):
            self.jobs.append(Offload(layout, now))
        offload = self.jobs[-1]
        issued = _Issued(op, operands, [Future(offload) for _ in op.results])
        with located_errors(op.source):  # bad ids stop the program here
            work_of(op, issued.arrays)
        offload.ops.append(op)
        self._waiting.setdefault(offload, []).append(issued)
        return issued.results

    def _joins_last(
        self, op: Op, operands: Sequence[object], layout: sparsecore.Options, now: int
    ) -> bool:
        if not self._waiting or ((last := self.jobs[-1]).start, last.layout) != (now, layout):
            return False
        is_alike = isinstance(op, ops.Lookup) == isinstance(last.ops[0], ops.Lookup)
        needs_it = any(isinstance(x, Future) and x.offload is last for x in operands)
        shares_table = any(x.operands[0] is op.operands[0] for x in last.ops)
        return is_alike and not needs_it and not shares_table

    def are_idle(self, cycle: int) -> bool:
        return not self._waiting and all(job.end <= cycle for job in self.jobs[-1:])

    def wait_text(self, end: int) -> str:
        """What the TensorCores wait for, until this cycle."""
        ran = (job for job in self.jobs if job not in self._waiting)
        is_update = any(job.end == end and job.job.updates for job in ran)
        return (
            f"waiting for {'an update' if is_update else 'a lookup'}, which ends in cycle {end:,}"
        )

    def finish(self, offload: Offload, watch: Watch | None, keeps_values: bool) -> int:
        """Run it, and those before it. Gives the cycle at which it ends.

        The debugger needs a job to keep its values, at the cost of a table for each update.
        """
        while offload in self._waiting:
            self._run(len(self.jobs) - len(self._waiting), watch, keeps_values)
        return offload.end

    def _run(self, number: int, watch: Watch | None, keeps_values: bool) -> None:
        offload, chip = self.jobs[number], self.options.chip
        if number:
            offload.start = max(offload.start, self.jobs[number - 1].end)
        offload.load = self._load_from(offload.start)
        issued = self._waiting[offload]
        with located_errors(offload.ops[0].source):
            offload.job = job = _job(issued, offload.layout, has_values=True)
            outputs, offload.record = sparsecore.run(
                job, chip, self.options.engine, load=offload.load
            )
        del self._waiting[offload]
        futures = (future for each in issued for future in each.results)
        for future, array in zip(futures, outputs or (), strict=False):
            future.array = array
        if watch and outputs:
            for each in issued:
                watch(each.op, each.arrays, [x.array for x in each.results])
        if not keeps_values:
            offload.job = _job(issued, offload.layout, has_values=False)

    def _load_from(self, start: int) -> Ints | None:
        """Of the kernels that end after this cycle. Jobs that queue up replay each only once."""
        kernels, known = self.kernels, self._loads
        later = range(bisect_right(kernels, start, key=lambda x: x.end), len(kernels))
        self._loads = {n: known[n] if n in known else self._load(kernels[n]) for n in later}
        return np.concatenate([*self._loads.values()]) - (0, start, start) if later else None

    def _load(self, kernel: RetiredKernel) -> Ints:
        batches: list[Events] = []
        kernel.replay.play(lambda events: batches.append(events[events["kind"] == DMA]))
        cores = len(kernel.replay.spans)
        return sparsecore.hbm_load(np.concatenate(batches), self.options.chip, cores, kernel.start)


def _job(issued: Sequence[_Issued], layout: sparsecore.Options, has_values: bool) -> sparsecore.Job:
    """Without values, it holds only the ids and the offsets."""
    work: list[Any] = [
        work_of(x.op, [y if has_values or at in (1, 2) else None for at, y in enumerate(x.arrays)])
        for x in issued
    ]
    return sparsecore.Job(work, layout)
