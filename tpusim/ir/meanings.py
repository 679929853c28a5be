"""What the ops of `hlo` mean, on plain arrays and in their own dtypes. The arguments are the same."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Plain = NDArray[Any]
Axes = Sequence[int]
Padding = Sequence[Sequence[int]]


def identity(function: str, dtype: Any) -> Any:
    """The number that folding with `function` leaves others unchanged by."""
    low, high = (-(2**31), 2**31 - 1) if np.dtype(dtype).kind in "iub" else (-np.inf, np.inf)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[function]


def convolution(
    x: Plain, w: Plain, strides: Axes, padding: Padding, dilations: Axes, groups: int = 1
) -> Plain:
    x = np.pad(x, [(0, 0), *map(tuple, padding), (0, 0)])  # type: ignore[arg-type]
    patches = np.stack(
        list(_under(x, (1, *w.shape[:-2], 1), (1, *strides, 1), (1, *dilations, 1))), -2
    )
    parts = zip(np.split(patches, groups, -1), np.split(w, groups, -1), strict=True)
    products = [np.tensordot(a, b.reshape(-1, *b.shape[-2:]), 2) for a, b in parts]
    return np.concatenate(products, -1)


def reduce_window(
    x: Plain, function: str, window: Axes, strides: Axes, padding: Padding, dilations: Axes
) -> Plain:
    x = np.pad(x, np.array(padding), constant_values=identity(function, x.dtype))
    return np.array(reduce(getattr(np, function), _under(x, window, strides, dilations)))


def _under(x: Plain, window: Axes, strides: Axes, dilations: Axes) -> Iterator[Plain]:
    """For each tap of a window, the elements that it meets as the window slides."""
    for taps in np.ndindex(*window):
        axes = zip(taps, x.shape, window, strides, dilations, strict=True)
        yield x[
            tuple(slice(at * gap, n - (w - 1 - at) * gap, step) for at, n, w, step, gap in axes)
        ]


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
