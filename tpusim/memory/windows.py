"""Windows: boxes within buffers, as jitted code sees them.

A window's dimensions are right-aligned in `MAX_RANK` places. Where it starts is known only at run
time: `starts` names scalar registers, and their values are its *origin*. Its *rows* run along the
last dimension, in row-major order.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tpusim.jit import inlined, jitable
from tpusim.memory.layout import LANES, MAX_RANK, SUBLANES
from tpusim.structs import Struct

LAST = MAX_RANK - 1
_LANE_BITS, _SUBLANE_BITS = LANES.bit_length() - 1, SUBLANES.bit_length() - 1

# A window's flags.
WRITES = 1
MANUAL = 2  # the body's own access, not the pipeline's
WATCHED = 4  # checked for hazards, as its buffer is shared or a manual DMA reads or writes it
CLIPS = 8  # it may overhang the array's edges, if some of it is inside
RELEASES = 16  # once it has been copied out, it counts as unwritten
ALIGNED = 32  # it must start at a multiple of 128 lanes
WHOLE_LANES = 64  # and end at one, or at the edge
OPAQUE = 128  # the timing pass does not know what it holds

PerAxis = Annotated[NDArray[np.int64], (MAX_RANK,)]
Origin = NDArray[np.int64]


class Window(Struct):
    buffer: int
    space: int
    format: int
    itemsize: int
    base: int  # the buffer's first tile, word or semaphore, or its number in HBM
    flags: int
    tag: int  # for the poison that a load meets
    route: int  # of the DMA
    visits: int  # for an output, where the marks of its written blocks start, or -1
    cells: int  # for shared memory, where the cells of its history start, or -1
    rows: int
    first_axis: int
    shape: PerAxis  # the buffer's
    starts: PerAxis
    sizes: PerAxis


@inlined
def locate(window: Window, sregs: NDArray[np.int32], origin: Origin) -> int:
    """Read the origin from registers of (word, poison), and give the worst poison in it."""
    worst = 0
    for axis in range(window.first_axis, MAX_RANK):
        origin[axis] = sregs[window.starts[axis], 0]
        if sregs[window.starts[axis], 1] > worst:
            worst = sregs[window.starts[axis], 1]
    return worst


@inlined
def is_inside(window: Window, origin: Origin) -> bool:
    inside = True
    for axis in range(window.first_axis, MAX_RANK):
        reach = 1 if window.flags & CLIPS else window.sizes[axis]
        inside &= reach - window.sizes[axis] <= origin[axis] <= window.shape[axis] - reach
    return inside


@inlined
def is_aligned(window: Window, origin: Origin) -> bool:
    end = origin[LAST] + window.sizes[LAST]
    if window.flags & WHOLE_LANES and end % LANES and end != window.shape[LAST]:
        return False
    return not (window.flags & ALIGNED and origin[LAST] % LANES)


@inlined
def overlap(window: Window, origin: Origin, other: Window, other_origin: Origin) -> bool:
    meet = window.buffer == other.buffer
    for axis in range(window.first_axis, MAX_RANK):
        meet &= -other.sizes[axis] < other_origin[axis] - origin[axis] < window.sizes[axis]
    return meet


@inlined
def extent(window: Window, origin: Origin, axis: int) -> int:
    """Where, within the window, the buffer ends along an axis."""
    return int(min(window.sizes[axis], window.shape[axis] - origin[axis]))


@jitable
def buffer_row(window: Window, origin: Origin, row: int) -> int:
    """Which of the buffer's rows the window's `row` is, or -1 outside the buffer."""
    found, stride = 0, 1
    for axis in range(LAST - 1, window.first_axis - 1, -1):
        size, index = window.sizes[axis], row
        row = 0
        if index >= size:
            row, index = index // size, index % size
        if not 0 <= origin[axis] + index < window.shape[axis]:
            return -1
        found += (origin[axis] + index) * stride
        stride *= window.shape[axis]
    return found


@inlined
def element_number(window: Window, origin: Origin, row: int) -> int:
    """Where one of the window's rows starts, if the buffer lies in row-major order."""
    return int(buffer_row(window, origin, row) * window.shape[LAST] + origin[LAST])


@inlined
def hbm_tiles(window: Window, origin: Origin) -> tuple[int, int, int]:
    """The tiles that a window touches, the contiguous runs that they form, and the first one."""
    tiles, runs, first, stride, contiguous = 1, 1, 0, 1, True
    for axis in range(LAST, window.first_axis - 1, -1):
        shift = _LANE_BITS if axis == LAST else _SUBLANE_BITS if axis == LAST - 1 else 0
        start, whole = max(origin[axis], 0) >> shift, ((window.shape[axis] - 1) >> shift) + 1
        count = ((origin[axis] + extent(window, origin, axis) - 1) >> shift) + 1 - start
        tiles, runs = tiles * count, runs if contiguous else runs * count
        first, stride = first + start * stride, stride * whole
        contiguous &= count == whole
    return tiles, runs, first


@inlined
def block_number(window: Window, origin: Origin) -> int:
    """The window's place, in row-major order, among the blocks of its size."""
    number = 0
    for axis in range(window.first_axis, MAX_RANK):
        size = window.sizes[axis]
        number = number * ((window.shape[axis] + size - 1) // size) + origin[axis] // size
    return number
