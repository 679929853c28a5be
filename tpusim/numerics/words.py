"""Words, for jitted code: each is an int32 that holds the bits of a float32, or an integer.

Every conditional on a value compiles to a select, so loops over these helpers vectorise. Numba
widens integer arithmetic to 64 bits; the `np.int32` around each step keeps the lanes narrow.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from tpusim.jit import inlined, llvm, wide
from tpusim.jit.intrinsics import same_bits
from tpusim.numerics import formats

Words = NDArray[np.int32]
Integer = int | np.integer  # of any width: only its low bits count

SIGN = -0x80000000
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000


@inlined
def address_of(words: Words, index: int) -> int:
    """Where `words[index]` is in memory."""
    return wide(words.ctypes.data) + 4 * index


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
def select(condition: bool | np.bool, if_true: Integer, if_false: Integer) -> np.int32:
    """One of two integers, as an int32, without a branch."""


@inlined
def canonical(value: np.float32) -> np.int32:
    """The word of a float32, with every NaN made the same."""
    return select(value != value, formats.NAN_WORD, as_word(value))


@inlined
def flushed(value: np.float32) -> np.float32:
    """A float32 as arithmetic reads it and writes it: a subnormal is a zero of its sign."""
    word = as_word(value)
    return as_float(select(np.int32(word & INFINITY) == 0, word & SIGN, word))


@inlined
def as_operand(word: Integer) -> np.int32:
    """A float's word as a cast reads it: flushed, and with every NaN made the same."""
    return canonical(flushed(as_float(word)))


@inlined
def float_to_int(value: np.float32) -> np.int32:
    """A float32 as an int32: truncated toward zero and saturated, and 0 for NaN."""
    fits = abs(value) < np.float32(2.0**31)
    beyond = select(value > 0, MAGNITUDE, select(value < 0, SIGN, 0))
    return select(fits, np.int32(as_float(select(fits, as_word(value), 0))), beyond)


@inlined
def float_to_uint(value: np.float32) -> np.int32:
    """The same for a uint32, whose bits it gives."""
    top = np.float32(2.0**31)
    is_high = value >= top
    low = float_to_int(value - top if is_high else value)
    return select(is_high, low | SIGN, select(low < 0, 0, low))
