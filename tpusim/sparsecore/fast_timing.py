"""The fast engine's timing. Its only events are requests that reach an HBM channel.

Between them a tile is on its own, and the time of each stage follows from that of the last.
"""

from typing import Any, NamedTuple

import numpy as np

from tpusim.jit import inlined, jit
from tpusim.sparsecore import tasks
from tpusim.sparsecore.hbm_contention import Taken
from tpusim.sparsecore.task_lists import task_at
from tpusim.sparsecore.tasks import FETCH, FLUSH, NOTHING, Schedule, Tally

_EVENTS_AT_ONCE = 1 << 20  # so that Ctrl-C is heard
_NO_EVENT = np.iinfo(np.int64).max
_TILE_BITS = 10  # hold the number of any tile

_TILE = np.dtype(
    [(name, np.int64) for name in ("first", "tasks", "worked", "fetch_free", "simd_free", "end")]
    # By side, the requests that have been issued, and those whose end is known.
    + [("issued", np.int64, (2,)), ("settled", np.int64, (2,))]
)
# `cycle` is when a request arrives; once settled, when it ends; for a fetch, at last, when the SIMD
# unit has done with it. So it always ends as the cycle from which the slot is free.
_SLOT = np.dtype([("cycle", np.int64), ("channel", np.int32), ("array", np.int32)])
_CHANNEL = np.dtype([("free", np.int64), ("stretch", np.int64)])


class _State(NamedTuple):
    tasks: Any
    arrays: Any
    stretches: Any
    tiles: Any
    depth: int  # the requests that a side may have in flight
    slots: Any  # [tile, side, request]: rings, whose size is a power of two to save a division
    channels: Any
    served: Any
    # A tournament tree. A leaf is a tile's next request, with its cycle, tile and side as the bits
    # of one number, so the root is the request to serve next.
    events: Any


def simulate(schedule: Schedule, load: Taken) -> Tally:
    hardware = schedule.hardware
    spent, served = tasks.blank_counts(schedule)
    count = hardware.cores * hardware.tiles
    channels = np.zeros(len(served), _CHANNEL)
    channels["stretch"] = np.repeat(load.firsts, hardware.channels)
    tiles, events = np.zeros(count, _TILE), np.full(2 * count, _NO_EVENT)
    slots = np.zeros((count, 2, 1 << (hardware.requests - 1).bit_length()), _SLOT)
    given = schedule.tasks, schedule.arrays, load.stretches
    state = _State(*given, tiles, hardware.requests, slots, channels, served, events)
    now = 0
    for edges, counts in zip(schedule.edges, spent, strict=True):
        tiles["first"], tiles["tasks"] = edges[:-1], np.diff(edges)
        tiles["worked"] = tiles["issued"] = tiles["settled"] = 0
        tiles["fetch_free"] = tiles["simd_free"] = tiles["end"] = now
        _play(state, counts, True)
        while events[1] != _NO_EVENT:
            _play(state, counts, False)
        counts[:, tasks.FLUSH_WAIT] += tiles["end"] - tiles["simd_free"]
        now = int(tiles["end"].max()) + hardware.barrier_cycles
    return Tally(now, spent, served)


@jit
def _play(state: _State, spent: Any, is_new_phase: bool) -> None:
    for turn in range(-len(state.tiles) if is_new_phase else 0, _EVENTS_AT_ONCE):
        if turn >= 0 and state.events[1] == _NO_EVENT:
            return
        number = ~turn if turn < 0 else _serve_next(state)
        _post(state.events, number, _advance(state, number, spent[number]))


@inlined
def _serve_next(state: _State) -> Any:
    """Settle the earliest request. Gives its tile."""
    number, side = state.events[1] >> 1 & (1 << _TILE_BITS) - 1, state.events[1] & 1
    tile = state.tiles[number]
    slot = _slot(state, number, side, tile.settled[side])
    cycles = state.arrays[slot.array].channel_cycles[side]
    slot.cycle = _serve(state.channels[slot.channel], state.stretches, slot.cycle, cycles)
    state.served[slot.channel] += cycles
    tile.settled[side] += 1
    tile.end = max(tile.end, slot.cycle)
    return number


