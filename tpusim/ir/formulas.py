"""NumPy's functions that a graph has as short formulas of the others."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import ml_dtypes
import numpy as np

from tpusim.errors import Error
from tpusim.ir import arithmetic
from tpusim.ir.indexing import with_zeros
from tpusim.ir.shaping import as_array, axes_of, reshape
from tpusim.ir.tracer import GRAPH_RULES, Array, as_value, common_format
from tpusim.numerics.formats import F32

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any"}


def _in_f32(formula: Callable[..., Any], operands: int = 1) -> Callable[..., Array]:
    """So that a narrow float is rounded once, at the end."""

    @wraps(formula)
    def rule(*args: Any, **options: Any) -> Array:
        fmt, wide = common_format(args[:operands]), [as_value(x, F32) for x in args[:operands]]
        result = as_array(formula(*map(Array, wide), *args[operands:], **options))
        return result.astype(fmt if fmt.is_float else F32)

    return rule


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else axes_of(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        raise Error(f"np.linalg.norm has no ord={ord!r} over {len(axes)} axes in a program")
    sums = abs(x).sum(axes[abs(ord) != 1], keepdims=True)
    return (sums.max if ord > 0 else sums.min)(axes, keepdims=keepdims)


def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if abs(ord) == np.inf:
        return (abs(x).max if ord > 0 else abs(x).min)(axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axis, keepdims=keepdims)
    total = (x * x if ord == 2 else abs(x) ** ord).sum(axis, keepdims=keepdims)
    return total if ord == 1 else np.sqrt(total) if ord == 2 else total ** (1 / ord)


def average(x: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    if np.shape(weights) != x.shape:
        if axis is None or np.shape(weights) != (x.shape[axis],):
            raise Error(f"np.average needs weights like {x.type}, or a vector along its axis")
        weights = reshape(weights, [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])
    weights = as_array(weights).astype(F32)
    return (x * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def logaddexp(x: Any, y: Any) -> Any:
    return np.maximum(x, y) + np.log1p(np.exp(np.where(x == y, 0, -abs(x - y))))


def nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not x.type.format.is_float:
        return as_array(x)
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    fixed = np.where(x > largest, high, np.where(x < -largest, low, np.where(x != x, nan, x)))
    return fixed.astype(x.dtype)


def isclose(x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    x, y = (Array(as_value(side, F32)) for side in (x, y))
    return (x == y) | ((abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y))


def round_(x: Any, decimals: int = 0) -> Any:
    if not decimals or (decimals > 0 and not x.type.format.is_float):
        return arithmetic.rounded("rint", x)
    wide, scale = x.astype(F32), 10.0 ** abs(decimals)
    rounded = np.rint(wide * scale) / scale if decimals > 0 else np.rint(wide / scale) * scale
    return rounded.astype(x.dtype)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = arithmetic.where(condition, choice, default)
    return default


def where(condition: Any, *sides: Any) -> Array:
    if len(sides) != 2:
        raise Error("np.where needs both sides: the shape of np.where(mask) depends on the data")
    return arithmetic.where(condition, *sides)


def _outer(ufunc: np.ufunc, x: Any, y: Any) -> Any:
    return ufunc(reshape(x, np.shape(x) + (1,) * np.ndim(y)), y)


def _signbit(x: Any) -> Any:
    return Array(as_value(x, F32)).view(np.int32) < 0


GRAPH_RULES.update(
    {f"{name}.reduce": partial(getattr(np, rule), axis=0) for name, rule in _REDUCTIONS.items()},
    **{
        f"{ufunc.__name__}.outer": partial(_outer, ufunc)
        for ufunc in (np.add, np.subtract, np.multiply, np.equal, np.less, np.greater)
    },
    **{rule.__name__: _in_f32(rule) for rule in (norm, vector_norm, average)},
    **{rule.__name__: rule for rule in (nan_to_num, isclose, select, where)},
    **dict.fromkeys(("round", "around"), round_),
    logaddexp=_in_f32(logaddexp, 2),
    copysign=_in_f32(lambda x, y: np.where(_signbit(y), -abs(x), abs(x)), 2),
    fabs=_in_f32(np.abs),
    log10=_in_f32(lambda x: np.log2(x) * math.log10(2)),
    sinh=_in_f32(lambda x: (np.expm1(x) - np.expm1(-x)) * 0.5),
    cosh=_in_f32(lambda x: (np.exp(x) + np.exp(-x)) * 0.5),
    tan=_in_f32(lambda x: np.sin(x) / np.cos(x)),
    arctanh=_in_f32(lambda x: (np.log1p(x) - np.log1p(-x)) * 0.5),
    signbit=_signbit,
    fmax=lambda x, y: np.where((x >= y) | (y != y), x, y),
    fmin=lambda x, y: np.where((x <= y) | (y != y), x, y),
    allclose=lambda x, y, rtol=1e-5, atol=1e-8: isclose(x, y, rtol, atol).all(),
    array_equal=lambda x, y: np.shape(x) == np.shape(y) and (x == y).all(),
    count_nonzero=lambda x, axis=None, *, keepdims=False: (x != 0).sum(axis, keepdims=keepdims),
    ptp=lambda x, axis=None, *, keepdims=False: (
        x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims)
    ),
    trace=lambda x, offset=0, axis1=0, axis2=1: np.diagonal(x, offset, axis1, axis2).sum(-1),
    vecdot=lambda x, y: np.einsum("...i,...i", x, y),
    result_type=lambda *things: np.result_type(*with_zeros(things)),
)
