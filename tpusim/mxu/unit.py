"""A bank of MXUs as the core's instructions see them: push weights, push rows, pop results.

Within a cycle the calls take effect in the order made, and `step` ends the cycle. A call returns
`OK`, or else an index into `REFUSALS`, and then it has changed nothing.

A row keeps one place in a ring from push to release: it is staged there, waits there to enter the
mesh, and is replaced there by its result. Its poison goes beside the mesh, not through it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.jit import inlined, jitable
from tpusim.mxu.mesh import is_idle, tick
from tpusim.mxu.mesh_state import HOLD_WEIGHTS, MAX_SIZE, Mesh, make_mesh
from tpusim.mxu.ports import enter_row, issue_switch, issue_write, leaving, read_result
from tpusim.mxu.vector_runs import copy_run, zero_run
from tpusim.numerics.words import Words
from tpusim.structs import Struct, StructArray

Poison = NDArray[np.uint8]

OPERAND_ROWS, OPERAND_LANES = 32, 128  # the most in one push: half of a vreg of a 4-bit format
RESULT_ROWS = 8
TRANSPOSED_COST = 2  # times the weight port's usual cycles

REFUSALS: list[str] = []


def _code(meaning: str) -> int:
    REFUSALS.append(meaning)
    return len(REFUSALS) - 1


OK = _code("accepted")
OUT_OF_RANGE = _code("the block is empty, or reaches outside the vreg or the MXU")
BAD_ROW_COUNT = _code("rows are pushed 8, 16, 24 or 32 at a time")
BAD_RATE = _code("the MXU has no lanes for that many rows a cycle")
SWITCH_WITHOUT_LAUNCH = _code("the weights can switch only with a launch")
WEIGHT_PORT_BUSY = _code("the weight port is still busy with the last push")
WEIGHTS_NOT_LOADED = _code("the weights switch while the weight port is still busy")
SECOND_PUSH = _code("rows are pushed twice in one cycle")
STILL_STREAMING = _code("rows are launched while earlier ones are still entering the MXU")
FIFO_FULL = _code("the result FIFO has no room for the rows launched")
SECOND_POP = _code("results are popped too often in one cycle")
RESULT_NOT_READY = _code("results are popped before they have come out of the MXU")


class Ports(Struct):
    weights_per_cycle: int
    fifo_rows: int
    ring_rows: int
    # The first cycle in which each port is free.
    weights_free: int
    stream_free: int
    push_free: int
    pop_free: int
    pops: int  # in the cycle `pop_free`, so far
    # The block of PEs that the weight port is writing.
    to_row: int
    weight_rows: int
    to_col: int
    weight_cols: int
    rate: int  # rows that enter the mesh in a cycle
    # The rows that have passed each point so far.
    launched: int
    entered: int
    emerged: int
    released: int


class Mxus(NamedTuple):
    mesh: Mesh
    ports: StructArray[Ports]  # [unit]
    words: Words  # [unit, row, size]: the ring, then the block that the weight port holds
    poison: Poison  # [unit, row, size]: the ring, the shadow weights, the active weights' columns


def make_mxus(
    count: int, size: int, max_lanes: int, weights_per_cycle: int, fifo_rows: int
) -> Mxus:
    if not 1 <= size <= MAX_SIZE:
        raise Error(f"an MXU of size {size} cannot be stepped; use a size from 1 to {MAX_SIZE}")
    if min(count, max_lanes, weights_per_cycle) < 1 or fifo_rows < 0:
        raise Error("MXUs, lanes and weights a cycle must be 1 or more, and FIFO rows 0 or more")
    ring_rows = fifo_rows + (2 * size - 1) * max_lanes + OPERAND_ROWS
    ports = Ports.zeros(count)
    ports["weights_per_cycle"] = weights_per_cycle
    ports["fifo_rows"] = fifo_rows
    ports["ring_rows"] = ring_rows
    side = min(OPERAND_LANES, size)  # of the block of PEs that a push may reach, transposed or not
    return Mxus(
        mesh=make_mesh(count, size, size, max_lanes, (side, side), HOLD_WEIGHTS),
        ports=ports,
        words=np.zeros((count, ring_rows + side, size), np.int32),
        poison=np.zeros((count, ring_rows + size + 1, size), np.uint8),
    )


@jitable
def push_weights(
    mxus: Mxus,
    unit: int,
    now: int,
    words: Words,
    poison: Poison,
    row: int,
    rows: int,
    lane: int,
    lanes: int,
    to_row: int,
    to_col: int,
    transposed: bool = False,
) -> int:
    """Send a block to the shadow registers. The write is issued in the port's last busy cycle."""
    port, size = mxus.ports[unit], mxus.words.shape[2]
    if not _fits(row, to_col if transposed else to_row, rows, OPERAND_ROWS, size):
        return OUT_OF_RANGE
    if not _fits(lane, to_row if transposed else to_col, lanes, OPERAND_LANES, size):
        return OUT_OF_RANGE
    if now < port.weights_free:
        return WEIGHT_PORT_BUSY
    cost = TRANSPOSED_COST if transposed else 1
    port.weights_free = now + _ceil_div(cost * rows * lanes, port.weights_per_cycle)
    port.to_row, port.to_col, base = to_row, to_col, port.ring_rows
    if transposed:
        port.weight_rows, port.weight_cols = lanes, rows
        for i in range(rows):
            for j in range(lanes):
                mxus.words[unit, base + j, i] = words[row + i, lane + j]
                mxus.poison[unit, base + to_row + j, to_col + i] = poison[row + i, lane + j]
        return OK
    port.weight_rows, port.weight_cols = rows, lanes
    for i in range(rows):
        copy_run(words[row + i], lane, mxus.words[unit, base + i], 0, lanes)
        copy_run(poison[row + i], lane, mxus.poison[unit, base + to_row + i], to_col, lanes)
    return OK


