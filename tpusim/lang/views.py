"""Strided, reshaped and bitcast windows: the same memory, seen as another array.

Each of these gives a window that covers all of a new `View`. Where the old window started is kept
in up to two leading axes that are dropped: one counts the buffer's rows, and one its columns.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.ir import Shape, Space, View, Window
from tpusim.ir.builder import constant
from tpusim.ir.types import row_major
from tpusim.memory.layout import MAX_RANK
from tpusim.numerics.formats import Format
from tpusim.trace.tracer import Array


class _Term(NamedTuple):
    """Adds `steps * stride` elements to where a view starts. The steps are at most `most`."""

    steps: Array
    most: int
    stride: int


def strided(window: Window, steps: Sequence[int]) -> Window:
    """Every `steps[i]`th element along each kept axis, from the first."""
    sizes = [(size - 1) // step + 1 for size, step in zip(window.type.shape, steps, strict=True)]
    strides = [stride * step for stride, step in zip(_kept_strides(window), steps, strict=True)]
    return _viewed(window, _offset(window), Shape(sizes, window.type.format), strides)


def reshaped(window: Window, shape: tuple[int, ...]) -> Window:
    """As NumPy reshapes without a copy: axes merge only where their strides allow it."""
    if window.lengths:
        raise Error("a slice whose size is traced cannot be reshaped; reshape first, then slice")
    old = [
        pair for pair in zip(window.type.shape, _kept_strides(window), strict=True) if pair[0] > 1
    ]
    strides: list[int] = []
    left, stride = 1, 1  # of a run of old axes that are evenly spaced
    for size in reversed(shape):
        while left % size:
            length, step = old.pop()
            if left > 1 and step != left * stride:
                raise Error(
                    f"this {window.type} of {window.buffer.name} is not contiguous, so it cannot "
                    f"be reshaped to {shape}; reshape first, then slice"
                )
            left, stride = left * length, stride if left > 1 else step
        strides.append(stride)
        left, stride = left // size, stride * size
    if shape and shape[-1] > 1 and strides[0] != 1:
        raise Error(f"a column of {window.buffer.name} cannot be reshaped to a row; load it first")
    return _viewed(window, _offset(window), Shape(shape, window.type.format), strides[::-1])


def bitcast(window: Window, fmt: Format) -> tuple[Window, Array | bool]:
    """Rows are packed together or taken apart, as on a TPU. Also gives whether the window starts
    at a whole row of the new format."""
    old, columns = window.type.format, window.buffer.type.shape[-1]
    shape, strides, terms = list(window.type.shape), _kept_strides(window), _offset(window)
    if window.buffer.space not in (Space.VMEM, Space.HBM) and min(old.bits, fmt.bits) < 32:
        raise Error(f"a ref in {window.buffer.space.name} is bitcast only between 32-bit formats")
    if old.bits == fmt.bits:
        return _viewed(window, terms, Shape(shape, fmt), strides), True

    def scaled(elements: int) -> int:
        return elements * old.bits // fmt.bits

    rows = [term for term in terms if term.stride % columns == 0]
    within = [term for term in terms if term.stride % columns]
    is_whole = (
        len(shape) > 1
        and shape[-2] * old.bits % fmt.bits == 0
        and (shape[-2] == 1 or strides[-2] == columns)
        and sum(term.most * term.stride for term in within) + shape[-1] <= columns
        and not any(axis == window.kept[-2] for axis, _ in window.lengths)
        and all(
            size == 1 or stride * old.bits % (columns * fmt.bits) == 0
            for size, stride in zip(shape[:-2], strides, strict=False)
        )
    )
    if not is_whole:
        raise Error(
            f"this {window.type} of {window.buffer.name} cannot be bitcast to {fmt}, which needs "
            "a fixed number of the buffer's consecutive rows that fill whole elements; bitcast "
            "first, then slice or reshape"
        )
    aligned: Array | bool = True
    for index, most, stride in rows:
        by = fmt.bits // math.gcd(stride // columns * old.bits, fmt.bits)
        aligned = index % by == 0 if by > 1 else True
        within.append(_Term(index // by if by > 1 else index, most // by, scaled(stride * by)))
    shape[-2] = scaled(shape[-2])
    strides = [*map(scaled, strides[:-2]), columns, 1]
    return _viewed(window, within, Shape(shape, fmt), strides), aligned


def unfolded(window: Window) -> Window | None:
    """The same elements with the buffer's own last dimension, if they are whole rows of it."""
    columns, kind = window.buffer.type.shape[-1], window.type
    pairs = zip(kind.shape, _kept_strides(window), row_major(kind.shape), strict=True)
    is_contiguous = all(size == 1 or stride == dense for size, stride, dense in pairs)
    steps = [kind.size, *(term.stride for term in _terms(window))]
    if is_contiguous and all(step % columns == 0 for step in steps):
        return reshaped(window, (kind.size // columns, columns))
    return None


def irregular_cut(window: Window) -> tuple[int, list[int]] | None:
    """A load or a store moves the same lanes of some of the buffer's rows. If a reshaped window is
    not of that kind, this gives a kept axis along which to cut it, and the edges of the parts."""
    if window.view is None or not window.kept:
        return None
    columns, (kind, strides) = window.buffer.type.shape[-1], window.view
    for place, axis in enumerate(window.kept):
        if axis < kind.ndim - 1 and window.sizes[axis] > 1 and strides[axis] % columns:
            return place, [*range(window.sizes[axis] + 1)]
    pairs = zip(kind.shape[:-1], strides, strict=False)
    folded = [(size, stride) for size, stride in pairs if size > 1 and stride % columns]
    if sum((size - 1) * stride for size, stride in folded) + kind.shape[-1] <= columns:
        return None
    period, width = math.gcd(columns, *(stride for _, stride in folded)), window.sizes[-1]
    if (first := window.starts[-1].constant) is None and kind.shape[-1] > period:
        raise Error(f"the rows of this reshaped {window.buffer.name} take only fixed slices")
    inner = range(period - (first or 0) % period, width, period)
    return (len(window.kept) - 1, [0, *inner, width]) if inner else None


def _kept_strides(window: Window) -> list[int]:
    return [window.seen.strides[axis] for axis in window.kept]


def _terms(window: Window) -> list[_Term]:
    terms, (kind, strides) = [], window.seen
    for start, size, stride in zip(window.starts, kind.shape, strides, strict=True):
        if start.constant is None:
            terms.append(_Term(Array(start), size - 1, stride))
        elif start.constant:
            terms.append(_Term(Array(constant(1)), 1, start.constant * stride))
    return terms


def _offset(window: Window) -> list[_Term]:
    """Where a window starts, as at most one term in whole rows and one in columns."""
    columns, merged = window.buffer.type.shape[-1], []
    for in_rows in (True, False):
        if terms := [x for x in _terms(window) if (x.stride % columns == 0) == in_rows]:
            unit = math.gcd(*(term.stride for term in terms))
            index = reduce(add, (term.steps * (term.stride // unit) for term in terms))
            merged.append(_Term(index, sum(x.most * x.stride // unit for x in terms), unit))
    return merged


def _viewed(window: Window, offset: list[_Term], kind: Shape, strides: Sequence[int]) -> Window:
    hidden, shape = len(offset), kind.shape
    # The last axis runs along the lanes, so a column or a scalar gets one more that is dropped.
    lacks_lanes = not shape or (shape[-1] > 1 and strides[-1] != 1)
    shape, strides = (*shape, 1) if lacks_lanes else shape, strides[: len(shape) - 1 + lacks_lanes]
    if hidden + len(shape) >= MAX_RANK:
        raise Error(f"this view of {window.buffer.name} has too many dimensions; merge some")
    view = View(
        Shape((*(term.most + 1 for term in offset), *shape), kind.format),
        (*(term.stride for term in offset), *strides, 1),
    )
    return replace(
        window,
        starts=(*(term.steps.value for term in offset), *[constant(0)] * len(shape)),
        sizes=(1,) * hidden + shape,
        kept=tuple(range(hidden, hidden + kind.ndim)),
        view=view,
        lengths=tuple((hidden + window.kept.index(axis), n) for axis, n in window.lengths),
    )
