"""The tasks of a lookup. In each wave, owners copy rows to the senders' SPMEM, which add them.

Each function is one pass over the entries. A wave has `stride` phases: one for each minibatch of
copies, and one of adds.
"""

import numpy as np
from numpy.typing import NDArray

from tpusim.jit import jit, wide
from tpusim.sparsecore import tasks
from tpusim.sparsecore.sharding import Bags, SortedEntries, UniqueRows
from tpusim.sparsecore.task_scheduler import TaskLists, append_task, array_of
from tpusim.sparsecore.tasks import NOTHING, Floats, Indices, Ints
from tpusim.structs import Int32, Struct, StructArray


class Place(Struct):
    wave: Int32  # in which an entry is added
    granule: Int32  # where its row is then in the sender's SPMEM; -1 if it is not there


Places = StructArray[Place]


@jit
def find_firsts(by_row: SortedEntries, firsts: Indices) -> None:
    """For each entry, the first with the same row and sender. They can share a copy of the row."""
    row, sender, first = -1, -1, 0
    for at, entry in enumerate(by_row.entry):
        is_same = (by_row.row[at] == row) & (by_row.sender[at] == sender)
        row, sender = by_row.row[at], by_row.sender[at]
        firsts[entry] = first = first if is_same else entry


@jit
def fill_waves(
    bags: Bags,
    sizes: Ints,
    room: tuple[int, int],
    firsts: Indices,
    copies: Places,
    cores: Ints,
    places: Places,
    is_new: NDArray[np.bool_],
) -> None:
    """A core starts a new wave when the next row that it needs would overfill its SPMEM.

    `copies` holds the place of each first entry's latest copy; `cores` the wave, and the granules
    that are filled. A hot row comes with its granule.
    """
    (start, end), entry = room, 0
    for bag, core in enumerate(bags.core):
        size, wave, filled = sizes[bags.table[bag]], cores[core, 0], cores[core, 1]
        for _ in range(bags.size[bag]):
            place, copy = places[entry], copies[firsts[entry]]
            if place.granule < 0:
                if firsts[entry] == entry or copy.wave != wave:
                    if start + filled + size > end:
                        wave, filled = wave + 1, 0
                    copy.wave, copy.granule, is_new[entry] = wave, start + filled, True
                    filled += size
                place.granule = copy.granule
            place.wave = wave
            entry += 1
        cores[core, 0], cores[core, 1] = wave, filled


@jit
def list_new(
    entries: Indices, is_new: NDArray[np.bool_], places: Places, new: Indices, new_places: Places
) -> int:
    """Pick the sorted entries that need a copy, with the place of each. Gives their count."""
    count = 0
    for at, entry in enumerate(entries):
        new[count] = at
        count += is_new[entry]
    for number in range(count):
        new_places[number] = places[entries[new[number]]]
    return count


@jit
def append_copies(
    lists: TaskLists,
    rows: UniqueRows,
    by_row: SortedEntries,
    new: Indices,
    places: Places,
    row_minibatch: Indices,
    stride: int,
    granules: int,
) -> None:
    """`new` and `places` are what `list_new` picked."""
    for number, at in enumerate(new):
        row, place = by_row.row[at], places[number]
        source = array_of(rows.table[row], tasks.TABLE), rows.id[row]
        granule = by_row.sender[at] * granules + place.granule
        target = array_of(rows.table[row], tasks.SPMEM), granule
        phase = 1 + place.wave * stride + row_minibatch[row]
        append_task(lists, tasks.COPY, phase, by_row.owner_tile[at], source, target, 1)


@jit
def append_adds(
    lists: TaskLists,
    bags: Bags,
    ids: Ints,
    gains: Floats,
    places: Places,
    stride: int,
    granules: int,
) -> None:
    """A bag's last add flushes its sum."""
    entry = 0
    for bag, table in enumerate(bags.table):
        for left in range(bags.size[bag], 0, -1):
            place = places[entry]
            if place.granule < 0:
                source = array_of(table, tasks.TABLE), ids[entry]
            else:
                source = array_of(table, tasks.SPMEM), bags.core[bag] * granules + place.granule
            output = array_of(table, tasks.OUTPUT) if left == 1 else NOTHING
            target, phase = (output, wide(bags.number[bag])), (place.wave + 1) * stride
            append_task(lists, tasks.ADD, phase, bags.tile[bag], source, target, gains[entry])
            entry += 1
