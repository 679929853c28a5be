"""Between a format's bits and words: the one definition of each rounding, for jitted code.

`decode` gives every bit pattern a word of its own, and `encode` gives the pattern back, so moving
data changes nothing. It is `narrow`, the cast, that flushes subnormals and makes NaNs the same.

Like the helpers in `words`, these compile without a branch on a value, so that loops vectorise.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tpusim.jit import inlined, jitable, pointer, wide
from tpusim.numerics import formats
from tpusim.numerics.formats import BF16_CODE, BOOL_CODE, E4M3_CODE, E5M2_CODE, FORMATS, Format
from tpusim.numerics.words import (
    INFINITY,
    MAGNITUDE,
    SIGN,
    Integer,
    Words,
    address_of,
    as_float,
    as_word,
    select,
)

_SMALLEST_NORMAL = 0x00800000


class _Encoding(NamedTuple):
    """What a format's bits mean. All from `fraction_bits` on describe a minifloat."""

    bits: np.int32
    sign: np.int32  # the mask of the sign bit, or 0
    fraction_bits: np.int32
    bias: np.int32
    largest: np.int32  # the bits of the largest finite value
    overflow: np.int32  # the bits that a larger magnitude becomes
    overflow_sign: np.int32  # the sign bit, if an overflow keeps it
    zero_sign: np.int32  # and if a zero does
    nan: np.int32  # the bits that the canonical NaN becomes
    payload: np.int32  # the mask of the bits that tell NaNs apart


# A minifloat is a float whose exponent is narrower than float32's.
_MINIFLOATS = {
    formats.F16: (10, 15, 0x7BFF, 0x7C00, 0x8000, 0x8000, 0x7E00, 0x3FF),
    formats.E5M2: (2, 15, 0x7B, 0x7C, 0x80, 0x80, 0x7E, 3),
    formats.E4M3: (3, 7, 0x7E, 0x7F, 0, 0x80, 0x7F, 0),
    formats.E4M3B11: (3, 11, 0x7F, 0x80, 0, 0, 0x80, 0),
    formats.E2M1: (1, 1, 7, 7, 8, 8, 8, 0),  # with no NaN, ml_dtypes gives a zero
}


def _encoding(fmt: Format) -> _Encoding:
    sign = 1 << fmt.bits - 1 if fmt.is_signed and fmt.bits < 32 else 0
    return _Encoding(*map(np.int32, (fmt.bits, sign, *_MINIFLOATS.get(fmt, [0] * 8))))


_ENCODINGS = tuple(map(_encoding, FORMATS))
_E4M3, _E5M2 = _ENCODINGS[E4M3_CODE], _ENCODINGS[E5M2_CODE]


@inlined
def _shift_to_even(magnitude: np.int32, shift: Integer) -> np.int32:
    """`magnitude / 2**shift`, rounded to nearest even."""
    odd = (magnitude >> shift) & 1
    return np.int32(np.uint32(magnitude + (1 << (shift - 1)) - 1 + odd) >> shift)


@inlined
def _decode_minifloat(fmt: _Encoding, bits: np.int32) -> np.int32:
    shift, magnitude = (23 - fmt.fraction_bits) & 31, np.int32(bits & (fmt.sign - 1))
    normal = (magnitude << shift) + ((127 - fmt.bias) << 23)
    quantum = as_float((128 - fmt.bias - fmt.fraction_bits) << 23)
    subnormal = as_word(np.float32(magnitude) * quantum)
    word = select(magnitude < np.int32(1 << fmt.fraction_bits), subnormal, normal)
    special = (magnitude & fmt.payload) << shift | (INFINITY if fmt.payload else formats.NAN_WORD)
    word = select(magnitude > fmt.largest, special, word)
    word = select(np.int32(bits & fmt.sign) != 0, word | SIGN, word)
    # Without a negative zero, its bits are the NaN.
    return select((word == SIGN) & (fmt.zero_sign == 0), formats.NAN_WORD, word)


@inlined
def _round_minifloat(fmt: _Encoding, word: np.int32) -> np.int32:
    magnitude = np.int32(word & MAGNITUDE)
    normal = _shift_to_even(magnitude, (23 - fmt.fraction_bits) & 31)
    normal -= (127 - fmt.bias) << fmt.fraction_bits
    # The last place of this power of two is the smallest subnormal, so adding it rounds.
    anchor = (151 - fmt.bias - fmt.fraction_bits) << 23
    subnormal = as_word(as_float(magnitude) + as_float(anchor)) - anchor
    bits = select(magnitude < np.int32((128 - fmt.bias) << 23), subnormal, normal)
    finite = bits | select(bits == 0, fmt.zero_sign, fmt.sign) & word >> 31
    beyond = select(magnitude > INFINITY, fmt.nan, fmt.overflow | fmt.overflow_sign & word >> 31)
    return select(bits > fmt.largest, beyond, finite)


@inlined
def _encode_minifloat(fmt: _Encoding, word: np.int32) -> np.int32:
    payload = np.int32(word >> ((23 - fmt.fraction_bits) & 31) & fmt.payload)
    nan = select(payload != 0, fmt.overflow | payload, fmt.nan) | fmt.sign & word >> 31
    return select(np.int32(word & MAGNITUDE) > INFINITY, nan, _round_minifloat(fmt, word))


@inlined
def _encode_bf16(word: np.int32) -> np.int32:
    magnitude = np.int32(word & MAGNITUDE)
    top = np.int32(magnitude >> 16)
    nan = select(top == INFINITY >> 16, formats.NAN_WORD >> 16, top)
    bits = select(magnitude > INFINITY, nan, _shift_to_even(magnitude, 16))
    return np.int32(bits | (word >> 16) & 0x8000)


