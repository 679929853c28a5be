"""Operations on the bits of numbers. The ALU works on 32-bit words, however narrow the format."""

from typing import Any

import ml_dtypes
import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import BOOL, F32, INT8, INT32, Format, format_of
from tpusim.trace.numpy.float_bits import MAGNITUDE, copysign, word
from tpusim.trace.numpy.float_bits import SIGN as SIGN
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import DuckArray


def ordered(x: Any) -> Any:
    """Integers in IEEE's total order of `x`: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    x = as_array(x)
    return _flip_negatives(word(x)) if x.type.format.is_float else x.astype(INT32)


def from_ordered(key: Any, dtype: Any) -> Any:
    return (_flip_negatives(key).view(F32) if format_of(dtype).is_float else key).astype(dtype)


def _flip_negatives(bits: Any) -> Any:
    return bits ^ (bits >> 31 & MAGNITUDE)


def shift_right_logical(x: Any, count: Any) -> Any:
    x, count = as_array(x), as_array(count).astype(INT32)
    shifted = _unsigned(x) >> count & MAGNITUDE >> count - 1
    return np.where(count == 0, x, shifted.astype(x.dtype))


def _unsigned(x: Any) -> Any:
    """The word that holds an integer's bits and, above them, zeros."""
    return x.astype(INT32) & 0xFF if x.type.format is INT8 else x.astype(INT32)


def population_count(x: Any) -> Any:
    return _ones_in(_unsigned(as_array(x))).astype(x.dtype)


def _ones_in(bits: Any) -> Any:
    for width, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
        bits = (bits & mask) + (bits >> width & mask)
    return bits * 0x01010101 >> 24


def count_leading_zeros(x: Any) -> Any:
    bits = _unsigned(as_array(x))
    for width in (1, 2, 4, 8, 16):
        bits = bits | bits >> width
    return (8 * x.itemsize - _ones_in(bits)).astype(x.dtype)


def bitcast(x: Any, dtype: Any) -> Any:
    """A narrower format adds a last axis and a wider one takes it away, low bits first."""
    x, target = as_array(x), format_of(dtype)
    source = x.type.format
    if source is target:
        return x
    for fmt in {source, target}:
        if fmt is BOOL or (fmt.is_float and fmt.itemsize == 1):
            raise Error(f"the bits of {fmt} cannot be cast to or from another format")
    old, new = 8 * source.itemsize, 8 * target.itemsize
    bits = word(x) >> 32 - old if source.is_float else x.astype(INT32)
    if new < old:
        bits = np.stack([bits >> at for at in range(0, old, new)], -1)
    elif new > old:
        bits = sum((bits[..., i] & 2**old - 1) << i * old for i in range(new // old))
    return ((bits << 32 - new).view(F32) if target.is_float else bits).astype(target)


def reduce_precision(x: Any, exponent_bits: int, mantissa_bits: int) -> Any:
    """Round to nearest even. What the exponent cannot hold becomes zero or infinite."""
    x, own = as_array(x), ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
    bits: DuckArray = word(x) & MAGNITUDE
    if mantissa_bits < own.nmant:
        dropped = 23 - mantissa_bits
        bits = bits + (2 ** (dropped - 1) - 1) + (bits >> dropped & 1) & -(2**dropped)
    if exponent_bits < own.nexp:
        exponent, bias = (bits >> 23) - 127, 2 ** (exponent_bits - 1) - 1
        bits = np.where(exponent > bias, 0xFF << 23, np.where(exponent <= -bias, 0, bits))
    return np.where(x != x, x, copysign(bits.view(F32), x).astype(x.dtype))


def nextafter(x: Any, toward: Any) -> Any:
    x = as_array(x)
    fmt: Format = x.type.format
    if fmt.itemsize == 1:
        raise Error(f"nextafter takes f32 or bf16, not {fmt}; cast to bf16")
    step = 1 << 32 - 8 * fmt.itemsize
    moved: DuckArray = (word(x) + np.where((x < toward) == (x > 0), step, -step)).view(F32)
    least = np.float32(2.0 ** (-149 if fmt is F32 else -126))  # bf16 has no subnormals here
    moved = np.where(x == 0, copysign(least, toward), moved).astype(fmt)
    return np.where((x != x) | (toward != toward), np.nan, np.where(x == toward, toward, moved))
