"""The error bound of a dot: operands as the MXU rounds them, and the depth of its sums."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpusim.numerics.casts import SMALLEST_NORMAL, cast, flushed
from tpusim.numerics.formats import BF16, F32, Format, HostArray
from tpusim.validator.error_bounds import (
    Interval,
    accumulated,
    converted,
    may_be_zero,
    unbounded,
    word_format,
)
from tpusim.validator.floats import finite_part, gamma, is_split, overflow_limit, widened

Contraction = Callable[[HostArray, HostArray], HostArray]

_SHORTEST_BLOCK = 128  # of K, in a kernel


class Precision(NamedTuple):
    terms: int  # of bf16, for an f32 operand
    dots: int  # of one term by another
    dropped: float  # bounds the products left out, relative to |a||b|
    growth: float  # bounds the sum of the terms' products' magnitudes, likewise


# Each term is at most 2**-8 of the one before.
PRECISIONS = {
    "default": Precision(1, 1, 0.0, 1.0),
    "high": Precision(2, 3, 2.0**-16, 1.02),
    "highest": Precision(3, 6, 2 * 2.0**-24 + 2.0**-32, 1.02),
}


@dataclass
class MxuModel:
    """The MXU's error model. During a check it also records what the reference had rounded."""

    pass_rows: int
    precision: Precision
    sum_depth: float = math.inf  # of the program's sums on the vector unit
    # For a reference that cannot be tracked: the inputs that feed a dot, and the largest K.
    dot_inputs: Collection[int] = ()
    dot_length: int = 0
    has_rounded: bool = False  # whether an exact value was changed, by the MXU or a cast
    has_cast: bool = False  # whether by a cast that the reference spells out
    formats: set[Format] = field(default_factory=set)  # to which the reference rounds its results

    def relative_error(self, length: int, *, both_split: bool = True) -> float:
        """The error of a dot of `length` products, over the sum of their magnitudes."""
        passes, blocks = -(-length // self.pass_rows), -(-length // _SHORTEST_BLOCK)
        depth = min(length, self.pass_rows) + passes + blocks + self.precision.dots
        return self.precision.growth * (gamma(depth) + both_split * self.precision.dropped)

    def underflow_error(self, length: int) -> float:
        return 2 * SMALLEST_NORMAL * length * self.precision.dots

    def round_operand(self, value: HostArray) -> HostArray:
        """An exact f32 operand as the MXU sees it: the sum of its bf16 terms."""
        operand = value.astype(np.float32)
        total = cast(cast(operand, BF16), F32)
        for _ in range(1, self.precision.terms):
            total += cast(cast(np.where(np.isfinite(total), operand - total, 0), BF16), F32)
        if np.array_equal(total, operand) or np.array_equal(total, operand, equal_nan=True):
            return value
        self.has_rounded = True
        return widened(total)

    def dot(self, contract: Contraction, a: Interval, b: Interval, length: int) -> Interval:
        if not (a.fmt.is_float or b.fmt.is_float):
            return integer_dot(contract, a, b, length)
        relative = self.relative_error(length, both_split=is_split(a.fmt) and is_split(b.fmt))
        a, b = self._operand(a), self._operand(b)
        size = _magnitude_sum(contract, a, b, length)
        error = size * relative
        error += self.underflow_error(length)
        if not (a.is_exact and b.is_exact):
            error = error + _propagated_error(contract, a, b)
        size *= self.precision.growth  # the high terms may overflow where the whole does not
        return accumulated(np.asarray(contract(a.value, b.value)), error, size)

    def _operand(self, x: Interval) -> Interval:
        wide = converted(x, F32)
        if wide.is_exact:
            value = self.round_operand(wide.value) if is_split(x.fmt) else flushed(wide.value)
            return Interval(value, None, F32)
        if not is_split(x.fmt):
            return wide
        size = wide.magnitude()
        underflow = np.minimum(size, SMALLEST_NORMAL)
        error = wide.errors() + size * 2.0 ** (-8 * self.precision.terms) + underflow
        return Interval(wide.value, np.asarray(error), BF16).guard_overflow()


def integer_dot(contract: Contraction, a: Interval, b: Interval, length: int) -> Interval:
    """An exact dot that wraps at 32 bits."""
    if _largest(a.value) * _largest(b.value) * length < 2**53:  # then BLAS is exact, and fast
        value = contract(a.value.astype(np.float64), b.value.astype(np.float64))
    else:
        value = contract(a.value.astype(np.int64), b.value.astype(np.int64))
    fmt = word_format([a, b])
    wrapped = widened(np.asarray(value).astype(np.int64).astype(fmt.dtype))
    error = None if a.is_exact and b.is_exact else _propagated_error(contract, a, b)
    return Interval(wrapped, error, fmt)


def _largest(array: HostArray) -> float:
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def _magnitude_sum(contract: Contraction, a: Interval, b: Interval, length: int) -> HostArray:
    """The sum of the finite products' magnitudes."""
    if a.error is None and b.error is None:
        # A bound needs few digits, so where float32 cannot overflow it saves half the time.
        left, right = (finite_part(np.abs(x.value, dtype=np.float32)) for x in (a, b))
        slack = 1 + 2 * gamma(length)
        largest = float(left.max(initial=0)) * float(right.max(initial=0))
        if largest * length * slack < overflow_limit(F32):
            return np.asarray(np.multiply(contract(left, right), slack, dtype=np.float64))
    return np.asarray(contract(a.magnitude(), b.magnitude()))


def _propagated_error(contract: Contraction, a: Interval, b: Interval) -> HostArray:
    """The error that the operands' own errors cause in the result."""
    error = _propagated_from(contract, a, b) + _propagated_from(lambda x, y: contract(y, x), b, a)
    return unbounded(error, np.isnan(error))


def _propagated_from(contract: Contraction, x: Interval, other: Interval) -> HostArray:
    if x.is_exact:
        return np.zeros(())
    error = contract(x.errors(), other.magnitude())
    if (infinite := np.isinf(other.value)).any():  # times a number of unknown sign
        unknown_sign = may_be_zero(x.value, x.errors())
        error = unbounded(error, contract(unknown_sign * 1.0, infinite * 1.0) > 0)
    return error
