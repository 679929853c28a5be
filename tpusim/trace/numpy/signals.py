"""NumPy's functions of sampled data: filters, derivatives, interpolation and correlation."""

from functools import reduce
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.trace import hlo
from tpusim.trace.data_movement import axes_of, concatenate, moveaxis
from tpusim.trace.dispatch import Rule
from tpusim.trace.numpy.formulas import in_f32
from tpusim.trace.numpy.manipulation import vstack
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, Axis, DuckArray


def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> DuckArray:
    """A shifted multiple of the longer vector for each element of the shorter."""
    if np.ndim(a) != 1 or np.ndim(v) != 1 or mode not in ("full", "same", "valid"):
        raise Error(f"a convolution takes two vectors and full, same or valid, not {mode!r}")
    signal, taps = sorted(map(as_array, (a, v)), key=len, reverse=True)
    last = len(taps) - 1
    first, size = {
        "full": (0, len(signal) + last),
        "same": (last // 2, len(signal)),
        "valid": (last, len(signal) - last),
    }[mode]
    padded = hlo.pad(signal, 0, [(last, last)])
    shifted: DuckArray = np.stack([padded[first + last - i :][:size] for i in range(len(taps))])
    terms = shifted * taps[:, None]
    return terms.sum(0, terms.dtype)


def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> DuckArray:
    if np.size(a) < np.size(v):  # NumPy swaps them, which decides the centre of "same"
        return correlate(v, a, mode)[::-1]
    return convolve(a, as_array(v)[::-1], mode)


def gradient(f: DuckArray, *spacings: ArrayLike, axis: Axis = None) -> Array | tuple[Array, ...]:
    axes = range(f.ndim) if axis is None else axes_of(axis, f.ndim)
    if any(map(np.ndim, spacings)) or len(spacings) not in (0, 1, len(axes)):
        raise Error("np.gradient takes one number as the spacing here, or one for each axis")
    steps = spacings if len(spacings) > 1 else (spacings or (1,)) * len(axes)
    found = tuple(in_f32(_derivative)(f, *pair) for pair in zip(axes, steps, strict=True))
    return found if len(found) > 1 else found[0]


def _derivative(f: Array, axis: int, step: ArrayLike) -> DuckArray:
    if len(f := moveaxis(f, axis, 0)) < 2:
        raise Error("np.gradient needs two elements or more along each axis")
    parts = [f[1:2] - f[:1], (f[2:] - f[:-2]) / 2, f[-1:] - f[-2:-1]]
    return moveaxis(concatenate(parts) / step, 0, axis)


def trapezoid(y: Any, x: DuckArray | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> object:
    if x is not None:
        dx = np.diff(x) if np.ndim(x) == 1 else np.moveaxis(np.diff(x, axis=axis), axis, -1)
    y = np.moveaxis(y, axis, -1)
    return (dx * (y[..., 1:] + y[..., :-1]) / 2).sum(-1)


def interp(
    x: Array, xp: Array, fp: Array, left: ArrayLike | None = None, right: ArrayLike | None = None
) -> DuckArray:
    if xp.ndim != 1 or xp.shape != fp.shape or len(xp) < 2:
        raise Error(f"np.interp takes two vectors of one length from 2, not {xp.type}, {fp.type}")
    at = np.clip(np.searchsorted(xp, x, "right") - 1, 0, len(xp) - 2)
    inside = (np.diff(fp) / np.diff(xp))[at] * (x - xp[at]) + fp[at]
    inside = np.where(x == xp[-1], fp[-1], np.where(x == xp[at], fp[at], inside))
    above = np.where(x > xp[-1], fp[-1] if right is None else right, inside)
    return np.where(x < xp[0], fp[0] if left is None else left, above)


def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: tuple[float | Array, float | Array] | None = None,
    *,
    weights: ArrayLike | None = None,
) -> tuple[DuckArray, Array]:
    a = as_array(a).reshape(-1, 1)
    if np.ndim(bins):
        edges = as_array(bins)
    elif isinstance(bins, int | np.integer):
        low, high = (a.min(), a.max()) if range is None else range
        margin = 0.5 * (low == high)
        edges = as_array(np.linspace(low - margin, high + margin, bins + 1))
    else:
        raise Error(f"the number of bins {bins!r} depends on the data; give a number or the edges")
    is_last = hlo.iota((len(edges) - 1,), 0) == len(edges) - 2
    inside = (a >= edges[:-1]) & ((a < edges[1:]) | is_last & (a == edges[-1]))
    counted = inside if weights is None else np.where(inside, np.reshape(weights, (-1, 1)), 0)
    return counted.sum(0), edges


def linspace(start: Array, stop: Array, num: int = 50, endpoint: bool = True) -> DuckArray:
    count = hlo.iota((num, *[1] * max(start.ndim, stop.ndim)), 0)
    steps = max(num - endpoint, 1)
    return np.where(count == steps, stop, count * ((stop - start) / steps) + start)


def polyval(p: DuckArray, x: DuckArray) -> DuckArray:
    return reduce(lambda total, c: total * x + c, p, np.zeros_like(x))


def cov(
    m: ArrayLike,
    y: DuckArray | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> DuckArray:
    parts = [x if rowvar or np.ndim(x) < 2 else np.transpose(x) for x in (m, y) if x is not None]
    rows = vstack([as_array(x) for x in parts]).astype(np.float32)
    centred = rows - rows.mean(1, keepdims=True)
    return (centred @ centred.T / (rows.shape[1] - (1 - bias if ddof is None else ddof))).squeeze()


def corrcoef(x: DuckArray, y: DuckArray | None = None, rowvar: bool = True) -> Array:
    moments = cov(x, y, rowvar)
    if not moments.ndim:
        return as_array(moments / moments)
    spread = np.sqrt(np.diagonal(moments))
    return as_array(np.clip(moments / spread[:, None] / spread, -1, 1))


GRAPH_ONLY_RULES: dict[str, Rule] = {
    **{rule.__name__: rule for rule in (convolve, correlate, gradient, trapezoid, histogram)},
    **{rule.__name__: rule for rule in (polyval, cov, corrcoef)},
    "interp": in_f32(interp, 3),
    "linspace": in_f32(linspace, 2),
}
