"""The fast engine's timing. Its only events are requests that reach an HBM channel.

Between events a tile shares nothing, so the time of each stage follows from that of the one before.
"""

from typing import Annotated, NamedTuple

import numpy as np

from tpusim.jit import inlined, jit
from tpusim.sparsecore import tasks
from tpusim.sparsecore.hbm_contention import BusyIntervals
from tpusim.sparsecore.task_scheduler import task_at
from tpusim.sparsecore.tasks import FETCH, FLUSH, NOTHING, Counters, Ints, Schedule, Task
from tpusim.structs import Int32, Struct, StructArray

_EVENTS_AT_ONCE = 1 << 20  # between returns to Python, where Ctrl-C can interrupt
_NO_EVENT = np.iinfo(np.int64).max
_TILE_BITS = 10  # hold the number of any tile


class _Tile(Struct):
    first: int  # of its tasks in this phase
    tasks: int
    worked: int
    fetch_free: int
    simd_free: int
    end: int
    # By side, the requests that have been issued, and those whose end is known.
    issued: Annotated[Ints, (2,)]
    resolved: Annotated[Ints, (2,)]


class _Slot(Struct):
    # First when the request arrives; once resolved, when it ends; and for a fetch, lastly, when the
    # SIMD unit has finished with it. So its final value is the cycle from which the slot is free.
    cycle: int
    channel: Int32
    array: Int32


class _Channel(Struct):
    free: int
    interval: int  # the next of the TensorCores' busy intervals


class _State(NamedTuple):
    tasks: StructArray[Task]
    arrays: StructArray[tasks.ArraySpec]
    intervals: Ints
    tiles: StructArray[_Tile]
    depth: int  # the requests that a side may have in flight
    # [tile, side, request]: rings, whose size is a power of two to save a division.
    slots: StructArray[_Slot]
    channels: StructArray[_Channel]
    served_cycles: Ints
    # A tournament tree. A leaf is a tile's next request, with its cycle, tile and side as the bits
    # of one number, so the root is the request to serve next.
    events: Ints


def simulate(schedule: Schedule, load: BusyIntervals) -> Counters:
    hardware = schedule.hardware
    state_cycles, served_cycles = tasks.zero_counters(schedule)
    count = hardware.cores * hardware.tiles
    channels = _Channel.zeros(len(served_cycles))
    channels["interval"] = np.repeat(load.firsts, hardware.channels)
    tiles, events = _Tile.zeros(count), np.full(2 * count, _NO_EVENT)
    slots = _Slot.zeros((count, 2, 1 << (hardware.requests - 1).bit_length()))
    given = schedule.tasks, schedule.arrays, load.intervals
    state = _State(*given, tiles, hardware.requests, slots, channels, served_cycles, events)
    now = 0
    for edges, counts in zip(schedule.edges, state_cycles, strict=True):
        tiles["first"], tiles["tasks"] = edges[:-1], np.diff(edges)
        tiles["worked"] = tiles["issued"] = tiles["resolved"] = 0
        tiles["fetch_free"] = tiles["simd_free"] = tiles["end"] = now
        _run_events(state, counts, True)
        while events[1] != _NO_EVENT:
            _run_events(state, counts, False)
        counts[:, tasks.FLUSH_WAIT] += tiles["end"] - tiles["simd_free"]
        now = int(tiles["end"].max()) + hardware.barrier_cycles
    return Counters(now, state_cycles, served_cycles)


@jit
def _run_events(state: _State, state_cycles: Ints, is_new_phase: bool) -> None:
    for turn in range(-len(state.tiles) if is_new_phase else 0, _EVENTS_AT_ONCE):
        if turn >= 0 and state.events[1] == _NO_EVENT:
            return
        number = ~turn if turn < 0 else _serve_next(state)
        _update_tree(state.events, number, _advance(state, number, state_cycles[number]))


