"""Operations that slide a window: convolution, pooling, and the gradient of pooling."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tpusim.errors import Error
from tpusim.importers.xla import reduction_ops
from tpusim.importers.xla.reduction_ops import (
    Reducer,
    builtin_reducer,
    combine,
    identity,
    is_identity,
)
from tpusim.numerics.formats import BOOL, INT8, INT32
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, flip, moveaxis, reshape, transpose
from tpusim.trace.hlo import Axes, Padding
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray

MOST_TAPS = 4096  # of a window that is unrolled, one tap at a time


def convolution(
    x: Array,
    w: Array,
    layouts: Sequence[Axes],
    strides: Axes,
    padding: Padding,
    lhs_dilation: Axes = (),
    rhs_dilation: Axes = (),
    feature_groups: int = 1,
    batch_groups: int = 1,
    reversal: Sequence[bool] = (),
) -> Array:
    """Gives f32, or int32 of integers.

    `layouts` is as JAX's `ConvDimensionNumbers`: the axes (batch, feature, *space) of `x`,
    (out, in, *space) of `w`, and (batch, feature, *space) of the result.
    """
    (batch, feature, *space), (out, inner, *taps), (out_batch, out_feature, *out_space) = layouts
    x, w = transpose(x, [batch, *space, feature]), transpose(w, [*taps, inner, out])
    w = flip(w, [axis for axis, flipped in enumerate(reversal) if flipped])
    if batch_groups > 1:  # each group of the batch becomes a group of features
        x = moveaxis(reshape(x, (batch_groups, -1, *x.shape[1:])), 0, -2)
        x = reshape(x, (*x.shape[:-2], -1))
    groups, dilations = feature_groups * batch_groups, rhs_dilation or [1] * len(space)
    useful_taps = None
    if _needs_explicit_padding(padding, lhs_dilation):
        lhs_steps = lhs_dilation or [1] * len(space)
        counts = map(_useful_taps, x.shape[1:-1], w.shape, strides, padding, lhs_steps, dilations)
        useful_taps = max(math.prod(counts), 1)
        x = hlo.pad(x, 0, [(0, 0), *_widths(padding, lhs_dilation), (0, 0)])
        padding = [(0, 0)] * len(space)
    if not space:
        y = _sum_of_dots(x, w, (), (), (), groups)
    elif {x.type.format, w.type.format} & {INT32, BOOL}:
        y = _sum_of_dots(x, w, strides, padding, dilations, groups)
    else:
        y = hlo.convolution(x, w, strides, padding, dilations, groups, useful_taps)
    return transpose(y, np.argsort([out_batch, *out_space, out_feature]).tolist())


def _useful_taps(size: int, taps: int, stride: int, edges: Axes, lhs_step: int, gap: int) -> int:
    """Count, along one axis, the multiplications that do not fall on `lhs_dilation`'s zeros.

    Each pixel counts once for every tap that the stride aligns it with. A transposed convolution
    thus has the useful FLOPs of the convolution that it transposes.
    """
    length = (size - 1) * lhs_step + 1 + sum(edges)
    outputs = (length - (taps - 1) * gap - 1) // stride + 1
    if lhs_step == 1:
        return taps * min(outputs, size)
    places = np.arange(size) * lhs_step + edges[0]
    places = places[(places >= 0) & (places < length)]
    in_phase = np.bincount(places % stride, minlength=stride)[np.arange(taps) * gap % stride]
    pixels_in_window = min(-(-taps * math.gcd(lhs_step, gap) // lhs_step), len(places))
    return min(int(in_phase.sum()), outputs * pixels_in_window)


def _sum_of_dots(
    x: Array, w: Array, strides: Axes, padding: Padding, gaps: Axes, groups: int
) -> Array:
    """One dot per tap, for the formats and ranks that the IR's convolution does not take."""
    x, window = hlo.pad(x, 0, [(0, 0), *padding, (0, 0)]), w.shape[:-2]
    total: Array | None = None
    for tap, tap_slice in zip(
        np.ndindex(*window), _tap_slices(x.shape[1:-1], window, strides, gaps), strict=True
    ):
        patch = x[:, *tap_slice]
        rows = reshape(patch, (-1, groups, w.shape[-2]))
        filters = reshape(w[tap], (w.shape[-2], groups, -1))
        dot = hlo.dot_general(rows, filters, ([2], [0]), ([1], [1]))
        total = dot if total is None else total + dot
    assert total is not None
    return reshape(moveaxis(total, 0, 1), (*patch.shape[:-1], -1))


