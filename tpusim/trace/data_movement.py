"""Reshapes, transposes, slices and concatenation, which other data movement is built from."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Buffer, Space, Window, ops
from tpusim.ir.builder import active, constant, emit
from tpusim.ir.types import EmptyError, Shape, dimensions
from tpusim.numerics.formats import Format
from tpusim.trace.promotion import as_array, as_value, common_format, named_format
from tpusim.trace.tracer import (
    Array,
    ArrayLike,
    Axis,
    AxisLike,
    DTypeLike,
    Index,
    IndexItem,
    ShapeLike,
    Traced,
)


def _listed(numbers: ShapeLike) -> Sequence[int]:
    numbers = numbers.tolist() if isinstance(numbers, np.ndarray) else numbers
    return numbers if isinstance(numbers, Sequence) else [numbers]


def axes_of(axis: AxisLike, ndim: int) -> tuple[int, ...]:
    """An axis, or several, counted from the front."""
    try:
        axes = tuple(map(operator.index, _listed(axis)))
    except TypeError:
        raise Error(f"an axis is a whole number, not {axis!r}") from None
    if not all(-ndim <= one < ndim for one in axes) or len({a % ndim for a in axes}) < len(axes):
        raise Error(f"axis {axis} does not suit a block of {ndim} dimensions")
    return tuple(one % ndim for one in axes)


def reshaped_sizes(kind: Shape, shape: ShapeLike) -> tuple[int, ...]:
    """A new shape for the same elements, with any -1 worked out."""
    sizes = list(map(operator.index, _listed(shape)))
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = max(kind.size // max(-math.prod(sizes), 1), 1)
    shape = dimensions(sizes, "a shape")
    if math.prod(shape) != kind.size:
        raise Error(f"cannot reshape {kind} to {shape}")
    return shape


def reshape(x: ArrayLike, shape: ShapeLike) -> Array:
    x = as_array(x)
    shape = reshaped_sizes(x.type, shape)
    if shape == x.shape:
        return as_array(x)
    if not active().in_kernel or (shape and x.shape):
        return Array(emit(ops.Reshape((x.value,), shape=shape)))
    return Array(as_value(x, shape=shape)) if shape else _to_scalar(x)


def _to_scalar(x: Array) -> Array:
    """A block of one element reaches the scalar unit through VMEM."""
    buffer = Buffer("(scalar)", Shape(1, x.dtype), Space.VMEM, "temporary")
    whole, element = (Window(buffer, (constant(0),), (1,), kept) for kept in ((0,), ()))
    active().add(ops.Store((reshape(x, 1).value,), windows=(whole,)))
    return Array(active().add(ops.Load(windows=(element,)))[0])


def bitcast(x: Array, dtype: DTypeLike) -> Array:
    """To a format of the same width."""
    fmt = named_format(dtype)
    if fmt is x.type.format:
        return x
    return Array(emit(ops.Bitcast((x.value,), format=fmt)))


def transpose(x: ArrayLike, axes: Axis = None) -> Array:
    x = as_array(x)
    order = list(range(x.ndim))[::-1] if axes is None else list(axes_of(axes, x.ndim))
    if len(order) != x.ndim:
        raise Error(f"cannot transpose {x.type} with axes {axes}")
    last = x.ndim - 1
    if not order or order[-1] == last or not active().in_kernel:
        return _permute(x, order)
    # Only the XLU moves data between sublanes and lanes, and it swaps just the last two axes.
    others = [axis for axis in order if axis not in (order[-1], last)]
    x = _permute(x, [*others, order[-1], last])
    x = _permute(x, [*range(last - 1), last, last - 1])
    return _permute(x, [[*others, last, order[-1]].index(axis) for axis in order])


def _permute(x: Array, order: list[int]) -> Array:
    if order == sorted(order):
        return x
    return Array(emit(ops.Transpose((x.value,), axes=tuple(order))))


def swapaxes(x: Array, axis1: int, axis2: int) -> Array:
    order = list(range(x.ndim))
    (first,), (second,) = axes_of(axis1, x.ndim), axes_of(axis2, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


def moveaxis(x: Array, source: AxisLike, destination: AxisLike) -> Array:
    sources, destinations = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(sources) != len(destinations):
        raise Error(f"cannot move the axes {source} to {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return transpose(x, order)


def expand_index(index: object, ndim: int) -> list[Any]:
    """An index with its ellipsis written out: an item for each dimension, and any `None`s."""
    items = list(index) if isinstance(index, tuple) else [index]
    gap = next((i for i, item in enumerate(items) if item is ...), len(items))
    before, after = items[:gap], items[gap + 1 :]
    missing = ndim - sum(item is not None for item in before + after)
    if missing < 0:
        raise Error(f"too many indices for {ndim} dimensions")
    return [*before, *[slice(None)] * missing, *after]


def static_range(item: IndexItem, size: int) -> range:
    """The elements that an integer or a slice picks from a dimension."""
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    if any(isinstance(part, Traced) for part in parts):
        if isinstance(item, slice):
            fix = "index a ref with tl.ds(start, size)"
            fix = fix if active().in_kernel else "use nn.dynamic_slice or nn.dynamic_update_slice"
            raise Error(f"a slice cannot have traced bounds; {fix}")
        raise Error("only a ref takes a traced index; store the block in scratch, or use np.where")
    try:
        if isinstance(item, bool):
            raise TypeError
        picked = range(size)[item]  # type: ignore[index]
    except IndexError:
        raise Error(f"index {item} is out of bounds for a dimension of {size}") from None
    except (TypeError, ValueError):
        given = "an array" if isinstance(item, np.ndarray) else repr(item)
        raise Error(
            f"cannot index with {given}; use integers, slices and, on a ref, tl.ds"
        ) from None
    if isinstance(picked, range) and not picked:
        raise EmptyError(f"the slice {item.start}:{item.stop} of a dimension of {size} is empty")
    return picked if isinstance(picked, range) else range(picked, picked + 1)


def sliced(shape: Sequence[int], index: Index) -> tuple[list[range], tuple[int, ...]]:
    """What an index of integers and slices picks along each axis, and the shape that it gives."""
    ranges: list[range] = []
    sizes = []
    for item in expand_index(index, len(shape)):
        if item is not None:
            ranges.append(static_range(item, shape[len(ranges)]))
        if item is None or isinstance(item, slice):
            sizes.append(1 if item is None else len(ranges[-1]))
    return ranges, tuple(sizes)


def getitem(x: ArrayLike, index: Index) -> Array:
    """Basic indexing, with integers and slices that are known."""
    x = as_array(x)
    ranges, shape = sliced(x.shape, index)
    if ranges != list(map(range, x.shape)):
        starts, steps, sizes = zip(*((r.start, r.step, len(r)) for r in ranges), strict=True)
        x = Array(emit(ops.Slice((x.value,), starts=starts, steps=steps, shape=sizes)))
    return reshape(x, shape)


def along(x: Array, axis: int, item: IndexItem) -> Array:
    """`x` indexed along one axis."""
    return getitem(x, (*[slice(None)] * axis, item))


def concatenate(arrays: Sequence[ArrayLike], axis: int | None = 0) -> Array:
    if axis is None:
        arrays, axis = [np.ravel(x) for x in arrays], 0
    fmt = common_format(arrays)
    values = [as_value(x, fmt) for x in arrays if isinstance(x, Traced) or np.size(x)]
    shapes = [x.shape if isinstance(x, Traced) else np.shape(x) for x in arrays]
    (axis,) = axes_of(axis, min(map(len, shapes)))
    if len(values) < len(arrays) and len({(*s[:axis], *s[axis + 1 :]) for s in shapes}) > 1:
        raise Error(f"cannot concatenate shapes {shapes} along axis {axis}")
    return Array(values[0] if len(values) == 1 else emit(ops.Concatenate(tuple(values), axis=axis)))


def expand_dims(x: ArrayLike, axis: AxisLike) -> Array:
    x = as_array(x)
    shape = list(x.shape)
    for one in sorted(axes_of(axis, x.ndim + np.size(axis))):
        shape.insert(one, 1)
    return reshape(x, shape)


def broadcast_to(x: ArrayLike, shape: ShapeLike) -> Array:
    return Array(as_value(x, shape=dimensions(shape, "a shape")))


def flip(x: Array, axis: Axis = None) -> Array:
    axes = range(x.ndim) if axis is None else axes_of(axis, x.ndim)
    return getitem(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))


def with_axis(x: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """An array and one of its axes. As in NumPy, `None` means that of the flattened array."""
    x = as_array(x)
    return (reshape(x, -1), 0) if axis is None else (x, axes_of(axis, x.ndim)[0])


def fit_to(value: Any, fmt: Format | None, shape: tuple[int, ...]) -> Array:
    """A value to assign. NumPy drops its spare leading axes of size 1, and broadcasts the rest."""
    while np.ndim(value) > len(shape) and np.shape(value)[0] == 1:
        value = value[0]
    return Array(as_value(value, fmt, shape))
