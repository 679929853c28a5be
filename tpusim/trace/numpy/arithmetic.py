"""NumPy's arithmetic on traced arrays, as one elementwise op or a few."""

from functools import partial

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.numerics.formats import BOOL, INT32, UNSIGNED
from tpusim.trace import hlo
from tpusim.trace.data_movement import axes_of
from tpusim.trace.dispatch import Rule
from tpusim.trace.numpy import creation
from tpusim.trace.promotion import (
    as_array,
    as_value,
    common_format,
    common_shape,
    elementwise,
    named_format,
)
from tpusim.trace.tracer import Array, ArrayLike, DTypeLike

Bound = ArrayLike | None

_ONLY_ON_INTEGERS = {"remainder", "floor_divide"}  # as ops; their rules are in `formulas`


def where(condition: ArrayLike, *sides: ArrayLike) -> Array:
    if len(sides) != 2:
        raise Error("np.where needs both sides: the shape of np.where(mask) depends on the data")
    fmt, shape = common_format(sides), common_shape([condition, *sides])
    values = (as_value(side, fmt, shape) for side in sides)
    return Array(emit(ops.Select((as_value(condition, BOOL, shape), *values))))


def power(x: ArrayLike, exponent: ArrayLike) -> Array:
    """A whole exponent multiplies out, on the VPU, if it is small or the base is an integer."""
    x = _number(x)
    on_integers = not common_format([x, exponent]).is_float
    if isinstance(exponent, int | np.integer) and exponent >= 0 and (on_integers or exponent <= 8):
        if exponent < 2:
            return as_array(x) if exponent else creation.full_like(as_array(x), 1)
        half = power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half
    if not on_integers:
        return elementwise("power", x, exponent)
    if type(x) is int and x == 2:
        return elementwise("left_shift", 1, exponent)
    raise Error("a power of an integer needs a fixed exponent of 0 or more; cast to f32 first")


def _number(x: ArrayLike) -> ArrayLike:
    """Bools as int32: NumPy multiplies them as `and`, but a power of a bool is an integer."""
    return x.astype(INT32) if isinstance(x, Array) and x.type.format is BOOL else x


def reciprocal(x: Array) -> Array:
    return 1 / x if x.type.format.is_float else where(np.abs(_number(x)) == 1, _number(x), 0)


def astype(x: ArrayLike, dtype: DTypeLike, *, copy: bool = True, order: str = "K") -> Array:
    return Array(as_value(x, named_format(dtype)))


def rounded(name: str, x: ArrayLike) -> Array:
    x = as_array(x)
    return elementwise(name, x) if x.type.format.is_float else x


def clip(
    x: ArrayLike, a_min: Bound = None, a_max: Bound = None, *, min: Bound = None, max: Bound = None
) -> ArrayLike:
    for limit, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for bound in bounds:
            x = x if bound is None or _is_never_met(limit, x, bound) else limit(x, bound)
    return x


def _is_never_met(limit: np.ufunc, x: ArrayLike, bound: ArrayLike) -> bool:
    """As in NumPy, a Python integer beyond the range of the dtype does not promote it."""
    if type(bound) is not int or not isinstance(x, Array) or (fmt := x.type.format).is_float:
        return False
    return fmt is not BOOL and (bound < fmt.minimum if limit is np.maximum else bound > fmt.maximum)


def triangle(keeps: np.ufunc, x: Array, k: int = 0) -> Array:
    rows, columns = (hlo.iota(x.shape, axis) for axis in axes_of((-2, -1), x.ndim))
    return where(keeps(columns, rows + k), x, np.zeros((), x.dtype))


def _invert(x: Array) -> Array:
    fmt = x.type.format
    return x ^ (True if fmt is BOOL else -1 if fmt.is_signed else fmt.maximum)


def _sign(x: Array) -> Array:
    """A subnormal compares as a zero, and the product makes it one."""
    if x.type.format in UNSIGNED.values():
        return elementwise("minimum", x, 1)
    return where(x > 0, 1, where(x < 0, -1, x * 0 if x.dtype == np.float32 else x))


def _truth(x: ArrayLike) -> Array:
    return Array(as_value(x, BOOL))


RULES: dict[str, Rule] = {
    **{name: partial(elementwise, name) for name in ops.UFUNCS.keys() - _ONLY_ON_INTEGERS},
    "where": where,
    "power": power,
    "tril": lambda x, k=0: triangle(np.less_equal, x, k),
    "triu": lambda x, k=0: triangle(np.greater_equal, x, k),
    "astype": astype,
    **dict.fromkeys(("copy", "ndarray.copy"), lambda a, order="K": as_array(a)),
    "size": lambda x, axis=None: x.size if axis is None else x.shape[axis],
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "greater": lambda x, y: elementwise("less", y, x),
    "greater_equal": lambda x, y: elementwise("less_equal", y, x),
    "invert": _invert,
    "logical_not": lambda x: ~_truth(x),
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x.astype(np.float32)) < np.inf,
    "isinf": lambda x: abs(x.astype(np.float32)) == np.inf,
    "logical_xor": lambda x, y: _truth(x) ^ _truth(y),
    "positive": as_array,
    "sign": _sign,
    "reciprocal": reciprocal,
    **{name: partial(rounded, name) for name in ("floor", "ceil", "trunc")},
    "divmod": lambda x, y: (x // y, x % y),
    "square": lambda x: _number(x) * x,
    "clip": clip,
}
