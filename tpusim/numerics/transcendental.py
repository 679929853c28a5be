"""The transcendental functions of a float32, for jitted code, each within 2 ULP.

They use only operations that IEEE 754 rounds exactly, so their bits are the same on every host,
and they have no branches, so loops over them vectorise. Those that attention and activations lean
on (exp, exp2, tanh) work in float32; the others work in float64 and round once at the end.
"""

import math
from typing import TypeVar

import numpy as np
from llvmlite import ir
from numba import types

from tpusim.jit import inlined, llvm
from tpusim.jit.intrinsics import same_bits
from tpusim.jit.numba_internals import Context
from tpusim.numerics.words import as_float, as_word

_Float = TypeVar("_Float", np.float32, float)  # `float` is float64
_Real = float | np.number

_LN2 = 0.6931471805599453
_LOG2_E = 1 / _LN2
# What float32 drops of ln 2, and float64 of pi.
_LN2_LOW = _LN2 - float(np.float32(_LN2))
_PI_LOW = 1.2246467991473532e-16

# Adding one of these rounds to a whole number, and leaves it in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_WIDE_ROUNDER = 1.5 * 2**52
_ONE_WORD = 0x3F800000
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))

# Taylor series, lowest power first.
_EXPM1 = tuple(1 / math.factorial(n + 1) for n in range(10))  # expm1(r) / r
_ATANH = tuple(2 / (2 * n + 1) for n in range(8))  # 2 atanh(s) / s, in s**2
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(8))  # sin(r) / r, in r**2

# Fits, by interpolation at Chebyshev points (`numpy.polynomial.Chebyshev.interpolate`).
# exp(r), for |r| up to 0.347: the fit is of (exp(r) - 1 - r) / r**2.
_EXP = (1.0, 1.0, 0.5, 0.166665766, 0.0416665541, 0.00836324667, 0.00139262681)
# (tanh(x) - x) / x**3, in x**2, for |x| up to 0.75.
_TANH = (-0.333333321, 0.133331796, -0.0539358536, 0.0216153189, -0.00793380765, 0.00190950247)
# erf(x) / x, in x**2 - 8, for |x| up to 4.
_ERF = (
    *(0.353530996337, -0.0220720291945, 0.00205742194723, -0.000210371877448, 2.20244081637e-05),
    *(-2.28054694417e-06, 2.28334543143e-07, -2.18171757549e-08, 1.97976140106e-09),
    *(-1.67864417964e-10, 1.29571875309e-11, -9.83134547427e-13, 8.10832646304e-14),
    *(-5.17291887676e-15, 1.409531678e-16, -1.03238889379e-17, 2.11598424783e-18),
    -1.05484649921e-19,
)


# Numba takes a literal as float64. These three convert it to the type of their last operand.


@llvm(lambda a, b, c: c(c, c, c), lambda _, builder, *args: builder.fma(*args))
def _fma(a: _Real, b: _Real, c: _Float) -> _Float:
    """`a * b + c`, rounded once."""


@llvm(
    lambda condition, if_true, if_false: if_false(types.boolean, if_false, if_false),
    lambda _, builder, *args: builder.select(*args),
)
def _where(condition: bool | np.bool, if_true: _Real, if_false: _Float) -> _Float:
    """One of two values, without a branch."""


def _emit_horner(_: Context, builder: ir.IRBuilder, terms: ir.Value, x: ir.Value) -> ir.Value:
    *rest, total = (builder.extract_value(terms, i) for i in range(terms.type.count))
    for coefficient in reversed(rest):
        total = builder.fma(total, x, coefficient)
    return total


@llvm(lambda coefficients, x: x(types.UniTuple(x, len(coefficients)), x), _emit_horner)
def _polynomial(coefficients: tuple[float, ...], x: _Float) -> _Float:
    """Horner's rule, with a fused multiply-add at each step."""


@llvm(types.int64(types.float64), same_bits)
def _bits(value: float) -> int:
    """The bits of a float64."""


@llvm(types.float64(types.int64), same_bits)
def _from_bits(bits: int) -> float:
    """The float64 that has these bits."""


@inlined
def _scaled_exp(r: np.float32, rounded: np.float32) -> np.float32:
    """`exp(r) * 2**k`, where `rounded` is `k + _ROUNDER` and |r| is at most about ln 2 / 2."""
    # 2**k may be out of range where the result is not, so it is applied in two halves.
    word = as_word(rounded)
    half = np.int32(word >> 1 << 23)
    rest = np.int32(word << 23) - half
    return _polynomial(_EXP, r) * as_float(_ONE_WORD + half) * as_float(_ONE_WORD + rest)