def reduce_window(
    operands: Sequence[DuckArray],
    initials: Sequence[ArrayLike],
    reducer: Reducer,
    window: Axes,
    strides: Axes,
    padding: Padding,
    base_dilation: Axes = (),
    window_dilation: Axes = (),
) -> list[Array]:
    """The initial values also fill the padding, and the holes that `base_dilation` makes."""
    xs, gaps = list(map(as_array, operands)), window_dilation or [1] * len(window)
    widths = _widths(padding, base_dilation)
    if len(xs) == 1 and (function := builtin_reducer(reducer, xs[0])):
        (x,), (initial,) = xs, initials
        fmt = x.type.format
        wide, neutral = x.astype(fmt.wide), is_identity(initial, function, fmt)
        plain = neutral and not _needs_explicit_padding(padding, base_dilation)
        if plain and (scan := _as_scan(x.shape, window, strides, padding, gaps)):
            return [reduction_ops.cumulative(x, function, *scan)]
        if not plain or fmt in (INT8, BOOL):  # the IR pads with int32's identity
            fill = identity(function, fmt) if neutral else initial
            wide, padding = hlo.pad(wide, fill, widths), [(0, 0)] * x.ndim
        reduced = hlo.reduce_window(wide, function, window, strides, padding, gaps)
        return [reduction_ops.with_initial(reduced, initial, function, fmt)]
    xs = [hlo.pad(x, initial, widths) for x, initial in zip(xs, initials, strict=True)]
    results = initials
    for tap_slice in _tap_slices(xs[0].shape, window, strides, gaps):
        taps = [x[tap_slice] for x in xs]
        results = combine(
            reducer, [broadcast_to(result, taps[0].shape) for result in results], taps
        )
    return list(map(as_array, results))


def _as_scan(
    shape: Axes, window: Axes, strides: Axes, padding: Padding, gaps: Axes
) -> tuple[int, bool] | None:
    """The axis and the direction, if this is how JAX writes a cumulative sum or the like."""
    if math.prod((*strides, *gaps)) == 1 and math.prod(window) == max(window, default=0) > 1:
        axis = list(window).index(size := max(window))
        edges = [abs(edge) for pair in padding for edge in pair]
        if shape[axis] == size and sum(edges) == max(padding[axis]) == size - 1:
            return axis, padding[axis][1] > 0
    return None


def select_and_scatter(
    x: Array,
    source: DuckArray,
    initial: ArrayLike,
    select: Callable[[Array, Array], Array],
    reducer: Reducer,
    window: Axes,
    strides: Axes,
    padding: Padding,
) -> Array:
    """Combine each element of `source` into the place that its window selects in `x`.

    `select(held, next)` says whether to keep the element held. Padding is never selected.
    """
    source = as_array(source)
    padded = hlo.pad(x, 0, padding)
    slices = list(_tap_slices(padded.shape, window, strides, [1] * x.ndim))
    held = padded[slices[0]]
    chosen = broadcast_to(-1, source.shape)
    for number, tap_slice in enumerate(slices):
        taken = (chosen < 0) | ~select(held, padded[tap_slice])
        for axis, (part, (before, after)) in enumerate(zip(tap_slice, padding, strict=True)):
            if before > 0 or after > 0:
                place = hlo.iota(source.shape, axis) * part.step + (part.start - before)
                taken = taken & (place >= 0) & (place < x.shape[axis])
        held, chosen = where(taken, padded[tap_slice], held), where(taken, number, chosen)
    result = broadcast_to(as_array(initial).astype(source.dtype), x.shape)
    for number, tap_slice in reversed(
        list(enumerate(slices))
    ):  # so sources arrive in their own order
        widths = [
            (
                part.start - before,
                size + before - part.start - (n - 1) * part.step - 1,
                part.step - 1,
            )
            for part, (before, _), size, n in zip(
                tap_slice, padding, x.shape, source.shape, strict=True
            )
        ]
        if any(
            max(-lo, -hi) > (n - 1) * (gap + 1)
            for (lo, hi, gap), n in zip(widths, source.shape, strict=True)
        ):
            continue  # this tap covers only padding
        if reducer == "add" and source.type.format is not BOOL:
            result = result + hlo.pad(where(chosen == number, source, 0), 0, widths)
        else:
            (combined,) = combine(reducer, [result], [hlo.pad(source, 0, widths)])
            result = where(hlo.pad(chosen == number, False, widths), combined, result)
    return result


def _needs_explicit_padding(padding: Padding, dilation: Axes) -> bool:
    return any(gap > 1 for gap in dilation) or any(min(edges) < 0 for edges in padding)


def _widths(padding: Padding, dilation: Axes) -> list[tuple[int, ...]]:
    gaps = dilation or [1] * len(padding)
    return [(*edges, gap - 1) for edges, gap in zip(padding, gaps, strict=True)]


def _tap_slices(
    shape: Axes, window: Axes, strides: Axes, gaps: Axes
) -> Iterator[tuple[slice, ...]]:
    """For each tap of a window, the elements that it covers as the window slides."""
    if math.prod(window) > MOST_TAPS:
        raise Error(
            f"a window of {tuple(window)} has more than {MOST_TAPS} taps, the most for this "
            "function and format; use a smaller one"
        )
    for tap in np.ndindex(*window):
        axes = zip(tap, shape, window, strides, gaps, strict=True)
        yield tuple(slice(at * gap, n - (w - 1 - at) * gap, step) for at, n, w, step, gap in axes)
