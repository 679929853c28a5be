"""The error bound of a dot: operands as the MXU rounds them, and the depth of its sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpusim.numerics.casts import SMALLEST_NORMAL, cast
from tpusim.numerics.formats import BF16, F32, INT32, Format
from tpusim.validator.error_bounds import (
    Array,
    Bounded,
    accumulated,
    converted,
    finite_part,
    gamma,
    may_be_zero,
    overflow_limit,
    settled,
    unbounded,
    widened,
)

Contraction = Callable[[Array, Array], Array]

_SHORTEST_BLOCK = 128  # of K, in a kernel


class Precision(NamedTuple):
    terms: int  # of bf16, for an f32 operand
    dots: int
    dropped: float  # bounds the products left out, relative to |a||b|
    growth: float  # bounds the sum of the terms' products' magnitudes, likewise


# Each term is at most 2**-8 of the one before.
PRECISIONS = {
    "default": Precision(1, 1, 0.0, 1.0),
    "high": Precision(2, 3, 2.0**-16, 1.02),
    "highest": Precision(3, 6, 2 * 2.0**-24 + 2.0**-32, 1.02),
}


@dataclass
class Mxu:
    """What the bound needs to know of the machine, and what a reference has had it round."""

    pass_rows: int
    precision: Precision
    sum_depth: float = math.inf  # of the program's sums on the vector unit
    has_rounded: bool = False  # an exact value
    has_cast: bool = False  # one, because the reference said so
    formats: set[Format] = field(default_factory=set)  # to which the reference rounds its results

    def relative_error(self, length: int, *, both_split: bool = True) -> float:
        """The error of a dot of `length` products, over the sum of their magnitudes."""
        passes, blocks = -(-length // self.pass_rows), -(-length // _SHORTEST_BLOCK)
        depth = min(length, self.pass_rows) + passes + blocks + self.precision.dots
        return self.precision.growth * (gamma(depth) + both_split * self.precision.dropped)

    def underflow_error(self, length: int) -> float:
        return 2 * SMALLEST_NORMAL * length * self.precision.dots

    def held(self, value: Array) -> Array:
        """The sum of an exact operand's bf16 terms."""
        whole = value.astype(np.float32)
        total = cast(cast(whole, BF16), F32)
        for _ in range(1, self.precision.terms):
            total += cast(cast(np.where(np.isfinite(total), whole - total, 0), BF16), F32)
        if np.array_equal(total, whole) or np.array_equal(total, whole, equal_nan=True):
            return value
        self.has_rounded = True
        return widened(total)

    def dot(self, contract: Contraction, a: Bounded, b: Bounded, length: int) -> Bounded:
        if not (a.fmt.is_float or b.fmt.is_float):
            return integer_dot(contract, a, b, length)
        relative = self.relative_error(length, both_split=a.fmt is F32 and b.fmt is F32)
        a, b = self._operand(a), self._operand(b)
        size = _size(contract, a, b, length)
        error = size * relative
        error += self.underflow_error(length)
        if not (a.is_exact and b.is_exact):
            error = error + _carried(contract, a, b)
        size *= self.precision.growth  # the high terms may overflow where the whole does not
        return accumulated(np.asarray(contract(a.value, b.value)), error, size)

    def _operand(self, x: Bounded) -> Bounded:
        wide = converted(x, F32)
        if wide.is_exact:
            is_held = x.fmt.itemsize < 4
            return Bounded(wide.value if is_held else self.held(wide.value), None, F32)
        if x.fmt.itemsize < 4:
            return wide
        size = wide.magnitude()
        flushed = np.minimum(size, SMALLEST_NORMAL)
        error = wide.errors() + size * 2.0 ** (-8 * self.precision.terms) + flushed
        return settled(Bounded(wide.value, np.asarray(error), BF16))


def integer_dot(contract: Contraction, a: Bounded, b: Bounded, length: int) -> Bounded:
    """An exact dot that wraps as int32 does."""
    if _largest(a.value) * _largest(b.value) * length < 2**53:  # then BLAS is exact, and fast
        value = contract(a.value.astype(np.float64), b.value.astype(np.float64))
    else:
        value = contract(a.value.astype(np.int64), b.value.astype(np.int64))
    wrapped = widened(np.asarray(value).astype(np.int64).astype(np.int32))
    return Bounded(wrapped, None if a.is_exact and b.is_exact else _carried(contract, a, b), INT32)


def _largest(array: Array) -> float:
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def _size(contract: Contraction, a: Bounded, b: Bounded, length: int) -> Array:
    """The sum of the finite products' magnitudes."""
    if a.error is None and b.error is None:
        # A bound needs few digits, so where float32 cannot overflow it saves half the time.
        left, right = (finite_part(np.abs(x.value, dtype=np.float32)) for x in (a, b))
        slack = 1 + 2 * gamma(length)
        if float(left.max(initial=0)) * float(right.max(initial=0)) * length * slack < (
            overflow_limit(F32)
        ):
            return np.asarray(np.multiply(contract(left, right), slack, dtype=np.float64))
    return np.asarray(contract(a.magnitude(), b.magnitude()))


def _carried(contract: Contraction, a: Bounded, b: Bounded) -> Array:
    """What the operands' own errors do to the result."""
    error = _carried_from(contract, a, b) + _carried_from(lambda x, y: contract(y, x), b, a)
    return unbounded(error, np.isnan(error))


def _carried_from(contract: Contraction, x: Bounded, other: Bounded) -> Array:
    if x.is_exact:
        return np.zeros(())
    error = contract(x.errors(), other.magnitude())
    if (infinite := np.isinf(other.value)).any():  # times a number of unknown sign
        doubtful = may_be_zero(x.value, x.errors())
        error = unbounded(error, contract(doubtful * 1.0, infinite * 1.0) > 0)
    return error
