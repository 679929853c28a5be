"""Finds the sizes that a program takes for its tile keywords, by tracing it with each.

A trace can take seconds, and far longer with absurd tiles. So the probes move outwards from the
program's own sizes, the most promising first, and can stop at any point.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tpusim.ir import Kernel
from tpusim.memory.layout import LANES, ceil_div

Sizes = dict[str, int]  # by keyword

_MAX_PADDING = 1.03  # worth paying for a size that is no power of two


class Traced(NamedTuple):
    kernels: list[Kernel]
    digest: str
    fits: bool  # whether its blocks and scratch fit in VMEM


class Prober:
    """Traces each choice of keywords once."""

    def __init__(self, trace: Callable[[Sizes], Traced], defaults: Sizes) -> None:
        self._trace, self._defaults = trace, defaults
        self._known: dict[frozenset[tuple[str, int]], Traced | None] = {}
        self.problems: list[Exception] = []

    @property
    def count(self) -> int:
        return len(self._known)

    def __call__(self, params: Sizes) -> Traced | None:
        key = frozenset((self._defaults | params).items())
        if key not in self._known:
            try:
                self._known[key] = self._trace(params)
            except Exception as problem:  # a kernel refuses a size with an assert, or an Error
                self._known[key] = None
                self.problems.append(problem)
        return self._known[key]


@dataclass(eq=False)
class Axis:
    """What is known of one keyword's sizes."""

    name: str
    start: int  # the program's own size, or a guess
    accepted: dict[int, Traced] = field(default_factory=dict)
    refused: set[int] = field(default_factory=set)

    @property
    def distinct(self) -> dict[str, int]:
        """The smallest size that gives each kernel, by the kernel's digest, in rising order."""
        found: dict[str, int] = {}
        for size in sorted(self.accepted):
            found.setdefault(self.accepted[size].digest, size)
        return found

    def probe(self, trace: Prober, base: Sizes, keywords: Iterable[str], size: int) -> None:
        traced = trace(base | {self.name: size})
        # One keyword may have to divide another, so a size gets a second try with all alike.
        if traced is None and size >= self.start // 8:
            traced = trace(dict.fromkeys(keywords, size))
            blocks = (x.block_sizes for k in traced.kernels for x in k.operands) if traced else ()
            traced = traced if any(size in block for block in blocks) else None
        if traced and _tiles_well(traced.kernels, size):
            self.accepted[size] = traced
        else:
            self.refused.add(size)

    def ranked(self, sizes: Iterable[int], *, is_frugal: bool) -> list[tuple[float, int]]:
        """The sizes still worth a probe, each after a score that is low if it is promising."""
        distinct = list(self.distinct.values())
        top = max((size for size in distinct if self.accepted[size].fits), default=None)
        centre = min(self.start, top or min(self.accepted, default=self.start))
        # A program cuts a size that is too large down to the whole dimension.
        most = distinct[-1] if distinct and distinct[-1] < max(self.accepted) else math.inf
        # Below two powers of two that it refuses, it takes nothing.
        below = sorted(x for x in self.refused if is_power_of_two(x) and x < min(distinct or [0]))
        least = below[-2] if len(below) > 1 else 0
        if is_frugal and top:
            least = max(least, min(top // 16, centre // 2))

        def score(size: int) -> float:
            octaves = math.log2(size / centre)
            is_too_large = any(size > x and not self.accepted[x].fits for x in distinct)
            is_odd = not is_power_of_two(size) and size != self.start
            return max(octaves, -2.5 * octaves) + 3 * is_odd + 8 * is_too_large

        untried = (x for x in sizes if x not in self.accepted and x not in self.refused)
        return sorted((score(size), size) for size in untried if least <= size <= most)


def probe_sizes(
    trace: Prober, base: Sizes, starts: dict[str, int | None], sizes: list[int], budget: int | None
) -> list[Axis]:
    """`starts` has the program's own sizes, where known. A `budget` limits the traces."""
    axes = [Axis(name, start or min(LANES, sizes[-1])) for name, start in starts.items()]
    needed = sum(3 if start else 8 for start in starts.values())
    limit = math.inf if budget is None else trace.count + max(2 * budget, needed)
    while trace.count < limit:
        choices = [
            (score, len(axis.accepted), number, size)
            for number, axis in enumerate(axes)
            for score, size in axis.ranked({*sizes, axis.start}, is_frugal=budget is not None)[:1]
        ]
        if not choices:
            break
        *_, number, size = min(choices)
        axes[number].probe(trace, base, starts, size)
    return axes


def _tiles_well(kernels: list[Kernel], size: int) -> bool:
    for kernel in kernels:
        for operand in kernel.operands:
            for whole, block in zip(operand.array.type.shape, operand.block_sizes, strict=True):
                if block != size or whole % size == 0:
                    continue
                blocks = ceil_div(whole, size)
                # A grid of `whole // size` drops the tail, and would win by doing less.
                if blocks not in kernel.grid and blocks - 1 in kernel.grid:
                    return False
                if not is_power_of_two(size) and blocks * size > _MAX_PADDING * whole:
                    return False
    return True


def is_power_of_two(size: int) -> bool:
    return size.bit_count() == 1
