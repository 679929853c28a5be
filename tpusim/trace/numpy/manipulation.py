"""The rest of NumPy's functions that move elements, which only a graph has."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir.types import dimensions
from tpusim.trace import data_movement, hlo
from tpusim.trace.data_movement import along, axes_of, broadcast_to, flip, reshape, transpose
from tpusim.trace.dispatch import GRAPH_RULES
from tpusim.trace.numpy import indexing
from tpusim.trace.promotion import as_array, common_shape
from tpusim.trace.tracer import Array

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Array:
    if axis is None:
        arrays, axis = [np.ravel(x) for x in arrays], 0
    return data_movement.concatenate(arrays, axis)


def split(divide: Callable[..., Any], x: Array, indices_or_sections: Any, axis: int = 0) -> Any:
    (axis,) = axes_of(axis, x.ndim)
    try:
        parts = divide(np.arange(x.shape[axis]), indices_or_sections)
    except (ValueError, TypeError, ZeroDivisionError):
        raise Error(f"cannot split {x.type} by {indices_or_sections} along axis {axis}") from None
    cuts = (slice(part[0], part[-1] + 1) if part.size else slice(0) for part in parts)
    return [x[(*[slice(None)] * axis, cut)] for cut in cuts]


def moveaxis(x: Array, source: Any, destination: Any) -> Array:
    moved, places = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(moved) != len(places):
        raise Error(f"cannot move the axes {source} to {destination}")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def roll(x: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    if not isinstance(shift, Array):
        return data_movement.roll(x, shift, [axis] if np.ndim(shift) > np.ndim(axis) else axis)
    (axis,) = axes_of(axis, x.ndim)
    starts = [-shift % size if i == axis else 0 for i, size in enumerate(x.shape)]
    return hlo.dynamic_slice(concatenate([x, x], axis), starts, x.shape)


def repeat(x: Array, repeats: Any, axis: int | None = None) -> Array:
    x, axis = (reshape(x, -1), 0) if axis is None else (x, axes_of(axis, x.ndim)[0])
    if not np.ndim(repeats):
        return data_movement.repeat(x, repeats, axis)
    return as_array(indexing.take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis))


def tile(x: Array, reps: Any) -> Array:
    counts = dimensions(reps, "a count of tiles")
    sizes, counts = (1,) * (len(counts) - x.ndim) + x.shape, (1,) * (x.ndim - len(counts)) + counts
    x = reshape(x, sizes)
    for axis, count in enumerate(counts):
        if sizes[axis] == 1:
            x = broadcast_to(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        else:
            x = concatenate([x] * count, axis)
    return x


def pad(x: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    if mode != "constant" and mode not in _COPYING_MODES:
        raise Error(f"np.pad has the modes constant, {', '.join(_COPYING_MODES)}, and not {mode!r}")
    widths = np.asarray(pad_width)
    if widths.dtype.kind not in "iu" or widths.min() < 0:
        raise Error(f"np.pad takes whole widths from 0, not {pad_width!r}")
    if mode == "constant" and not np.ndim(constant_values):
        return data_movement.pad(as_array(x), widths, constant_values=constant_values)
    fills = np.broadcast_to(constant_values, (x.ndim, 2))
    for axis, (lo, hi) in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        if mode != "constant":
            x = _copied(x, axis, np.pad(np.arange(x.shape[axis]), (lo, hi), mode))  # type: ignore[call-overload]
            continue
        for fill, edge in zip(fills[axis], ((lo, 0), (0, hi)), strict=True):
            x = hlo.pad(x, fill, [edge if i == axis else (0, 0) for i in range(x.ndim)])
    return x


def _copied(x: Array, axis: int, picked: Any) -> Array:
    """Elements that are known to lie in a few runs, as slices and not as a gather."""
    steps, parts, start = np.diff(picked).tolist(), [], 0
    while start < len(picked):
        step, end = steps[start] if start < len(steps) else 0, start + 1
        while end < len(picked) and steps[end - 1] == step:
            end += 1
        part = along(
            along(x, axis, slice(picked[start], None, step or 1)),
            axis,
            slice(end - start if step else 1),
        )
        parts.append(broadcast_to(part, (*x.shape[:axis], end - start, *x.shape[axis + 1 :])))
        start = end
    return concatenate(parts, axis)


def diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x = moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    count, columns = min(x.shape[-2:]), x.shape[-1]
    return x.reshape(*x.shape[:-2], -1)[..., : count * (columns + 1) : columns + 1]


def diag(x: Array, k: int = 0) -> Any:
    if x.ndim != 1:
        if x.ndim != 2:
            raise Error(f"np.diag takes a vector or a matrix, not {x.type}")
        return np.diagonal(x, k)
    square = (x.size, x.size)
    matrix = np.where(hlo.iota(square, 0) == hlo.iota(square, 1), x, np.zeros((), x.dtype))
    return hlo.pad(matrix, 0, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])


def rot90(x: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    for _ in range(k % 4):
        x = data_movement.swapaxes(flip(x, axes[1]), *axes)
    return as_array(x)


def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    x, axis = (reshape(arr, -1), 0) if axis is None else (arr, axes_of(axis, arr.ndim)[0])
    return _copied(x, axis, np.delete(np.arange(x.shape[axis]), _fixed(obj)))


def _fixed(places: Any) -> Any:
    if isinstance(places, Array):
        raise Error("these places decide a shape, so they cannot be traced; mask with np.where")
    return places


def block(arrays: Any) -> Array:
    def depth(part: Any) -> int:
        return 1 + depth(part[0]) if isinstance(part, list) else 0

    def rank(part: Any) -> int:
        return max(map(rank, part)) if isinstance(part, list) else np.ndim(part)

    def joined(part: Any) -> Array:
        if isinstance(part, list):
            return concatenate([*map(joined, part)], -depth(part))
        return reshape(
            part, (1,) * (max(rank(arrays), depth(arrays)) - rank(part)) + np.shape(part)
        )

    return joined(arrays)


def apply_along_axis(function: Any, axis: int, arr: Array, *args: Any, **options: Any) -> Array:
    """It traces `function` once for each vector."""
    (axis,), vectors = axes_of(axis, arr.ndim), moveaxis(arr, axis, -1)
    others = vectors.shape[:-1]
    found = as_array(
        np.stack([function(vectors[at], *args, **options) for at in np.ndindex(others)])
    )
    new = range(found.ndim - 1)
    found = reshape(found, others + found.shape[1:])
    return moveaxis(found, [len(others) + i for i in new], [axis + i for i in new])


def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    sizes = dimensions(shape, "a shape")
    return tuple(indices // math.prod(sizes[axis + 1 :]) % n for axis, n in enumerate(sizes))


def _rolled(ndim: int, axis: int, start: int) -> tuple[int, ...]:
    """The order of axes after `np.rollaxis`, read off an array whose sizes name them."""
    return np.rollaxis(np.empty(range(ndim)), axis, start).shape


def resize(x: Array, new_shape: Any) -> Array:
    size = math.prod(dimensions(new_shape, "a shape"))
    return reshape(along(tile(reshape(x, -1), -(-size // x.size)), 0, slice(size)), new_shape)


def _at_least(ndim: int, x: Any, *others: Any) -> Any:
    if others:
        return tuple(_at_least(ndim, each) for each in (x, *others))
    shape = np.shape(x)
    if ndim == 3 and len(shape) in (1, 2):
        shape += (1,)
    return np.reshape(x, (1,) * (ndim - len(shape)) + shape)


def broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    shape = common_shape(arrays)
    return tuple(x if np.shape(x) == shape else np.broadcast_to(x, shape) for x in arrays)


def meshgrid(*vectors: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Array, ...]:
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    pairs = zip(vectors, axes, strict=True)
    lines = [reshape(x, [-1 if i == axis else 1 for i in range(len(axes))]) for x, axis in pairs]
    return tuple(lines if sparse else (broadcast_to(x, common_shape(lines)) for x in lines))


GRAPH_RULES.update(
    {rule.__name__: rule for rule in (concatenate, moveaxis, roll, repeat, tile, pad)},
    **{rule.__name__: rule for rule in (diagonal, diag, rot90, broadcast_arrays, meshgrid)},
    **{f"atleast_{ndim}d": partial(_at_least, ndim) for ndim in (1, 2, 3)},
    **{rule.__name__: rule for rule in (delete, resize, block, apply_along_axis, unravel_index)},
    rollaxis=lambda x, axis, start=0: np.transpose(x, _rolled(x.ndim, axis, start)),
    diagflat=lambda x, k=0: diag(reshape(x, -1), k),
    split=partial(split, np.split),
    array_split=partial(split, np.array_split),
    hsplit=lambda x, parts: split(np.split, x, parts, int(x.ndim > 1)),
    vsplit=lambda x, parts: split(np.split, x, parts),
    unstack=lambda x, axis=0: tuple(moveaxis(x, axis, 0)),
    append=lambda x, values, axis=None: concatenate([x, values], axis),
    vstack=lambda arrays: concatenate([np.atleast_2d(x) for x in arrays]),
    hstack=lambda arrays: concatenate([*map(np.atleast_1d, arrays)], int(np.ndim(arrays[0]) > 1)),
    dstack=lambda arrays: concatenate([np.atleast_3d(x) for x in arrays], 2),
    column_stack=lambda arrays: concatenate([np.atleast_2d(np.transpose(x)).T for x in arrays], 1),
    fliplr=lambda x: flip(x, 1),
    flipud=lambda x: flip(x, 0),
    matrix_transpose=lambda x: data_movement.swapaxes(x, -1, -2),
    dsplit=lambda x, parts: split(np.split, x, parts, 2),
)
