"""The rules of StableHLO's and CHLO's elementwise operations."""

from collections.abc import Callable
from operator import eq, ge, gt, le, lt, ne

import numpy as np

from tpusim.importers.stablehlo.module import Operation
from tpusim.importers.stablehlo.translator import Rule, Translator
from tpusim.importers.xla import arithmetic_ops, bit_ops
from tpusim.trace.numpy import special
from tpusim.trace.tracer import Array

_AS_IN_NUMPY = "add ceil floor log maximum minimum multiply sign sqrt subtract tanh"
_UFUNCS = {
    "abs": "absolute",
    "and": "bitwise_and",
    "cosine": "cos",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "is_finite": "isfinite",
    "log_plus_one": "log1p",
    "negate": "negative",
    "not": "invert",
    "or": "bitwise_or",
    "real": "positive",
    "round_nearest_even": "rint",
    "shift_left": "left_shift",
    "shift_right_arithmetic": "right_shift",
    "sine": "sin",
    "xor": "bitwise_xor",
    "chlo.is_inf": "isinf",
    "chlo.square": "square",
    **{name: name for name in _AS_IN_NUMPY.split()},
}
_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: getattr(np, ufunc) for name, ufunc in _UFUNCS.items()},
    **{name: getattr(arithmetic_ops, name) for name in ("clamp", "divide", "power", "remainder")},
    **{name: special.FUNCTIONS[name] for name in ("atan2", "cbrt", "logistic", "rsqrt", "tan")},
    **{f"chlo.{name}": function for name, function in special.FUNCTIONS.items()},
    "count_leading_zeros": bit_ops.count_leading_zeros,
    "imag": np.zeros_like,
    "popcnt": bit_ops.population_count,
    "round_nearest_afz": arithmetic_ops.round_away,
    "select": np.where,
    "shift_right_logical": bit_ops.shift_right_logical,
    "chlo.is_neg_inf": lambda x: np.isinf(x) & (x < 0),
    "chlo.is_pos_inf": lambda x: np.isinf(x) & (x > 0),
    "chlo.next_after": bit_ops.nextafter,
    "@mhlo.erf": special.erf,
    "@mhlo.tan": special.tan,
}
_DIRECTIONS: dict[str, Callable[[Array, Array], Array]] = dict(
    EQ=eq, NE=ne, LT=lt, LE=le, GT=gt, GE=ge
)


def _without_attributes(function: Callable[..., object]) -> Callable[..., object]:
    return lambda ctx, op, *operands: function(*operands)


def compare(ctx: Translator, op: Operation, x: Array, y: Array) -> Array:
    if op.attributes.get("compare_type") == "TOTALORDER":
        x, y = bit_ops.to_total_order(x), bit_ops.to_total_order(y)
    return _DIRECTIONS[op.attributes["comparison_direction"]](x, y)


def convert(ctx: Translator, op: Operation, x: Array) -> Array:
    return arithmetic_ops.convert(x, op.type.format)


def bitcast_convert(ctx: Translator, op: Operation, x: Array) -> Array:
    return bit_ops.bitcast(x, op.type.format)


def reduce_precision(ctx: Translator, op: Operation, x: Array) -> Array:
    return bit_ops.reduce_precision(
        x, op.attributes["exponent_bits"], op.attributes["mantissa_bits"]
    )


_WITH_ATTRIBUTES = compare, convert, bitcast_convert, reduce_precision
RULES = {
    **{name: Rule(_without_attributes(f), vectorizes=True) for name, f in _FUNCTIONS.items()},
    **{f.__name__: Rule(f, vectorizes=True) for f in _WITH_ATTRIBUTES},
}
