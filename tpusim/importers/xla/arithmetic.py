"""XLA's elementwise arithmetic, where it is not NumPy's."""

from typing import Any

import numpy as np

from tpusim.numerics.formats import BOOL, F32, INT8, INT32, format_of
from tpusim.trace.numpy.float_bits import fmod
from tpusim.trace.promotion import as_array, elementwise


def convert(x: Any, dtype: Any) -> Any:
    """A float saturates on its way to any integer."""
    x, fmt = as_array(x), format_of(dtype)
    if fmt is INT8 and x.type.format.is_float:
        x = clamp(-128, x.astype(INT32), 127)
    return x.astype(fmt)


def add(x: Any, y: Any) -> Any:
    return x | y if x.type.format is BOOL else x + y


def multiply(x: Any, y: Any) -> Any:
    return x & y if x.type.format is BOOL else x * y


def divide(x: Any, y: Any) -> Any:
    """Integers truncate, and give -1 for a divisor of 0."""
    x, y = as_array(x), as_array(y)
    if x.type.format.is_float:
        return x / y
    floor = x // y
    return np.where(y == 0, -1, np.where(((x ^ y) < 0) & (floor * y != x), floor + 1, floor))


def remainder(x: Any, y: Any) -> Any:
    """With the sign of `x`, as C's `%` and `fmod`."""
    x, y = as_array(x), as_array(y)
    return fmod(x, y) if x.type.format.is_float else x - divide(x, y) * y


def clamp(low: Any, x: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


def round_away(x: Any) -> Any:
    """To the nearest whole number, with ties away from zero."""
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def power(x: Any, y: Any) -> Any:
    """An integer to a negative power is 0, unless it is 1 or -1."""
    x, y = as_array(x), as_array(y)
    if x.type.format.is_float:
        return elementwise("power", x.astype(F32), y.astype(F32)).astype(x.dtype)
    result: Any = np.ones((), x.dtype)
    square = x
    for bit in range(8 * y.itemsize - 1):
        result = np.where(y >> bit & 1, result * square, result)
        square = square * square
    return np.where((y < 0) & (abs(x) != 1), 0, result)


def integer_power(x: Any, exponent: int) -> Any:
    """By squaring, in JAX's order."""
    result, square, left = None, as_array(x), abs(exponent)
    while left:
        if left & 1:
            result = square if result is None else result * square
        if left := left >> 1:
            square = square * square
    if result is None:
        return np.ones_like(square)
    return 1 / result if exponent < 0 else result
