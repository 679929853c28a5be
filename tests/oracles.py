"""Slow, exact references. They share no code with tpusim, and use no float arithmetic to round."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np


def round_to_float32(value):
    """The float32 nearest to a nonzero Fraction, ties to even, as a Python float."""
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    if size < Fraction(2) ** exponent:
        exponent -= 1
    last_place = Fraction(2) ** (max(exponent, -126) - 23)
    rounded = round(size / last_place) * last_place  # round() breaks ties to even
    result = math.inf if rounded >= 2**128 else float(rounded)
    return -result if value < 0 else result


def exact_fma(a, b, c):
    """`a * b + c` for Python floats that hold float32 values, rounded once to float32."""
    if all(map(math.isfinite, (a, b, c))) and (exact := Fraction(a) * Fraction(b) + Fraction(c)):
        return round_to_float32(exact)
    # An infinity, a NaN or an exact zero: float64 has the same answer, and the same sign.
    return a * b + c


def flush(value):
    return math.copysign(0.0, value) if abs(value) < 2.0**-126 else value


def exact_dot(a, b, pass_rows):
    """`a @ b` for 2-D float32 arrays, in the machine's order of accumulation.

    Each pass of `pass_rows` values of k starts at +0 and takes its products by fused multiply-add.
    The total starts at +0 and adds the passes, flushing subnormals.
    Every NaN has the bits 0x7FC00000.
    """
    out = np.empty((a.shape[0], b.shape[1]), np.float32)
    columns = b.T.tolist()
    for i, row in enumerate(a.tolist()):
        for j, column in enumerate(columns):
            pairs = list(zip(row, column, strict=True))
            total = 0.0
            for start in range(0, len(pairs), pass_rows):
                partial = 0.0
                for x, y in pairs[start : start + pass_rows]:
                    partial = exact_fma(x, y, partial)
                total = flush(exact_fma(1.0, flush(partial) or 0.0, total))
            out[i, j] = total
    out.view(np.int32)[np.isnan(out)] = 0x7FC00000
    return out


def bitcast_rows(x, dtype):
    """Down each column, the elements' bits are one string, lowest first, that is cut anew."""
    dtype = np.dtype(dtype)
    old, new = (_width(kind) for kind in (x.dtype, dtype))
    columns = np.ascontiguousarray(x.swapaxes(-1, -2))
    string = np.unpackbits(columns[..., None].view(np.uint8), -1, old, "little")
    elements = np.packbits(string.reshape(*columns.shape[:-1], -1, new), -1, "little")
    return np.ascontiguousarray(elements.view(dtype)[..., 0].swapaxes(-1, -2))


def _width(dtype):
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits
