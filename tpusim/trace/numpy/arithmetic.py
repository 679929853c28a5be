"""NumPy's arithmetic on traced arrays, where it is more than one elementwise op."""

from functools import partial
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.ir.types import Shape, dimensions
from tpusim.numerics.formats import BOOL, INT32
from tpusim.trace.data_movement import axes_of
from tpusim.trace.dispatch import NUMPY_RULES
from tpusim.trace.promotion import (
    as_array,
    as_value,
    common_format,
    common_shape,
    elementwise,
    named_format,
)
from tpusim.trace.tracer import Array, Traced


def where(condition: Any, x: Any, y: Any) -> Array:
    fmt, shape = common_format([x, y]), common_shape([condition, x, y])
    sides = (as_value(side, fmt, shape) for side in (x, y))
    return Array(emit(ops.Select((as_value(condition, BOOL, shape), *sides))))


def power(x: Any, exponent: Any) -> Any:
    """A whole exponent multiplies out, on the VPU, if it is small or the base is an integer."""
    x = _number(x)
    on_integers = not common_format([x, exponent]).is_float
    if isinstance(exponent, int | np.integer) and exponent >= 0 and (on_integers or exponent <= 8):
        if exponent < 2:
            return as_array(x) if exponent else full_like(as_array(x), 1)
        half = power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half
    if not on_integers:
        return elementwise("power", x, exponent)
    if type(x) is int and x == 2:
        return 1 << exponent
    raise Error("a power of an integer needs a fixed exponent of 0 or more; cast to f32 first")


def _number(x: Any) -> Any:
    """Bools multiply as logic does, which a power of one does not."""
    return x.astype(INT32) if isinstance(x, Array) and x.type.format is BOOL else x


def reciprocal(x: Array) -> Any:
    return 1 / x if x.type.format.is_float else where(abs(_number(x)) == 1, _number(x), 0)


def astype(x: Any, dtype: Any, *, copy: bool = True, order: str = "K") -> Array:
    return Array(as_value(x, named_format(dtype)))


def copy(a: Any, order: str = "K") -> Array:
    return as_array(a)


def rounded(name: str, x: Any) -> Array:
    x = as_array(x)
    return elementwise(name, x) if x.type.format.is_float else x


def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, limit in (
        (a_min, np.maximum),
        (min, np.maximum),
        (a_max, np.minimum),
        (max, np.minimum),
    ):
        x = x if bound is None else limit(x, bound)
    return x


def triangle(keeps: Any, x: Array, k: int = 0) -> Array:
    rows, columns = (
        Array(emit(ops.Iota(type=Shape(x.shape, INT32), axis=axis)))
        for axis in axes_of((-2, -1), x.ndim)
    )
    return where(keeps(columns, rows + k), x, np.zeros((), x.dtype))


def full_like(
    like: Traced, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Array:
    fmt = like.type.format if dtype is None else named_format(dtype)
    sizes = like.shape if shape is None else dimensions(shape, "a shape")
    return Array(as_value(fill_value, fmt, sizes))


def _filled_like(
    fill_value: int, like: Traced, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Array:
    return full_like(like, fill_value, dtype, shape=shape)


def _sign(x: Array) -> Any:
    """A subnormal compares as a zero, and the product makes it one."""
    return where(x > 0, 1, where(x < 0, -1, x * 0 if x.dtype == np.float32 else x))


def _truth(x: Any) -> Array:
    return Array(as_value(x, BOOL))


NUMPY_RULES.update(
    where=where,
    power=power,
    tril=lambda x, k=0: triangle(np.less_equal, x, k),
    triu=lambda x, k=0: triangle(np.greater_equal, x, k),
    full_like=full_like,
    **dict.fromkeys(("zeros_like", "empty_like"), partial(_filled_like, 0)),
    ones_like=partial(_filled_like, 1),
    astype=astype,
    **dict.fromkeys(("copy", "ndarray.copy"), copy),
    size=lambda x, axis=None: x.size if axis is None else x.shape[axis],
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    greater=lambda x, y: elementwise("less", y, x),
    greater_equal=lambda x, y: elementwise("less_equal", y, x),
    invert=lambda x: x ^ (True if x.dtype == np.bool_ else -1),
    logical_not=lambda x: ~_truth(x),
    logical_and=lambda x, y: _truth(x) & _truth(y),
    logical_or=lambda x, y: _truth(x) | _truth(y),
    isnan=lambda x: x != x,
    isfinite=lambda x: abs(x.astype(np.float32)) < np.inf,
    isinf=lambda x: abs(x.astype(np.float32)) == np.inf,
    logical_xor=lambda x, y: _truth(x) ^ _truth(y),
    positive=as_array,
    sign=_sign,
    reciprocal=reciprocal,
    **{name: partial(rounded, name) for name in ("floor", "ceil", "trunc")},
    divmod=lambda x, y: (x // y, x % y),
    square=lambda x: _number(x) * x,
    clip=clip,
)