@inlined
def _serve(channel: Any, stretches: Any, arrival: int, cycles: int) -> Any:
    """When a request ends, if it gets only the cycles that the TensorCores leave."""
    now = max(channel.free, arrival)
    while now + cycles > stretches[channel.stretch, 0]:
        cycles -= max(stretches[channel.stretch, 0] - now, 0)
        now = max(now, stretches[channel.stretch, 1])
        channel.stretch += 1
    channel.free = now + cycles
    return channel.free


@inlined
def _advance(state: _State, number: int, spent: Any) -> Any:
    """Take a tile as far as it can go without a channel. Gives the event of its next request."""
    tile, depth = state.tiles[number], state.depth
    while True:
        while tile.issued[FETCH] < min(tile.tasks, tile.worked + depth):
            task = task_at(state.tasks, tile.first + tile.issued[FETCH])
            cycle = max(tile.fetch_free, _free_from(state, number, FETCH))
            _issue(state, number, FETCH, task, cycle)
            tile.fetch_free = cycle + 1
        event = min(_settle(state, number, FETCH), _settle(state, number, FLUSH))
        if tile.worked == tile.settled[FETCH]:
            return event
        fetch = _slot(state, number, FETCH, tile.worked)
        task = state.tasks[tile.first + tile.worked]
        flushes = task.array[FLUSH] != NOTHING
        if flushes and tile.issued[FLUSH] == tile.settled[FLUSH] + depth:
            return event
        ready = start = max(tile.simd_free, fetch.cycle)
        if flushes:
            start = max(ready, _free_from(state, number, FLUSH))
            _issue(state, number, FLUSH, task, start + task.cycles)
        wait = tasks.SPMEM_WAIT if fetch.channel < 0 else tasks.HBM_WAIT
        spent[wait] += ready - tile.simd_free
        spent[tasks.FLUSH_WAIT] += start - ready
        spent[tasks.WORKING] += task.cycles
        tile.simd_free = fetch.cycle = start + task.cycles
        tile.end = max(tile.end, tile.simd_free)
        tile.worked += 1


@inlined
def _slot(state: _State, number: int, side: int, request: int) -> Any:
    return state.slots[number, side, np.uint64(request & state.slots.shape[2] - 1)]


@inlined
def _free_from(state: _State, number: int, side: int) -> Any:
    """The cycle from which a side has room for its next request."""
    return _slot(state, number, side, state.tiles[number].issued[side] - state.depth).cycle


@inlined
def _issue(state: _State, number: int, side: int, task: Any, cycle: int) -> None:
    tile = state.tiles[number]
    slot = _slot(state, number, side, tile.issued[side])
    slot.channel, slot.array = task.channel[side], task.array[side]
    slot.cycle = cycle + state.arrays[task.array[side]].latency_cycles[side]
    tile.issued[side] += 1


@inlined
def _settle(state: _State, number: int, side: int) -> Any:
    """Pass the requests to SPMEM, which end as they arrive. Gives the event of the next to HBM."""
    tile = state.tiles[number]
    while tile.settled[side] < tile.issued[side]:
        slot = _slot(state, number, side, tile.settled[side])
        if slot.channel >= 0:
            return (slot.cycle << _TILE_BITS | number) << 1 | side
        tile.settled[side] += 1
        tile.end = max(tile.end, slot.cycle)
    return _NO_EVENT


@inlined
def _post(events: Any, leaf: int, event: int) -> None:
    """Always up to the root, since the host could not foresee where to stop."""
    node, one = np.uint64(len(events) // 2 + leaf), np.uint64(1)
    while node:
        events[node], event = event, min(event, events[node ^ one])
        node >>= one
