"""Between a format's bits and words: the one definition of each rounding, for jitted code.

A word is an int32 that holds the float32's bits, or the int32, of an element's value.

Every conditional on a value compiles to a select, so loops over these helpers vectorise. Numba
widens integer arithmetic to 64 bits; the `np.int32` around each step keeps the lanes narrow.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from tpusim.jit import inlined, jitable, llvm, pointer, wide
from tpusim.jit.intrinsics import same_bits
from tpusim.numerics import formats
from tpusim.numerics.formats import BF16_CODE, BOOL_CODE, E4M3_CODE, E5M2_CODE, F32_CODE, INT8_CODE

Words = NDArray[np.int32]
Integer = int | np.integer  # of any width: only its low bits count

_SIGN = -0x80000000
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_SMALLEST_NORMAL = 0x00800000


@llvm(
    lambda word: types.float32(types.int32) if isinstance(word, types.Integer) else None, same_bits
)
def as_float(word: Integer) -> np.float32:
    """The float32 whose bits are the low 32 of an integer."""


@llvm(types.int32(types.float32), same_bits)
def as_word(value: np.float32) -> np.int32:
    """The bits of a float32."""


@llvm(
    types.int32(types.boolean, types.int32, types.int32),
    lambda _, builder, *args: builder.select(*args),
)
def _select(condition: bool | np.bool, if_true: Integer, if_false: Integer) -> np.int32:
    """One of two integers, as an int32, without a branch."""


@inlined
def canonical(value: np.float32) -> np.int32:
    """The word of a float32, with every NaN made the same."""
    return _select(value != value, formats.NAN_WORD, as_word(value))


@inlined
def flushed(value: np.float32) -> np.float32:
    """A float32 as arithmetic reads it and writes it: a subnormal is a zero of its sign."""
    word = as_word(value)
    return as_float(_select(np.int32(word & _INFINITY) == 0, word & _SIGN, word))


@inlined
def float_to_int(value: np.float32) -> np.int32:
    """A float32 as an int32: truncated toward zero and saturated, and 0 for NaN."""
    fits = abs(value) < np.float32(2.0**31)
    beyond = _select(value > 0, _MAGNITUDE, _select(value < 0, _SIGN, 0))
    return _select(fits, np.int32(as_float(_select(fits, as_word(value), 0))), beyond)


@inlined
def _shift_to_even(magnitude: np.int32, shift: int) -> np.int32:
    """`magnitude / 2**shift`, rounded to nearest even."""
    odd = (magnitude >> shift) & 1
    return np.int32(np.uint32(magnitude + (1 << (shift - 1)) - 1 + odd) >> shift)


@inlined
def _widen_fp8(bits: np.int32, fraction_bits: int, bias: int) -> np.int32:
    """The word of a finite FP8 value."""
    magnitude = np.int32(bits & 0x7F)
    normal = (magnitude << (23 - fraction_bits)) + ((127 - bias) << 23)
    quantum = as_float((128 - bias - fraction_bits) << 23)
    subnormal = as_word(np.float32(magnitude) * quantum)
    sign = np.int32((bits & 0x80) << 24)
    return _select(magnitude < 1 << fraction_bits, subnormal, normal) | sign


@inlined
def _narrow_fp8(magnitude: np.int32, fraction_bits: int, bias: int) -> np.int32:
    """The FP8 bits of a word with no sign, as if the exponent had no upper limit."""
    normal = _shift_to_even(magnitude, 23 - fraction_bits) - ((127 - bias) << fraction_bits)
    # The last place of this power of two is FP8's smallest subnormal, so adding it rounds.
    anchor = (151 - bias - fraction_bits) << 23
    subnormal = as_word(as_float(magnitude) + as_float(anchor)) - anchor
    return _select(magnitude < (128 - bias) << 23, subnormal, normal)


@inlined
def _decode(code: int, bits: np.int32) -> np.int32:
    if code == F32_CODE:
        return canonical(as_float(bits))
    if code == BF16_CODE:
        word = np.int32(bits << 16)
        return _select(word & _INFINITY == 0, word & _SIGN, canonical(as_float(word)))
    if code == E4M3_CODE:
        return _select(bits & 0x7F == 0x7F, formats.NAN_WORD, _widen_fp8(bits, 3, 7))
    if code == E5M2_CODE:
        word = _widen_fp8(bits, 2, 15)
        word = _select(bits & 0x7F == 0x7C, word | _INFINITY, word)
        return _select(bits & 0x7F > 0x7C, formats.NAN_WORD, word)
    if code == INT8_CODE:
        return np.int32(np.int8(bits))
    if code == BOOL_CODE:
        return np.int32(bits & 0xFF != 0)
    return bits


@inlined
def _encode(code: int, word: np.int32) -> np.int32:
    magnitude = np.int32(word & _MAGNITUDE)
    is_nan = magnitude > _INFINITY
    if code == BF16_CODE:
        bits = _select(magnitude < _SMALLEST_NORMAL, 0, _shift_to_even(magnitude, 16))
        return _select(is_nan, formats.NAN_WORD >> 16, bits | (word >> 16) & 0x8000)
    if code == E4M3_CODE:
        bits = _narrow_fp8(magnitude, 3, 7)
        return _select(bits >= 0x7F, 0x7F, bits | (word >> 24) & 0x80)
    if code == E5M2_CODE:
        bits = _narrow_fp8(magnitude, 2, 15)
        return _select(is_nan, 0x7E, _select(bits > 0x7C, 0x7C, bits) | (word >> 24) & 0x80)
    if code == INT8_CODE:
        return np.int32(word & 0xFF)
    if code == BOOL_CODE:
        return np.int32(word != 0)
    return word


@inlined
def decode(code: int, bits: Integer) -> np.int32:
    """The word for the low bits of `bits`. Exact, but that bf16 subnormals read as zero."""
    return _decode(code, np.int32(bits))


@inlined
def encode(code: int, word: Integer) -> np.uint32:
    """The bits for a word, rounded to nearest even, as a uint32."""
    return np.uint32(_encode(code, np.int32(word)))


@inlined
def address_of(words: Words, index: int) -> int:
    """Where `words[index]` is in memory."""
    return wide(words.ctypes.data) + 4 * index


# Each loop below names its format, so that it compiles to that format's arithmetic alone.


@jitable
def decode_run(code: int, address: int, words: Words, start: int, count: int) -> None:
    """Read `count` elements at `address` into `words[start:]`."""
    target = pointer(address_of(words, start), np.int32)
    bytes_, halves = pointer(address, np.uint8), pointer(address, np.uint16)
    full_words = pointer(address, np.int32)
    if code == F32_CODE:
        for i in range(count):
            target[i] = _decode(F32_CODE, full_words[i])
    elif code == BF16_CODE:
        for i in range(count):
            target[i] = _decode(BF16_CODE, np.int32(halves[i]))
    elif code == E4M3_CODE:
        for i in range(count):
            target[i] = _decode(E4M3_CODE, np.int32(bytes_[i]))
    elif code == E5M2_CODE:
        for i in range(count):
            target[i] = _decode(E5M2_CODE, np.int32(bytes_[i]))
    elif code == INT8_CODE:
        for i in range(count):
            target[i] = _decode(INT8_CODE, np.int32(bytes_[i]))
    elif code == BOOL_CODE:
        for i in range(count):
            target[i] = _decode(BOOL_CODE, np.int32(bytes_[i]))
    else:
        for i in range(count):
            target[i] = full_words[i]


@jitable
def encode_run(code: int, words: Words, start: int, address: int, count: int) -> None:
    """Write `count` elements from `words[start:]` at `address`."""
    source = pointer(address_of(words, start), np.int32)
    bytes_, halves = pointer(address, np.uint8), pointer(address, np.uint16)
    full_words = pointer(address, np.int32)
    if code == BF16_CODE:
        for i in range(count):
            halves[i] = _encode(BF16_CODE, source[i])
    elif code == E4M3_CODE:
        for i in range(count):
            bytes_[i] = _encode(E4M3_CODE, source[i])
    elif code == E5M2_CODE:
        for i in range(count):
            bytes_[i] = _encode(E5M2_CODE, source[i])
    elif code == INT8_CODE:
        for i in range(count):
            bytes_[i] = _encode(INT8_CODE, source[i])
    elif code == BOOL_CODE:
        for i in range(count):
            bytes_[i] = _encode(BOOL_CODE, source[i])
    else:
        for i in range(count):
            full_words[i] = source[i]
