"""Partitions a kernel's grid among cores, and among the threads that compute its values."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

import numpy as np

from tpusim.ir import Kernel


@dataclass(frozen=True)
class Span:
    """`steps` consecutive steps from step `first`, with the split axis held to `low:high`."""

    first: int
    steps: int
    low: int = 0
    high: int = 0

    def arguments(self, kernel: Kernel) -> list[int]:
        """The values of the pipelined program's parameters."""
        return [self.steps, self.low, self.high, *self.indices(kernel, 0)]

    def step_of(self, kernel: Kernel, indices: tuple[int, ...]) -> int | None:
        """Which of the span's steps has these grid indices, if any has."""
        grid, lows = self._box(kernel)
        if len(indices) != len(grid):
            return None
        step = 0
        for index, size, low in zip(indices, grid, lows, strict=True):
            if not low <= index < low + size:
                return None
            step = step * size + index - low
        return step - self.first if 0 <= step - self.first < self.steps else None

    def _box(self, kernel: Kernel) -> tuple[list[int], list[int]]:
        """The sizes and the first indices of the part of the grid that the span's steps count."""
        sizes, lows, axis = list(kernel.grid), [0] * len(kernel.grid), split_axis(kernel)
        if axis is not None:
            sizes[axis], lows[axis] = self.high - self.low, self.low
        return sizes, lows

    def indices(self, kernel: Kernel, step: int) -> tuple[int, ...]:
        """The grid indices of the span's step number `step`."""
        grid, lows = self._box(kernel)
        found = np.unravel_index(self.first + min(step, self.steps - 1), grid)
        return tuple(int(index) + low for index, low in zip(found, lows, strict=True))


def _leading_groups(kernel: Kernel) -> int:
    """How many independent runs of steps the leading parallel axes make."""
    axes = zip(kernel.grid, kernel.parallel, strict=True)
    return math.prod(size for size, _ in takewhile(lambda axis: axis[1] or axis[0] == 1, axes))


def split_axis(kernel: Kernel) -> int | None:
    """The inner axis that is split among cores, if no leading axis is parallel."""
    if _leading_groups(kernel) > 1:
        return None
    axes = enumerate(zip(kernel.grid, kernel.parallel, strict=True))
    return next((axis for axis, (size, parallel) in axes if parallel and size > 1), None)


def _shares(count: int, parts: int) -> list[tuple[int, int]]:
    parts = min(parts, count)
    return list(pairwise(-(-count * part // parts) for part in range(parts + 1)))


def core_spans(kernel: Kernel, cores: int) -> list[Span]:
    """A span for each core that has work."""
    steps, axis = math.prod(kernel.grid), split_axis(kernel)
    if axis is None:
        return subdivide(kernel, Span(0, steps), cores)
    each = steps // kernel.grid[axis]
    return [Span(0, each * (hi - lo), lo, hi) for lo, hi in _shares(kernel.grid[axis], cores)]


def subdivide(kernel: Kernel, span: Span, parts: int) -> list[Span]:
    """Cut a span where a leading parallel index changes."""
    group = math.prod(kernel.grid) // _leading_groups(kernel)
    if span.steps <= group:
        return [span]
    return [
        replace(span, first=span.first + lo * group, steps=(hi - lo) * group)
        for lo, hi in _shares(span.steps // group, parts)
    ]
