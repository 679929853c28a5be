"""Turns rows to move into tasks with a chip's costs, and groups them by phase and tile."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpusim.chips import Chip
from tpusim.errors import Error
from tpusim.memory.pipes import HBM_ROUTE, cycles_to_move, make_pipes
from tpusim.numerics.formats import F32, format_of
from tpusim.sparsecore import tasks
from tpusim.sparsecore.job import Job, Lookup
from tpusim.sparsecore.task_lists import Columns, TaskLists, append_columns
from tpusim.sparsecore.tasks import (
    GRANULE_BYTES,
    NOTHING,
    ArraySpec,
    Hardware,
    Ints,
    Schedule,
    Task,
    array_of,
)
from tpusim.structs import StructArray

BLOCK_IDS = 128  # that a tile fetches at once
MAX_CYCLES = 1 << 50
_SCALE_PASSES = 4  # a square, an add, a root and a division


class Rows(NamedTuple):
    """One end of some tasks. Either field may hold one number for them all."""

    array: NDArray[np.signedinteger]
    row: NDArray[np.signedinteger]


NO_ROWS = Rows(np.array([NOTHING]), np.array([0]))


class Scheduler:
    def __init__(self, job: Job, chip: Chip, cores: int) -> None:
        pipes = 1 if chip.cores_share_hbm else chip.cores
        self._core_pipe = np.arange(cores) * pipes // chip.sparse_cores
        self._hardware = Hardware(
            cores=cores,
            tiles=chip.sparse_tiles,
            requests=chip.sparse_requests,
            barrier_cycles=chip.signal_cycles,
            pipes=int(self._core_pipe[-1]) + 1,
            channels=chip.hbm_channels,
        )
        self.arrays = _arrays(job, chip)
        self._op_cycles = _op_cycles(job, chip, self.arrays)
        self._emitters: list[tuple[Callable[..., None], tuple[object, ...]]] = []

    def add(
        self,
        op: ArrayLike,
        phase: ArrayLike,
        tile: ArrayLike,
        source: Rows,
        target: Rows = NO_ROWS,
        gain: ArrayLike = 1,
    ) -> None:
        """A task for each entry of `tile`. A tile runs a phase's tasks in the order added."""
        columns = (np.ascontiguousarray(x, np.int64) for x in (op, phase, tile, *source, *target))
        gains = np.ascontiguousarray(gain, np.float32)
        self.add_from(append_columns, Columns._make([*columns, gains]))

    def add_from(self, emitter: Callable[..., None], *arguments: object) -> None:
        """The tasks that `emitter(lists, *arguments)` appends."""
        self._emitters.append((emitter, arguments))

    def finish(self, kinds: list[str]) -> Schedule:
        """`kinds` names each phase. Those with no task are dropped."""
        hardware = self._hardware
        sizes = np.zeros((len(kinds), hardware.cores * hardware.tiles), np.int64)
        self._fill_lists(0, sizes)
        count, phases = int(sizes.sum()), np.flatnonzero(sizes.any(axis=1))
        slowest = sum(int(self.arrays[key].max()) for key in ("latency_cycles", "channel_cycles"))
        if count * 2 * slowest > MAX_CYCLES:
            raise Error(
                f"the job could take over {MAX_CYCLES:,} cycles; check the chip's clock_hz, "
                "hbm_bandwidth and dma_latency_seconds"
            )
        ends = np.cumsum(sizes).reshape(sizes.shape)
        starts = ends - sizes
        edges = np.hstack([starts[phases], ends[phases, -1:]])
        lists, names = self._fill_lists(count, starts), tuple(kinds[phase] for phase in phases)
        return Schedule(
            hardware, self.arrays, lists.tasks, names, edges, lists.uses, lists.rows_per_tile
        )

    def _fill_lists(self, count: int, ends: Ints) -> TaskLists:
        hardware, arrays = self._hardware, self.arrays
        lists = TaskLists(
            tasks=Task.empty(count),
            ends=ends,
            uses=np.zeros((2, len(arrays)), np.int64),
            rows_per_tile=np.zeros(ends.shape[1], np.int64),
            arrays=arrays,
            is_table=tasks.role_of(np.arange(len(arrays)))[1] == tasks.TABLE,
            op_cycles=self._op_cycles,
            first_channels=np.repeat(self._core_pipe * hardware.channels, hardware.tiles),
            channels=hardware.channels,
        )
        for emitter, arguments in self._emitters:
            emitter(lists, *arguments)
        return lists


def _arrays(job: Job, chip: Chip) -> StructArray[ArraySpec]:
    pipes, routes = make_pipes(chip, 1)
    hbm = pipes.view(np.recarray)[routes[0, HBM_ROUTE]]
    near = (chip.spmem_latency_cycles,) * 2, (0, 0)

    def describe(lookup: Lookup, role: int) -> tuple[object, ...]:
        is_stored = role == tasks.TABLE or (role == tasks.SPMEM and not job.updates)
        fmt = format_of(lookup.table.dtype) if is_stored else F32
        width = lookup.table.shape[1]
        moved_bytes = -(-width // 8) * 8 * fmt.itemsize
        moved_bytes += -moved_bytes % GRANULE_BYTES
        if role == tasks.SPMEM:
            return fmt.code, width, GRANULE_BYTES, moved_bytes, *near
        if role == tasks.IDS:
            width, moved_bytes = 0, BLOCK_IDS * (4 if lookup.weights is None else 8)
        latencies = max(hbm.latency_cycles, 1), max(hbm.write_latency_cycles, 1)
        costs_bytes = moved_bytes, round(moved_bytes * hbm.write_cost)
        cycles = tuple(cycles_to_move(hbm, cost + hbm.run_bytes) for cost in costs_bytes)
        return fmt.code, width, width * fmt.itemsize, moved_bytes, latencies, cycles

    roles = range(len(tasks.ROLES))
    described = [describe(lookup, role) for lookup in job.lookups for role in roles]
    return ArraySpec.from_rows([(F32.code, 0, 0, 0, *near), *described])


def _op_cycles(job: Job, chip: Chip, arrays: StructArray[ArraySpec]) -> Ints:
    """[op, array]: the time of the SIMD unit. Only a copy can use bf16's doubled lanes."""
    lanes = chip.sparse_lanes
    cycles = np.tile(-(-arrays["width"] // lanes), (len(tasks.OPS), 1))
    cycles[tasks.SCALE] *= _SCALE_PASSES
    for table, lookup in enumerate(job.lookups):
        row_bytes = lookup.table.shape[1] * lookup.table.dtype.itemsize
        cycles[tasks.COPY, array_of(table, tasks.TABLE)] = -(-row_bytes // (4 * lanes))
    passes = 1 if job.options.sharding == "replicated" else chip.sparse_sort_cycles
    cycles[tasks.SORT] = -(-BLOCK_IDS // lanes) * passes
    return cycles
