"""Operations that slide a window: convolution, pooling, and the gradient of pooling."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.importers.xla import reductions
from tpusim.importers.xla.reductions import Reducer, combining, is_identity, native
from tpusim.numerics.formats import BOOL, INT8, INT32
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, flip, moveaxis, reshape, transpose
from tpusim.trace.hlo import Axes, Padding
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import DuckArray

MOST_TAPS = 4096  # of a window that is written out tap by tap


def convolution(
    x: Any,
    w: Any,
    layouts: Sequence[Axes],
    strides: Axes,
    padding: Padding,
    lhs_dilation: Axes = (),
    rhs_dilation: Axes = (),
    feature_groups: int = 1,
    batch_groups: int = 1,
    reversal: Sequence[bool] = (),
) -> Any:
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
    work = {}
    if _needs_spreading(padding, lhs_dilation):
        spreads = lhs_dilation or [1] * len(space)
        counts = map(_useful_taps, x.shape[1:-1], w.shape, strides, padding, spreads, dilations)
        work["useful_taps"] = max(math.prod(counts), 1)
        x = hlo.pad(x, 0, [(0, 0), *_widths(padding, lhs_dilation), (0, 0)])
        padding = [(0, 0)] * len(space)
    if not space:
        y = _by_taps(x, w, (), (), (), groups)
    elif {x.type.format, w.type.format} & {INT32, BOOL}:
        y = _by_taps(x, w, strides, padding, dilations, groups)
    else:
        y = hlo.convolution(x, w, strides, padding, dilations, groups, **work)
    return transpose(y, np.argsort([out_batch, *out_space, out_feature]).tolist())


def _useful_taps(size: int, taps: int, stride: int, edges: Axes, spread: int, gap: int) -> int:
    """Along one axis, the taps that are not spent on the zeros put between the pixels.

    Each pixel counts with every tap that the stride lets it meet, as each output does in the
    convolution that this one transposes.
    """
    length = (size - 1) * spread + 1 + sum(edges)
    outputs = (length - (taps - 1) * gap - 1) // stride + 1
    if spread == 1:
        return taps * min(outputs, size)
    places = np.arange(size) * spread + edges[0]
    places = places[(places >= 0) & (places < length)]
    in_phase = np.bincount(places % stride, minlength=stride)[np.arange(taps) * gap % stride]
    pixels_in_window = min(-(-taps * math.gcd(spread, gap) // spread), len(places))
    return min(int(in_phase.sum()), outputs * pixels_in_window)


def _by_taps(x: Any, w: Any, strides: Axes, padding: Padding, gaps: Axes, groups: int) -> Any:
    """A convolution as a sum of dots, for what the graph's own does not take."""
    x, window = hlo.pad(x, 0, [(0, 0), *padding, (0, 0)]), w.shape[:-2]
    total: Any = None
    for tap, box in zip(
        np.ndindex(*window), _boxes(x.shape[1:-1], window, strides, gaps), strict=True
    ):
        patch = x[:, *box]
        rows = reshape(patch, (-1, groups, w.shape[-2]))
        filters = reshape(w[tap], (w.shape[-2], groups, -1))
        product = hlo.dot_general(rows, filters, ([2], [0]), ([1], [1]))
        total = product if total is None else total + product
    return reshape(moveaxis(total, 0, 1), (*patch.shape[:-1], -1))