@inlined
def _serve_next(state: _State) -> int:
    """Resolve the earliest request. Gives its tile."""
    number, side = state.events[1] >> 1 & (1 << _TILE_BITS) - 1, state.events[1] & 1
    tile = state.tiles[number]
    slot = _slot(state, number, side, tile.resolved[side])
    cycles = state.arrays[slot.array].channel_cycles[side]
    slot.cycle = _serve(state.channels[slot.channel], state.intervals, slot.cycle, cycles)
    state.served_cycles[slot.channel] += cycles
    tile.resolved[side] += 1
    tile.end = max(tile.end, slot.cycle)
    return int(number)


@inlined
def _serve(channel: _Channel, intervals: Ints, arrival: int, cycles: int) -> int:
    """When a request ends, if it gets only the cycles that the TensorCores leave."""
    now = max(channel.free, arrival)
    while now + cycles > intervals[channel.interval, 0]:
        cycles -= max(intervals[channel.interval, 0] - now, 0)
        now = max(now, intervals[channel.interval, 1])
        channel.interval += 1
    channel.free = now + cycles
    return channel.free


@inlined
def _advance(state: _State, number: int, state_cycles: Ints) -> int:
    """Take a tile as far as it can go without a channel. Gives the event of its next request."""
    tile, depth = state.tiles[number], state.depth
    while True:
        while tile.issued[FETCH] < min(tile.tasks, tile.worked + depth):
            task = task_at(state.tasks, tile.first + tile.issued[FETCH])
            cycle = max(tile.fetch_free, _free_from(state, number, FETCH))
            _issue(state, number, FETCH, task, cycle)
            tile.fetch_free = cycle + 1
        event = min(_resolve(state, number, FETCH), _resolve(state, number, FLUSH))
        if tile.worked == tile.resolved[FETCH]:
            return event
        fetch = _slot(state, number, FETCH, tile.worked)
        task = state.tasks[tile.first + tile.worked]
        flushes = task.array[FLUSH] != NOTHING
        if flushes and tile.issued[FLUSH] == tile.resolved[FLUSH] + depth:
            return event
        ready = start = max(tile.simd_free, fetch.cycle)
        if flushes:
            start = max(ready, _free_from(state, number, FLUSH))
            _issue(state, number, FLUSH, task, start + task.cycles)
        wait = tasks.SPMEM_WAIT if fetch.channel < 0 else tasks.HBM_WAIT
        state_cycles[wait] += ready - tile.simd_free
        state_cycles[tasks.FLUSH_WAIT] += start - ready
        state_cycles[tasks.WORKING] += task.cycles
        tile.simd_free = fetch.cycle = start + task.cycles
        tile.end = max(tile.end, tile.simd_free)
        tile.worked += 1


@inlined
def _slot(state: _State, number: int, side: int, request: int) -> _Slot:
    return state.slots[number, side, np.uint64(request & state.slots.shape[2] - 1)]


@inlined
def _free_from(state: _State, number: int, side: int) -> int:
    """The cycle from which a side has room for its next request."""
    return _slot(state, number, side, state.tiles[number].issued[side] - state.depth).cycle


@inlined
def _issue(state: _State, number: int, side: int, task: Task, cycle: int) -> None:
    tile = state.tiles[number]
    slot = _slot(state, number, side, tile.issued[side])
    slot.channel, slot.array = task.channel[side], task.array[side]
    slot.cycle = cycle + state.arrays[task.array[side]].latency_cycles[side]
    tile.issued[side] += 1


@inlined
def _resolve(state: _State, number: int, side: int) -> int:
    """Pass the requests to SPMEM, which end as they arrive. Gives the event of the next to HBM."""
    tile = state.tiles[number]
    while tile.resolved[side] < tile.issued[side]:
        slot = _slot(state, number, side, tile.resolved[side])
        if slot.channel >= 0:
            return (slot.cycle << _TILE_BITS | number) << 1 | side
        tile.resolved[side] += 1
        tile.end = max(tile.end, slot.cycle)
    return _NO_EVENT


@inlined
def _update_tree(events: Ints, leaf: int, event: int) -> None:
    """Always go up to the root: a test for stopping early would be mispredicted."""
    node, one = np.uint64(len(events) // 2 + leaf), np.uint64(1)
    while node:
        events[node], event = event, min(event, events[node ^ one])
        node >>= one
