"""NumPy's functions that are short formulas of the others."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps

import ml_dtypes
import numpy as np

from tpusim.numerics.formats import F32, format_of
from tpusim.trace.data_movement import reshape
from tpusim.trace.dispatch import Rule
from tpusim.trace.numpy import arithmetic, float_bits, special
from tpusim.trace.numpy.float_bits import copysign
from tpusim.trace.numpy.indexing import with_zeros
from tpusim.trace.promotion import as_array, as_value, common_format, elementwise
from tpusim.trace.tracer import Array, ArrayLike, Axis, DuckArray

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any"}


def in_f32(formula: Callable[..., ArrayLike], operands: int = 1) -> Callable[..., Array]:
    """So that a narrow float is rounded once, at the end."""

    @wraps(formula)
    def rule(*args: ArrayLike, **options: object) -> Array:
        fmt, wide = common_format(args[:operands]), [as_value(x, F32) for x in args[:operands]]
        result = formula(*map(Array, wide), *args[operands:], **options)
        return as_array(result, fmt if fmt.is_float else F32)

    return rule


def _remainder_or_quotient(name: str, x: DuckArray, y: DuckArray) -> DuckArray:
    if not common_format([x, y]).is_float:
        return elementwise(name, x, y)
    return in_f32(lambda x, y: float_bits.floor_divmod(x, y)[name == "remainder"], 2)(x, y)


def fmod(x: DuckArray, y: DuckArray) -> DuckArray:
    if common_format([x, y]).is_float:
        return in_f32(float_bits.fmod, 2)(x, y)
    rest = np.remainder(x, y)
    return np.where((rest != 0) & (np.less(x, 0) != np.less(y, 0)), rest - y, rest)


def hypot(x: Array, y: Array) -> DuckArray:
    """Scaled, so that no square overflows."""
    high, low = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    ratio = np.where(high == 0, 0, low / high)
    return np.where(np.isinf(x) | np.isinf(y), np.inf, high * np.sqrt(1 + ratio * ratio))


def logaddexp(x: Array, y: Array) -> DuckArray:
    return np.maximum(x, y) + np.log1p(np.exp(np.where(x == y, 0, -abs(x - y))))


def logaddexp2(x: Array, y: Array) -> DuckArray:
    return np.maximum(x, y) + np.log1p(np.exp2(np.where(x == y, 0, -abs(x - y)))) / math.log(2)


def modf(x: DuckArray) -> tuple[Array, Array]:
    fraction = in_f32(lambda x: copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x))
    return fraction(x), in_f32(np.trunc)(x)


def sinc(x: DuckArray) -> DuckArray:
    return np.where(x == 0, 1, np.sin(math.pi * x) / (math.pi * x))


def nan_to_num(
    x: Array, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> DuckArray:
    if not x.type.format.is_float:
        return as_array(x)
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    fixed = np.where(x > largest, high, np.where(x < -largest, low, np.where(x != x, nan, x)))
    return fixed.astype(x.dtype)


def isclose(
    x: DuckArray, y: DuckArray, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> DuckArray:
    x, y = (Array(as_value(side, F32)) for side in (x, y))
    close = (x == y) | ((abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y))
    return close | (x != x) & (y != y) if equal_nan else close


def round_(x: Array, decimals: int = 0) -> DuckArray:
    if not decimals or (decimals > 0 and not x.type.format.is_float):
        return arithmetic.rounded("rint", x)
    if not x.type.format.is_float:
        return _round_integer(x.astype(x.type.format.wide), 10**-decimals).astype(x.dtype)
    wide, scale = x.astype(F32), 10.0 ** abs(decimals)
    rounded = np.rint(wide * scale) / scale if decimals > 0 else np.rint(wide / scale) * scale
    return rounded.astype(x.dtype)


def _round_integer(x: DuckArray, unit: int) -> DuckArray:
    """To the nearest even multiple of `unit`. An f32 could not hold every digit."""
    if unit > format_of(x.dtype).maximum:
        return np.zeros_like(x)
    count, rest = divmod(x, unit)
    return (count + (rest + (count & 1) > unit // 2)) * unit


def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> ArrayLike:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = arithmetic.where(condition, choice, default)
    return default


def _reduce(rule: Rule, array: Array, axis: Axis = 0, *args: object, **options: object) -> object:
    return rule(array, axis, *args, **options)


def _outer(ufunc: np.ufunc, x: ArrayLike, y: ArrayLike) -> object:
    return ufunc(reshape(x, np.shape(x) + (1,) * np.ndim(y)), y)


_SPECIAL = {name: name for name in ("tan", "sinh", "cosh", "cbrt")}
_SPECIAL |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_BINARY = "add subtract multiply divide maximum minimum equal not_equal less less_equal greater"
_BINARY += " greater_equal logical_and logical_or"

RULES: dict[str, Rule] = {
    **{name: in_f32(special.FUNCTIONS[theirs]) for name, theirs in _SPECIAL.items()},
    **{name: partial(_remainder_or_quotient, name) for name in ("remainder", "floor_divide")},
    **{rule.__name__: in_f32(rule, 2) for rule in (logaddexp, logaddexp2, hypot, copysign)},
    **{rule.__name__: rule for rule in (nan_to_num, isclose, select, fmod, modf)},
    **dict.fromkeys(("round", "around"), round_),
    **dict.fromkeys(("deg2rad", "radians"), in_f32(lambda x: x * (math.pi / 180))),
    **dict.fromkeys(("rad2deg", "degrees"), in_f32(lambda x: x * (180 / math.pi))),
    **dict.fromkeys(("real", "conjugate"), lambda x: x),
    "arctan2": in_f32(special.atan2, 2),
    "float_power": lambda x, y: as_array(x, F32) ** y,
    "heaviside": in_f32(lambda x, y: np.where(x == 0, y, np.where(x != x, x, x > 0)), 2),
    "fabs": in_f32(np.abs),
    "sinc": in_f32(sinc),
    "fix": np.trunc,
    "imag": np.zeros_like,
    "iscomplexobj": lambda x: False,
    "isrealobj": lambda x: True,
    "log10": in_f32(lambda x: np.log2(x) * math.log10(2)),
    "signbit": lambda x: float_bits.word(x) < 0,
    "isposinf": lambda x: x.astype(F32) == np.inf,
    "isneginf": lambda x: x.astype(F32) == -np.inf,
    "fmax": lambda x, y: np.where((x >= y) | (y != y), x, y),
    "fmin": lambda x, y: np.where((x <= y) | (y != y), x, y),
    "result_type": lambda *things: np.result_type(*with_zeros(things)),
}
GRAPH_ONLY_RULES: dict[str, Rule] = {
    **{f"{name}.reduce": partial(_reduce, getattr(np, rule)) for name, rule in _REDUCTIONS.items()},
    **{f"{name}.outer": partial(_outer, getattr(np, name)) for name in _BINARY.split()},
    "allclose": lambda x, y, *args, **options: isclose(x, y, *args, **options).all(),
    "array_equal": lambda x, y: np.shape(x) == np.shape(y) and (x == y).all(),
    "count_nonzero": lambda x, axis=None, *, keepdims=False: (x != 0).sum(axis, keepdims=keepdims),
    "ptp": lambda x, axis=None, *, keepdims=False: (
        x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims)
    ),
}
