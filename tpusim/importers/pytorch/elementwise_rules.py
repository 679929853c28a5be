"""The rules of ATen's elementwise operators."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import fx

from tpusim import nn
from tpusim.importers.pytorch.rules import RuleFunction, rules, wide
from tpusim.importers.xla import arithmetic_ops, bit_ops
from tpusim.ir.builder import active
from tpusim.ir.source_locations import warn
from tpusim.ir.types import Shape
from tpusim.numerics.formats import BOOL, F32, INT32, Format
from tpusim.trace.numpy import special
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array, elementwise
from tpusim.trace.tracer import Array, ArrayLike

_HASHING_FACTOR = 1 << 16  # as large as a hash of ids has, and a size or a stride seldom does


def number_in(fmt: Format, x: Array | float) -> Array | float:
    """A number that fills or bounds a tensor. The ends of int64 stand for those of int32."""
    if isinstance(x, Array) or fmt.is_float:
        return x if isinstance(x, Array) else float(x)
    return bool(x) if fmt is BOOL else int(min(max(x, INT32.minimum), INT32.maximum))


def _operands(out: Shape, *operands: ArrayLike) -> list[Array]:
    """In the result's format. A number is not rounded to a narrow float before it is used."""
    has_numbers = not all(isinstance(x, Array) and x.ndim for x in operands)
    fmt = F32 if out.format.is_float and (has_numbers or out.format.bits < 16) else out.format
    return [as_array(float(x) if fmt.is_float and type(x) is int else x, fmt) for x in operands]


def _unary(function: Callable[[Array], object]) -> RuleFunction:
    return lambda x, *, out: function(*_operands(out, x))


def _binary(function: Callable[[Array, Array], object]) -> RuleFunction:
    return lambda x, y, *, out: function(*_operands(out, x, y))


def _in_f32(function: Callable[[Array], object]) -> RuleFunction:
    return lambda x: function(wide(x))


def _rounding(function: Callable[[Array], object]) -> RuleFunction:
    return lambda x: function(x) if x.type.format.is_float else x


def _compared(function: np.ufunc) -> RuleFunction:
    return lambda x, y: function(x, number_in(INT32, y) if type(y) is int else y)


def _logical(function: np.ufunc) -> RuleFunction:
    return lambda x, y: function(x.astype(BOOL), y.astype(BOOL))


def _scaled_sum(function: np.ufunc) -> RuleFunction:
    def apply(x: ArrayLike, y: ArrayLike, alpha: float, *, out: Shape) -> object:
        if alpha == 1:
            return function(*_operands(out, x, y))
        x, y, scale = _operands(out, x, y, alpha)
        return function(x, scale * y)

    return apply


def mul(x: ArrayLike, y: ArrayLike, *, out: Shape, node: fx.Node) -> object:
    if node.meta["val"].dtype is torch.int64 and type(y) is int and abs(y) >= _HASHING_FACTOR:
        problem = f"the machine has 32 bits for this int64, so the product by {y:,} may wrap"
        warn(f"{problem}; if it may pass 2**31, compute it before the run", active().pinned[-1])
    return elementwise("multiply", *_operands(out, x, y))


def div(x: ArrayLike, y: ArrayLike, rounding_mode: str | None = None, *, out: Shape) -> object:
    x, y = map(wide, (x, y)) if rounding_mode and out.format.is_float else _operands(out, x, y)
    if rounding_mode == "floor":
        return x // y
    quotient = arithmetic_ops.divide(x, y)
    return np.trunc(quotient) if rounding_mode and out.format.is_float else quotient


def _pow(x: ArrayLike, y: Array | float, *, out: Shape) -> object:
    base, exponent = _operands(out, x, y)
    if isinstance(y, Array):
        return arithmetic_ops.power(base, exponent)
    if abs(y) == 0.5:
        return elementwise("sqrt" if y > 0 else "rsqrt", base)
    if float(y).is_integer() and (0 <= y <= 8 or (out.format.is_float and -2 <= y < 0)):
        return arithmetic_ops.integer_power(base, int(y))
    return arithmetic_ops.power(base, exponent)


def clamp(x: Array, low: Array | float | None, high: Array | float | None, *, out: Shape) -> Array:
    for function, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            x = elementwise(function, *_operands(out, x, number_in(out.format, bound)))
    return x


def _where(flag: Array, x: ArrayLike, y: ArrayLike, *, out: Shape) -> Array:
    return where(flag, as_array(x, out.format), as_array(y, out.format))


def _round(x: Array, decimals: int) -> object:
    return np.round(wide(x), decimals) if x.type.format.is_float else x


def _sign(x: Array) -> object:
    """A NaN has the sign 0."""
    return (x > 0).astype(INT32) - (x < 0).astype(INT32)


_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt reciprocal sin cos tanh"
_SPECIAL = "rsqrt erf erfc tan asin acos atan sinh cosh asinh acosh atanh lgamma digamma"
_BINARY = {
    "maximum": np.maximum,
    "minimum": np.minimum,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "remainder": np.remainder,
    "fmod": arithmetic_ops.remainder,
    "copysign": np.copysign,
    "hypot": np.hypot,
    "atan2": special.atan2,
    "nextafter": bit_ops.nextafter,
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), np.left_shift),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), bit_ops.shift_right_arithmetic),
}
_COMPARISONS = dict(
    eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal
)
RULES = rules(
    mul,
    div,
    clamp,
    **{name: _in_f32(getattr(np, name)) for name in _IN_NUMPY.split()},
    **{name: _in_f32(special.FUNCTIONS[name]) for name in _SPECIAL.split()},
    **{name: _rounding(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{name: _compared(function) for name, function in _COMPARISONS.items()},
    **{f"logical_{x}": _logical(getattr(np, f"bitwise_{x}")) for x in ("and", "or", "xor")},
    add=_scaled_sum(np.add),
    sub=_scaled_sum(np.subtract),
    pow=_pow,
    ldexp=lambda x, power: wide(x) * np.exp2(wide(power)),
    abs=_unary(np.absolute),
    neg=_unary(np.negative),
    bitwise_not=_unary(np.invert),
    logical_not=lambda x: ~x.astype(BOOL),
    sign=_sign,
    signbit=lambda x: np.signbit(x),
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == math.inf if x.type.format.is_float else False,
    round__default=_rounding(np.rint),
    round__decimals=_round,
    where__self=_where,
    erfinv=_in_f32(special.erf_inv),
    special_i0e=_in_f32(special.bessel_i0e),
    special_i1e=_in_f32(special.bessel_i1e),
    sigmoid=_in_f32(nn.sigmoid),
    silu=_in_f32(nn.silu),
    relu=lambda x: nn.relu(x),
    gelu=lambda x, approximate: nn.gelu(x, approximate=approximate == "tanh"),
)
