"""The primitives that work element by element."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from jax import lax

from tpusim.importers.jaxpr.interpreter import MOVES, RULES, SIGN_BLIND, Rule
from tpusim.importers.jaxpr.values import Key, Reshaped, format_for, origin_of, reshaped
from tpusim.importers.xla import arithmetic, bits
from tpusim.trace.numpy import special
from tpusim.trace.tracer import Array


def on_columns(rule: Rule) -> Rule:
    """In a kernel, arithmetic on the results of reductions keeps them as the columns they are."""

    @wraps(rule)
    def apply(*operands: Any, out: Any, **parameters: Any) -> Any:
        column = (*out.shape, 1)
        if any(isinstance(x, Reshaped) for x in operands):
            shapes = {origin_of(x).shape for x in operands}
            if shapes - {()} == {column}:
                result = rule(*map(origin_of, operands), out=out, **parameters)
                return reshaped(result.astype(format_for(out.dtype)), out.shape)
        return rule(*operands, out=out, **parameters)

    return apply


def plain(function: Callable[..., Any]) -> Rule:
    """For a primitive that has no parameter to read."""
    return lambda *operands, **_: function(*operands)


def select_n(which: Array, *cases: Any, **_: Any) -> Any:
    if which.dtype == np.bool_ and len(cases) == 2:
        return np.where(which, cases[1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = np.where(which >= number, case, chosen)
    return chosen


def multiply(x: Array, y: Array, out: Any, **_: Any) -> Any:
    fmt = format_for(out.dtype)
    return arithmetic.multiply(x.astype(fmt), y.astype(fmt))


def divide(x: Array, y: Array, **_: Any) -> Any:
    """Index maps divide by constants, which need no care for zero or for their own sign."""
    if x.type.format.is_float or (y.value.constant or 0) <= 0:
        return arithmetic.divide(x, y)
    return x if y.value.constant == 1 else (x + (x >> 31 & y - 1)) // y


def remainder(x: Array, y: Array, **_: Any) -> Any:
    return arithmetic.remainder(x, y) if x.type.format.is_float else x - divide(x, y) * y


def power(x: Array, y: Array, **_: Any) -> Any:
    return arithmetic.power(x, y.astype(np.float32) if x.type.format.is_float else y)


def convert(x: Any, out: Any, **_: Any) -> Any:
    if out.dtype != np.uint32 or not x.type.format.is_float:
        return arithmetic.convert(x, format_for(out.dtype))
    x = np.maximum(x.astype(np.float32), 0)
    return np.where(x >= 2.0**31, (x - 2.0**31).astype(np.int32) ^ bits.SIGN, x.astype(np.int32))


def rounded(x: Array, rounding_method: Any, **_: Any) -> Any:
    away = rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO
    return arithmetic.round_away(x) if away else np.rint(x)


def _equal(x: Any, y: Any) -> Any:
    return (x.high == y.high) & (x.low == y.low) if isinstance(x, Key) else x == y


def _in_f32(function: Callable[..., Any]) -> Rule:
    """A function that is composed of several ops rounds once, at its end."""
    return lambda *operands, **_: function(*(x.astype(np.float32) for x in operands))


def _in_total_order(compare: Callable[..., Any]) -> Rule:
    return lambda x, y, **_: compare(bits.ordered(x), bits.ordered(y))


_SIGN_BLIND: dict[str, Any] = {
    "add": arithmetic.add,
    "add_any": arithmetic.add,
    "sub": np.subtract,
    "neg": np.negative,
    "square": np.square,
    "eq": _equal,
    "ne": lambda x, y: ~_equal(x, y) if isinstance(x, Key) else x != y,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": bits.shift_right_logical,
    "population_count": bits.population_count,
    "clz": bits.count_leading_zeros,
}
_SIGNED: dict[str, Any] = {
    "abs": np.absolute,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "clamp": arithmetic.clamp,
    "is_finite": np.isfinite,
    "nextafter": bits.nextafter,
    "rsqrt": special.rsqrt,
    "erf": special.erf,
}
_UFUNCS = "sign floor ceil sqrt exp exp2 expm1 log log1p tanh sin cos reciprocal"
_COMPOSED = (
    "logistic cbrt tan atan2 atan asin acos sinh cosh asinh acosh atanh erfc erf_inv lgamma digamma"
)
_RULES: dict[str, Rule] = {
    **{name: plain(function) for name, function in (_SIGN_BLIND | _SIGNED).items()},
    **{name: plain(getattr(np, name)) for name in _UFUNCS.split()},
    **{name: _in_f32(getattr(special, name)) for name in _COMPOSED.split()},
    **{f"{name}_to": _in_total_order(_SIGNED.get(name, np.equal)) for name in ("lt", "le", "eq")},
    "select_n": select_n,
    "mul": multiply,
    "div": divide,
    "rem": remainder,
    "pow": power,
    "integer_pow": lambda x, y, **_: arithmetic.integer_power(x, y),
    "convert_element_type": convert,
    "round": rounded,
    "reduce_precision": lambda x, exponent_bits, mantissa_bits, **_: bits.reduce_precision(
        x, exponent_bits, mantissa_bits
    ),
}
RULES.update({name: on_columns(rule) for name, rule in _RULES.items()})
RULES["bitcast_convert_type"] = lambda x, out, **_: bits.bitcast(x, format_for(out.dtype))
SIGN_BLIND.update(_SIGN_BLIND, ("integer_pow", "bitcast_convert_type"))
MOVES.add("select_n")
