"""What a graph's ops mean, in NumPy.

A meaning computes in the dtypes that it is given, and leaves the rounding to its caller. The
functions that are named after those of `hlo` take the same arguments.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.ir.ops import ELEMENTWISE
from tpusim.ir.types import Shape
from tpusim.numerics.formats import BOOL, Format

Plain = NDArray[Any]
Axes = Sequence[int]
Padding = Sequence[Sequence[int]]


def identity(function: str, dtype: Any) -> Any:
    """The number that folding with `function` leaves others unchanged by."""
    low, high = (-(2**31), 2**31 - 1) if np.dtype(dtype).kind in "iub" else (-np.inf, np.inf)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[function]


def dot_general(a: Plain, b: Plain, contracting: Sequence[Axes], batch: Sequence[Axes]) -> Plain:
    stacks, free = [], []
    for x, lead, inner in zip((a, b), batch, contracting, strict=True):
        others = [axis for axis in range(x.ndim) if axis not in (*lead, *inner)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (lead, others, inner)]
        stacks.append(x.transpose(*lead, *others, *inner).reshape(sizes))
        free += [x.shape[axis] for axis in others]
    product: Plain = stacks[0] @ stacks[1].mT
    return product.reshape([a.shape[axis] for axis in batch[0]] + free)


def convolution(
    x: Plain, w: Plain, strides: Axes, padding: Padding, dilations: Axes, groups: int = 1, **_: int
) -> Plain:
    x = pad(x, 0, [(0, 0), *padding, (0, 0)])
    taps = _under(x, (1, *w.shape[:-2], 1), (1, *strides, 1), (1, *dilations, 1))
    patches = np.stack(list(taps), -2)
    parts = zip(np.split(patches, groups, -1), np.split(w, groups, -1), strict=True)
    products = [np.tensordot(a, b.reshape(-1, *b.shape[-2:]), 2) for a, b in parts]
    return np.concatenate(products, -1)


def reduce_window(
    x: Plain, function: str, window: Axes, strides: Axes, padding: Padding, dilations: Axes
) -> Plain:
    x = pad(x, identity(function, x.dtype), padding)
    return np.array(reduce(getattr(np, function), _under(x, window, strides, dilations)))


def _under(x: Plain, window: Axes, strides: Axes, dilations: Axes) -> Iterator[Plain]:
    """For each tap of a window, the elements that it meets as the window slides."""
    for taps in np.ndindex(*window):
        axes = zip(taps, x.shape, window, strides, dilations, strict=True)
        yield x[
            tuple(slice(at * gap, n - (w - 1 - at) * gap, step) for at, n, w, step, gap in axes)
        ]


def pad(x: Plain, fill: Any, widths: Padding) -> Plain:
    axes = list(zip(x.shape, widths, strict=True))
    padded = np.full([lo + size + hi for size, (lo, hi) in axes], fill, x.dtype)
    padded[tuple(slice(lo, lo + size) for size, (lo, _) in axes)] = x
    return padded


def dynamic_slice(x: Plain, starts: Sequence[Any], shape: Sequence[int]) -> Plain:
    return x[_box(x, starts, shape)]


def dynamic_update_slice(x: Plain, update: Plain, starts: Sequence[Any]) -> Plain:
    x = np.array(x)
    x[_box(x, starts, np.shape(update))] = update
    return x


def _box(x: Plain, starts: Sequence[Any], shape: Sequence[int]) -> tuple[slice, ...]:
    firsts = np.clip(starts, 0, np.subtract(x.shape, shape)).astype(int).tolist()
    return tuple(slice(first, first + size) for first, size in zip(firsts, shape, strict=True))


def gather(x: Plain, indices: Sequence[Any]) -> Plain:
    clamped = (np.clip(index, 0, size - 1) for index, size in zip(indices, x.shape, strict=False))
    return np.asarray(x[tuple(clamped)])


def scatter(x: Plain, indices: Sequence[Any], updates: Any, function: str = "add") -> Plain:
    x, indices = np.array(x), np.broadcast_arrays(*indices)
    inside = np.all([(i >= 0) & (i < size) for i, size in zip(indices, x.shape, strict=False)], 0)
    at = tuple(index[inside] for index in indices)
    updates = np.broadcast_to(updates, inside.shape + x.shape[len(indices) :])[inside]
    if function == "copy":
        x[at] = updates
    else:
        getattr(np, function).at(x, at, updates.astype(x.dtype))
    return x


def erf(x: Plain) -> Plain:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _iota(type: Shape, axis: int) -> Plain:
    return np.broadcast_to(np.indices(type.shape, np.int32, sparse=True)[axis], type.shape)


def _slice(x: Plain, starts: Axes, steps: Axes, shape: Axes) -> Plain:
    onward = x[tuple(slice(at, None, step) for at, step in zip(starts, steps, strict=True))]
    return onward[tuple(map(slice, shape))]


def _convert(x: Plain, format: Format) -> Plain:
    if format is BOOL:
        return np.not_equal(x, 0)
    if format.is_float or x.dtype.kind in "iub":
        return x
    return np.clip(np.nan_to_num(x.astype(np.float64)), -(2**31), 2**31 - 1).astype(np.int32)


def _bitcast(x: Plain, format: Format) -> Plain:
    return x.astype(np.int32 if x.dtype.kind in "iu" else np.float32).view(format.dtype)


def _gather(x: Plain, *indices: Plain) -> Plain:
    picked = gather(x, indices)
    return picked[:, None] if picked.ndim == 1 else picked


def _scatter(x: Plain, updates: Plain, *indices: Plain, function: str) -> Plain:
    return scatter(x, indices, updates[:, 0] if len(indices) == x.ndim else updates, function)


def _lookup(
    table: Plain, ids: Plain, offsets: Plain, *weights: Plain, combiner: str, **_: Any
) -> Any:
    bags = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    gains = weights[0] if weights else np.ones(len(ids), table.dtype)
    if combiner != "sum":
        totals = (
            np.bincount(bags, gains) if combiner == "mean" else np.bincount(bags, gains**2) ** 0.5
        )
        gains = np.where(totals[bags] == 0, 0, gains / totals[bags]).astype(table.dtype)
    sums = np.zeros((len(offsets) - 1, table.shape[1]), table.dtype)
    return scatter(sums, [bags], gains[:, None] * table[ids])


# These only move elements, so they take any dtype and keep every bit.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast": lambda x, shape: np.broadcast_to(x, shape),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "slice": _slice,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "pad": pad,
    "select": np.where,
    "dynamic_slice": lambda x, *starts, shape: dynamic_slice(x, starts, shape),
    "dynamic_update_slice": lambda x, update, *starts: dynamic_update_slice(x, update, starts),
    "gather": _gather,
}

# Each takes an op's operands, and then its attributes by name.
MEANINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ELEMENTWISE if hasattr(np, name)},
    "maximum": lambda x, y: np.where((x > y) | (x != x), x, y),  # of two zeros, the second
    "minimum": lambda x, y: np.where((x < y) | (x != x), x, y),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": erf,
    "constant": lambda type, word: np.array(word, np.int32).view(type.format.wide.dtype),
    "literal": lambda type, array: array,
    "iota": _iota,
    "convert": _convert,
    "bitcast": _bitcast,
    "reduce": lambda x, function, axis: getattr(np, function.name).reduce(
        x, axis, x.dtype, keepdims=True
    ),
    "reduce_window": reduce_window,
    "dot": np.matmul,
    "dot_general": dot_general,
    "convolution": convolution,
    "scatter": _scatter,
    "lookup": _lookup,
    **MOVES,
}
