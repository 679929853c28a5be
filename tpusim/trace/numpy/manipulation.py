"""NumPy's array manipulation routines: they move elements without changing them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.builder import active
from tpusim.ir.types import EmptyError, dimensions
from tpusim.trace import hlo
from tpusim.trace.control_flow import as_index
from tpusim.trace.data_movement import (
    along,
    axes_of,
    broadcast_to,
    concatenate,
    expand_dims,
    flip,
    moveaxis,
    reshape,
    swapaxes,
    transpose,
    with_axis,
)
from tpusim.trace.dispatch import Rule
from tpusim.trace.lane_gathers import rotate
from tpusim.trace.numpy import indexing
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.bit_views import view
from tpusim.trace.promotion import as_array, as_value, common_shape
from tpusim.trace.tracer import Array, ArrayLike, Axis, DuckArray, ShapeLike

_Blocks: TypeAlias = ArrayLike | list["_Blocks"]

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")


def _reshape(a: ArrayLike, shape: ShapeLike, order: str = "C") -> Array:
    if order not in ("C", "F"):
        raise Error(f"a traced array is read in order 'C' or 'F', not {order!r}")
    if order == "C":
        return reshape(a, shape)
    return transpose(reshape(transpose(a), np.atleast_1d(shape)[::-1]))


def squeeze(x: Array, axis: Axis = None) -> Array:
    ones = [i for i, size in enumerate(x.shape) if size == 1]
    dropped = ones if axis is None else axes_of(axis, x.ndim)
    if not set(dropped) <= set(ones):
        raise Error(f"cannot squeeze axis {axis} of {x.type}: its size is not 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in dropped])


def vstack(arrays: Sequence[ArrayLike]) -> Array:
    """A kernel loads a captured vector and then reshapes it; a graph's literal is a row already."""
    as_row = partial(reshape, shape=(1, -1)) if active().in_kernel else np.atleast_2d
    return concatenate([x if np.ndim(x) > 1 else as_row(x) for x in arrays])


def hstack(arrays: Sequence[ArrayLike]) -> Array:
    vectors = [x if np.ndim(x) else np.reshape(x, 1) for x in arrays]
    return concatenate(vectors, int(np.ndim(vectors[0]) > 1))


def split(
    x: Array, indices_or_sections: ShapeLike, axis: int = 0, *, is_even: bool = True
) -> list[Array]:
    x, (axis,) = as_array(x), axes_of(axis, x.ndim)
    divide = np.split if is_even else np.array_split
    try:
        parts = divide(np.arange(x.shape[axis]), indices_or_sections)
    except (ValueError, TypeError, ZeroDivisionError):
        raise Error(f"cannot split {x.type} by {indices_or_sections} along axis {axis}") from None
    empty = (*[slice(None)] * axis, slice(0))  # as `x[empty]` it is a plain NumPy array
    return [along(x, axis, slice(p[0], p[-1] + 1)) if p.size else x[empty] for p in parts]


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def roll(x: Array, shift: ShapeLike | Array, axis: Axis = None) -> Array:
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    if not isinstance(shift, Array) and not (np.isscalar(shift) and np.isscalar(axis)):
        for pair in np.broadcast(shift, axis):
            x = roll(x, *pair)
        return x
    (axis,) = axes_of(axis, x.ndim)
    if not isinstance(shift, Array):
        cut = -operator.index(shift) % x.shape[axis]  # type: ignore[arg-type]
        parts = (slice(cut, None), slice(cut)) if cut else (slice(None),)
        return concatenate([along(x, axis, part) for part in parts], axis)
    if active().in_kernel:
        return barrel_shift(x, Array(as_index(shift, "a shift")), axis)
    starts: list[ArrayLike] = [-shift % n if i == axis else 0 for i, n in enumerate(x.shape)]
    return hlo.dynamic_slice(concatenate([x, x], axis), starts, x.shape)


def barrel_shift(x: Array, shift: Array, axis: int) -> Array:
    """A roll by a traced shift: a rotate, or a fixed roll and a select for each of its bits."""
    if active().in_kernel and ops.can_rotate(x.type, axis % x.ndim):
        return rotate(x, Array(as_index(shift, "a shift")), axis % x.ndim)
    for bit in range((x.shape[axis] - 1).bit_length()):
        rolled = roll(x, 2**bit, axis)
        x = where(shift % x.shape[axis] & 2**bit, rolled, x)
    return x


def repeat(x: Array, repeats: ShapeLike, axis: int | None = None) -> Array:
    x, axis = with_axis(x, axis)
    if np.ndim(repeats):
        indices = np.repeat(np.arange(x.shape[axis]), repeats)
        take = _take_by_slices if active().in_kernel else indexing.take  # only a graph can gather
        return as_array(take(x, indices, axis))
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, repeats, *after))  # type: ignore[arg-type]
    return reshape(spread, (*before[:-1], -1, *after))


