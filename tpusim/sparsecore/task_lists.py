"""Tasks go straight to their places in a schedule, where each tile has a list for each phase.

So each function that makes tasks runs twice: once to measure the lists, and once to fill them.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.jit import inlined, jit
from tpusim.numerics.formats import HostArray
from tpusim.numerics.microkernel import prefetch_line
from tpusim.sparsecore import tasks
from tpusim.sparsecore.sharding import CHANNEL_SALT, hashed
from tpusim.sparsecore.tasks import FETCH, FLUSH, NOTHING, ArraySpec, Floats, Ints, Task
from tpusim.structs import StructArray

array_of = inlined(tasks.array_of)

_TASKS_AHEAD = 4
_Row = tuple[int, int]  # an array, and an index into it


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
