"""NumPy's reductions, composed from reductions along one axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tpusim.ir.builder import emit
from tpusim.ir.shaping import as_array, axes_of, reshape
from tpusim.ir.tracer import NUMPY_RULES, Array
from tpusim.ir.types import Shape
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, F32, INT32


def _reduction(
    compute: Callable[[Array, tuple[int, ...]], Any],
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
) -> Array:
    """`compute` keeps the axes that it reduces."""
    x = as_array(x) if dtype is None else as_array(x).astype(dtype)
    axes = tuple(sorted(range(x.ndim) if axis is None else axes_of(axis, x.ndim)))
    kept = compute(x, axes)
    return reshape(kept, [n for i, n in enumerate(kept.shape) if keepdims or i not in axes])


def _fold(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """In 32 bits, however narrow the operand."""
    fmt = x.type.format
    value = x.astype(fmt.wide).value
    for axis in axes:
        if x.shape[axis] > 1:
            value = emit("reduce", value, function=alu.function(name, fmt.is_float), axis=axis)
    return Array(value).astype(fmt if fmt.is_float or name in ("maximum", "minimum") else INT32)


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    total = _fold("add", x.astype(F32), axes)
    return _as_float_of(x, total / (x.size // total.size))


def _variance(ddof: float, x: Array, axes: tuple[int, ...]) -> Any:
    centred = x.astype(F32) - _mean(x.astype(F32), axes)
    total = _fold("add", centred * centred, axes)
    return _as_float_of(x, total / max(x.size // total.size - ddof, 0))


def var(
    x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return _reduction(partial(_variance, ddof), x, axis, dtype, keepdims=keepdims)


def std(
    x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    def root(x: Array, axes: tuple[int, ...]) -> Any:
        return np.sqrt(_variance(ddof, x, axes))

    return _reduction(root, x, axis, dtype, keepdims=keepdims)


def _as_float_of(x: Array, result: Array) -> Array:
    return result.astype(x.dtype) if x.type.format.is_float else result


def _first_extreme(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """The flat index, over `axes`, of the first greatest or least element, or the first NaN."""
    index: Any = 0
    for axis in axes:
        index = index * x.shape[axis] + Array(emit("iota", type=Shape(x.shape, INT32), axis=axis))
    found = (x == _fold(name, x, axes)) | (x != x)
    return _fold("minimum", as_array(np.where(found, index, x.size)), axes)


_COMPUTE: dict[str, Callable[[Array, tuple[int, ...]], Any]] = {
    "sum": partial(_fold, "add"),
    "prod": partial(_fold, "multiply"),
    **dict.fromkeys(("max", "amax"), partial(_fold, "maximum")),
    **dict.fromkeys(("min", "amin"), partial(_fold, "minimum")),
    "any": lambda x, axes: _fold("maximum", x.astype(BOOL), axes),
    "all": lambda x, axes: _fold("minimum", x.astype(BOOL), axes),
    "mean": _mean,
    "argmax": partial(_first_extreme, "maximum"),
    "argmin": partial(_first_extreme, "minimum"),
}
NUMPY_RULES.update({name: partial(_reduction, compute) for name, compute in _COMPUTE.items()})
NUMPY_RULES.update(var=var, std=std)
