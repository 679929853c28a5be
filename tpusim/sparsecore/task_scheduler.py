"""Turns rows to move into tasks with a chip's costs, and groups them by phase and tile.

Tasks go straight to their places in a schedule, where each tile has a list for each phase. So each
function that makes tasks runs twice: once to measure the lists, and once to fill them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpusim.chips import Chip
from tpusim.errors import Error
from tpusim.jit import inlined, jit
from tpusim.memory.pipes import HBM_ROUTE, cycles_to_move, make_pipes
from tpusim.numerics.formats import F32, HostArray, format_of
from tpusim.numerics.microkernel import prefetch_line
from tpusim.sparsecore import tasks
from tpusim.sparsecore.job import Job, Lookup
from tpusim.sparsecore.sharding import CHANNEL_SALT, hashed
from tpusim.sparsecore.tasks import FETCH, FLUSH, NOTHING, ArraySpec, Floats, Ints, Task
from tpusim.structs import StructArray

BLOCK_IDS = 128  # that a tile fetches at once
MAX_CYCLES = 1 << 50
_SCALE_PASSES = 4  # a square, an add, a root and a division
_TASKS_AHEAD = 4

_Row = tuple[int, int]  # an array, and an index into it
array_of = inlined(tasks.array_of)


class Rows(NamedTuple):
    """One end of some tasks. Either field may hold one number for them all."""

    array: NDArray[np.signedinteger]
    row: NDArray[np.signedinteger]


NO_ROWS = Rows(np.array([NOTHING]), np.array([0]))


class TaskLists(NamedTuple):
    tasks: StructArray[Task]  # empty while the lists are measured
    ends: Ints  # [phase, tile]: of the lists so far
    uses: Ints  # [side, array]: the tasks so far
    rows_per_tile: Ints  # the table rows that each tile fetches
    arrays: StructArray[ArraySpec]
    is_table: NDArray[np.bool_]  # of each array
    op_cycles: Ints  # [op, array]
    first_channels: Ints  # of each tile's pipe
    channels: int  # in a pipe


class Columns(NamedTuple):
    """Some tasks. Each column but `tile` may have one value for them all."""

    op: Ints
    phase: Ints
    tile: Ints
    source_array: Ints
    source_row: Ints
    target_array: Ints
    target_row: Ints
    gain: Floats


class Scheduler:
    def __init__(self, job: Job, chip: Chip, cores: int) -> None:
        pipes = 1 if chip.cores_share_hbm else chip.cores
        self._core_pipe = np.arange(cores) * pipes // chip.sparse_cores
        self._hardware = tasks.Hardware(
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

    def finish(self, kinds: list[str]) -> tasks.Schedule:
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
        counts = lists.uses, lists.rows_per_tile
        return tasks.Schedule(hardware, self.arrays, lists.tasks, names, edges, *counts)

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
        moved_bytes += -moved_bytes % tasks.GRANULE_BYTES
        if role == tasks.SPMEM:
            return fmt.code, width, tasks.GRANULE_BYTES, moved_bytes, *near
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


@inlined
def task_at(lists: StructArray[Task], place: int) -> Task:
    """Also prefetches the next tasks: the host's prefetcher cannot follow so many lists."""
    prefetch_line(lists.ctypes.data + (place + _TASKS_AHEAD) * lists.itemsize)
    return lists[np.uint64(place)]


@inlined
def append_task(
    lists: TaskLists, op: int, phase: int, tile: int, source: _Row, target: _Row, gain: float
) -> None:
    """Add a task to the end of its list."""
    place = lists.ends[phase, tile]
    lists.ends[phase, tile] = place + 1
    if len(lists.tasks):
        task = task_at(lists.tasks, place)
        task.op, task.gain = op, np.float32(gain)
        task.cycles = lists.op_cycles[op, target[0] if source[0] == NOTHING else source[0]]
        lists.rows_per_tile[tile] += lists.is_table[source[0]]
        _set_endpoint(lists, task, tile, FETCH, source[0], source[1])
        _set_endpoint(lists, task, tile, FLUSH, target[0], target[1])


@inlined
def _set_endpoint(lists: TaskLists, task: Task, tile: int, side: int, array: int, row: int) -> None:
    task.array[side], task.row[side], task.channel[side] = array, row, -1
    lists.uses[side, array] += 1
    if lists.arrays[array].channel_cycles[side]:
        channel = hashed(row ^ array << 40, CHANNEL_SALT, lists.channels)
        task.channel[side] = lists.first_channels[tile] + channel


@jit
def append_columns(lists: TaskLists, columns: Columns) -> None:
    for at, tile in enumerate(columns.tile):
        op, phase = _broadcast_at(columns.op, at), _broadcast_at(columns.phase, at)
        source = _broadcast_at(columns.source_array, at), _broadcast_at(columns.source_row, at)
        target = _broadcast_at(columns.target_array, at), _broadcast_at(columns.target_row, at)
        append_task(lists, op, phase, tile, source, target, _broadcast_at(columns.gain, at))


@inlined
def _broadcast_at(column: HostArray, at: int) -> Any:
    return column[min(at, len(column) - 1)]