def tile(x: Array, reps: ShapeLike, *, may_broadcast: bool = True) -> Array:
    """It concatenates copies. In a graph, an axis of size 1 is broadcast instead."""
    counts = dimensions(reps, "a count of tiles")
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if x.shape[axis] == 1 and may_broadcast and not active().in_kernel:
            x = broadcast_to(x, _resized(x.shape, axis, count))
        else:
            x = concatenate([x] * count, axis)
    return x


def pad(
    x: Array, pad_width: npt.ArrayLike, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> Array:
    if mode != "constant" and mode not in _COPYING_MODES:
        raise Error(f"np.pad has the modes constant, {', '.join(_COPYING_MODES)}, and not {mode!r}")
    widths = np.asarray(pad_width)
    if widths.dtype.kind not in "iu" or widths.min() < 0:
        raise Error(f"np.pad takes whole widths from 0, not {pad_width!r}")
    x, pairs = as_array(x), [(lo, hi) for lo, hi in np.broadcast_to(widths, (x.ndim, 2)).tolist()]
    if mode != "constant":
        for axis, pair in enumerate(pairs):
            indices = np.pad(np.arange(x.shape[axis]), pair, mode)  # type: ignore[call-overload]
            x = _take_by_slices(x, indices, axis)
        return x
    shape, in_kernel = np.shape(constant_values), active().in_kernel
    are_pairs = math.prod(shape) > 1 and shape in ((2,), (1, 2), (x.ndim, 1), (x.ndim, 2))
    if in_kernel and not are_pairs:  # NumPy would refuse a larger array, but a kernel broadcasts it
        fills = [[constant_values] * 2] * x.ndim
    elif shape:
        fills = [list(pair) for pair in np.broadcast_to(constant_values, (x.ndim, 2))]
    else:
        return hlo.pad(x, constant_values, pairs)
    for axis, ((lo, hi), (first, last)) in enumerate(zip(pairs, fills, strict=True)):
        if in_kernel:  # which has no pad op
            x = concatenate([*_border(x, axis, lo, first), x, *_border(x, axis, hi, last)], axis)
        else:
            x = hlo.pad_axis(hlo.pad_axis(x, axis, first, (lo, 0)), axis, last, (0, hi))
    return x


def _border(x: Array, axis: int, width: int, fill: ArrayLike) -> list[Array]:
    return [Array(as_value(fill, x.type.format, _resized(x.shape, axis, width)))] if width else []


def _take_by_slices(x: Array, indices: npt.NDArray[np.intp], axis: int) -> Array:
    """`np.take` without a gather: a slice for each run of evenly spaced indices."""
    if not indices.size:
        raise EmptyError("the result is empty")
    steps, parts, start = np.diff(indices).tolist(), [], 0
    while start < len(indices):
        step, end = steps[start] if start < len(steps) else 0, start + 1
        while end < len(indices) and steps[end - 1] == step:
            end += 1
        strided = along(x, axis, slice(indices[start], None, step or 1))
        part = along(strided, axis, slice(end - start if step else 1))
        parts.append(broadcast_to(part, _resized(x.shape, axis, end - start)))
        start = end
    return concatenate(parts, axis)


def diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    x = moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    count, columns = min(x.shape[-2:]), x.shape[-1]
    return x.reshape(*x.shape[:-2], -1)[..., : count * (columns + 1) : columns + 1]


def diag(x: Array, k: int = 0) -> DuckArray:
    if x.ndim == 2:
        return np.diagonal(x, k)
    if x.ndim != 1:
        raise Error(f"np.diag takes a vector or a matrix, not {x.type}")
    square = (x.size, x.size)
    matrix = np.where(hlo.iota(square, 0) == hlo.iota(square, 1), x, np.zeros((), x.dtype))
    return hlo.pad(matrix, 0, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])


