"""The rules of ATen's convolutions, pools and resizes. They compute with the channels last."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import fx

from tpusim.importers.pytorch.rules import RuleFunction, rules, wide
from tpusim.importers.xla import window_ops
from tpusim.importers.xla.dot_precision import dot_with_precision
from tpusim.importers.xla.reduction_ops import identity
from tpusim.importers.xla.window_ops import Window
from tpusim.ir.types import Axes, Shape
from tpusim.numerics.formats import F32, INT32, HostArray
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, moveaxis, reshape, swapaxes
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.indexing import take
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


def _for_each_axis(numbers: int | Axes, rank: int) -> list[int]:
    return np.broadcast_to(numbers, rank).tolist()  # type: ignore[no-any-return]


def convolution(
    x: Array,
    w: Array,
    bias: Array | None,
    strides: Axes,
    padding: Axes,
    dilation: Axes,
    is_transposed: bool,
    extra: Axes,
    groups: int,
) -> Array:
    rank, sizes = x.ndim - 2, w.shape[2:]
    strides, padding, dilation, extra = (
        _for_each_axis(each, rank) for each in (strides, padding, dilation, extra)
    )
    window = Window(sizes, strides, [(edge, edge) for edge in padding], [1] * rank, dilation)
    if is_transposed:  # its filters are [in, out / groups, *space]
        w = swapaxes(reshape(w, (groups, -1, *w.shape[1:])), 1, 2)
        w = reshape(w, (-1, *w.shape[2:]))
        edges = [
            (n - 1) * gap - edge for n, gap, edge in zip(sizes, dilation, padding, strict=True)
        ]
        widths = [(edge, edge + more) for edge, more in zip(edges, extra, strict=True)]
        window = Window(sizes, [1] * rank, widths, strides, dilation, [True] * rank)
    layouts = range(x.ndim), range(x.ndim), (0, x.ndim - 1, *range(1, x.ndim - 1))
    dot = partial(window_ops.convolution, layouts=layouts, window=window, groups=(groups, 1))
    y = dot_with_precision(dot, x, w, F32 if x.type.format.is_float else INT32, w[0].size, None)
    return moveaxis(y if bias is None else y + bias, -1, 1)


def _pool_window(
    x: Array, out: Shape, rank: int, sizes: Axes, strides: Axes, padding: Axes, dilation: Axes
) -> Window:
    """Over the last axes. With `ceil_mode` the last window overhangs, as `out` shows."""
    axes = (_for_each_axis(each, rank) for each in (sizes, strides or sizes, padding, dilation))
    sizes, strides, padding, dilation = axes
    spans = (np.array(out.shape[-rank:]) - 1) * strides + (np.array(sizes) - 1) * dilation + 1
    after = np.maximum(spans - x.shape[-rank:] - padding, 0).tolist()
    return Window(sizes, strides, list(zip(padding, after, strict=True)), [1] * rank, dilation)


def _pooled(x: Array, function: str, window: Window) -> Array:
    rank = len(window.sizes)
    images = moveaxis(x, -rank - 1, -1)
    lead = images.ndim - rank - 1
    ones = ([*[1] * lead, *each, 1] for each in (*window[:2], *window[3:5]))
    sizes, strides, base, dilation = ones
    whole = Window(sizes, strides, [*[(0, 0)] * lead, *window.padding, (0, 0)], base, dilation)
    (y,) = window_ops.reduce_window([images], [identity(function, x.type.format)], function, whole)
    return moveaxis(y, -1, -rank - 1)


def _max_pool(rank: int) -> RuleFunction:
    def apply(
        x: Array, sizes: Axes, strides: Axes, padding: Axes, dilation: Axes, *, out: Shape
    ) -> list[Array | Callable[[], Array]]:
        window = _pool_window(x, out, rank, sizes, strides, padding, dilation)
        best = _pooled(x, "maximum", window)
        return [best, partial(_places_of, best, x, window)]

    return apply


def _places_of(best: Array, x: Array, window: Window) -> Array:
    """Where in its image each window's first maximum is."""
    space = x.shape[-len(window.sizes) :]
    places = hlo.pad(reshape(hlo.iota((math.prod(space),), 0), space), -1, window.padding)
    padded = hlo.pad(x, 0, [*[(0, 0)] * (x.ndim - len(space)), *window.padding])
    found = broadcast_to(0, best.shape)
    for box in reversed(list(window.tap_slices(places.shape))):
        tap = padded[..., *box]
        found = where((places[box] >= 0) & ((tap == best) | (tap != tap)), places[box], found)
    return found


