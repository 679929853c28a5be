"""The rules of the operations that work element by element."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tpusim.importers.stablehlo.interpreter import Rule, Walk
from tpusim.importers.stablehlo.module import Operation
from tpusim.importers.xla import arithmetic, bits
from tpusim.trace.numpy import special

_NAMED_ALIKE = ("ceil", "floor", "log", "maximum", "minimum", "sign", "sqrt", "subtract", "tanh")
_COMPOSED = ("add", "clamp", "divide", "multiply", "power", "remainder")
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
    **{name: name for name in _NAMED_ALIKE},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, ufunc) for name, ufunc in _UFUNCS.items()},
    **{name: getattr(arithmetic, name) for name in _COMPOSED},
    **{name: special.FUNCTIONS[name] for name in ("atan2", "cbrt", "logistic", "rsqrt", "tan")},
    **{f"chlo.{name}": function for name, function in special.FUNCTIONS.items()},
    "count_leading_zeros": bits.count_leading_zeros,
    "imag": np.zeros_like,
    "popcnt": bits.population_count,
    "round_nearest_afz": arithmetic.round_away,
    "select": np.where,
    "shift_right_logical": bits.shift_right_logical,
    "chlo.is_neg_inf": lambda x: np.isinf(x) & (x < 0),
    "chlo.is_pos_inf": lambda x: np.isinf(x) & (x > 0),
    "chlo.next_after": bits.nextafter,
    "@mhlo.erf": special.erf,
    "@mhlo.tan": special.tan,
}
_DIRECTIONS = dict(
    EQ=np.equal, NE=np.not_equal, LT=np.less, LE=np.less_equal, GT=np.greater, GE=np.greater_equal
)


def _of_operands(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda walk, op, *operands: function(*operands)


def compare(walk: Walk, op: Operation, x: Any, y: Any) -> Any:
    if op.attributes.get("compare_type") == "TOTALORDER":
        x, y = bits.ordered(x), bits.ordered(y)
    return _DIRECTIONS[op.attributes["comparison_direction"]](x, y)


def convert(walk: Walk, op: Operation, x: Any) -> Any:
    return arithmetic.convert(x, op.type.format)


def bitcast_convert(walk: Walk, op: Operation, x: Any) -> Any:
    return bits.bitcast(x, op.type.format)


def reduce_precision(walk: Walk, op: Operation, x: Any) -> Any:
    return bits.reduce_precision(x, op.attributes["exponent_bits"], op.attributes["mantissa_bits"])


_TRACES = {name: _of_operands(function) for name, function in _FUNCTIONS.items()}
_TRACES |= {rule.__name__: rule for rule in (compare, convert, bitcast_convert, reduce_precision)}
RULES = {name: Rule(trace, on_any_shape=True) for name, trace in _TRACES.items()}
