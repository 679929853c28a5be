"""Exact functions of floats that work on their bits. The ALU sees any float as an f32."""

import numpy as np

from tpusim.numerics.formats import F32, INT32
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray

SIGN, MAGNITUDE = -(2**31), 2**31 - 1

_SPARE_BITS = 7  # how far a 24-bit significand can shift left in an int32


def word(x: ArrayLike) -> Array:
    """The bits of a float, as an f32."""
    return as_array(x).astype(F32).view(INT32)


def copysign(magnitude: ArrayLike, sign: ArrayLike) -> Array:
    """In f32."""
    return (word(magnitude) & MAGNITUDE | word(sign) & SIGN).view(F32)


def fmod(x: Array, y: Array) -> DuckArray:
    """The remainder with the sign of `x`, as in C."""
    (rest, high), (divisor, low) = _significand_and_exponent(x), _significand_and_exponent(y)
    # Long division of the significands, which is exact, over the widest gap between exponents.
    for done in range(0, 254, _SPARE_BITS):
        rest = (rest << np.clip(high - low - done, 0, _SPARE_BITS)) % divisor
    exact = copysign(rest.astype(F32) * 2.0**-23 * (low << 23).view(F32), x).astype(x.dtype)
    return np.where(np.isfinite(x) & (abs(y) > 0), np.where(abs(x) < abs(y), x, exact), np.nan)


def _significand_and_exponent(x: DuckArray) -> tuple[DuckArray, DuckArray]:
    bits = word(x) & MAGNITUDE
    exponent = np.maximum(bits >> 23, 1)
    return bits - (exponent - 1 << 23), exponent


def floor_divmod(x: Array, y: Array) -> tuple[DuckArray, DuckArray]:
    """Python's `divmod`, in f32: the remainder has the sign of `y`."""
    rest = fmod(x, y)
    wraps = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = np.where(wraps, (x - rest) / y - 1, (x - rest) / y)
    whole = np.floor(quotient)
    whole = np.where(quotient - whole > 0.5, whole + 1, whole)  # the division was inexact
    whole = np.where(y == 0, x / y, np.where(quotient == 0, copysign(0.0, x / y), whole))
    return whole, np.where(rest == 0, copysign(0.0, y), np.where(wraps, rest + y, rest))