def _adaptive_max_pool(x: Array, sizes: Axes) -> list[Array]:
    best = x
    for axis, new in enumerate(sizes, x.ndim - len(sizes)):
        old, bins = x.shape[axis], np.arange(new)[:, None]
        if old % new == 0:
            boxes = reshape(best, (*best.shape[:axis], new, -1, *best.shape[axis + 1 :]))
        else:  # the shorter boxes repeat their last element
            starts, ends = bins * old // new, -(-(bins + 1) * old // new)
            boxes = take(
                best, np.minimum(starts + np.arange((ends - starts).max()), ends - 1), axis
            )
        best = boxes.max(axis=axis + 1)
    return [best]


def _avg_pool(rank: int) -> RuleFunction:
    def apply(
        x: Array,
        sizes: Axes,
        strides: Axes,
        padding: Axes,
        _ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None,
        *,
        out: Shape,
    ) -> Array:
        window = _pool_window(x, out, rank, sizes, strides, padding, [1])
        counts = np.ones((), np.float32)
        for size, places, taps, stride, (edge, _) in zip(
            x.shape[-rank:], out.shape[-rank:], *window[:3], strict=True
        ):
            starts, reach = np.arange(places) * stride - edge, edge * counts_padding
            inside = np.minimum(starts + taps, size + reach) - np.maximum(starts, -reach)
            counts = np.multiply.outer(counts, inside.astype(np.float32))
        return _pooled(wide(x), "add", window) / (divisor or counts)

    return apply


def _resize(rank: int) -> RuleFunction:
    """An operator that maps each of the last axes on its own, and linearly."""

    def apply(x: Array, *, node: fx.Node) -> Array:
        y = x
        for axis in range(x.ndim - rank, x.ndim):
            y = _mapped_along(y, axis, _matrix_of(node, x.shape[-rank:], axis - x.ndim))
        return y

    return apply


def _matrix_of(node: fx.Node, space: Axes, axis: int) -> HostArray:
    """PyTorch gives an axis's [old, new] weights: they are what it makes of the identity."""
    size, places = space[axis], range(-len(space), 0)

    def thin(sizes: Sequence[float], other: float) -> list[float]:
        return [n if place == axis else other for place, n in zip(places, sizes, strict=True)]

    # The other axes keep a size of 2, since PyTorch's antialiasing goes wrong on a width of 1.
    lines = torch.eye(size).reshape(size, 1, *thin(space, 1)).expand(size, 1, *thin(space, 2))
    args = (
        thin(x, 2 if type(x[0]) is int else 1.0) if isinstance(x, list) else x
        for x in node.args[1:]
    )
    mapped = node.target(lines.contiguous(), *args, **node.kwargs)
    return np.asarray(mapped.movedim(axis, 1).flatten(2)[..., 0].numpy())


def _mapped_along(x: Array, axis: int, weights: HostArray) -> Array:
    """As a repeat, a mean or a gather where it is one, and else as a dot in full f32."""
    (old, new), nearest = weights.shape, weights.argmax(axis=0)
    if (np.count_nonzero(weights, axis=0) == 1).all():
        if new % old == 0 and np.array_equal(nearest, np.arange(new) // (new // old)):
            return as_array(np.repeat(x, new // old, axis))
        return take(x, nearest, axis)
    if old % new == 0 and np.allclose(weights * old / new, np.repeat(np.eye(new), old // new, 0)):
        boxes = reshape(wide(x), (*x.shape[:axis], new, -1, *x.shape[axis + 1 :]))
        return as_array(boxes.mean(axis=axis + 1))
    dot = partial(hlo.dot_general, contracting=([axis], [0]))
    return moveaxis(dot_with_precision(dot, x, weights, F32, old, "highest"), -1, axis)


_RESIZES = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _adaptive_avg_pool2d",
    3: "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d _adaptive_avg_pool3d",
}
RULES = rules(
    convolution,
    **{f"adaptive_max_pool{rank}d": _adaptive_max_pool for rank in (2, 3)},
    **{f"max_pool{rank}d_with_indices": _max_pool(rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": _avg_pool(rank) for rank in (2, 3)},
    **{name: _resize(rank) for rank, names in _RESIZES.items() for name in names.split()},
)
