"""Reads and writes the arrays in HBM, with their poison.

An array may have a *shadow*: a header, and then a poison code for each element. Nothing past the
header is touched until poison is written, so a clean array's shadow takes no time and no memory.
`addresses` holds the address of each array of a launch, and then that of each shadow, or 0.
"""

import numpy as np
from numpy.typing import NDArray

from tpusim.engines.faults import MAX_CORES
from tpusim.jit import inlined, jitable, pointer, wide
from tpusim.memory.poison import has_real_bits
from tpusim.memory.windows import Window, part_count, stored_part
from tpusim.mxu.unit import Poison
from tpusim.numerics.codec import decode, decode_run, encode, encode_run
from tpusim.numerics.words import Words

Addresses = NDArray[np.int64]

# A header has an int64 for each code, which says when it was first written: see `write_time`.
HEADER_BYTES = 8 * 256
IS_DIRTY = 0  # in place of the clean code: whether any element may have poison
CORE_SHIFT, STEP_SHIFT = 56, 24


@inlined
def write_time(core: int, remaining: int, op: int) -> int:
    """Greatest for the earliest step of the lowest core, an order that both engines can keep."""
    return (MAX_CORES - core) << CORE_SHIFT | remaining << STEP_SHIFT | op


@inlined
def itemsize(window: Window) -> int:
    """Of the host's array, where an element of 4 bits has a byte."""
    return (window.stored_bits + 7) // 8


@inlined
def _shadow(addresses: Addresses, window: Window) -> int:
    return wide(addresses[len(addresses) // 2 + window.base])


@jitable
def read_hbm(
    addresses: Addresses,
    window: Window,
    element: int,
    words: Words,
    poison: Poison,
    start: int,
    count: int,
) -> None:
    """`count` elements of the window's array, from `element` on, into `words[start:]`."""
    if window.format != window.stored_format:
        _read_bitcast(addresses, window, element, words, poison, start, count)
        return
    address = addresses[window.base] + element * itemsize(window)
    shadow = _shadow(addresses, window)
    decode_run(window.format, address, words, start, count)
    codes = pointer(wide(poison.ctypes.data) + start, np.uint8)
    if shadow and pointer(shadow, np.int64)[IS_DIRTY]:
        stored = pointer(shadow + HEADER_BYTES + element, np.uint8)
        for i in range(count):
            codes[i] = stored[i]
    else:
        for i in range(count):
            codes[i] = 0


@jitable
def write_hbm(
    addresses: Addresses,
    window: Window,
    element: int,
    words: Words,
    poison: Poison,
    start: int,
    count: int,
) -> int:
    """The reverse of `read_hbm`. Gives the worst poison that is the kernel's own.

    The bits under that differ between engines and threads, so zeros are stored in their place.
    """
    if window.format != window.stored_format:
        return _write_bitcast(addresses, window, element, words, poison, start, count)
    address = addresses[window.base] + element * itemsize(window)
    shadow = _shadow(addresses, window)
    encode_run(window.format, words, start, address, count)
    codes, found = pointer(wide(poison.ctypes.data) + start, np.uint8), np.uint8(0)
    for i in range(count):
        found = codes[i] if codes[i] > found else found
    header, worst = pointer(shadow, np.int64), 0
    if shadow and (found or header[IS_DIRTY]):
        header[IS_DIRTY], stored = 1, pointer(shadow + HEADER_BYTES + element, np.uint8)
        for i in range(count):
            stored[i] = codes[i]
    for i in range(count if found else 0):
        if codes[i] and not has_real_bits(wide(codes[i])):
            worst = max(worst, wide(codes[i]))
            for byte in range(itemsize(window)):
                pointer(address, np.uint8)[i * itemsize(window) + byte] = 0
    return worst


@inlined
def stored_bits(addresses: Addresses, window: Window, element: int) -> int:
    first, bits = pointer(addresses[window.base] + element * itemsize(window), np.uint8), 0
    for byte in range(itemsize(window)):
        bits |= wide(first[byte]) << 8 * byte
    return bits


@inlined
def _read_bitcast(
    addresses: Addresses,
    window: Window,
    element: int,
    words: Words,
    poison: Poison,
    start: int,
    count: int,
) -> None:
    shadow, mask = _shadow(addresses, window), (1 << min(window.bits, window.stored_bits)) - 1
    is_dirty = shadow and pointer(shadow, np.int64)[IS_DIRTY]
    for i in range(count):
        bits = worst = 0
        for part in range(part_count(window)):
            at, shift = stored_part(window, element + i, part)
            field = stored_bits(addresses, window, at) >> shift & mask
            bits |= field << part * window.stored_bits
            if is_dirty:
                worst = max(worst, wide(pointer(shadow + HEADER_BYTES, np.uint8)[at]))
        words[start + i], poison[start + i] = decode(window.format, bits), worst


@inlined
def _write_bitcast(
    addresses: Addresses,
    window: Window,
    element: int,
    words: Words,
    poison: Poison,
    start: int,
    count: int,
) -> int:
    """A stored element has one code, so the write to its lowest bits stands for all of it."""
    shadow, mask = _shadow(addresses, window), (1 << min(window.bits, window.stored_bits)) - 1
    memory, header, worst = pointer(addresses[window.base], np.uint8), pointer(shadow, np.int64), 0
    for i in range(count):
        code, bits = wide(poison[start + i]), wide(encode(window.format, words[start + i]))
        if code and not has_real_bits(code):
            bits, worst = 0, max(worst, code)
        for part in range(part_count(window)):
            at, shift = stored_part(window, element + i, part)
            stored = stored_bits(addresses, window, at) & ~(mask << shift)
            stored |= (bits >> part * window.stored_bits & mask) << shift
            for byte in range(itemsize(window)):
                memory[at * itemsize(window) + byte] = stored >> 8 * byte & 0xFF
            if shadow and (code or header[IS_DIRTY]):
                header[IS_DIRTY], codes = 1, pointer(shadow + HEADER_BYTES, np.uint8)
                codes[at] = codes[at] if shift and codes[at] > code else code
    return worst


@inlined
def note_poison(addresses: Addresses, window: Window, code: int, time: int) -> None:
    """Keep, for a message, the first DMA that wrote a code to the window's array."""
    shadow = _shadow(addresses, window)
    header = pointer(shadow, np.int64)
    if shadow and time > header[code]:
        header[code] = time