@jitable
def push_rows(
    mxus: Mxus,
    unit: int,
    now: int,
    words: Words,
    poison: Poison,
    rows: int,
    lane: int,
    lanes: int,
    to_k: int,
    launch: bool,
    switch: bool,
    rate: int,
) -> int:
    """Stage columns of activations, and perhaps launch the staged rows at `rate` a cycle.

    To load the next tile from the very cycle of a switch, call this before `push_weights`.
    """
    port, size = mxus.ports[unit], mxus.words.shape[2]
    if rows % RESULT_ROWS or not 0 < rows <= OPERAND_ROWS:
        return BAD_ROW_COUNT
    if not _fits(lane, to_k, lanes, OPERAND_LANES, size):
        return OUT_OF_RANGE
    if switch and not launch:
        return SWITCH_WITHOUT_LAUNCH
    if now < port.push_free:
        return SECOND_PUSH
    if launch:
        if not 1 <= rate <= mxus.mesh.edge.shape[1]:
            return BAD_RATE
        if now < port.stream_free:
            return STILL_STREAMING
        if switch and now < port.weights_free:
            return WEIGHTS_NOT_LOADED
        if port.launched - port.released + rows > port.fifo_rows + (2 * size - 1) * rate:
            return FIFO_FULL

    port.push_free = now + 1
    for i in range(rows):
        place = (port.launched + i) % port.ring_rows
        copy_run(words[i], lane, mxus.words[unit, place], to_k, lanes)
        copy_run(poison[i], lane, mxus.poison[unit, place], to_k, lanes)
    if switch:
        issue_switch(mxus.mesh, unit)
        _switch_poison(mxus.poison[unit], port.ring_rows)
    if launch:
        port.rate, port.stream_free = rate, now + _ceil_div(rows, rate)
        _launch(mxus, unit, rows)
    return OK


