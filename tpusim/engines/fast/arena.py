"""Moves blocks, and their poison, about the arena.

Beside each word of the arena is a byte of poison. A buffer's bytes are always kept; a block's mean
something only while it is marked `poisoned`, so clean blocks cost nothing.

Places in the arena are reached through pointers: array slices here would triple the compile time.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tpusim.engines.control_instructions import overruns, tagged
from tpusim.engines.fast.op_table import SOURCE, TARGET, Block, Strides
from tpusim.engines.hbm import itemsize, read_hbm, write_hbm
from tpusim.engines.shared_state import POISON, WORD, Scalars
from tpusim.jit import Pointer, inlined, jitable, pointer, wide
from tpusim.memory import windows as layout
from tpusim.memory.layout import HBM
from tpusim.memory.poison import UNWRITTEN, past_the_edge
from tpusim.memory.windows import LAST, Origin, Window, extent, row_start
from tpusim.mxu.unit import Poison
from tpusim.numerics.alu import AND, LOGICAL_OR, SELECT, decides
from tpusim.numerics.codec import decode, encode
from tpusim.numerics.microkernel import LINE_WORDS, prefetch_line
from tpusim.numerics.words import Words

Element = TypeVar("Element", np.int32, np.uint8)  # a word, or its poison

_PREFETCH_BYTES = 2048


class AddressSpace(NamedTuple):
    """A worker's view of the arena and of HBM."""

    words: Words
    poison: Poison
    workspace: Words  # for a dot or a reduction
    starts: NDArray[np.int64]  # of its buffers in the arena; the last is room for a row of HBM
    addresses: NDArray[np.int64]  # of the arrays in HBM, for each chip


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


@jitable
def _repack(
    stores: bool,
    window: Window,
    first: int,
    element: int,
    here: int,
    count: int,
    words: Words,
    poison: Poison,
) -> None:
    """Between the buffer at `first` and words at `here`, for a window in another format.

    The arena keeps a buffer in the narrowest format that it is seen in, so no part is shared.
    """
    mask = (1 << window.stored_bits) - 1
    for i in range(here, here + count):
        bits, worst = wide(encode(window.format, words[i])) if stores else 0, 0
        for part in range(layout.part_count(window)):
            at = first + layout.stored_part(window, element + i - here, part)[0]
            shift = part * window.stored_bits
            if stores:
                words[at], poison[at] = decode(window.stored_format, bits >> shift), poison[i]
            else:
                bits |= (wide(encode(window.stored_format, words[at])) & mask) << shift
                worst = max(worst, wide(poison[at]))
        if not stores:
            words[i], poison[i] = decode(window.format, bits), worst


@inlined
def copy_window(
    source: Window,
    target: Window,
    origins: Origin,
    space: AddressSpace,
    offset: int,
    chip: int,
    target_chip: int,
) -> int:
    """A whole DMA. Gives the worst of the kernel's own poison that it sent to HBM.

    The buffers of the target's core are `offset` words on from this one's.
    """
    words, poison, starts = space.words, space.poison, space.starts
    addresses, targets = space.addresses[chip], space.addresses[target_chip]
    width, worst, spare = layout.size(origins[0], LAST), 0, starts[-1]
    inside = min(extent(source, origins[0], LAST), extent(target, origins[1], LAST))
    repacks = target.space != HBM and target.format != target.stored_format
    for row in range(0 if source.flags & layout.FENCE else layout.row_count(source, origins[0])):
        read, write = row_start(source, origins[0], row), row_start(target, origins[1], row)
        count = inside if read >= 0 and write >= 0 else 0
        read, write = read + origins[0, LAST], write + origins[1, LAST]
        early = min(max(-origins[0, LAST], -origins[1, LAST], 0), count)
        here = starts[source.buffer] + read
        there = spare if target.space == HBM or repacks else starts[target.buffer] + offset + write
        if source.space == HBM:
            here = there
            if count - early < width:
                word, code = past_the_edge(source.flags & layout.MANUAL != 0)
                fill(words, here, width, word)
                fill(poison, here, width, code)
            # The host does not foresee the jump to the next row of a wider array.
            ahead = addresses[source.base] + (read + early + source.columns) * itemsize(source)
            for byte in range(0, min(count * itemsize(source), _PREFETCH_BYTES), 4 * LINE_WORDS):
                prefetch_line(ahead + byte)
            read_hbm(addresses, source, read + early, words, poison, here + early, count - early)
        elif source.format != source.stored_format:
            here = there
            _repack(False, source, starts[source.buffer], read, here, width, words, poison)
        if target.space == HBM:
            write, here, count = write + early, here + early, count - early
            worst = max(worst, write_hbm(targets, target, write, words, poison, here, count))
        elif repacks:
            _repack(True, target, starts[target.buffer] + offset, write, here, width, words, poison)
        elif here != there:
            _move(words, there, 1, here, 1, width)
            _move(poison, there, 1, here, 1, width)
        for part in range(layout.part_count(source) if source.flags & layout.RELEASES else 0):
            stored = layout.stored_part(source, read, part)[0]
            fill(poison, starts[source.buffer] + stored, width, UNWRITTEN)
    return worst


@inlined
def access(
    stores: bool, may_view: bool, window: Window, origin: Origin, block: Block, space: AddressSpace
) -> None:
    """Load or store a window."""
    words, poison, first = space.words, space.poison, space.starts[window.buffer]
    width, repacks = window.sizes[LAST], window.format != window.stored_format
    if may_view and not repacks:
        block.start, block.poisoned = first + layout.first_element(window, origin), 0
        if not worst_poison(poison, block.start, block.size):
            return
        block.start = block.own  # tagging must leave the buffer's own poison alone
    for row in range(layout.row_count(window, origin)):
        element, here = row_start(window, origin, row) + origin[LAST], block.start + row * width
        target, source = (first + element, here) if stores else (here, first + element)
        if repacks:
            fill(poison, here, width if stores and not block.poisoned else 0, 0)
            _repack(stores, window, first, element, here, width, words, poison)
            continue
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
def access_scalar(
    stores: bool, window: Window, origin: Origin, register: Scalars, space: AddressSpace
) -> None:
    if overruns(window, origin, register):
        return
    words, poison, first = space.words, space.poison, space.starts[window.buffer]
    element, repacks = layout.first_element(window, origin), window.format != window.stored_format
    at = space.starts[-1] if repacks else first + element
    if stores:
        words[at], poison[at] = register[WORD], register[POISON]
    if repacks:
        _repack(stores, window, first, element, at, 1, words, poison)
    if not stores:
        register[WORD], register[POISON] = words[at], tagged(poison[at], window.tag)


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