def rot90(x: Array, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Array:
    for _ in range(k % 4):
        x = swapaxes(flip(x, axes[1]), *axes)
    return as_array(x)


def delete(arr: Array, obj: ShapeLike | slice | Array, axis: int | None = None) -> Array:
    if isinstance(obj, Array):
        raise Error("these places decide a shape, so they cannot be traced; mask with np.where")
    x, axis = with_axis(arr, axis)
    return _take_by_slices(x, np.delete(np.arange(x.shape[axis]), obj), axis)


def block(arrays: _Blocks) -> Array:
    def depth(part: _Blocks) -> int:
        return 1 + depth(part[0]) if isinstance(part, list) else 0

    def rank(part: _Blocks) -> int:
        return max(map(rank, part)) if isinstance(part, list) else np.ndim(part)

    def joined(part: _Blocks) -> Array:
        if isinstance(part, list):
            return concatenate([*map(joined, part)], -depth(part))
        return reshape(part, (1,) * (ndim - rank(part)) + np.shape(part))

    ndim = max(rank(arrays), depth(arrays))
    return joined(arrays)


def apply_along_axis(
    function: Callable[..., ArrayLike], axis: int, arr: Array, *args: object, **options: object
) -> Array:
    """It traces `function` once for each vector."""
    (axis,), vectors = axes_of(axis, arr.ndim), moveaxis(arr, axis, -1)
    others = vectors.shape[:-1]
    results = [function(vectors[at], *args, **options) for at in np.ndindex(others)]
    found = as_array(np.stack(results))
    new = range(found.ndim - 1)
    found = reshape(found, others + found.shape[1:])
    return moveaxis(found, [len(others) + i for i in new], [axis + i for i in new])


def unravel_index(indices: Array, shape: ShapeLike) -> tuple[Array, ...]:
    sizes = dimensions(shape, "a shape")
    return tuple(indices // math.prod(sizes[axis + 1 :]) % n for axis, n in enumerate(sizes))


def rollaxis(x: Array, axis: int, start: int = 0) -> Array:
    """The new order of axes is read off an empty array whose sizes are their numbers."""
    return x.transpose(np.rollaxis(np.empty(range(x.ndim)), axis, start).shape)


def resize(x: Array, new_shape: ShapeLike) -> Array:
    size = math.prod(dimensions(new_shape, "a shape"))
    return reshape(along(tile(reshape(x, -1), -(-size // x.size)), 0, slice(size)), new_shape)


def _at_least(ndim: int, x: ArrayLike, *others: ArrayLike) -> object:
    if others:
        return tuple(_at_least(ndim, each) for each in (x, *others))
    shape = np.shape(x)
    if ndim == 3 and len(shape) in (1, 2):
        shape += (1,)
    return np.reshape(x, (1,) * (ndim - len(shape)) + shape)


def broadcast_arrays(*arrays: ArrayLike) -> tuple[ArrayLike, ...]:
    shape = common_shape(arrays)
    return tuple(x if np.shape(x) == shape else np.broadcast_to(x, shape) for x in arrays)


def meshgrid(*vectors: ArrayLike, indexing: str = "xy", sparse: bool = False) -> tuple[Array, ...]:
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    pairs = zip(vectors, axes, strict=True)
    lines = [reshape(x, [-1 if i == axis else 1 for i in range(len(axes))]) for x, axis in pairs]
    return tuple(lines if sparse else (broadcast_to(x, common_shape(lines)) for x in lines))


RULES: dict[str, Rule] = {
    **{rule.__name__: rule for rule in (transpose, swapaxes, moveaxis, expand_dims, squeeze, flip)},
    **{rule.__name__: rule for rule in (concatenate, vstack, hstack, split, broadcast_to)},
    **{rule.__name__: rule for rule in (roll, repeat, tile, pad)},
    **dict.fromkeys(("ravel", "ndarray.flatten"), lambda a, order="C": _reshape(a, -1, order)),
    "reshape": _reshape,
    "ndarray.view": view,
    "stack": lambda arrays, axis=0: concatenate([expand_dims(x, axis) for x in arrays], axis),
}
GRAPH_ONLY_RULES: dict[str, Rule] = {
    **{rule.__name__: rule for rule in (diagonal, diag, rot90, broadcast_arrays, meshgrid)},
    **{rule.__name__: rule for rule in (delete, resize, block, apply_along_axis, unravel_index)},
    **{f"atleast_{ndim}d": partial(_at_least, ndim) for ndim in (1, 2, 3)},
    "rollaxis": rollaxis,
    "diagflat": lambda x, k=0: diag(reshape(x, -1), k),
    "array_split": partial(split, is_even=False),
    "hsplit": lambda x, parts: split(x, parts, int(x.ndim > 1)),
    "vsplit": lambda x, parts: split(x, parts),
    "dsplit": lambda x, parts: split(x, parts, 2),
    "unstack": lambda x, axis=0: tuple(moveaxis(x, axis, 0)),
    "append": lambda x, values, axis=None: concatenate([x, values], axis),
    "dstack": lambda arrays: concatenate([np.atleast_3d(x) for x in arrays], 2),
    "column_stack": lambda xs: concatenate([np.atleast_2d(np.transpose(x)).T for x in xs], 1),
    "fliplr": lambda x: flip(x, 1),
    "flipud": lambda x: flip(x, 0),
    "matrix_transpose": lambda x: swapaxes(x, -1, -2),
}
