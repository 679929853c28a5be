"""The strides that NumPy would give an array.

They change no value, but they decide whether a reshape is a view or a copy, and so what a write
to it changes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tpusim.ir import Op, ops
from tpusim.ir.types import Ints
from tpusim.numerics.formats import HostArray
from tpusim.trace.storage import Layout
from tpusim.trace.tracer import Array

Strides = tuple[int, ...]


def of(x: Array) -> Strides | None:
    strides = x.layout.strides
    return in_c_order(x.shape) if strides == () else strides


def layout_like(array: HostArray) -> Layout:
    """Of a traced array that replaces this one."""
    return Layout(strides=tuple(stride // array.itemsize for stride in array.strides))


def in_c_order(shape: Sequence[int]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Sequence[int], strides: Strides) -> bool:
    pairs = zip(shape, strides, in_c_order(shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in pairs)


def after(op: Op, strides: Strides) -> Strides | None:
    """Of an op's result, as a view. None if it is a reshape that has to copy."""
    old, new = op.operands[0].type.shape, op.result.type.shape
    match op:
        case ops.Slice():
            return tuple(a * b for a, b in zip(strides, op.steps, strict=True))
        case ops.Transpose():
            return tuple(strides[axis] for axis in op.axes)
        case ops.Broadcast() if old:
            return tuple(s if a == b else 0 for s, a, b in zip(strides, old, new, strict=True))
        case ops.Broadcast():
            return (0,) * len(new)
        case ops.Reshape():
            return _reshaped(old, strides, new)
    return strides


def _reshaped(old: Sequence[int], strides: Strides, new: Sequence[int]) -> Strides | None:
    runs: list[tuple[int, int]] = []  # the size and the stride of each set of axes that can merge
    for size, stride in zip(old, strides, strict=True):
        if size > 1:
            joins = runs and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if joins else size, stride))
    found, left, stride = [], 1, 1
    for size in reversed(new):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        found.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(found))


def is_c_ordered(thing: object) -> bool:
    """Of every array in an argument: whether each axis has longer strides than the next."""
    if isinstance(thing, list | tuple):
        return all(map(is_c_ordered, thing))
    if not isinstance(thing, Array | np.ndarray) or thing.ndim < 2:
        return True
    strides = thing.layout.strides if isinstance(thing, Array) else thing.strides
    if not strides:
        return strides is not None
    steps = [abs(stride) for stride, size in zip(strides, thing.shape, strict=True) if size > 1]
    return all(a > b > 0 for a, b in pairwise(steps))


def of_result(
    function: Callable[..., Any], args: Sequence[object], options: Mapping[str, object], shape: Ints
) -> Strides | None:
    """Of a new array. NumPy itself shows the order of its axes, on miniatures of the arguments."""
    try:
        named = {key: _miniature(x) for key, x in options.items()}
        with np.errstate(all="ignore"):
            made = function(*map(_miniature, args), **named)
    except (ValueError, TypeError, LookupError):  # as when an argument holds sizes or indices
        return None
    made = made[0] if isinstance(made, tuple) else made
    if np.ndim(made) != len(shape) or any(np.minimum(shape, 2) > made.shape):
        return None
    order = _outermost_first(made.strides)
    dense = in_c_order([shape[axis] for axis in order])
    strides = tuple(dense[order.index(axis)] for axis in range(len(shape)))
    return () if is_contiguous(shape, strides) else strides


def _miniature(thing: object) -> object:
    """With at most two elements along each axis, and the same order in memory."""
    if type(thing) is list or type(thing) is tuple:
        return type(thing)(map(_miniature, thing))
    if not isinstance(thing, Array | np.ndarray):
        return thing
    strides = of(thing) if isinstance(thing, Array) else thing.strides
    if strides is None:
        raise ValueError("its order is unknown")
    shape, order = [min(size, 2) for size in thing.shape], _outermost_first(strides)
    sizes = [shape[axis] if strides[axis] else 1 for axis in order]
    fill = 0 if thing.dtype.kind in "iu" else 1  # a valid index, and a valid divisor
    return np.broadcast_to(np.full(sizes, fill, thing.dtype).transpose(np.argsort(order)), shape)


def _outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
