"""Reads and writes one packed row of a tile."""

import numpy as np

from tpusim.engines.control_instructions import tagged
from tpusim.engines.stepped.state import BITS, CODES, Tiles
from tpusim.jit import inlined, jitable
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.mxu.unit import Poison
from tpusim.numerics.codec import Words, decode, encode
from tpusim.numerics.formats import FORMATS

_FIELD_BITS = tuple(8 * fmt.itemsize for fmt in FORMATS)


@inlined
def rows_in_tile(fmt: int) -> int:
    return SUBLANES * 32 // _FIELD_BITS[fmt]


@inlined
def _field(fmt: int, row: int) -> tuple[int, int, int]:
    """A row's sublane, and the shift and the mask of its field."""
    bits = _FIELD_BITS[fmt]
    return row % SUBLANES, row // SUBLANES * bits, (1 << bits) - 1


@jitable
def copy_row(
    fmt: int, source: Tiles, from_row: int, target: Tiles, row: int, lane: int, lanes: int, tag: int
) -> None:
    """A `tag` of 0 leaves the poison as it is."""
    from_sublane, from_shift, mask = _field(fmt, from_row)
    sublane, shift, _ = _field(fmt, row)
    for plane in range(2):
        old, new = target[plane, sublane, lane:], source[plane, from_sublane, lane:]
        for i in range(lanes):
            field = new[i] >> from_shift & mask
            field = tagged(field & 0xFF, tag) if tag and plane == CODES else field
            old[i] = old[i] & ~(mask << shift) | field << shift


@jitable
def read_row(fmt: int, tile: Tiles, row: int, words: Words, poison: Poison) -> None:
    sublane, shift, _ = _field(fmt, row)
    for lane in range(LANES):
        words[lane] = decode(fmt, tile[BITS, sublane, lane] >> shift)
        poison[lane] = np.uint8(tile[CODES, sublane, lane] >> shift)


@jitable
def write_row(
    fmt: int, tile: Tiles, row: int, words: Words, poison: Poison, first: int, lanes: int
) -> None:
    sublane, shift, mask = _field(fmt, row)
    bits, codes = tile[BITS, sublane], tile[CODES, sublane]
    for lane in range(first, first + lanes):
        bits[lane] = bits[lane] & ~(mask << shift) | np.int64(encode(fmt, words[lane])) << shift
        codes[lane] = codes[lane] & ~(mask << shift) | np.int64(poison[lane]) << shift
