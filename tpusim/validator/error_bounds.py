"""Running error analysis: each true value, with a bound on how far the machine's may be from it.

These are the rules for the vector unit. `dot_bounds` has those for the MXU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Self

import numpy as np

from tpusim.numerics.casts import SMALLEST_NORMAL, cast
from tpusim.numerics.formats import (
    BF16,
    BOOL,
    E2M1,
    F32,
    INT32,
    UINT32,
    Format,
    HostArray,
    format_of,
)
from tpusim.validator.floats import (
    OVERFLOW_TO_NAN,
    finite_abs,
    float_info,
    gamma,
    overflow_limit,
    rounding_bound,
    widened,
)

ArrayFunction = Callable[..., HostArray]
Axis = int | tuple[int, ...] | None


@dataclass
class Interval:
    """The machine holds `value` ± `error`. If that range overflows, the machine may have too."""

    value: HostArray  # float64, int64 or bool
    error: HostArray | None  # None if exact; infinite where the machine may hold anything, even NaN
    fmt: Format

    @property
    def is_exact(self) -> bool:
        return self.error is None or not self.error.any()

    def errors(self) -> HostArray:
        return np.broadcast_to(0.0, self.value.shape) if self.error is None else self.error

    def magnitude(self) -> HostArray:
        """An upper bound on the machine's |value|. Infinities and NaN count as zero."""
        size = finite_abs(self.value)
        return size if self.error is None else np.asarray(size + self.error)

    def rounded(self, fmt: Format) -> "Interval":
        """With room in its bound for one more rounding."""
        error = self.errors() + rounding_bound(self.magnitude(), fmt)
        return Interval(self.value, np.asarray(error), fmt)

    def flushable(self) -> Self:
        """As an operand of arithmetic, which reads a subnormal as zero."""
        if self.fmt not in (F32, BF16):
            return self
        size = np.abs(self.value)
        if not (tiny := (size < SMALLEST_NORMAL) & (size > 0)).any():
            return self
        return replace(self, error=np.maximum(self.errors(), np.where(tiny, size, 0)))

    def guard_overflow(self) -> Self:
        """With no bound where it may have overflowed, for rules that cannot follow that."""
        if self.error is None or not self.fmt.is_float:
            return self
        may_overflow = self.magnitude() >= overflow_limit(self.fmt)
        return replace(self, error=unbounded(self.error, may_overflow))


Arrays = Sequence[HostArray]
Intervals = Sequence[Interval]


def exact(array: HostArray) -> Interval:
    return Interval(widened(array), None, format_of(array.dtype))


def constant(array: HostArray, fmt: Format) -> Interval:
    """A value from outside the machine, which holds the nearest that `fmt` has."""
    if not fmt.is_float:
        return Interval(widened(array), None, fmt)
    value = array.astype(np.float64)
    nearest = value.astype(np.float32) if fmt is F32 else cast(value, fmt)
    distance = np.abs(nearest.astype(np.float64) - value)
    return Interval(value, finite_abs(distance) if (distance > 0).any() else None, fmt)


def unbounded(error: HostArray, where: HostArray) -> HostArray:
    return np.where(where, np.inf, error) if np.any(where) else np.asarray(error)


def may_be_zero(value: HostArray, error: HostArray) -> HostArray:
    """Where an inexact value's range reaches zero, so that its sign is uncertain."""
    return (error > 0) & (error >= np.abs(value))


def converted(x: Interval, fmt: Format) -> Interval:
    """The machine's cast. Only an exact value rounds reproducibly; any other widens its bound."""
    if fmt is x.fmt:
        return x
    if fmt is BOOL:
        x = x.flushable()
        error = None if x.error is None else np.asarray(may_be_zero(x.value, x.error), np.float64)
        return Interval(np.asarray(x.value != 0), error, BOOL)
    if not fmt.is_float:
        if x.fmt.is_float:
            low, high = fmt.wide.minimum, fmt.wide.maximum
            x = monotone(lambda v: np.nan_to_num(v).clip(low, high).astype(fmt.wide.dtype), [x])
        return Interval(x.value.astype(fmt.dtype).astype(np.int64), x.error, fmt)
    if not x.fmt.is_float:
        floats = constant(x.value, F32)
        x = floats if x.is_exact else replace(floats, error=x.error).rounded(F32)
    if fmt is F32:
        return replace(x.guard_overflow(), fmt=F32)
    if x.is_exact:
        return Interval(widened(cast(x.value, fmt)), None, fmt)
    if fmt in OVERFLOW_TO_NAN:
        x = replace(x, value=np.where(np.isinf(x.value), np.nan, x.value))
    return replace(x, value=saturated(x.value, fmt)).guard_overflow().rounded(fmt)


def saturated(value: HostArray, fmt: Format) -> HostArray:
    """E2M1 has neither an infinity nor a NaN to overflow to."""
    largest = float(float_info(fmt).max)
    return np.asarray(value.clip(-largest, largest)) if fmt is E2M1 else value


def word_format(operands: Intervals) -> Format:
    """Of arithmetic on integers."""
    return UINT32 if any(x.fmt is UINT32 for x in operands) else INT32