def reduce_window(
    operands: Sequence[Any],
    initials: Sequence[Any],
    reducer: Reducer,
    window: Axes,
    strides: Axes,
    padding: Padding,
    base_dilation: Axes = (),
    window_dilation: Axes = (),
) -> list[Any]:
    """The initial values also fill the padding and the holes. `None` stands for the identity."""
    xs, gaps = list(map(as_array, operands)), window_dilation or [1] * len(window)
    widths = _widths(padding, base_dilation)
    if len(xs) == 1 and (function := native(reducer, xs[0])):
        (x,), (initial,) = xs, initials
        wide, neutral = x.astype(x.type.format.wide), is_identity(initial, function, x)
        plain = neutral and not _needs_spreading(padding, base_dilation)
        if plain and (scan := _as_scan(x.shape, window, strides, padding, gaps)):
            return [reductions.cumulative(x, function, *scan)]
        if not plain or x.type.format in (INT8, BOOL):  # the graph's padding would not fit those
            fill = reductions.neutral(function, x) if neutral else initial
            wide, padding = hlo.pad(wide, fill, widths), [(0, 0)] * x.ndim
        folded = hlo.reduce_window(wide, function, window, strides, padding, gaps)
        return [reductions.with_initial(folded, initial, function, x)]
    xs = [hlo.pad(x, initial, widths) for x, initial in zip(xs, initials, strict=True)]
    results, combine = initials, combining(reducer)
    for box in _boxes(xs[0].shape, window, strides, gaps):
        taps = [x[box] for x in xs]
        results = combine([broadcast_to(result, taps[0].shape) for result in results], taps)
    return list(results)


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
    x: Any,
    source: Any,
    initial: Any,
    select: Callable[[Any, Any], Any],
    reducer: Reducer,
    window: Axes,
    strides: Axes,
    padding: Padding,
) -> Any:
    """Fold each element of `source` into the place that its window selects in `x`.

    `select(held, next)` says whether to keep the element held. Padding is never selected.
    """
    x, source = as_array(x), as_array(source)
    padded = hlo.pad(x, 0, padding)
    boxes = list(_boxes(padded.shape, window, strides, [1] * x.ndim))
    held: DuckArray = padded[boxes[0]]
    chosen: Any = broadcast_to(-1, source.shape)
    for number, box in enumerate(boxes):
        taken = (chosen < 0) | ~select(held, padded[box])
        for axis, (part, (before, after)) in enumerate(zip(box, padding, strict=True)):
            if before > 0 or after > 0:
                place = hlo.iota(source.shape, axis) * part.step + (part.start - before)
                taken = taken & (place >= 0) & (place < x.shape[axis])
        held, chosen = np.where(taken, padded[box], held), np.where(taken, number, chosen)
    result: Any = broadcast_to(as_array(initial).astype(source.dtype), x.shape)
    for number, box in reversed(list(enumerate(boxes))):  # so sources arrive in their own order
        widths = [
            (
                part.start - before,
                size + before - part.start - (n - 1) * part.step - 1,
                part.step - 1,
            )
            for part, (before, _), size, n in zip(box, padding, x.shape, source.shape, strict=True)
        ]
        if any(
            max(-lo, -hi) > (n - 1) * (gap + 1)
            for (lo, hi, gap), n in zip(widths, source.shape, strict=True)
        ):
            continue  # this tap meets only padding
        if reducer == "add" and source.type.format is not BOOL:
            result = result + hlo.pad(np.where(chosen == number, source, 0), 0, widths)
        else:
            (folded,) = combining(reducer)([result], [hlo.pad(source, 0, widths)])
            result = np.where(hlo.pad(chosen == number, False, widths), folded, result)
    return result


def _needs_spreading(padding: Padding, dilation: Axes) -> bool:
    return any(gap > 1 for gap in dilation) or any(min(edges) < 0 for edges in padding)


def _widths(padding: Padding, dilation: Axes) -> list[tuple[int, ...]]:
    gaps = dilation or [1] * len(padding)
    return [(*edges, gap - 1) for edges, gap in zip(padding, gaps, strict=True)]


def _boxes(shape: Axes, window: Axes, strides: Axes, gaps: Axes) -> Iterator[tuple[slice, ...]]:
    """For each tap of a window, the elements that it meets as the window slides."""
    if math.prod(window) > MOST_TAPS:
        raise Error(
            f"a window of {tuple(window)} has more than {MOST_TAPS} taps, the most for this "
            "function and format; use a smaller one"
        )
    for tap in np.ndindex(*window):
        axes = zip(tap, shape, window, strides, gaps, strict=True)
        yield tuple(slice(at * gap, n - (w - 1 - at) * gap, step) for at, n, w, step, gap in axes)
