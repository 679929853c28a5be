"""Windows: boxes within buffers or views of them, as jitted code sees them.

A window's dimensions are right-aligned in `MAX_RANK` places. Where it starts, and perhaps its size,
is known only at run time: `starts` and `lengths` name scalar registers, and their values are its
*origin*. Its *rows* run along the last dimension, in row-major order.

A buffer is a matrix of `columns` columns, whose rows are its *lines*. In another format it has the
same columns, and a line of the wider format holds several lines of the narrower.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tpusim.jit import inlined, jitable
from tpusim.memory.layout import HBM, LANES, MAX_RANK, SMEM, SUBLANES
from tpusim.structs import Struct

LAST = MAX_RANK - 1
ORIGIN_LENGTH = 2 * MAX_RANK  # the starts, and then the sizes

# A window's flags.
WRITES = 1
MANUAL = 2  # the body's own access, not the pipeline's
WATCHED = 4  # checked for hazards, as its buffer is shared or a manual DMA reads or writes it
CLIPS = 8  # it may overhang the array's edges, if some of it is inside
RELEASES = 16  # once it has been copied out, it counts as unwritten
ALIGNED = 32  # it must start `skipped_lanes` past a multiple of 128 lanes
WHOLE_LANES = 64  # and end at one, or at the edge
OPAQUE = 128  # the timing pass does not know what it holds
FENCE = 256  # its DMA holds it, but moves nothing
REMOTE = 512  # a semaphore that other cores' DMAs add to
TIMER = 1024  # a semaphore whose signal gives a delay, not an amount
OVERRUNS = 2048  # a load from SMEM, which out of bounds gives poison
PADDED = 4096  # a traced size may reach to the end of the array's last tile
UNGUARDED = 8192  # another chip may copy to it before its own has started the kernel
FENCED = 16384  # the source of a remote copy, which the fence behind that holds in its place
BARRIER = 32768  # the barrier semaphore

PerAxis = Annotated[NDArray[np.int64], (MAX_RANK,)]
Origin = NDArray[np.int64]


class Window(Struct):
    buffer: int
    space: int
    format: int
    bits: int
    stored_format: int  # of the host's array in HBM, or of the words that the fast engine keeps
    stored_bits: int
    columns: int
    base: int  # the buffer's first tile, word or semaphore, or its number in HBM
    strip_tiles: int  # in VMEM
    tile_rows: int  # in HBM
    flags: int
    skipped_lanes: int
    unit_bytes: int  # for a DMA's semaphore, or 0 if that counts copies
    tag: int  # for the poison that a load meets
    route: int  # of the DMA
    end_route: int  # of this end of it, if it goes to another chip
    visits: int  # for an output, where the marks of its written blocks start, or -1
    cells: int  # for memory that cores could race on, where the cells of its history start, or -1
    core_cells: int  # how many each core has, if each has its own copy of the buffer
    view_number: int  # windows of one buffer with the same number have the same coordinates
    first_axis: int
    shape: PerAxis  # the buffer's, or the view's
    strides: PerAxis
    starts: PerAxis
    sizes: PerAxis  # at most
    lengths: PerAxis


@inlined
def locate(window: Window, sregs: NDArray[np.int32], origin: Origin) -> int:
    """Read the origin from registers of (word, poison), and give the worst poison in it."""
    worst = 0
    for axis in range(window.first_axis, MAX_RANK):
        start, length = window.starts[axis], window.lengths[axis]
        origin[axis], origin[MAX_RANK + axis] = sregs[start, 0], window.sizes[axis]
        if sregs[start, 1] > worst:
            worst = sregs[start, 1]
        if length >= 0:
            origin[MAX_RANK + axis], worst = sregs[length, 0], max(worst, sregs[length, 1])
    return worst


@inlined
def cell_lanes(space: int) -> int:
    """The elements of a line that share a cell of history. Only SMEM is copied word by word."""
    return 1 if space == SMEM else LANES


@inlined
def size(origin: Origin, axis: int) -> int:
    return int(origin[MAX_RANK + axis])


@inlined
def row_count(window: Window, origin: Origin) -> int:
    rows = 1
    for axis in range(window.first_axis, LAST):
        rows *= size(origin, axis)
    return rows


@inlined
def is_inside(window: Window, origin: Origin) -> bool:
    inside = True
    for axis in range(window.first_axis, MAX_RANK):
        length = size(origin, axis)
        reach = 1 if window.flags & CLIPS else length
        if window.flags & PADDED and axis >= LAST - 1 and window.lengths[axis] >= 0:
            packing = 32 // window.bits if window.first_axis == LAST else 1  # of a vector's tile
            padding = -window.shape[axis] % (LANES * packing if axis == LAST else SUBLANES)
            inside &= origin[axis] >= 0
            reach = max(length - padding, min(length, 1))
        inside &= length >= 0 and reach - length <= origin[axis] <= window.shape[axis] - reach
    return inside


@inlined
def is_aligned(window: Window, origin: Origin) -> bool:
    column = first_element(window, origin) % window.columns if window.view_number else origin[LAST]
    end = column + size(origin, LAST)
    if window.flags & WHOLE_LANES and end % LANES and end != window.columns:
        return False
    return not (window.flags & ALIGNED and column % LANES != window.skipped_lanes)


@inlined
def extent(window: Window, origin: Origin, axis: int) -> int:
    """Where, within the window, the buffer ends along an axis."""
    return int(min(size(origin, axis), window.shape[axis] - origin[axis]))


@inlined
def first_element(window: Window, origin: Origin) -> int:
    """Elements are numbered in the buffer's row-major order, in the window's format."""
    number = 0
    for axis in range(window.first_axis, MAX_RANK):
        number += origin[axis] * window.strides[axis]
    return number


@jitable
def row_start(window: Window, origin: Origin, row: int) -> int:
    """The element at index 0 of the last axis in the window's `row`, or -1 outside the buffer."""
    found = 0
    for axis in range(LAST - 1, window.first_axis - 1, -1):
        length, index = size(origin, axis), row
        row = 0
        if index >= length:
            row, index = index // length, index % length
        if not 0 <= origin[axis] + index < window.shape[axis]:
            return -1
        found += (origin[axis] + index) * window.strides[axis]
    return found


