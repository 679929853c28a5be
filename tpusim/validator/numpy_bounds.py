"""The error rule for each NumPy function. `tracked_array` dispatches to these tables."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, F32, INT32, UINT32, Format, HostArray, format_of
from tpusim.trace.numpy.arithmetic import clip
from tpusim.trace.promotion import integer_format, python_ints
from tpusim.validator import error_bounds as bounds
from tpusim.validator.dot_bounds import Contraction
from tpusim.validator.error_bounds import ArrayFunction, Axis, Interval


class Untrackable(Exception):
    """The reference did something that has no error rule, so it must run on plain arrays."""


# Whether a reference's narrow integers wrap in their own dtypes. Otherwise they have 32 bits.
WRAPS: ContextVar[bool] = ContextVar("wraps", default=False)

# Ufuncs go by name, so that SciPy's need no import. Those that the ALU has take its errors.
UFUNC_ULPS = {entry.name: entry.ulps for entry in alu.FUNCTIONS if entry.on_floats}
_EXACT = "positive fabs sign greater greater_equal isfinite isinf isnan"
UFUNC_ULPS |= dict.fromkeys(_EXACT.split(), 0) | dict(square=0.5, reciprocal=0.5, erfc=4, expit=4)
_OF_FLOATS = alu.TRANSCENDENTAL - {"power"} | {"erfc", "expit"}
LOGIC = {
    **dict.fromkeys(("logical_and", "bitwise_and"), np.logical_and),
    **dict.fromkeys(("logical_or", "bitwise_or"), np.logical_or),
    **dict.fromkeys(("logical_not", "invert"), np.logical_not),
}

# These only pick and place the elements of their first argument, and perhaps add zeros.
_MOVEMENT = """reshape transpose swapaxes moveaxis matrix_transpose permute_dims squeeze expand_dims
    ravel copy broadcast_to repeat tile flip roll take take_along_axis tril triu diagonal
    concatenate stack hstack vstack split array_split"""
DATA_MOVEMENT = {getattr(np, name) for name in _MOVEMENT.split()}
DATA_MOVEMENT.add(np.lib.stride_tricks.sliding_window_view)

EXTREMES: dict[object, Callable[..., Interval]] = {
    **dict.fromkeys((np.max, np.amax), partial(bounds.extremum, np.max)),
    **dict.fromkeys((np.min, np.amin), partial(bounds.extremum, np.min)),
}
FILLS: dict[object, int] = {np.zeros_like: 0, np.empty_like: 0, np.ones_like: 1}


def promoted(*operands: Interval | ArrayLike) -> list[Interval]:
    """Tracked and plain operands in one format. A scalar takes that of the float arrays."""
    arrays = [x if isinstance(x, Interval) else np.asarray(x) for x in operands]
    formats = set(map(_format, arrays))
    if any(fmt.is_float for fmt in formats):
        strong = {_format(x) for x in operands if isinstance(x, Interval | np.ndarray)}
        floats = {fmt for fmt in strong if fmt.is_float}
        fmt = floats.pop() if len(floats) == 1 else F32
    elif WRAPS.get() or UINT32 in formats:
        own = {_format(x) for x, y in zip(arrays, operands, strict=True) if type(y) is not int}
        fmt = integer_format(own, python_ints(operands))
    else:
        fmt = formats.pop() if len(formats) == 1 else INT32
    return [
        bounds.converted(x, fmt) if isinstance(x, Interval) else bounds.constant(x, fmt)
        for x in arrays
    ]


def _format(x: Interval | HostArray) -> Format:
    return x.fmt if isinstance(x, Interval) else format_of(x.dtype)


def apply_ufunc(name: str, ufunc: ArrayFunction, *inputs: Interval | ArrayLike) -> Interval:
    result, fmt = _applied(name, ufunc, operands := promoted(*inputs)), operands[0].fmt
    wraps = WRAPS.get() and result.fmt is INT32 and not fmt.is_float and fmt is not BOOL
    return bounds.converted(result, fmt) if wraps else result


def _applied(name: str, ufunc: ArrayFunction, operands: Sequence[Interval]) -> Interval:
    if name in LOGIC and operands[0].fmt is BOOL:
        return bounds.elementwise(LOGIC[name], operands, 0)
    if name not in UFUNC_ULPS:
        if any(not x.is_exact for x in operands):
            raise Untrackable
        exact = bounds.elementwise(ufunc, [replace(x, error=None) for x in operands], 0)
        if exact.fmt.is_float:
            raise Untrackable
        return exact
    if name == "divide" and _divide_evenly(*operands):  # as `np.arange` does with a length
        return bounds.constant(np.asarray(operands[0].value // operands[1].value), F32)
    if name in _OF_FLOATS:
        operands = [x if x.fmt.is_float else bounds.converted(x, F32) for x in operands]
    result = bounds.elementwise(ufunc, operands, UFUNC_ULPS[name])
    if result.error is None:
        return result
    # An interval's endpoints say nothing of a pole, a peak or an equality inside it.
    first, last = operands[0], operands[-1]
    if name in ("divide", "reciprocal"):
        result.error = bounds.unbounded(result.error, bounds.may_be_zero(last.value, last.errors()))
    elif name in ("sin", "cos"):  # a peak inside it is within half the square of its radius
        result.error = np.asarray(result.error + np.square(first.errors()) / 2)
    elif name == "power":
        pole = bounds.may_be_zero(first.value, first.errors()) & (last.value < 0)
        # NaN may become a number: the exponent may round to an integer, or the base to 1.
        may_be_whole = ~(first.value >= 0) & (last.errors() > 0)
        may_be_one = bounds.may_be_zero(first.value - 1, first.errors()) & np.isnan(last.value)
        result.error = bounds.unbounded(result.error, pole | may_be_whole | may_be_one)
    elif name in ("equal", "not_equal"):
        apart = np.subtract(first.value, last.value, dtype=np.float64)
        may_match = bounds.may_be_zero(apart, first.errors() + last.errors())
        result.error = np.asarray(np.maximum(result.error, may_match))
    return result


def _divide_evenly(x: Interval, y: Interval) -> bool:
    are_counts = all(n.fmt is INT32 and n.is_exact and n.value.ndim == 0 for n in (x, y))
    return are_counts and bool(y.value != 0 and x.value % y.value == 0)


def moved(move: Callable[[HostArray], ArrayLike], x: Interval) -> Interval:
    """Pure data movement: the errors go where the values go."""
    error = None if x.error is None else np.asarray(move(x.error))
    return Interval(np.asarray(move(x.value)), error, x.fmt)


def moved_many(
    move: Callable[..., Any], data: Interval | list[Interval]
) -> Interval | list[Interval]:
    """The same for a NumPy function, which may join a list of arrays or split one into a list."""
    parts = promoted(*data) if isinstance(data, list) else promoted(data)
    fmt, is_list, errors = parts[0].fmt, isinstance(data, list), None
    values = move([x.value for x in parts] if is_list else parts[0].value)
    if any(x.error is not None for x in parts):
        errors = move([x.errors() for x in parts] if is_list else parts[0].error)
    if isinstance(values, list):
        return [Interval(x, errors and errors[i], fmt) for i, x in enumerate(values)]
    return Interval(np.asarray(values), None if errors is None else np.asarray(errors), fmt)


# A contraction, its two operands, and how many products each element of the result sums.
Dot = tuple[Contraction, HostArray, HostArray, int]


def _last_axis(contract: Contraction, a: HostArray, b: HostArray) -> Dot:
    return contract, a, b, np.shape(a)[-1]


def _tensordot(
    a: HostArray, b: HostArray, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Dot:
    summed = range(-axes, 0) if isinstance(axes, int) else np.atleast_1d(axes[0])
    return partial(np.tensordot, axes=axes), a, b, math.prod(np.shape(a)[i] for i in summed)


def _einsum(subscripts: str, a: HostArray, b: HostArray, optimize: object = True) -> Dot:
    terms, arrow, kept = subscripts.replace(" ", "").partition("->")
    lengths: dict[str, int] = {}
    for term, shape in zip(terms.split(","), (np.shape(a), np.shape(b)), strict=True):
        head, _, tail = term.partition("...")
        labelled = [*zip(head, shape, strict=False), *zip(tail[::-1], shape[::-1], strict=False)]
        for label, length in labelled:
            if label not in kept if arrow else terms.count(label) > 1:
                lengths[label] = max(length, lengths.get(label, 0))
    return partial(np.einsum, subscripts, optimize=True), a, b, math.prod(lengths.values())


DOTS: dict[object, Callable[..., Dot]] = {
    **{f: partial(_last_axis, f) for f in (np.matmul, np.dot, np.inner)},
    np.tensordot: _tensordot,
    np.einsum: _einsum,
}


def _mean(
    x: HostArray, axis: Axis = None, dtype: object = None, keepdims: bool = False
) -> HostArray:
    wide: HostArray = x.astype(np.float32)
    total: HostArray = np.sum(wide, axis, keepdims=keepdims)
    return total * (total.size / x.size)  # bounds a division too


def _var(
    x: HostArray, axis: Axis = None, dtype: object = None, ddof: int = 0, keepdims: bool = False
) -> HostArray:
    total: HostArray = np.sum(np.square(x - _mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return total * (1 / (x.size // total.size - ddof))


# These are written with other functions, so they take tracked arrays.
COMPOSITES: dict[object, Callable[..., object]] = {
    np.mean: _mean,
    np.var: _var,
    np.std: lambda *args, **kwargs: np.sqrt(_var(*args, **kwargs)),
    np.clip: clip,
    np.round: lambda x: np.rint(x) if format_of(x.dtype).is_float else x,
    np.any: lambda x, *args, **kwargs: np.max(x.astype(bool), *args, **kwargs),
    np.all: lambda x, *args, **kwargs: np.min(x.astype(bool), *args, **kwargs),
    np.astype: lambda x, dtype, copy=True: x.astype(dtype),
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x: x.size,
}
