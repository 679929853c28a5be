"""Moves blocks, and their poison, about the arena.

Beside each word of the arena is a byte of poison. A buffer's bytes are always kept; a block's mean
something only while it is marked `poisoned`, so clean blocks cost nothing.

Places in the arena are reached through pointers: array slices here would triple the compile time.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tpusim.engines.control_instructions import tagged
from tpusim.engines.fast.op_table import SOURCE, TARGET, Block, Strides
from tpusim.engines.hbm import read_hbm, write_hbm
from tpusim.jit import Pointer, inlined, jitable, pointer, wide
from tpusim.memory import windows as layout
from tpusim.memory.layout import HBM
from tpusim.memory.poison import PADDING, POISON_WORD, UNWRITTEN
from tpusim.memory.windows import LAST, Origin, Window, buffer_row, element_number, extent
from tpusim.mxu.unit import Poison
from tpusim.numerics.alu import AND, LOGICAL_OR, SELECT, decides
from tpusim.numerics.codec import Words
from tpusim.numerics.microkernel import LINE_WORDS, prefetch_line

Element = TypeVar("Element", np.int32, np.uint8)  # a word, or its poison

_PREFETCH_BYTES = 2048


class AddressSpace(NamedTuple):
    """A worker's view of the arena and of HBM."""

    words: Words
    poison: Poison
    workspace: Words  # for a dot or a reduction
    starts: NDArray[np.int64]  # of its buffers in the arena; the last is room for a row of HBM
    addresses: NDArray[np.int64]  # of the arrays in HBM


@inlined
def _at(array: NDArray[Element], start: int) -> Pointer[Element]:
    return pointer(array.ctypes.data + np.uint64(start * array.itemsize), array.dtype.type)


@jitable
def fill(array: NDArray[Element], start: int, count: int, value: int) -> None:
    target = _at(array, start)
    for i in range(count):
        target[i] = value


@jitable
def _move(
    array: NDArray[Element], to: int, to_step: int, start: int, step: int, count: int
) -> None:
    target, source = _at(array, to), _at(array, start)
    if step == 1 and to_step == 1:
        for i in range(count):
            target[i] = source[i]
    elif step == 0 and to_step == 1:
        fill(array, to, count, wide(source[0]))
    else:
        for i in range(count):
            target[i * to_step] = source[i * step]


@inlined
def iota(words: Words, start: int, size: int, count: int, repeats: int) -> None:
    """0 to `count`, each `repeats` times, over and over."""
    for first in range(start, start + size, count * repeats):
        target = _at(words, first)
        for i in range(count if repeats == 1 else 0):
            target[i] = i
        for i in range(count if repeats > 1 else 0):
            fill(words, first + i * repeats, repeats, i)


@jitable
def worst_poison(poison: Poison, start: int, count: int) -> int:
    codes, worst = _at(poison, start), np.uint8(0)
    for i in range(count):
        worst = codes[i] if codes[i] > worst else worst
    return wide(worst)


@inlined
def copy_window(source: Window, target: Window, origins: Origin, space: AddressSpace) -> int:
    """A whole DMA. Gives the worst of the kernel's own poison that it sent to HBM."""
    words, poison, _, starts, addresses = space
    width, worst = source.sizes[LAST], 0
    inside = min(extent(source, origins[0], LAST), extent(target, origins[1], LAST))
    for row in range(source.rows):
        from_row, to_row = buffer_row(source, origins[0], row), buffer_row(target, origins[1], row)
        count = inside if from_row >= 0 and to_row >= 0 else 0
        read = from_row * source.shape[LAST] + origins[0, LAST]
        write = to_row * target.shape[LAST] + origins[1, LAST]
        here = starts[source.buffer] + read
        there = starts[-1] if target.space == HBM else starts[target.buffer] + write
        if source.space == HBM:
            here, early = there, min(max(-origins[0, LAST], 0), count)
            if count - early < width:
                fill(words, here, width, POISON_WORD)
                fill(poison, here, width, PADDING)
            address = addresses[source.base] + (read + early) * source.itemsize
            # The host does not foresee the jump to the next row of a wider array.
            ahead = address + source.shape[LAST] * source.itemsize
            for offset in range(0, min(count * source.itemsize, _PREFETCH_BYTES), 4 * LINE_WORDS):
                prefetch_line(ahead + offset)
            read_hbm(addresses, source, read + early, words, poison, here + early, count - early)
        if target.space == HBM:
            worst = max(worst, write_hbm(addresses, target, write, words, poison, here, count))
        elif source.space != HBM:
            _move(words, there, 1, here, 1, width)
            _move(poison, there, 1, here, 1, width)
        if source.flags & layout.RELEASES:
            fill(poison, here, width, UNWRITTEN)
    return worst


