"""Tasks go straight to their places in a schedule, where each tile has a list for each phase.

So whatever makes tasks runs twice: once to measure the lists, and once to fill them.
"""

from typing import Any, NamedTuple

import numpy as np

from tpusim.jit import inlined, jit
from tpusim.numerics.microkernel import prefetch_line
from tpusim.sparsecore import tasks
from tpusim.sparsecore.sharding import CHANNEL_SALT, hashed
from tpusim.sparsecore.tasks import FETCH, FLUSH, NOTHING, Ints

array_of = inlined(tasks.array_of)

_TASKS_AHEAD = 4


class Filing(NamedTuple):
    tasks: Any  # empty while the lists are measured
    ends: Ints  # [phase, tile]: of the lists so far
    uses: Ints  # [side, array]: the tasks so far
    rows_per_tile: Ints  # of tables, that it fetches
    arrays: Any
    is_table: Any  # of each array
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
    gain: Any


@inlined
def task_at(lists: Any, place: int) -> Any:
    """Also asks for the tasks after it, since the host cannot follow so many lists at once."""
    prefetch_line(lists.ctypes.data + (place + _TASKS_AHEAD) * lists.itemsize)
    return lists[np.uint64(place)]


@inlined
def put(
    filing: Filing, op: int, phase: int, tile: int, source: Any, target: Any, gain: Any
) -> None:
    """Add a task to the end of its list. `source` and `target` are each an array and a row."""
    place = filing.ends[phase, tile]
    filing.ends[phase, tile] = place + 1
    if len(filing.tasks):
        task = task_at(filing.tasks, place)
        task.op, task.gain = op, gain
        task.cycles = filing.op_cycles[op, target[0] if source[0] == NOTHING else source[0]]
        filing.rows_per_tile[tile] += filing.is_table[source[0]]
        _aim(filing, task, tile, FETCH, source[0], source[1])
        _aim(filing, task, tile, FLUSH, target[0], target[1])


@inlined
def _aim(filing: Filing, task: Any, tile: int, side: int, array: int, row: int) -> None:
    task.array[side], task.row[side], task.channel[side] = array, row, -1
    filing.uses[side, array] += 1
    if filing.arrays[array].channel_cycles[side]:
        turn = hashed(row ^ array << 40, CHANNEL_SALT, filing.channels)
        task.channel[side] = filing.first_channels[tile] + turn


@jit
def put_columns(filing: Filing, columns: Columns) -> None:
    for at, tile in enumerate(columns.tile):
        op, phase = _value(columns.op, at), _value(columns.phase, at)
        source = _value(columns.source_array, at), _value(columns.source_row, at)
        target = _value(columns.target_array, at), _value(columns.target_row, at)
        put(filing, op, phase, tile, source, target, _value(columns.gain, at))


@inlined
def _value(column: Any, at: int) -> Any:
    return column[min(at, len(column) - 1)]
