"""The rules of JAX's elementwise primitives."""

import math
from collections.abc import Callable
from functools import reduce, wraps

import numpy as np
from jax import lax
from jax.core import ShapedArray

from tpusim.importers.jaxpr.translator import (
    Rule,
    RuleFunction,
    Traits,
    rules,
    without_parameters,
)
from tpusim.importers.jaxpr.values import Key, Reshaped, format_for, origin_of, reshaped
from tpusim.importers.xla import arithmetic_ops, bit_ops
from tpusim.trace.numpy import special
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array, as_value
from tpusim.trace.tracer import Array, DuckArray


def _keeping_columns(function: RuleFunction) -> RuleFunction:
    """In a kernel, compute on reduced rows as the columns that they are, to save transposes."""

    @wraps(function)
    def apply(*operands: Array, out: ShapedArray, **keywords: object) -> object:
        if any(isinstance(x, Reshaped) for x in operands):
            shapes = {origin_of(x).shape for x in operands}
            if shapes - {()} == {(*out.shape, 1)}:
                result = function(*map(origin_of, operands), out=out, **keywords)
                return reshaped(result.astype(format_for(out)), out.shape)
        return function(*operands, out=out, **keywords)

    return apply


def select_n(which: Array, *cases: Array, **_: object) -> Array:
    if which.dtype == np.bool_ and len(cases) == 2:
        return where(which, cases[1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = where(which >= number, case, chosen)
    return chosen


def div(x: Array, y: Array, **_: object) -> Array:
    """A positive constant divisor, as in most index maps, needs no test for zero or for sign."""
    if x.type.format.is_float or (y.value.constant or 0) <= 0:
        return arithmetic_ops.divide(x, y)
    if y.value.constant == 1:
        return x
    return (x + (x >> 31 & y - 1) if x.type.format.is_signed else x) // y


def rem(x: Array, y: Array, **_: object) -> DuckArray:
    return arithmetic_ops.remainder(x, y) if x.type.format.is_float else x - div(x, y) * y


def convert_element_type(x: Array, out: ShapedArray, **_: object) -> Array:
    return arithmetic_ops.convert(x, format_for(out))


def reduce_precision(x: Array, exponent_bits: int, mantissa_bits: int, **_: object) -> Array:
    return bit_ops.reduce_precision(x, exponent_bits, mantissa_bits)


def _power(x: Array, y: Array) -> Array:
    return arithmetic_ops.power(x, y.astype(np.float32) if x.type.format.is_float else y)


def _round(x: Array, rounding_method: lax.RoundingMethod, **_: object) -> DuckArray:
    away = rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO
    return arithmetic_ops.round_away(x) if away else np.rint(x)


def _shifting(shift: Callable[[Array, Array], object]) -> RuleFunction:
    """A kernel that unpacks fields in a Python loop shifts the first by 0, which Mosaic drops."""
    return lambda x, count: x if count.value is as_value(0, count.type.format) else shift(x, count)


def _keys_equal(x: Key[Array], y: Key[Array]) -> Array:
    return (x.high == y.high) & (x.low == y.low)


def _in_total_order(compare: np.ufunc) -> Callable[[Array, Array], Array]:
    return lambda x, y: compare(bit_ops.to_total_order(x), bit_ops.to_total_order(y))


def _sinpi(x: Array, quarter_turns: int = 0) -> Array:
    """The nearest whole number comes off exactly, before pi comes in."""
    whole = as_array(np.rint(x := x.astype(np.float32)))
    rest = 0.5 - abs(x - whole) if quarter_turns else x - whole
    return as_array(np.sin(rest * math.pi) * (1 - 2 * (whole % 2)))


def _in_half_turns(inverse: Callable[..., Array]) -> RuleFunction:
    return lambda *xs: inverse(*(x.astype(np.float32) for x in xs)) / math.pi


_INVERSES = ("asin", "acos", "atan", "atan2")
_AS_IN_NUMPY = "sign floor ceil sqrt exp exp2 expm1 log log2 log1p tanh sin cos reciprocal square"
_OF_OPERANDS_ALONE: dict[str, RuleFunction] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **special.FUNCTIONS,
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "eq": lambda x, y: _keys_equal(x, y) if isinstance(x, Key) else x == y,
    "ne": lambda x, y: ~_keys_equal(x, y) if isinstance(x, Key) else x != y,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": _shifting(np.left_shift),
    "shift_right_arithmetic": _shifting(bit_ops.shift_right_arithmetic),
    "shift_right_logical": _shifting(bit_ops.shift_right_logical),
    "population_count": bit_ops.population_count,
    "clz": bit_ops.count_leading_zeros,
    "abs": np.absolute,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt_to": _in_total_order(np.less),
    "le_to": _in_total_order(np.less_equal),
    "eq_to": _in_total_order(np.equal),
    "clamp": arithmetic_ops.clamp,
    "is_finite": np.isfinite,
    "nextafter": bit_ops.nextafter,
    "pow": _power,
    "sinpi": _sinpi,
    "cospi": lambda x: _sinpi(x, 1),
    "tanpi": lambda x: _sinpi(x) / _sinpi(x, 1),
    **{f"{name}pi": _in_half_turns(special.FUNCTIONS[name]) for name in _INVERSES},
    "exp2m1": lambda x: np.expm1(x.astype(np.float32) * math.log(2)),
    "log2p1": lambda x: np.log1p(x.astype(np.float32)) / math.log(2),
    "fmuladd": lambda x, y, z: x * y + z,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *terms: reduce(lambda total, term: total * x + term, terms[::-1]),
}
_ARITHMETIC = {
    **{name: Rule(without_parameters(f)) for name, f in _OF_OPERANDS_ALONE.items()},
    **rules(Traits.NONE, div, rem, convert_element_type, reduce_precision, round=_round),
    "mul": Rule(lambda x, y, out, **_: x.astype(format_for(out)) * y.astype(format_for(out))),
    "integer_pow": Rule(lambda x, y, **_: arithmetic_ops.integer_power(x, y)),
    "select_n": Rule(select_n, Traits.DATA_MOVEMENT),
}
RULES = {
    **{name: Rule(_keeping_columns(r.function), r.traits) for name, r in _ARITHMETIC.items()},
    "bitcast_convert_type": Rule(lambda x, out, **_: bit_ops.bitcast(x, format_for(out))),
}
