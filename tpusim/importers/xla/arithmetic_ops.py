"""XLA's elementwise arithmetic, where it differs from NumPy's."""

import numpy as np

from tpusim.numerics.formats import BOOL, F32, INT32, Format
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.float_bits import fmod
from tpusim.trace.promotion import as_array, elementwise
from tpusim.trace.tracer import Array, ArrayLike, DuckArray


def convert(x: Array, fmt: Format) -> Array:
    """Converting a float to any integer format saturates."""
    if x.type.format.is_float and not fmt.is_float and fmt.bits < 32 and fmt is not BOOL:
        x = clamp(fmt.minimum, x.astype(INT32), fmt.maximum)
    return x.astype(fmt)


def divide(x: Array, y: Array) -> Array:
    """Integer division truncates, and gives all ones for a divisor of 0."""
    if x.type.format.is_float:
        return x / y
    floor = x // y
    if not x.type.format.is_signed:
        return where(y == 0, x.type.format.maximum, floor)
    return where(y == 0, -1, where(((x ^ y) < 0) & (floor * y != x), floor + 1, floor))


def remainder(x: Array, y: Array) -> DuckArray:
    """It has the sign of `x`, like C's `%` and `fmod`."""
    return fmod(x, y) if x.type.format.is_float else x - divide(x, y) * y


def clamp(low: ArrayLike, x: Array, high: ArrayLike) -> Array:
    return elementwise("minimum", elementwise("maximum", x, low), high)


def round_away(x: Array) -> Array:
    """Round to the nearest whole number, with ties away from zero."""
    whole = np.trunc(x)
    return where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def power(x: Array, y: Array) -> Array:
    """An integer to a negative power is 0, unless it is 1 or -1."""
    if x.type.format.is_float:
        return elementwise("power", x.astype(F32), y.astype(F32)).astype(x.dtype)
    result: DuckArray = np.ones((), x.dtype)
    square = x
    for bit in range(y.type.format.bits - y.type.format.is_signed):
        result = where(y >> bit & 1, result * square, result)
        square = square * square
    return where((y < 0) & (abs(x) != 1), 0, result)


def integer_power(x: Array, exponent: int) -> DuckArray:
    """Exponentiation by squaring. It multiplies in JAX's order, so it rounds as JAX does."""
    result: Array | None = None
    square, left = as_array(x), abs(exponent)
    while left:
        if left & 1:
            result = square if result is None else result * square
        if left := left >> 1:
            square = square * square
    if result is None:
        return np.ones_like(square)
    return 1 / result if exponent < 0 else result