@inlined
def part_count(window: Window) -> int:
    """How many stored elements one of the window's elements has bits of."""
    return max(window.bits // window.stored_bits, 1)


@inlined
def stored_part(window: Window, element: int, part: int) -> tuple[int, int]:
    """The stored element that holds a part of one of the window's, and the part's lowest bit."""
    line, column = divmod(element, window.columns)
    stored_line, bit = divmod(line * window.bits + part * window.stored_bits, window.stored_bits)
    return stored_line * window.columns + column, bit


@inlined
def lanes_left(window: Window, element: int) -> int:
    """How many elements, from this one on, lie side by side in one tile."""
    column = element % window.columns
    return min(LANES - column % LANES, window.columns - column)


@inlined
def _tile(index: int, each: int) -> int:
    """Dividing by a constant is a shift, and this is on the timing pass's hot path."""
    if each == LANES:
        return index // LANES
    return index // SUBLANES if each == SUBLANES else index // each


@inlined
def hbm_tiles(window: Window, origin: Origin) -> tuple[int, int, int]:
    """The tiles that a window touches, the contiguous runs that they form, and the first one."""
    tiles, runs, first, stride, contiguous, dense = 1, 1, 0, 1, True, 1
    for axis in range(LAST, window.first_axis - 1, -1):
        each = LANES if axis == LAST else window.tile_rows if axis == LAST - 1 else 1
        start, end = max(origin[axis], 0), origin[axis] + extent(window, origin, axis) - 1
        whole, step = (
            window.shape[axis] - 1,
            window.strides[axis] // dense if window.view_number else 1,
        )
        if each > step:  # a strided view has fewer of its rows in each tile
            each = each // step if step > 1 else each
            start, end, whole = _tile(start, each), _tile(end, each), _tile(whole, each)
        count, contiguous = end + 1 - start, contiguous and (step == 1 or each > 1)
        tiles, runs = tiles * count, runs if contiguous else runs * count
        first, stride = first + start * stride, stride * (whole + 1)
        contiguous, dense = contiguous and count > whole, window.strides[axis] * window.shape[axis]
        if axis == LAST and dense < window.columns <= window.strides[LAST - 1]:
            contiguous, dense = False, window.columns  # a view of some of the columns
    return tiles, runs, first


@inlined
def hbm_traffic(window: Window, origin: Origin) -> tuple[int, int, int, int]:
    """`hbm_tiles`, and the bytes that a DMA moves of them.

    One that lies in a single row of tiles, and leaves some of their rows out, moves only the
    sublanes that it needs: the 128 words in which a row lies, perhaps packed with its neighbours.
    Its part of each tile is then a run of its own.
    """
    tiles, runs, first = hbm_tiles(window, origin)
    rows = height = window.tile_rows
    if window.space == HBM and window.first_axis < LAST and size(origin, LAST - 1) < height:
        top, end = max(origin[LAST - 1], 0), origin[LAST - 1] + extent(window, origin, LAST - 1)
        packing = 32 // window.bits
        taken = ((end - 1) // packing + 1 - top // packing) * packing
        is_dense = end - top == 1 or window.strides[LAST - 1] == window.columns
        is_part = top % height > 0 or end < window.shape[LAST - 1]
        if is_dense and is_part and taken < height and top // height == (end - 1) // height:
            runs, rows = tiles, taken
    return tiles, runs, first, tiles * rows * LANES * window.bits // 8


@inlined
def block_number(window: Window, origin: Origin) -> int:
    """The window's place, in row-major order, among the blocks of its size."""
    number = 0
    for axis in range(window.first_axis, MAX_RANK):
        each = window.sizes[axis]
        number = number * ((window.shape[axis] + each - 1) // each) + origin[axis] // each
    return number