def monotone(function: ArrayFunction, operands: Intervals) -> Interval:
    """`function`, unrounded. Its extremes must lie at the ends of its operands' intervals."""
    value = np.asarray(function(*(x.value for x in operands)))
    fmt = format_of(value.dtype)
    if fmt in (INT32, UINT32):
        fmt = word_format(operands) if fmt is INT32 else fmt
        value = value.astype(fmt.dtype).astype(np.int64)
    if all(x.error is None for x in operands):
        return Interval(value, None, fmt)
    corners = product(*map(_endpoints, operands))
    error = reduce(np.maximum, (_distance(function(*corner), value) for corner in corners))
    return Interval(value, np.asarray(error), fmt)


def _endpoints(x: Interval) -> list[HostArray]:
    if x.error is None:
        return [x.value]
    ends = [x.value - x.error, x.value + x.error]
    if x.fmt.is_float and not (size := x.magnitude()).max(initial=0) < overflow_limit(x.fmt):
        overflowed = cast(np.copysign(np.inf, x.value), x.fmt).astype(np.float64)
        ends.append(np.where(size >= overflow_limit(x.fmt), overflowed, x.value))
    return ends


def _distance(found: HostArray, value: HostArray) -> HostArray:
    distance: HostArray = np.abs(np.subtract(found, value, dtype=np.float64))
    if np.isfinite(distance.max(initial=0)):
        return distance
    same = (found == value) | (np.isnan(found) & np.isnan(value))
    # An overflow that `value` itself shows needs no room in the bound.
    same |= np.isinf(found) & (np.sign(found) * value >= np.finfo(np.float32).max)
    return np.where(same, 0, unbounded(distance, np.isnan(distance)))


def elementwise(function: ArrayFunction, operands: Intervals, ulps: float) -> Interval:
    """An op that is good to `ulps` in f32, and rounds again if its operands are narrower."""
    formats = {x.fmt for x in operands if x.fmt.is_float}
    result = monotone(function, [x.flushable() for x in operands])
    for x in operands:
        if x.error is not None:
            result.error = unbounded(result.errors(), np.isinf(x.error))
    if not result.fmt.is_float:
        return result
    if ulps:
        error = result.errors() + 2 * ulps * rounding_bound(result.magnitude(), F32)
        result = Interval(result.value, np.asarray(error), F32)
    fmt = formats.pop() if len(formats) == 1 else F32
    return result.rounded(fmt) if ulps and fmt is not F32 else replace(result, fmt=fmt)


def selected(condition: Interval, x: Interval, y: Interval) -> Interval:
    """`np.where`. The side not chosen counts only where the condition itself is uncertain."""
    value = np.where(condition.value, x.value, y.value)
    if condition.is_exact and x.error is None and y.error is None:
        return Interval(value, None, x.fmt)
    error = np.where(condition.value, x.errors(), y.errors())
    error = np.broadcast_to(error, value.shape).copy()
    if not condition.is_exact:
        either = _distance(x.value, y.value) + np.maximum(x.errors(), y.errors())
        error = np.where(condition.errors() > 0, either, error)
    return Interval(value, error, x.fmt)


def extremum(function: ArrayFunction, x: Interval, axis: Axis, keepdims: bool) -> Interval:
    """`np.max` or `np.min`."""
    result = monotone(lambda value: function(value, axis, keepdims=keepdims), [x.flushable()])
    if x.error is not None:
        has_no_bound = np.any(np.isinf(x.error), axis, keepdims=keepdims)
        result.error = unbounded(result.errors(), has_no_bound)
    return replace(result, fmt=x.fmt)


def summed(x: Interval, axis: Axis, keepdims: bool, depth: float) -> Interval:
    """A sum in f32 or int32, in any order that takes no term through over `depth` additions."""
    x = x.guard_overflow().flushable()
    value = np.asarray(np.sum(x.value, axis, keepdims=keepdims))
    propagated = np.asarray(np.sum(x.errors(), axis, keepdims=keepdims))
    if not x.fmt.is_float:
        fmt = x.fmt.wide
        return Interval(widened(value.astype(fmt.dtype)), None if x.is_exact else propagated, fmt)
    size = np.sum(x.magnitude(), axis, keepdims=keepdims)
    additions = max(x.value.size // max(value.size, 1) - 1, 0)
    flushed = np.minimum(additions * SMALLEST_NORMAL, size)  # from subnormal partial sums
    own = gamma(min(additions, depth)) * size + flushed
    return accumulated(value, propagated + own, size)


def summed_bags(x: Interval, sizes: HostArray) -> Interval:
    """The f32 sum of each run of `sizes` rows, in any order. Each term may round once more."""
    x, bags = x.guard_overflow(), np.repeat(np.arange(len(sizes)), sizes)
    value, propagated, size = totals = np.zeros((3, len(sizes), *x.value.shape[1:]))
    for total, terms in zip(totals, (x.value, x.errors(), x.magnitude()), strict=True):
        np.add.at(total, bags, terms)
    return accumulated(value, propagated + gamma(int(sizes.max(initial=0))) * size, size)


def accumulated(value: HostArray, error: HostArray, size: HostArray) -> Interval:
    """An f32 sum whose terms' magnitudes add up to `size`.

    It has no bound where a partial sum may overflow in a way that the total does not show.
    """
    limit = overflow_limit(F32)
    if not size.max(initial=0) + error.max(initial=0) < limit:
        total = finite_abs(value)
        with_total, against_total = (size + total) / 2 + error, (size - total) / 2 + error
        hidden = (against_total >= limit) | (with_total >= limit) & (total + error < limit)
        hidden |= np.isinf(value) & (size + error >= limit)
        error = unbounded(error, hidden & ~np.isnan(value) | np.isnan(error))
    return Interval(value, np.asarray(error), F32)
