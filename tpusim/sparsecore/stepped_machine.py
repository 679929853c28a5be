"""The stepped engine: every tile and channel, a cycle at a time, moving real data."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.jit import inlined, jit, jitable
from tpusim.numerics.codec import decode_run, encode_run
from tpusim.numerics.words import Words, as_float, canonical, flushed
from tpusim.sparsecore import tasks
from tpusim.sparsecore.fast_values import adagrad_step, add_product
from tpusim.sparsecore.tasks import FETCH, FLUSH, NOTHING, ArraySpec, Floats, Hardware, Ints, Task
from tpusim.structs import Struct, StructArray

# A request is on its way, then in a channel's queue if it is for HBM, and a fetch then holds a row.
SLOT_STATES = ("free", "travelling", "queued", "arrived")
FREE, TRAVELLING, QUEUED, ARRIVED = range(len(SLOT_STATES))


class Control(Struct):
    cycle: int
    phase: int
    barrier_cycles_left: int


class TileState(Struct):
    fetched: int
    worked: int
    flushed: int
    flushing: int
    simd_cycles_left: int


class Slot(Struct):
    state: int
    task: int
    cycles_left: int


class Channel(Struct):
    head: int
    tail: int
    interval: int  # the first of the TensorCores' busy intervals that has not ended


class Machine(NamedTuple):
    hardware: Hardware
    tasks: StructArray[Task]
    edges: Ints
    arrays: StructArray[ArraySpec]
    addresses: Ints  # of each array's data; 0 where there is only timing
    intervals: Ints
    control: StructArray[Control]
    tiles: StructArray[TileState]
    slots: StructArray[Slot]  # [tile, side, request]
    words: Words  # [tile, side, request, width]: the row in each slot
    sums: Floats  # [tile, width]
    channels: StructArray[Channel]
    queues: NDArray[np.int16]  # [channel, place, 3]: the tile, side and request of those that wait
    state_cycles: Ints
    served_cycles: Ints


@jit
def tick(machine: Machine, cycles: int) -> None:
    """Run that many cycles, or to the end."""
    control = machine.control[0]
    for _ in range(cycles):
        if control.phase == len(machine.edges):
            return
        if not control.barrier_cycles_left:
            busy_tiles = 0
            for number in range(len(machine.tiles)):
                busy_tiles += _tick_tile(machine, control.phase, number)
            for number in range(len(machine.channels)):
                _tick_channel(machine, number, control.cycle)
            control.barrier_cycles_left = 0 if busy_tiles else machine.hardware.barrier_cycles
        if control.barrier_cycles_left:
            control.barrier_cycles_left -= 1
            if not control.barrier_cycles_left:
                control.phase += 1
                for tile in machine.tiles:
                    tile.fetched = tile.worked = 0
        control.cycle += 1


@inlined
def _tick_tile(machine: Machine, phase: int, number: int) -> bool:
    """Whether the tile is still at work in this cycle."""
    tile, depth = machine.tiles[number], machine.hardware.requests
    slots = machine.slots[number, ...]
    first = machine.edges[phase, number]
    count = machine.edges[phase, number + 1] - first
    if tile.worked == count and not tile.flushing:
        return False
    for side in range(2 if tile.flushing else 1):
        for request in range(depth):
            if slots[side, request].state == TRAVELLING:
                slots[side, request].cycles_left -= 1
                if not slots[side, request].cycles_left:
                    _arrive(machine, number, side, request)
    if tile.worked == count and not tile.flushing:
        return False
    if tile.fetched < count and slots[FETCH, tile.fetched % depth].state == FREE:
        _send(machine, slots[FETCH, tile.fetched % depth], FETCH, first + tile.fetched)
        tile.fetched += 1
    state = tasks.FLUSH_WAIT if tile.worked == count else _tick_simd(machine, number)
    machine.state_cycles[phase, number, state] += 1
    return True


@inlined
def _tick_simd(machine: Machine, number: int) -> int:
    tile, depth = machine.tiles[number], machine.hardware.requests
    inward, outward = tile.worked % depth, tile.flushed % depth
    fetch, flush = machine.slots[number, FETCH, inward], machine.slots[number, FLUSH, outward]
    task = machine.tasks[fetch.task]
    flushes = task.array[FLUSH] != NOTHING
    if fetch.state != ARRIVED:
        return tasks.HBM_WAIT if task.channel[FETCH] >= 0 else tasks.SPMEM_WAIT
    if flushes and flush.state != FREE:
        return tasks.FLUSH_WAIT
    tile.simd_cycles_left = (tile.simd_cycles_left or task.cycles) - 1
    if not tile.simd_cycles_left:
        words = machine.words[number]
        array = machine.arrays[task.array[FLUSH if flushes else FETCH]]
        sums = machine.sums[number, : array.width]
        _execute(task, words[FETCH, inward], sums, words[FLUSH, outward])
        fetch.state = FREE
        tile.worked += 1
        if flushes:
            _send(machine, flush, FLUSH, fetch.task)
            flush.cycles_left += 1  # it leaves as this cycle ends
            tile.flushed += 1
            tile.flushing += 1
    return tasks.WORKING


@jitable
def _execute(task: Task, row: Words, sums: Floats, out: Words) -> None:
    for i in range(len(sums)):
        value = as_float(row[i])
        if task.op == tasks.ZERO:
            value = np.float32(0)
        elif task.op == tasks.ADD:
            value = add_product(sums[i], task.gain, value)
            sums[i] = value if task.array[FLUSH] == NOTHING else np.float32(0)
        elif task.op == tasks.SCALE:
            sums[i], value = adagrad_step(sums[i], value)
        elif task.op == tasks.STEP:
            sums[i], value = np.float32(0), add_product(flushed(value), -task.gain, sums[i])
        if task.array[FLUSH] != NOTHING:
            out[i] = canonical(value)


@inlined
def _send(machine: Machine, slot: Slot, side: int, task: int) -> None:
    slot.state, slot.task = TRAVELLING, task
    slot.cycles_left = machine.arrays[machine.tasks[task].array[side]].latency_cycles[side]


@jitable
def _arrive(machine: Machine, number: int, side: int, request: int) -> None:
    slot = machine.slots[number, side, request]
    task = machine.tasks[slot.task]
    if task.channel[side] < 0:
        _move(machine, number, side, request)
        return
    slot.state, slot.cycles_left = QUEUED, machine.arrays[task.array[side]].channel_cycles[side]
    channel = machine.channels[task.channel[side]]
    ticket = machine.queues[task.channel[side], channel.tail % machine.queues.shape[1]]
    ticket[0], ticket[1], ticket[2] = number, side, request
    channel.tail += 1


@inlined
def _tick_channel(machine: Machine, number: int, cycle: int) -> None:
    channel = machine.channels[number]
    while machine.intervals[channel.interval, 1] <= cycle:
        channel.interval += 1
    if channel.head == channel.tail or machine.intervals[channel.interval, 0] <= cycle:
        return
    ticket = machine.queues[number, channel.head % machine.queues.shape[1]]
    slot = machine.slots[ticket[0], ticket[1], ticket[2]]
    slot.cycles_left -= 1
    machine.served_cycles[number] += 1
    if not slot.cycles_left:
        channel.head += 1
        _move(machine, ticket[0], ticket[1], ticket[2])


@jitable
def _move(machine: Machine, number: int, side: int, request: int) -> None:
    """End a request: its row passes between the slot and memory."""
    slot, words = machine.slots[number, side, request], machine.words[number, side, request]
    task = machine.tasks[slot.task]
    array, base = machine.arrays[task.array[side]], machine.addresses[task.array[side]]
    address, width = base + task.row[side] * array.stride_bytes, array.width if base else 0
    if side == FETCH:
        decode_run(array.format, address, words, 0, width)
        slot.state = ARRIVED
    else:
        encode_run(array.format, words, 0, address, width)
        slot.state = FREE
        machine.tiles[number].flushing -= 1