@inlined
def access(
    stores: bool, may_view: bool, window: Window, origin: Origin, block: Block, space: AddressSpace
) -> None:
    """Load or store a window."""
    words, poison, first = space.words, space.poison, space.starts[window.buffer]
    width = window.sizes[LAST]
    if may_view:
        block.start, block.poisoned = first + element_number(window, origin, 0), 0
        if not worst_poison(poison, block.start, block.size):
            return
        block.start = block.own  # tagging must leave the buffer's own poison alone
    for row in range(window.rows):
        there, here = first + element_number(window, origin, row), block.start + row * width
        target, source = (there, here) if stores else (here, there)
        _move(words, target, 1, source, 1, width)
        if block.poisoned or not stores:
            _move(poison, target, 1, source, 1, width)
        else:
            fill(poison, target, width, 0)
    if not stores:
        block.poisoned = worst_poison(poison, block.start, block.size)
        codes = _at(poison, block.start)
        for i in range(block.size if block.poisoned else 0):
            codes[i] = tagged(wide(codes[i]), window.tag)


@inlined
def copy_strided(strides: Strides, out: Block, block: Block, words: Words, poison: Poison) -> None:
    count, rows = strides.sizes[0], 1
    for axis in range(1, strides.rank):
        rows *= strides.sizes[axis]
    step, to_step = strides.steps[SOURCE, 0], strides.steps[TARGET, 0]
    for row in range(rows):
        source, target = block.start + strides.firsts[SOURCE], out.start + strides.firsts[TARGET]
        rest = row
        for axis in range(1, strides.rank):
            rest, index = divmod(rest, strides.sizes[axis])
            source += index * strides.steps[SOURCE, axis]
            target += index * strides.steps[TARGET, axis]
        _move(words, target, to_step, source, step, count)
        if block.poisoned:
            _move(poison, target, to_step, source, step, count)


@inlined
def propagate(
    function: int, out: Block, a: Block, b: Block, c: Block, words: Words, poison: Poison
) -> None:
    """Poison through an elementwise op. A select, or a clean operand that decides, drops it."""
    if not (a.poisoned or b.poisoned or c.poisoned):
        out.poisoned = 0
        return
    codes, chosen = _at(poison, out.start), _at(words, a.start)
    fill(poison, out.start, out.size, 0)
    for side, block in enumerate((a, b, c)):
        theirs, always = _at(poison, block.start), side == 0 or function != SELECT
        for i in range(out.size if block.poisoned else 0):
            counts = always | ((chosen[i] != 0) == (side == 1))
            codes[i] = theirs[i] if counts & (theirs[i] > codes[i]) else codes[i]
    for block in (a, b):
        theirs, values = _at(poison, block.start), _at(words, block.start)
        for i in range(out.size if function in (AND, LOGICAL_OR) else 0):
            if decides(function, values[i]) and not (block.poisoned and theirs[i]):
                codes[i] = 0
    out.poisoned = worst_poison(poison, out.start, out.size)


@jitable
def propagate_down(poison: Poison, to: int, start: int, rows: int, columns: int) -> None:
    """The worst poison of each column."""
    fill(poison, to, columns, 0)
    worst = _at(poison, to)
    for row in range(rows):
        codes = _at(poison, start + row * columns)
        for j in range(columns):
            worst[j] = codes[j] if codes[j] > worst[j] else worst[j]


@inlined
def propagate_through_dot(out: Block, a: Block, b: Block, poison: Poison) -> None:
    """An element takes the worst poison of its row of `a` and its column of `b`."""
    out.poisoned = a.poisoned | b.poisoned
    if not out.poisoned:
        return
    # The first row holds the columns' poison until it is computed, last.
    propagate_down(poison, out.start, b.start, b.rows if b.poisoned else 0, out.columns)
    columns = _at(poison, out.start)
    for i in range(out.rows - 1, -1, -1):
        worst = worst_poison(poison, a.start + i * a.columns, a.columns if a.poisoned else 0)
        codes = _at(poison, out.start + i * out.columns)
        for j in range(out.columns):
            codes[j] = columns[j] if columns[j] > worst else worst