@inlined
def round_bf16(word: np.int32) -> np.int32:
    """What `narrow` gives for bf16."""
    magnitude = np.int32(word & MAGNITUDE)
    bits = select(magnitude < _SMALLEST_NORMAL, 0, _shift_to_even(magnitude, 16))
    return select(magnitude > INFINITY, formats.NAN_WORD >> 16, bits | (word >> 16) & 0x8000)


@inlined
def _low_bits(fmt: _Encoding, word: np.int32) -> np.int32:
    return np.int32(word & ((1 << fmt.bits) - 1))


@inlined
def _decode_integer(fmt: _Encoding, bits: np.int32) -> np.int32:
    return np.int32((_low_bits(fmt, bits) ^ fmt.sign) - fmt.sign)


@inlined
def bits_of(code: int) -> int:
    return wide(_ENCODINGS[code].bits)


@inlined
def decode(code: int, bits: Integer) -> np.int32:
    """The word for the low bits of `bits`."""
    fmt, low = _ENCODINGS[code], np.int32(bits)
    if fmt.fraction_bits:
        return _decode_minifloat(fmt, low)
    if code == BF16_CODE:
        return np.int32(low << 16)
    if code == BOOL_CODE:
        return np.int32(low & 0xFF != 0)
    return _decode_integer(fmt, low)


@inlined
def encode(code: int, word: Integer) -> np.uint32:
    """The bits for a word, rounded to nearest even or wrapped, as a uint32."""
    fmt, low = _ENCODINGS[code], np.int32(word)
    if fmt.fraction_bits:
        return np.uint32(_encode_minifloat(fmt, low))
    if code == BF16_CODE:
        return np.uint32(_encode_bf16(low))
    if code == BOOL_CODE:
        return np.uint32(low != 0)
    return np.uint32(_low_bits(fmt, low))


@inlined
def narrow(code: int, word: Integer) -> np.uint32:
    """The bits that a cast to a narrow format makes of a word."""
    fmt, low = _ENCODINGS[code], np.int32(word)
    if fmt.fraction_bits:
        return np.uint32(_round_minifloat(fmt, low))
    return np.uint32(round_bf16(low)) if code == BF16_CODE else encode(code, low)


def narrowing(fmt: Format) -> Callable[[np.int32], object]:
    """`decode` of `narrow` for one format, which compiles much faster than they do."""
    encoding = _ENCODINGS[fmt.code]
    if fmt in _MINIFLOATS:
        return lambda word: _decode_minifloat(encoding, _round_minifloat(encoding, word))
    if fmt.is_float:
        return lambda word: round_bf16(word) << 16
    return lambda word: _decode_integer(encoding, word)


# In these runs an element has a host array's size, so one of 4 bits takes a byte. Each loop has
# one kind of arithmetic and one size, so that it vectorises. The usual FP8 formats have loops of
# their own, which are twice as fast with their encodings as constants.


@jitable
def decode_run(code: int, address: int, words: Words, start: int, count: int) -> None:
    """Read `count` elements at `address` into `words[start:]`."""
    fmt, target = _ENCODINGS[code], pointer(address_of(words, start), np.int32)
    bytes_, halves = pointer(address, np.uint8), pointer(address, np.uint16)
    full_words = pointer(address, np.int32)
    if fmt.bits == 32:
        for i in range(count):
            target[i] = full_words[i]
    elif code == BF16_CODE:
        for i in range(count):
            target[i] = np.int32(halves[i]) << 16
    elif code == BOOL_CODE:
        for i in range(count):
            target[i] = bytes_[i] != 0
    elif code == E4M3_CODE:
        for i in range(count):
            target[i] = _decode_minifloat(_E4M3, np.int32(bytes_[i]))
    elif code == E5M2_CODE:
        for i in range(count):
            target[i] = _decode_minifloat(_E5M2, np.int32(bytes_[i]))
    elif fmt.fraction_bits and fmt.bits == 16:
        for i in range(count):
            target[i] = _decode_minifloat(fmt, np.int32(halves[i]))
    elif fmt.fraction_bits:
        for i in range(count):
            target[i] = _decode_minifloat(fmt, np.int32(bytes_[i]))
    elif fmt.bits == 16:
        for i in range(count):
            target[i] = _decode_integer(fmt, np.int32(halves[i]))
    else:
        for i in range(count):
            target[i] = _decode_integer(fmt, np.int32(bytes_[i]))


@jitable
def encode_run(code: int, words: Words, start: int, address: int, count: int) -> None:
    """Write `count` elements from `words[start:]` at `address`."""
    fmt, source = _ENCODINGS[code], pointer(address_of(words, start), np.int32)
    bytes_, halves = pointer(address, np.uint8), pointer(address, np.uint16)
    full_words = pointer(address, np.int32)
    if fmt.bits == 32:
        for i in range(count):
            full_words[i] = source[i]
    elif code == BF16_CODE:
        for i in range(count):
            halves[i] = _encode_bf16(source[i])
    elif code == BOOL_CODE:
        for i in range(count):
            bytes_[i] = source[i] != 0
    elif code == E4M3_CODE:
        for i in range(count):
            bytes_[i] = _encode_minifloat(_E4M3, source[i])
    elif code == E5M2_CODE:
        for i in range(count):
            bytes_[i] = _encode_minifloat(_E5M2, source[i])
    elif fmt.fraction_bits and fmt.bits == 16:
        for i in range(count):
            halves[i] = _encode_minifloat(fmt, source[i])
    elif fmt.fraction_bits:
        for i in range(count):
            bytes_[i] = _encode_minifloat(fmt, source[i])
    elif fmt.bits == 16:
        for i in range(count):
            halves[i] = source[i]
    else:
        for i in range(count):
            bytes_[i] = _low_bits(fmt, source[i])