@inlined
def exp(x: np.float32) -> np.float32:
    # Masked scores are common, and arithmetic that underflows is slow on some hosts.
    vanishes = x < np.float32(-104)
    x = _where(vanishes, 0.0, _where(x > np.float32(89), 89.0, x))
    rounded = _fma(x, _LOG2_E, np.float32(_ROUNDER))
    k = rounded - np.float32(_ROUNDER)
    return _where(vanishes, 0.0, _scaled_exp(_fma(k, -_LN2_LOW, _fma(k, -_LN2, x)), rounded))


def exp2(x: np.float32) -> np.float32:
    vanishes = x <= np.float32(-150)
    x = _where(vanishes, 0.0, _where(x > np.float32(128), 128.0, x))
    rounded = x + np.float32(_ROUNDER)
    r = (x - (rounded - np.float32(_ROUNDER))) * np.float32(_LN2)
    return _where(vanishes, 0.0, _scaled_exp(r, rounded))


def tanh(x: np.float32) -> np.float32:
    size, square, one = abs(x), x * x, np.float32(1)
    near = _fma(size * square, _polynomial(_TANH, square), size)
    far = one - np.float32(2) / (exp(size + size) + one)
    return np.float32(np.copysign(_where(size < np.float32(0.75), near, far), x))


@inlined
def _exp_minus(x: float, offset: float) -> float:
    """`exp(x) - offset` in float64, with no cancellation for an offset of 0 or 1."""
    x = _where(abs(x) > 128.0, np.copysign(128.0, x), x)  # past float32's range either way
    rounded = _fma(x, _LOG2_E, _WIDE_ROUNDER)
    r = _fma(rounded - _WIDE_ROUNDER, -_LN2, x)
    scale = _from_bits((_bits(rounded) + 1023) << 52)
    return _fma(scale, r * _polynomial(_EXPM1, r), scale - offset)


@inlined
def _log(x: float) -> float:
    """The logarithm of a float64 that is not subnormal."""
    # x is m * 2**k with m between sqrt(1/2) and sqrt(2), and log(m) is 2 atanh((m - 1) / (m + 1)).
    k = (_bits(x) - _SQRT_HALF_BITS) >> 52
    m = _from_bits(_bits(x) - (k << 52))
    s = (m - 1.0) / (m + 1.0)
    finite = _fma(np.int32(k), _LN2, s * _polynomial(_ATANH, s * s))
    return _where(x > 0.0, _where(x < np.inf, finite, x), _where(x == 0.0, -np.inf, np.nan))


def expm1(x: np.float32) -> np.float32:
    return np.float32(np.copysign(np.float32(_exp_minus(np.float64(x), 1.0)), x))


def log(x: np.float32) -> np.float32:
    return np.float32(_log(np.float64(x)))


def log2(x: np.float32) -> np.float32:
    return np.float32(_log(np.float64(x)) * _LOG2_E)


def log1p(x: np.float32) -> np.float32:
    return _where(abs(x) < np.float32(2.0**-25), x, np.float32(_log(np.float64(x) + 1.0)))


def power(x: np.float32, y: np.float32) -> np.float32:
    size = np.float32(_exp_minus(np.float64(y) * _log(np.float64(abs(x))), 0.0))
    size = _where((y == 0) | (x == 1) | ((x == -1) & (abs(y) == np.inf)), 1.0, size)
    is_whole = np.rint(y) == y
    is_odd = is_whole & (np.rint(y * 0.5) != y * 0.5)
    has_no_root = (x < 0) & (x > -np.inf) & ~is_whole
    return _where(has_no_root, np.nan, _where(is_odd, np.copysign(size, x), size))


def erf(x: np.float32) -> np.float32:
    y = _where(abs(x) > 4.0, np.copysign(4.0, x), np.float64(x))  # erf(4) rounds to 1
    return np.float32(y * _polynomial(_ERF, _fma(y, y, -8.0)))


@inlined
def _sine(x: float, phase: float) -> np.float32:
    """`sin(x + phase * pi)` of a float64. NaN from 2**48, where two terms of pi are too few."""
    rounded = _fma(x, 1 / math.pi, phase) + _WIDE_ROUNDER
    half_turns = rounded - _WIDE_ROUNDER - phase
    r = _fma(half_turns, -_PI_LOW, _fma(half_turns, -math.pi, x))
    sine = _from_bits(_bits(r * _polynomial(_SIN, r * r)) ^ (_bits(rounded) << 63))
    return np.float32(_where(abs(x) < 2.0**48, sine, np.nan))


def sin(x: np.float32) -> np.float32:
    return _sine(np.float64(x), 0.0)


def cos(x: np.float32) -> np.float32:
    return _sine(np.float64(x), 0.5)
