"""NumPy's reductions, composed from reductions along one axis."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, F32
from tpusim.trace import hlo
from tpusim.trace.data_movement import axes_of, broadcast_to, reshape
from tpusim.trace.dispatch import Rule
from tpusim.trace.promotion import as_array, as_value, named_format
from tpusim.trace.tracer import Array, ArrayLike, Axis, DTypeLike, DuckArray

Compute = Callable[[Array, tuple[int, ...]], DuckArray]  # it keeps the axes that it reduces


def _over_axes(
    compute: Compute,
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
) -> Array:
    x = as_array(a, dtype)
    axes = tuple(sorted(range(x.ndim) if axis is None else axes_of(axis, x.ndim)))
    kept = compute(x, axes)
    return reshape(kept, [n for i, n in enumerate(kept.shape) if keepdims or i not in axes])


def _ufunc_reduce(
    name: str,
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Array:
    """A sum, a product or an extreme. `dtype` is that of its terms and of its result."""
    x = as_array(a, dtype)
    if where is not True:
        if (identity := {"add": 0, "multiply": 1}.get(name, initial)) is None:
            raise Error("an extreme with where= needs initial=, for where it picks nothing")
        x = as_array(np.where(where, x, Array(as_value(identity, x.type.format))))
    result = _over_axes(partial(_reduce, name), x, axis, keepdims=keepdims)
    if initial is not None:
        result = getattr(np, name)(Array(as_value(initial, result.type.format)), result)
    return result if dtype is None else result.astype(dtype)


def _reduce(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """In 32 bits, however narrow the operand."""
    fmt = x.type.format
    value = x.astype(fmt.wide).value
    for axis in axes:
        if x.shape[axis] > 1:
            value = emit(ops.Reduce((value,), function=alu.function(name, fmt.is_float), axis=axis))
    return Array(value).astype(fmt if fmt.is_float or name in ("maximum", "minimum") else fmt.wide)


def _mean(x: Array, axes: tuple[int, ...]) -> DuckArray:
    total = _reduce("add", x.astype(F32), axes)
    return _as_float_of(x, total / (x.size // total.size))


def mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> DuckArray:
    is_whole = dtype is not None and not named_format(dtype).is_float
    if where is True and not is_whole:
        return _over_axes(_mean, a, axis, dtype, keepdims=keepdims)
    x = as_array(a, dtype)
    total = _ufunc_reduce(
        "add", x, axis, dtype if is_whole else F32, keepdims=keepdims, where=where
    )
    count: int | Array = x.size // total.size
    if where is not True:
        count = _ufunc_reduce("add", broadcast_to(where, x.shape), axis, keepdims=keepdims)
    if not is_whole or x.type.format is BOOL:
        return total if is_whole else _as_float_of(x, total / count)
    floor, rest = divmod(total, count)
    return (floor + ((total < 0) & (rest != 0))).astype(x.type.format)  # toward zero


def _deviation(
    is_root: bool,
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Array:
    """The variance, or its root."""

    def compute(x: Array, axes: tuple[int, ...]) -> DuckArray:
        centred = x.astype(F32) - _mean(x.astype(F32), axes)
        total = _reduce("add", centred * centred, axes)
        variance = _as_float_of(x, total / max(x.size // total.size - ddof, 0))
        return np.sqrt(variance) if is_root else variance

    if dtype is not None and not named_format(dtype).is_float:
        raise Error(f"a variance is a float, not {named_format(dtype)}; leave dtype= out")
    return _over_axes(compute, a, axis, dtype, keepdims=keepdims)


def _as_float_of(x: Array, result: Array) -> Array:
    return result.astype(x.dtype) if x.type.format.is_float else result


def _first_extreme(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """The flat index, over `axes`, of the first greatest or least element, or the first NaN."""
    index: int | Array = 0
    for axis in axes:
        index = index * x.shape[axis] + hlo.iota(x.shape, axis)
    found = (x == _reduce(name, x, axes)) | (x != x)
    return _reduce("minimum", as_array(np.where(found, index, x.size)), axes)


_REDUCERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_REDUCERS |= {"amax": "maximum", "amin": "minimum"}
RULES: dict[str, Rule] = {
    **{name: partial(_ufunc_reduce, reducer) for name, reducer in _REDUCERS.items()},
    "any": partial(_over_axes, lambda x, axes: _reduce("maximum", x.astype(BOOL), axes)),
    "all": partial(_over_axes, lambda x, axes: _reduce("minimum", x.astype(BOOL), axes)),
    "argmax": partial(_over_axes, partial(_first_extreme, "maximum")),
    "argmin": partial(_over_axes, partial(_first_extreme, "minimum")),
    "mean": mean,
    "var": partial(_deviation, False),
    "std": partial(_deviation, True),
}
