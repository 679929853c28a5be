"""XLA's gather and scatter, in terms of the graph's, which index leading axes by vectors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpusim.importers.xla.arithmetic import clamp
from tpusim.importers.xla.reductions import Reducer, combining, native
from tpusim.numerics.formats import INT32
from tpusim.trace import control_flow, hlo
from tpusim.trace.data_movement import broadcast_to, moveaxis, reshape, transpose
from tpusim.trace.hlo import Axes
from tpusim.trace.promotion import as_array


class Dimensions(NamedTuple):
    """The dimension numbers of a gather or a scatter. The first five are in JAX's order."""

    window: Axes  # of the result or the updates: offset_dims, update_window_dims
    collapsed: Axes  # of the operand: collapsed_slice_dims, inserted_window_dims
    indexed: Axes  # of the operand: start_index_map, scatter_dims_to_operand_dims
    operand_batch: Axes = ()
    index_batch: Axes = ()
    index_vector: int | None = None  # the axis of the indices that holds each one; else the last


def gather(x: Any, indices: Any, numbers: Dimensions, sizes: Axes, fill: Any = None) -> Any:
    """Slices of `sizes`. One that overhangs `x` is moved inside, or is all `fill` if given."""
    x = as_array(x)
    batch, starts = _starts(indices, numbers)
    moving = [axis for axis in sorted(starts) if sizes[axis] < x.shape[axis]]
    others = [axis for axis in range(x.ndim) if axis not in moving]
    if not moving:
        picked = broadcast_to(x[tuple(map(slice, sizes))], (*batch, *sizes))
    elif set(batch) <= {1}:
        firsts = [reshape(starts[axis], ()) if axis in moving else 0 for axis in range(x.ndim)]
        picked = reshape(hlo.dynamic_slice(x, firsts, sizes), (*batch, *sizes))
    else:
        rows = x[tuple(slice(None if axis in moving else n) for axis, n in enumerate(sizes))]
        # The graph's gather clamps each element, which is enough for slices of one.
        inside = [
            starts[axis]
            if sizes[axis] == 1
            else clamp(0, starts[axis], x.shape[axis] - sizes[axis])
            for axis in moving
        ]
        places = _places(inside, [sizes[axis] for axis in moving])
        picked = hlo.gather(transpose(rows, moving + others), places)
        picked = _with_batch(picked, len(batch), np.argsort(moving + others).tolist())
    if fill is not None:
        fits = reshape(_fits(starts, x.shape, sizes, batch), (*batch, *[1] * x.ndim))
        picked = as_array(np.where(fits, picked, as_array(fill).astype(x.dtype)))
    kept = [sizes[axis] for axis in _window_axes(x.ndim, numbers)]
    picked = reshape(picked, (*batch, *kept))
    return transpose(picked, np.argsort(_batch_first(picked.ndim, numbers)).tolist())


def scatter(
    operands: Sequence[Any],
    indices: Any,
    updates: Sequence[Any],
    numbers: Dimensions,
    reducer: Reducer,
    *,
    overhang: str = "drop",
    unique: bool = False,
) -> list[Any]:
    """`reducer` may also be "copy". `unique` promises that no element is updated twice.

    A window that overhangs is left out by "drop", cut by "trim" and moved inside by "clip".
    """
    xs, shape = list(map(as_array, operands)), np.shape(operands[0])
    batch, starts = _starts(indices, numbers)
    windows = [transpose(update, _batch_first(np.ndim(update), numbers)) for update in updates]
    own = dict(zip(_window_axes(len(shape), numbers), windows[0].shape[len(batch) :], strict=True))
    sizes = [own.get(axis, 1) for axis in range(len(shape))]
    if overhang == "clip":
        starts = {axis: clamp(0, at, shape[axis] - sizes[axis]) for axis, at in starts.items()}
    moving = [axis for axis, size in enumerate(sizes) if axis in starts or size < shape[axis]]
    order = moving + [axis for axis in range(len(shape)) if axis not in moving]
    firsts = [starts.get(axis, broadcast_to(0, batch)) for axis in moving]
    if overhang == "drop" and any(sizes[axis] > 1 for axis in starts):
        firsts[0] = np.where(_fits(starts, shape, sizes, batch), firsts[0], shape[moving[0]])
    places = _places(firsts, [sizes[axis] for axis in moving]) or [broadcast_to(0, batch)]
    xs = [transpose(x, order) if moving else x[None] for x in xs]
    windows = [_with_batch(reshape(w, (*batch, *sizes)), len(batch), order) for w in windows]
    if function := "copy" if reducer == "copy" else len(xs) == 1 and native(reducer, xs[0]):
        xs = [hlo.scatter(x, places, w, function) for x, w in zip(xs, windows, strict=True)]
    elif unique:
        xs = _update(xs, places, windows, reducer)
    else:
        xs = _update_in_turn(xs, places, windows, reducer)
    return [transpose(x, np.argsort(order).tolist()) if moving else x[0] for x in xs]


