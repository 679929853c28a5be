"""Reductions and scans, by a function that the machine has or by any other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpusim.ir import ops
from tpusim.numerics.formats import BOOL, INT8
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, concatenate, reshape, transpose
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Traced

# Of a list of left operands and a list of right ones, all of one shape, element by element.
Combine = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
# That, or the name of a ufunc to apply to each pair: add, multiply, maximum, bitwise_or, ...
Reducer = str | Combine

_REDUCTIONS: dict[str, Any] = dict(add=np.sum, multiply=np.prod, maximum=np.max, minimum=np.min)
_ON_BOOLS = dict(add="maximum", bitwise_or="maximum", multiply="minimum", bitwise_and="minimum")
_NARROW_RANGES = {BOOL: (0, 1), INT8: (-128, 127)}
SHORT_SCAN = 32  # up to this length a scan is one sliding window, and past it log2(n) steps


def native(reducer: Reducer, x: Any) -> str | None:
    """The graph's own fold that is the same as `reducer` on `x`, if it has one."""
    if not isinstance(reducer, str):
        return None
    name = _ON_BOOLS.get(reducer, reducer) if x.type.format is BOOL else reducer
    return name if name in _REDUCTIONS else None


def combining(reducer: Reducer) -> Combine:
    """`reducer` as a function whose results all have its operands' shape."""

    def combine(lefts: Sequence[Any], rights: Sequence[Any]) -> list[Any]:
        if not isinstance(reducer, str):
            return [broadcast_to(result, lefts[0].shape) for result in reducer(lefts, rights)]
        ufuncs = (getattr(np, native(reducer, x) or reducer) for x in lefts)
        return [ufunc(x, y) for ufunc, x, y in zip(ufuncs, lefts, rights, strict=True)]

    return combine


def neutral(function: str, x: Any) -> Any:
    """The identity of `function`, within the range of the format of `x`."""
    low, high = _NARROW_RANGES.get(x.type.format, (-np.inf, np.inf))
    return min(max(ops.identity(function, x.dtype), low), high)


def is_identity(initial: Any, function: str, x: Any) -> bool:
    """Whether folding `initial` into `x` is known to change nothing. `None` says that it is so."""
    if initial is None or isinstance(initial, Traced):
        return initial is None
    return bool(float(initial) == neutral(function, x))


def reduce(
    operands: Sequence[Any], initials: Sequence[Any], reducer: Reducer, axes: Sequence[int]
) -> list[Any]:
    """Each initial value is folded in once. A function meets its operands in their order."""
    xs = list(map(as_array, operands))
    if len(xs) == 1 and (function := native(reducer, xs[0])):
        (x,), (initial,) = xs, initials
        folded = _REDUCTIONS[function](x.astype(x.type.format.wide), axis=tuple(axes))
        return [with_initial(folded, initial, function, x)]
    combine, kept = combining(reducer), [i for i in range(xs[0].ndim) if i not in axes]
    shape = [xs[0].shape[axis] for axis in kept]
    count = math.prod(xs[0].shape[axis] for axis in axes)
    xs = [reshape(transpose(x, [*sorted(axes), *kept]), (count, *shape)) for x in xs]
    while (count := len(xs[0])) > 1:
        pairs = combine([x[: count - 1 : 2] for x in xs], [x[1::2] for x in xs])
        odd = zip(pairs, xs, strict=True)
        xs = [concatenate([pair, x[-1:]]) if count % 2 else pair for pair, x in odd]
    return list(combine([broadcast_to(first, shape) for first in initials], [x[0] for x in xs]))


def extreme(x: Any, indices: Any, function: str, axes: Sequence[int]) -> list[Any]:
    """The maximum or the minimum, which a NaN always is, and the least index that goes with it."""
    best = _REDUCTIONS[function](x, axis=tuple(axes), keepdims=True)
    found = np.where((x == best) | (x != x), indices, neutral("minimum", indices))
    return [np.squeeze(best, tuple(axes)), np.min(found, axis=tuple(axes)).astype(indices.dtype)]


def with_initial(folded: Any, initial: Any, function: str, x: Any) -> Any:
    """Finish a fold of `x` that was made in 32 bits."""
    if not is_identity(initial, function, x):
        folded = getattr(np, function)(as_array(initial).astype(folded.dtype), folded)
    return folded.astype(x.dtype)


def cumulative(x: Any, function: str, axis: int, reverse: bool = False) -> Any:
    """A running add, multiply, maximum, minimum or logaddexp, in 32 bits."""
    x = as_array(x)
    size, running = x.shape[axis], x.astype(x.type.format.wide)

    def edges(before: int, after: int) -> list[tuple[int, int]]:
        pair = (after, before) if reverse else (before, after)
        return [pair if i == axis else (0, 0) for i in range(x.ndim)]

    if function in _REDUCTIONS and size <= SHORT_SCAN:
        window = [size if i == axis else 1 for i in range(x.ndim)]
        running = hlo.reduce_window(running, function, window, [1] * x.ndim, edges(size - 1, 0))
        return running.astype(x.dtype)
    fold = _logaddexp if function == "logaddexp" else getattr(np, function)
    fill = ops.identity("maximum" if function == "logaddexp" else function, x.dtype)
    for step in range((size - 1).bit_length()):
        running = fold(hlo.pad(running, fill, edges(2**step, -(2**step))), running)
    return running.astype(x.dtype)


def _logaddexp(x: Any, y: Any) -> Any:
    return np.maximum(x, y) + np.log1p(np.exp(np.where(x == y, 0, -abs(x - y))))
