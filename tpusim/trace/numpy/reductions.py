"""NumPy's reductions, composed from reductions along one axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.ir.types import Shape
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, F32, INT32
from tpusim.trace.data_movement import axes_of, broadcast_to, reshape
from tpusim.trace.dispatch import NUMPY_RULES
from tpusim.trace.promotion import as_array, as_value, named_format
from tpusim.trace.tracer import Array

Compute = Callable[[Array, tuple[int, ...]], Any]  # it keeps the axes that it reduces


def _reduction(
    compute: Compute, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Array:
    x = as_array(a) if dtype is None else as_array(a).astype(dtype)
    axes = tuple(sorted(range(x.ndim) if axis is None else axes_of(axis, x.ndim)))
    kept = compute(x, axes)
    return reshape(kept, [n for i, n in enumerate(kept.shape) if keepdims or i not in axes])


def _folded(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """A sum, a product or an extreme. `dtype` is that of its terms and of its result."""
    x = as_array(a) if dtype is None else as_array(a).astype(dtype)
    if where is not True:
        if initial is None and name in ("maximum", "minimum"):
            raise Error("an extreme with where= needs initial=, for where it picks nothing")
        neutral = {"add": 0, "multiply": 1}.get(name, initial)
        x = as_array(np.where(where, x, Array(as_value(neutral, x.type.format))))
    result = _reduction(partial(_fold, name), x, axis, keepdims=keepdims)
    if initial is not None:
        result = getattr(np, name)(Array(as_value(initial, result.type.format)), result)
    return result if dtype is None else result.astype(dtype)


def _fold(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """In 32 bits, however narrow the operand."""
    fmt = x.type.format
    value = x.astype(fmt.wide).value
    for axis in axes:
        if x.shape[axis] > 1:
            value = emit(ops.Reduce((value,), function=alu.function(name, fmt.is_float), axis=axis))
    return Array(value).astype(fmt if fmt.is_float or name in ("maximum", "minimum") else INT32)


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    total = _fold("add", x.astype(F32), axes)
    return _as_float_of(x, total / (x.size // total.size))


def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    is_whole = dtype is not None and not named_format(dtype).is_float
    if where is True and not is_whole:
        return _reduction(_mean, a, axis, dtype, keepdims=keepdims)
    x = as_array(a) if dtype is None else as_array(a).astype(dtype)
    total = _folded("add", x, axis, dtype if is_whole else F32, keepdims=keepdims, where=where)
    count: Any = x.size // total.size
    if where is not True:
        count = _folded("add", broadcast_to(where, x.shape), axis, keepdims=keepdims)
    if not is_whole or x.type.format is BOOL:
        return total if is_whole else _as_float_of(x, total / count)
    floor, rest = divmod(total, count)
    return (floor + ((total < 0) & (rest != 0))).astype(dtype)  # toward zero


def _variance(ddof: float, x: Array, axes: tuple[int, ...]) -> Any:
    centred = x.astype(F32) - _mean(x.astype(F32), axes)
    total = _fold("add", centred * centred, axes)
    return _as_float_of(x, total / max(x.size // total.size - ddof, 0))


def var(
    x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return _reduction(partial(_variance, ddof), x, axis, _float(dtype), keepdims=keepdims)


def std(
    x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    def root(x: Array, axes: tuple[int, ...]) -> Any:
        return np.sqrt(_variance(ddof, x, axes))

    return _reduction(root, x, axis, _float(dtype), keepdims=keepdims)


def _float(dtype: Any) -> Any:
    if dtype is not None and not named_format(dtype).is_float:
        raise Error(f"a variance is a float, not {named_format(dtype)}; leave dtype= out")
    return dtype


def _as_float_of(x: Array, result: Array) -> Array:
    return result.astype(x.dtype) if x.type.format.is_float else result


def _first_extreme(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """The flat index, over `axes`, of the first greatest or least element, or the first NaN."""
    index: Any = 0
    for axis in axes:
        index = index * x.shape[axis] + Array(emit(ops.Iota(type=Shape(x.shape, INT32), axis=axis)))
    found = (x == _fold(name, x, axes)) | (x != x)
    return _fold("minimum", as_array(np.where(found, index, x.size)), axes)


_FOLDS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_FOLDS |= {"amax": "maximum", "amin": "minimum"}
_COMPUTE: dict[str, Compute] = {
    "any": lambda x, axes: _fold("maximum", x.astype(BOOL), axes),
    "all": lambda x, axes: _fold("minimum", x.astype(BOOL), axes),
    "argmax": partial(_first_extreme, "maximum"),
    "argmin": partial(_first_extreme, "minimum"),
}
NUMPY_RULES.update({name: partial(_reduction, compute) for name, compute in _COMPUTE.items()})
NUMPY_RULES.update({name: partial(_folded, fold) for name, fold in _FOLDS.items()})
NUMPY_RULES.update(mean=mean, var=var, std=std)
