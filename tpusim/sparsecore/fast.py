"""The fast engine's timing. Its only events are requests that reach an HBM channel.

Between them a tile is on its own, and the time of each stage follows from that of the last.
"""

from typing import Any, NamedTuple

import numpy as np

from tpusim.jit import inlined, jit, jitable
from tpusim.sparsecore import tasks
from tpusim.sparsecore.sharing import Taken
from tpusim.sparsecore.tasks import FETCH, FLUSH, NOTHING, Schedule, Tally

_EVENTS_AT_ONCE = 1 << 20  # so that Ctrl-C is heard
_NO_EVENT = np.iinfo(np.int64).max

_TILE = np.dtype(
    [(name, np.int64) for name in ("first", "tasks", "worked", "fetch_free", "simd_free", "end")]
    # By side, the requests that have been issued, and those whose end is known.
    + [("issued", np.int64, (2,)), ("settled", np.int64, (2,))]
)
# `cycle` is when a request arrives; once settled, when it ends; for a fetch, at last, when the SIMD
# unit has done with it. So it always ends as the cycle from which the slot is free.
_SLOT = np.dtype([("task", np.int64), ("cycle", np.int64)])
_CHANNEL = np.dtype([("free", np.int64), ("stretch", np.int64)])


class _State(NamedTuple):
    tasks: Any
    arrays: Any
    stretches: Any
    tiles: Any
    slots: Any  # [tile, side, request]
    channels: Any
    served: Any
    # A tournament tree. A leaf is the next request of one side of a tile, as
    # `cycle * leaves + 2 * tile + side`, so the root is the request to serve next.
    events: Any


def simulate(schedule: Schedule, load: Taken) -> Tally:
    hardware = schedule.hardware
    spent, served = tasks.blank_counts(schedule)
    count = hardware.cores * hardware.tiles
    channels = np.zeros(len(served), _CHANNEL)
    channels["stretch"] = np.repeat(load.firsts, hardware.channels)
    tiles, slots = np.zeros(count, _TILE), np.zeros((count, 2, hardware.requests), _SLOT)
    events = np.full(4 * count, _NO_EVENT)
    state = _State(
        schedule.tasks, schedule.arrays, load.stretches, tiles, slots, channels, served, events
    )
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
    for number in range(len(state.tiles) if is_new_phase else 0):
        _advance(state, number, spent[number])
    leaves = len(state.events) // 2
    for _ in range(_EVENTS_AT_ONCE):
        if state.events[1] == _NO_EVENT:
            return
        number, side = divmod(state.events[1] % leaves, 2)
        tile = state.tiles[number]
        slot = state.slots[number, side, tile.settled[side] % state.slots.shape[2]]
        task = state.tasks[slot.task]
        cycles = state.arrays[task.array[side]].channel_cycles[side]
        slot.cycle = _serve(state.channels[task.channel[side]], state.stretches, slot.cycle, cycles)
        state.served[task.channel[side]] += cycles
        tile.settled[side] += 1
        tile.end = max(tile.end, slot.cycle)
        _advance(state, number, spent[number])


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


@jitable
def _advance(state: _State, number: int, spent: Any) -> None:
    """Take a tile as far as it can go without a channel, and post its next requests."""
    tile, slots, depth = state.tiles[number], state.slots[number], state.slots.shape[2]
    while True:
        while tile.issued[FETCH] < min(tile.tasks, tile.worked + depth):
            cycle = max(tile.fetch_free, slots[FETCH, tile.issued[FETCH] % depth].cycle)
            _issue(state, tile, slots, FETCH, tile.first + tile.issued[FETCH], cycle)
            tile.fetch_free = cycle + 1
        events = _settle(state, number, FETCH), _settle(state, number, FLUSH)
        if tile.worked == tile.settled[FETCH]:
            break
        fetch = slots[FETCH, tile.worked % depth]
        task = state.tasks[fetch.task]
        flushes = task.array[FLUSH] != NOTHING
        if flushes and tile.issued[FLUSH] == tile.settled[FLUSH] + depth:
            break
        ready = start = max(tile.simd_free, fetch.cycle)
        if flushes:
            start = max(ready, slots[FLUSH, tile.issued[FLUSH] % depth].cycle)
            _issue(state, tile, slots, FLUSH, fetch.task, start + task.cycles)
        wait = tasks.SPMEM_WAIT if task.channel[FETCH] < 0 else tasks.HBM_WAIT
        spent[wait] += ready - tile.simd_free
        spent[tasks.FLUSH_WAIT] += start - ready
        spent[tasks.WORKING] += task.cycles
        tile.simd_free = fetch.cycle = start + task.cycles
        tile.end = max(tile.end, tile.simd_free)
        tile.worked += 1
    for side in range(2):
        _post(state.events, 2 * number + side, events[side])


@inlined
def _issue(state: _State, tile: Any, slots: Any, side: int, task: int, cycle: int) -> None:
    slot = slots[side, tile.issued[side] % slots.shape[1]]
    slot.task = task
    slot.cycle = cycle + state.arrays[state.tasks[task].array[side]].latency_cycles[side]
    tile.issued[side] += 1


@inlined
def _settle(state: _State, number: int, side: int) -> Any:
    """Pass the requests to SPMEM, which end as they arrive. Gives the event of the next to HBM."""
    tile = state.tiles[number]
    while tile.settled[side] < tile.issued[side]:
        slot = state.slots[number, side, tile.settled[side] % state.slots.shape[2]]
        if state.tasks[slot.task].channel[side] >= 0:
            return slot.cycle * (len(state.events) // 2) + 2 * number + side
        tile.settled[side] += 1
        tile.end = max(tile.end, slot.cycle)
    return _NO_EVENT


@inlined
def _post(events: Any, leaf: int, event: int) -> None:
    node = len(events) // 2 + leaf
    while node and events[node] != event:
        events[node], event = event, min(event, events[node ^ 1])
        node >>= 1
