"""Convolutions and pools, of images [batch, *space, channels] with any number of spatial axes."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.nn.array_kinds import any_traced, like, widened
from tpusim.trace import hlo
from tpusim.trace.tracer import DuckArray

Sizes = int | Sequence[int]  # for every spatial axis, or for each
Padding = str | int | Sequence[Sizes]  # "same", "valid", sizes, or a pair of sizes for each axis


def conv(
    x: DuckArray,
    w: DuckArray,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
) -> DuckArray:
    """`x` correlated with filters `w` [*space, in / groups, out]. Like a dot, it gives 32 bits."""
    if np.ndim(x) != np.ndim(w) or np.ndim(x) < 3 or x.shape[-1] != w.shape[-2] * groups:
        raise Error(
            "conv takes shapes (batch, *space, in) and (*space, in / groups, out), not "
            f"{np.shape(x)} and {np.shape(w)} with groups={groups}"
        )
    strides, dilations = _per_axis("stride", stride, x), _per_axis("dilation", dilation, x)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape, dilations, strict=False)]
    zeros = _pad_widths(padding, x, spans, strides)
    if any_traced(x, w):
        return hlo.convolution(x, w, strides, zeros, dilations, groups)
    images, filters = np.asarray(widened(x)), np.asarray(widened(w))
    return ops.convolution(images, filters, strides, zeros, dilations, groups)


def max_pool(
    x: DuckArray, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> DuckArray:
    """`stride` defaults to `window`."""
    return _pool("maximum", x, window, stride, padding).astype(x.dtype)


def avg_pool(
    x: DuckArray, window: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid"
) -> DuckArray:
    """`stride` defaults to `window`. Padding counts as zeros."""
    count = int(np.prod(_per_axis("window", window, x)))
    return like(x, _pool("add", x, window, stride, padding) * (1 / count))


def _pool(
    function: str, x: DuckArray, window: Sizes, stride: Sizes | None, padding: Padding
) -> DuckArray:
    taps = _per_axis("window", window, x)
    strides = taps if stride is None else _per_axis("stride", stride, x)
    zeros = [(0, 0), *_pad_widths(padding, x, taps, strides), (0, 0)]
    reduce: Callable[..., DuckArray] = hlo.reduce_window if any_traced(x) else ops.reduce_window
    return reduce(widened(x), function, [1, *taps, 1], [1, *strides, 1], zeros, [1] * x.ndim)


def _per_axis(name: str, sizes: Sizes, x: DuckArray) -> list[int]:
    try:
        found = list(map(operator.index, np.broadcast_to(sizes, x.ndim - 2)))
    except (TypeError, ValueError):
        found = []
    if min(found, default=0) < 1:
        raise Error(
            f"{name} is a whole number from 1, or one for each spatial axis of images "
            f"(batch, *space, channels); {sizes!r} does not suit {x.shape}"
        )
    return found


def _pad_widths(
    padding: Padding, x: DuckArray, spans: list[int], strides: list[int]
) -> list[tuple[int, int]]:
    axes = list(zip(x.shape[1:-1], spans, strides, strict=True))
    if isinstance(padding, str) and padding.lower() == "same":
        totals = (max((size - 1) // step * step + span - size, 0) for size, span, step in axes)
        return [(total // 2, total - total // 2) for total in totals]
    try:
        given = np.asarray(0 if str(padding).lower() == "valid" else padding)
        pairs = np.broadcast_to(given[:, None] if given.ndim == 1 else given, (len(axes), 2))
        zeros = [(operator.index(lo), operator.index(hi)) for lo, hi in pairs]
    except (TypeError, ValueError):
        zeros = [(-1, -1)]
    if min(map(min, zeros)) < 0:
        raise Error(
            f'padding is "same", "valid", a width, or widths for each spatial axis, not {padding!r}'
        )
    if any(size + sum(pair) < span for (size, span, _), pair in zip(axes, zeros, strict=True)):
        raise Error(f"a window of {tuple(spans)} does not fit an image of {x.shape[1:-1]}; pad it")
    return zeros
