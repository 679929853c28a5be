"""Reads and writes a tile's packed rows, and their poison."""

import numpy as np

from tpusim.engines.control_instructions import tagged
from tpusim.engines.stepped.state import BITS, HIGH_CODES, LOW_CODES, PLANES, Tiles
from tpusim.jit import inlined, jitable, pointer, wide
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.mxu.unit import Poison
from tpusim.numerics.codec import bits_of, decode, encode
from tpusim.numerics.formats import BF16_CODE
from tpusim.numerics.words import Words, address_of

_EACH_BYTE = 0x01010101
_TILE_WORDS = SUBLANES * LANES


@inlined
def rows_in_tile(fmt: int) -> int:
    return SUBLANES * 32 // bits_of(fmt)


@inlined
def _field(fmt: int, row: int) -> tuple[int, int, int]:
    """A row's sublane, and the shift of its field and the mask of it in the word."""
    bits = bits_of(fmt)
    sublane, shift = divmod(row * bits, 32)
    return sublane, shift, (1 << bits) - 1 << shift


@inlined
def _code_masks(mask: int) -> tuple[int, int]:
    """The bytes of the two planes of codes that stand for the bits in `mask`."""
    return (mask & _EACH_BYTE) * 0xFF, (mask >> 4 & _EACH_BYTE) * 0xFF


@inlined
def poison_of(tile: Tiles, sublane: int, lane: int, mask: int) -> int:
    """The worst code of some bits of a word. A mask of -1 takes them all."""
    low_mask, high_mask = _code_masks(mask)
    low = tile[LOW_CODES, sublane, lane] & low_mask
    high = tile[HIGH_CODES, sublane, lane] & high_mask
    worst = 0
    while low | high:
        worst, low, high = max(worst, low & 0xFF, high & 0xFF), low >> 8, high >> 8
    return worst


@inlined
def set_poison(tile: Tiles, sublane: int, lane: int, mask: int, code: int) -> None:
    (low_mask, high_mask), codes = _code_masks(mask), code * _EACH_BYTE
    tile[LOW_CODES, sublane, lane] = tile[LOW_CODES, sublane, lane] & ~low_mask | codes & low_mask
    high = tile[HIGH_CODES, sublane, lane]
    tile[HIGH_CODES, sublane, lane] = high & ~high_mask | codes & high_mask


@jitable
def _is_clean(tile: Tiles, sublane: int, mask: int) -> bool:
    """Whether those bits are clean in every lane. It is much faster than asking for each."""
    (low_mask, high_mask), low, high = _code_masks(mask), np.int32(0), np.int32(0)
    for lane in range(LANES):
        low = np.int32(low | tile[LOW_CODES, sublane, lane])
        high = np.int32(high | tile[HIGH_CODES, sublane, lane])
    return bool(low & low_mask | high & high_mask == 0)


@jitable
def is_all_clean(tile: Tiles) -> bool:
    codes, found = pointer(address_of(tile, LOW_CODES * _TILE_WORDS), np.int32), np.int32(0)
    for i in range(2 * _TILE_WORDS):
        found = np.int32(found | codes[i])
    return bool(found == 0)


@jitable
def fill_all_poison(tile: Tiles, code: int) -> None:
    codes = pointer(address_of(tile, LOW_CODES * _TILE_WORDS), np.int32)
    for i in range(2 * _TILE_WORDS):
        codes[i] = code * _EACH_BYTE


@jitable
def copy_tile(source: Tiles, target: Tiles) -> None:
    """Each field keeps its own poison, whatever the format."""
    old, new = pointer(address_of(target, 0), np.int32), pointer(address_of(source, 0), np.int32)
    for i in range(PLANES * _TILE_WORDS):
        old[i] = new[i]


@jitable
def fill_poison(tile: Tiles, sublane: int, lane: int, lanes: int, mask: int, code: int) -> None:
    for plane, own in zip((LOW_CODES, HIGH_CODES), _code_masks(mask)):  # noqa: B905
        codes = tile[plane, sublane, lane:]
        for i in range(lanes):
            codes[i] = codes[i] & ~own | code * _EACH_BYTE & own


@jitable
def copy_row(
    fmt: int, source: Tiles, from_row: int, target: Tiles, row: int, lane: int, lanes: int, tag: int
) -> None:
    """A `tag` of 0 leaves the poison's codes as they are."""
    from_sublane, from_shift, from_mask = _field(fmt, from_row)
    sublane, shift, mask = _field(fmt, row)
    old, new = target[BITS, sublane, lane:], source[BITS, from_sublane, lane:]
    for i in range(lanes):
        old[i] = old[i] & ~mask | (new[i] & from_mask) >> from_shift << shift
    if _is_clean(source, from_sublane, from_mask):
        fill_poison(target, sublane, lane, lanes, mask, wide(0))
        return
    for i in range(lane, lane + lanes):
        code = poison_of(source, from_sublane, i, from_mask)
        set_poison(target, sublane, i, mask, tagged(code, tag))


@jitable
def read_row(fmt: int, tile: Tiles, row: int, words: Words, poison: Poison) -> None:
    sublane, shift, mask = _field(fmt, row)
    bits, width = tile[BITS, sublane], bits_of(fmt)
    is_plain = width == 32 or fmt == BF16_CODE  # its bits are the top of its word
    for lane in range(LANES):
        words[lane], poison[lane] = (bits[lane] & mask) << ((32 - width - shift) & 31), 0
    for lane in range(0 if is_plain else LANES):
        words[lane] = decode(fmt, bits[lane] >> shift)
    for lane in range(0 if _is_clean(tile, sublane, mask) else LANES):
        poison[lane] = poison_of(tile, sublane, lane, mask)


@jitable
def write_row(
    fmt: int, tile: Tiles, row: int, words: Words, poison: Poison, first: int, lanes: int
) -> None:
    sublane, shift, mask = _field(fmt, row)
    bits, own, codes = tile[BITS, sublane, first:], words[first:], poison[first:]
    for i in range(lanes if bits_of(fmt) == 32 else 0):
        bits[i] = own[i]
    for i in range(lanes if fmt == BF16_CODE else 0):  # with a constant format, it vectorises
        bits[i] = bits[i] & ~mask | np.int64(encode(wide(BF16_CODE), own[i])) << shift
    for i in range(lanes if bits_of(fmt) < 32 and fmt != BF16_CODE else 0):
        bits[i] = bits[i] & ~mask | np.int64(encode(fmt, own[i])) << shift
    low, high = tile[LOW_CODES, sublane, first:], tile[HIGH_CODES, sublane, first:]
    low_mask, high_mask = _code_masks(mask)
    for i in range(lanes):
        low[i] = low[i] & ~low_mask | codes[i] * _EACH_BYTE & low_mask
        high[i] = high[i] & ~high_mask | codes[i] * _EACH_BYTE & high_mask