def _update(xs: list[Any], places: list[Any], updates: list[Any], reducer: Reducer) -> list[Any]:
    folded = combining(reducer)([hlo.gather(x, places) for x in xs], updates)
    return [hlo.scatter(x, places, new, "copy") for x, new in zip(xs, folded, strict=True)]


def _update_in_turn(
    xs: list[Any], places: list[Any], updates: list[Any], reducer: Reducer
) -> list[Any]:
    """One row at a time, as a later one may fold into what an earlier one left."""
    rank = len(shape := np.broadcast_shapes(*(place.shape for place in places)))
    places = [reshape(broadcast_to(place, shape), -1) for place in places]
    updates = [reshape(update, (-1, *update.shape[rank:])) for update in updates]

    def step(i: Any, xs: list[Any]) -> list[Any]:
        return _update(xs, [p[i] for p in places], [update[i] for update in updates], reducer)

    return list(control_flow.fori_loop(0, len(places[0]), step, xs))


def _starts(indices: Any, numbers: Dimensions) -> tuple[tuple[int, ...], dict[int, Any]]:
    """The shape of the batch, and where its windows start along each axis that has an index."""
    indices = as_array(indices).astype(INT32)
    vector = indices.ndim - 1 if numbers.index_vector is None else numbers.index_vector
    parts = [indices] if vector == indices.ndim else list(moveaxis(indices, vector, 0))
    batch, starts = parts[0].shape, dict(zip(numbers.indexed, parts, strict=False))
    for axis, own in zip(numbers.operand_batch, numbers.index_batch, strict=True):
        starts[axis] = hlo.iota(batch, own - (own > vector))
    return batch, starts


def _places(starts: list[Any], sizes: list[int]) -> list[Any]:
    """The indices of every element of every window, in the shape (*batch, *sizes)."""
    places = []
    for axis, start in enumerate(starts):
        place = reshape(start, (*start.shape, *[1] * len(sizes)))
        if sizes[axis] > 1:
            place = place + hlo.iota((*start.shape, *sizes), start.ndim + axis)
        places.append(place)
    return places


def _fits(starts: dict[int, Any], shape: Axes, sizes: Axes, batch: Axes) -> Any:
    fits: Any = broadcast_to(True, batch)
    for axis, start in starts.items():
        fits = fits & (start >= 0) & (start <= shape[axis] - sizes[axis])
    return fits


def _window_axes(ndim: int, numbers: Dimensions) -> list[int]:
    return [i for i in range(ndim) if i not in (*numbers.collapsed, *numbers.operand_batch)]


def _batch_first(ndim: int, numbers: Dimensions) -> list[int]:
    return [*(axis for axis in range(ndim) if axis not in numbers.window), *numbers.window]


def _with_batch(x: Any, rank: int, order: list[int]) -> Any:
    """Transpose the axes that follow the first `rank`."""
    return transpose(x, [*range(rank), *(rank + axis for axis in order)])