@jitable
def pop(
    mxus: Mxus,
    unit: int,
    now: int,
    words: Words,
    poison: Poison,
    from_col: int,
    lane: int,
    lanes: int,
    release: bool,
    pops_per_cycle: int = 1,
) -> int:
    """Read columns of the oldest 8 result rows, and perhaps drop those rows."""
    port = mxus.ports[unit]
    if not _fits(lane, from_col, lanes, OPERAND_LANES, mxus.words.shape[2]):
        return OUT_OF_RANGE
    if now < port.pop_free:
        return SECOND_POP
    if port.emerged - port.released < RESULT_ROWS:
        return RESULT_NOT_READY
    port.pops = port.pops + 1 if now == port.pop_free else 1
    port.pop_free, port.pops = now + port.pops // pops_per_cycle, port.pops % pops_per_cycle
    for i in range(RESULT_ROWS):
        place = (port.released + i) % port.ring_rows
        copy_run(mxus.words[unit, place], from_col, words[i], lane, lanes)
        copy_run(mxus.poison[unit, place], from_col, poison[i], lane, lanes)
    if release:
        port.released += RESULT_ROWS
    return OK


@inlined
def is_streaming(mxus: Mxus, unit: int, now: int) -> bool:
    return now < mxus.ports[unit].stream_free


@inlined
def is_busy(mxus: Mxus, unit: int, now: int) -> bool:
    port = mxus.ports[unit]
    return now < port.weights_free or port.launched > port.released


@inlined
def step(mxus: Mxus, unit: int, now: int) -> None:
    """End cycle `now`. Skipping the cycles in which the unit is not busy changes no result."""
    if is_streaming(mxus, unit, now) or now < mxus.ports[unit].weights_free:
        _feed(mxus, unit, now)
    if not is_idle(mxus.mesh, unit):
        tick(mxus.mesh, unit)
        _collect(mxus, unit)


@jitable
def _feed(mxus: Mxus, unit: int, now: int) -> None:
    port, words = mxus.ports[unit], mxus.words[unit]
    if now == port.weights_free - 1:
        block, rows, cols = words[port.ring_rows :], port.weight_rows, port.weight_cols
        issue_write(mxus.mesh, unit, block, port.to_row, rows, port.to_col, cols)
    for _ in range(min(port.rate, port.launched - port.entered)):
        enter_row(mxus.mesh, unit, words[port.entered % port.ring_rows])
        port.entered += 1


@jitable
def _collect(mxus: Mxus, unit: int) -> None:
    port = mxus.ports[unit]
    for lane in range(leaving(mxus.mesh, unit).lanes):
        read_result(mxus.mesh, unit, lane, mxus.words[unit, port.emerged % port.ring_rows])
        port.emerged += 1


@inlined
def _launch(mxus: Mxus, unit: int, rows: int) -> None:
    """Give the staged rows the poison of their results, and stage zeros behind them."""
    port, size = mxus.ports[unit], mxus.words.shape[2]
    columns = mxus.poison[unit, -1]
    for i in range(rows + OPERAND_ROWS):
        place = (port.launched + i) % port.ring_rows
        words, poison = mxus.words[unit, place], mxus.poison[unit, place]
        if i < rows:
            worst = np.uint8(0)
            for k in range(size):
                worst = max(worst, poison[k])
            for c in range(size):
                poison[c] = max(worst, columns[c])
        else:
            zero_run(words, 0, size)
            zero_run(poison, 0, size)
    port.launched += rows


@inlined
def _switch_poison(poison: Poison, first_row: int) -> None:
    columns, size = poison[-1], poison.shape[1]
    zero_run(columns, 0, size)
    for k in range(size):
        shadow = poison[first_row + k]
        for c in range(size):
            columns[c] = max(columns[c], shadow[c])
        zero_run(shadow, 0, size)


@inlined
def _fits(in_vreg: int, in_mxu: int, length: int, vreg_length: int, size: int) -> bool:
    return length > 0 and 0 <= in_vreg <= vreg_length - length and 0 <= in_mxu <= size - length


@inlined
def _ceil_div(total: int, each: int) -> int:
    return (total + each - 1) // each
