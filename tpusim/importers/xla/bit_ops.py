"""Operations on the bits of numbers. The ALU works on 32-bit words, however narrow the format."""

import ml_dtypes
import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import BOOL, F32, INT8, INT32, Format
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.float_bits import MAGNITUDE, copysign, word
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


def to_total_order(x: Array) -> Array:
    """Integer keys that sort in IEEE 754's total order: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    return _flip_negatives(word(x)) if x.type.format.is_float else x.astype(INT32)


def from_total_order(key: Array, fmt: Format) -> Array:
    return (_flip_negatives(key).view(F32) if fmt.is_float else key).astype(fmt)


def _flip_negatives(bits: Array) -> Array:
    return bits ^ (bits >> 31 & MAGNITUDE)


def shift_right_logical(x: Array, count: Array) -> Array:
    count = count.astype(INT32)
    shifted = _zero_extended(x) >> count & MAGNITUDE >> count - 1
    return where(count == 0, x, shifted.astype(x.dtype))


def _zero_extended(x: Array) -> Array:
    return x.astype(INT32) & 0xFF if x.type.format is INT8 else x.astype(INT32)


def population_count(x: Array) -> Array:
    return _ones_in(_zero_extended(x)).astype(x.dtype)


def _ones_in(bits: Array) -> Array:
    for width, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
        bits = (bits & mask) + (bits >> width & mask)
    return bits * 0x01010101 >> 24


def count_leading_zeros(x: Array) -> Array:
    bits = _zero_extended(x)
    for width in (1, 2, 4, 8, 16):
        bits = bits | bits >> width
    return (8 * x.dtype.itemsize - _ones_in(bits)).astype(x.dtype)


def bitcast(x: Array, target: Format) -> Array:
    """Casting to a narrower format adds a last axis, low bits first. Widening removes it."""
    source = x.type.format
    if source is target:
        return as_array(x)
    for fmt in {source, target}:
        if fmt is BOOL or (fmt.is_float and fmt.itemsize == 1):
            raise Error(f"the bits of {fmt} cannot be cast to or from another format")
    old, new = 8 * source.itemsize, 8 * target.itemsize
    bits = word(x) >> 32 - old if source.is_float else x.astype(INT32)
    if new < old:
        bits = as_array(np.stack([bits >> at for at in range(0, old, new)], -1))
    elif new > old:
        bits = as_array(sum((bits[..., i] & 2**old - 1) << i * old for i in range(new // old)))
    return ((bits << 32 - new).view(F32) if target.is_float else bits).astype(target)


def reduce_precision(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    """Round to nearest even. A value outside the exponent's range becomes zero or infinite."""
    own = ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
    bits = word(x) & MAGNITUDE
    if mantissa_bits < own.nmant:
        dropped = 23 - mantissa_bits
        bits = bits + (2 ** (dropped - 1) - 1) + (bits >> dropped & 1) & -(2**dropped)
    if exponent_bits < own.nexp:
        exponent, bias = (bits >> 23) - 127, 2 ** (exponent_bits - 1) - 1
        bits = where(exponent > bias, 0xFF << 23, where(exponent <= -bias, 0, bits))
    return where(x != x, x, copysign(bits.view(F32), x).astype(x.dtype))


def nextafter(x: Array, toward: Array) -> Array:
    fmt = x.type.format
    if fmt.itemsize == 1:
        raise Error(f"nextafter takes f32 or bf16, not {fmt}; cast to bf16")
    step = 1 << 32 - 8 * fmt.itemsize
    moved = (word(x) + where((x < toward) == (x > 0), step, -step)).view(F32)
    least = np.float32(2.0 ** (-149 if fmt is F32 else -126))  # bf16 has no subnormals here
    moved = where(x == 0, copysign(least, toward), moved).astype(fmt)
    return where((x != x) | (toward != toward), np.nan, where(x == toward, toward, moved))
