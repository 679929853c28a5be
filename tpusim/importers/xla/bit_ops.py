"""Operations on the bits of numbers. The ALU works on 32-bit words, however narrow the format."""

import ml_dtypes
import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import BOOL, F32, INT32, SIGNED, UINT32, UNSIGNED, Format
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.float_bits import MAGNITUDE, SIGN, copysign, word
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


def to_total_order(x: Array) -> Array:
    """Integer keys that sort in IEEE 754's total order: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    if x.type.format is UINT32:
        return x.astype(INT32) ^ SIGN
    return _flip_negatives(word(x)) if x.type.format.is_float else x.astype(INT32)


def from_total_order(key: Array, fmt: Format) -> Array:
    if fmt is UINT32:
        return (key ^ SIGN).astype(fmt)
    return (_flip_negatives(key).view(F32) if fmt.is_float else key).astype(fmt)


def _flip_negatives(bits: Array) -> Array:
    return bits ^ (bits >> 31 & MAGNITUDE)


def _as_integer(x: Array, is_signed: bool) -> Array:
    """The same bits, in the integer format of their width."""
    fmt = (SIGNED if is_signed else UNSIGNED)[x.type.format.bits]
    return x.view(fmt) if x.type.format.is_float else x.astype(fmt)


def _zero_extended(x: Array) -> Array:
    return _as_integer(x, is_signed=x.type.format.bits == 32).astype(INT32)


def _from_low_bits(bits: Array, fmt: Format) -> Array:
    return bits.astype(SIGNED[fmt.bits]).view(fmt) if fmt.is_float else bits.astype(fmt)


def shift_right_logical(x: Array, count: Array) -> Array:
    return (_as_integer(x, is_signed=False) >> _as_integer(count, is_signed=False)).astype(x.dtype)


def shift_right_arithmetic(x: Array, count: Array) -> Array:
    """It copies the top bit, even that of an unsigned integer."""
    return (_as_integer(x, is_signed=True) >> _as_integer(count, is_signed=True)).astype(x.dtype)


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
    return (x.type.format.bits - _ones_in(bits)).astype(x.dtype)


def bitcast(x: Array, target: Format) -> Array:
    """Casting to a narrower format adds a last axis, low bits first. Widening removes it."""
    source = x.type.format
    if source is target:
        return as_array(x)
    if BOOL in (source, target):
        raise Error(f"the bits of {BOOL} cannot be cast to or from another format; convert it")
    old, new = source.bits, target.bits
    if old == new:
        return as_array(x.view(target))
    bits = _zero_extended(x)
    if new < old:
        bits = as_array(np.stack([bits >> at for at in range(0, old, new)], -1))
    else:
        bits = as_array(sum(bits[..., i] << i * old for i in range(new // old)))
    return _from_low_bits(bits, target)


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
    """A step of one in the magnitude's bits."""
    fmt = x.type.format
    sign = -(2 ** (fmt.bits - 1))
    bits = _as_integer(x, is_signed=True).astype(INT32) + where((x < toward) == (x > 0), 1, -1)
    bits = where(x == 0, where(toward < 0, sign + 1, 1), bits)
    if not np.signbit(fmt.dtype.type(-0.0)):  # the bits that would be -0 are its NaN
        bits = where(bits == sign, 0, bits)
    moved = _from_low_bits(bits, fmt)
    return where((x != x) | (toward != toward), np.nan, where(x == toward, toward, moved))
