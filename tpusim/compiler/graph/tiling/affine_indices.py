"""Affine expressions for where a tile starts, in terms known only when the kernel runs.

The symbolic form shows when two tiles are the same, what one is aligned to, and whether it
can pass an edge.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from tpusim.ir import Value
from tpusim.trace.tracer import DuckArray

STREAM = -1  # the grid's last axis, along which a long sum is taken a chunk at a time


class Counter(NamedTuple):
    """The index along a grid axis, which is `STREAM` or a dimension of the fusion's result."""

    axis: int
    most: int


class Given(NamedTuple):
    """A scalar of the graph, clamped."""

    value: Value
    most: int


class Divided(NamedTuple):
    dividend: Index
    divisor: int
    is_remainder: bool


Term = Counter | Given | Divided

# Traces a term, in the body or the index map that is being recorded.
TermTracer = Callable[[Counter | Given], DuckArray]
TERMS: ContextVar[TermTracer] = ContextVar("terms")


@dataclass(frozen=True, slots=True)
class Index:
    offset: int = 0
    terms: tuple[tuple[Term, int], ...] = ()  # each with its factor

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms) if other else self
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return Index(self.offset + other.offset, tuple(x for x in factors.items() if x[1]))

    def __mul__(self, by: int) -> Index:
        if by == 1:
            return self
        return Index(self.offset * by, tuple((term, factor * by) for term, factor in self.terms))

    def __divmod__(self, by: int) -> tuple[Index, Index]:
        whole = Index(self.offset // by, tuple((t, n // by) for t, n in self.terms if n % by == 0))
        rest = Index(self.offset % by, tuple((t, n) for t, n in self.terms if n % by))
        low, high = rest.bounds
        if low // by == high // by:
            return whole + low // by, rest + -(low // by * by)
        unit = math.gcd(rest.multiple, by)
        small = Index(rest.offset // unit, tuple((t, n // unit) for t, n in rest.terms))
        quotient, remainder = (Divided(small, by // unit, side) for side in (False, True))
        return whole + Index(0, ((quotient, 1),)), Index(0, ((remainder, unit),))

    @property
    def multiple(self) -> int:
        """What it is always a multiple of; 0 if it is 0."""
        return math.gcd(self.offset, *(factor for _, factor in self.terms))

    @property
    def bounds(self) -> tuple[int, int]:
        low = high = self.offset
        for term, factor in self.terms:
            first, last = _bounds(term)
            low += factor * (first if factor > 0 else last)
            high += factor * (last if factor > 0 else first)
        return low, high

    def leaves(self) -> Iterator[Counter | Given]:
        for term, _ in self.terms:
            yield from term.dividend.leaves() if isinstance(term, Divided) else (term,)

    def traced(self) -> DuckArray | int:
        return sum((_traced(term) * factor for term, factor in self.terms), self.offset)


def counter(axis: int, count: int) -> Index:
    return Index(0, ((Counter(axis, count - 1), 1),)) if count > 1 else Index()


def given(value: Value, most: int) -> Index:
    if value.constant is not None or not most:
        return Index(min(max(value.constant or 0, 0), most))
    return Index(0, ((Given(value, most), 1),))


def _bounds(term: Term) -> tuple[int, int]:
    if not isinstance(term, Divided):
        return 0, term.most
    if term.is_remainder:
        return 0, term.divisor - 1
    low, high = term.dividend.bounds
    return low // term.divisor, high // term.divisor


def _traced(term: Term) -> DuckArray | int:
    if not isinstance(term, Divided):
        return TERMS.get()(term)
    return divmod(term.dividend.traced(), term.divisor)[term.is_remainder]
