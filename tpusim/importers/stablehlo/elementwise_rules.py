"""The rules of StableHLO's and CHLO's elementwise operations."""

from collections.abc import Callable
from operator import eq, ge, gt, le, lt, ne

import numpy as np

from tpusim.importers.stablehlo.module import Operation
from tpusim.importers.stablehlo.translator import Rule, Translator
from tpusim.importers.xla import arithmetic_ops, bit_ops
from tpusim.trace.numpy import special
from tpusim.trace.tracer import Array

_AS_IN_NUMPY = "add ceil exp2 floor log log2 maximum minimum multiply sign sqrt subtract tanh"
_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(arithmetic_ops, name) for name in ("clamp", "divide", "power", "remainder")},
    **{name: special.FUNCTIONS[name] for name in ("atan2", "cbrt", "logistic", "rsqrt", "tan")},
    **{f"chlo.{name}": function for name, function in special.FUNCTIONS.items()},
    "abs": np.absolute,
    "and": np.bitwise_and,
    "cosine": np.cos,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "is_finite": np.isfinite,
    "log_plus_one": np.log1p,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "real": np.positive,
    "round_nearest_even": np.rint,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "sine": np.sin,
    "xor": np.bitwise_xor,
    "chlo.is_inf": np.isinf,
    "chlo.square": np.square,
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
_DIRECTIONS = dict(EQ=eq, NE=ne, LT=lt, LE=le, GT=gt, GE=ge)


def _compare(ctx: Translator, op: Operation, x: Array, y: Array) -> object:
    if op.attributes.get("compare_type") == "TOTALORDER":
        x, y = bit_ops.to_total_order(x), bit_ops.to_total_order(y)
    return _DIRECTIONS[op.attributes["comparison_direction"]](x, y)


def _reduce_precision(ctx: Translator, op: Operation, x: Array) -> Array:
    exponent_bits, mantissa_bits = op.attributes["exponent_bits"], op.attributes["mantissa_bits"]
    return bit_ops.reduce_precision(x, exponent_bits, mantissa_bits)


_RULE_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: lambda ctx, op, *xs, f=f: f(*xs) for name, f in _FUNCTIONS.items()},
    "convert": lambda ctx, op, x: arithmetic_ops.convert(x, op.type.format),
    "bitcast_convert": lambda ctx, op, x: bit_ops.bitcast(x, op.type.format),
    "compare": _compare,
    "reduce_precision": _reduce_precision,
}
RULES = {name: Rule(function, vectorizes=True) for name, function in _RULE_FUNCTIONS.items()}
