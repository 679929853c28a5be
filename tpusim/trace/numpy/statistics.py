"""NumPy's order statistics and searches, and its reductions that leave out NaNs."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import F32
from tpusim.trace import hlo
from tpusim.trace.data_movement import axes_of, reshape, transpose
from tpusim.trace.dispatch import Rule
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.formulas import in_f32
from tpusim.trace.numpy.scans import as_ordered_integers
from tpusim.trace.promotion import as_array, as_value, common_format
from tpusim.trace.tracer import Array, ArrayLike, Axis, DTypeLike, DuckArray

Reduction = Callable[..., DuckArray]

_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
_METHODS = ("linear", *_ROUNDINGS, "midpoint")
_MAX_COMPARED = 2048  # past this many, a binary search by gathers beats comparing with them all


def _replacing_nan(reduce: Reduction, fill: float) -> Reduction:
    def rule(a: Array, *args: object, **options: object) -> DuckArray:
        return reduce(np.where(a != a, fill, a) if a.type.format.is_float else a, *args, **options)

    return rule


def _nan_extreme(
    reduce: Reduction, fill: float, a: Array, axis: Axis = None, *, keepdims: bool = False
) -> DuckArray:
    if not a.type.format.is_float:
        return reduce(a, axis, keepdims=keepdims)
    found = _replacing_nan(reduce, fill)(a.astype(F32), axis, keepdims=keepdims)
    return np.where((a == a).any(axis, keepdims=keepdims), found, np.nan).astype(a.dtype)


def nanmean(a: Array, axis: Axis = None, *, keepdims: bool = False) -> DuckArray:
    return np.nansum(a, axis, keepdims=keepdims) / (a == a).sum(axis, keepdims=keepdims)


def nanvar(a: Array, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> DuckArray:
    centred = np.where(a == a, a - nanmean(a, axis, keepdims=True), 0)
    count = (a == a).sum(axis, keepdims=keepdims) - ddof
    return np.where(count > 0, (centred * centred).sum(axis, keepdims=keepdims) / count, np.nan)


def nanstd(a: Array, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> DuckArray:
    return np.sqrt(nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _with_dtype(rule: Reduction) -> Reduction:
    def cast(a: Array, axis: Axis = None, dtype: DTypeLike = None, **kw: object) -> DuckArray:
        return in_f32(rule)(a if dtype is None else a.astype(dtype), axis, **kw)

    return cast


def average(
    a: Array, axis: int | None = None, weights: ArrayLike | None = None, *, keepdims: bool = False
) -> DuckArray:
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    if np.shape(weights) != a.shape:
        if axis is None or np.shape(weights) != (a.shape[axis],):
            raise Error(f"np.average needs weights like {a.type}, or a vector along its axis")
        weights = reshape(weights, [-1 if i == axis % a.ndim else 1 for i in range(a.ndim)])
    weights = as_array(weights).astype(F32)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def quantile(
    a: Array,
    q: ArrayLike,
    axis: Axis = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    whole: int = 1,
    skips_nan: bool = False,
) -> DuckArray:
    """`q` is out of `whole`."""
    if method not in _METHODS:
        raise Error(f"a quantile's method is one of {', '.join(_METHODS)}, and not {method!r}")
    if isinstance(q, Array) or not np.all(((q := np.divide(q, whole)) >= 0) & (q <= 1)):
        raise Error(f"a quantile needs fixed numbers from 0 to {whole}")
    fmt = a.type.format
    skips_nan &= fmt.is_float
    a = a.astype(F32 if fmt.is_float or method not in _ROUNDINGS else fmt)
    axes = range(a.ndim) if axis is None else axes_of(axis, a.ndim)
    others = [i for i in range(a.ndim) if i not in axes]
    rows: DuckArray = reshape(transpose(a, [*others, *axes]), [*(a.shape[i] for i in others), -1])
    rows = np.sort(rows)
    last = (rows == rows).sum(-1, keepdims=True) - 1 if skips_nan else rows.shape[-1] - 1
    found = np.stack([_interpolated(rows, last * float(one), method) for one in np.ravel(q)])
    if not skips_nan and a.type.format.is_float:
        found = np.where(np.isnan(rows[..., -1:]), np.nan, found)
    kept = [1 if i in axes else n for i, n in enumerate(a.shape) if keepdims or i not in axes]
    return reshape(found, [*np.shape(q), *kept]).astype(fmt if fmt.is_float else a.dtype)


def _interpolated(rows: DuckArray, place: ArrayLike, method: str) -> DuckArray:
    """The value at a place in each sorted row, which may lie between two elements."""

    def at(index: ArrayLike) -> DuckArray:
        if not isinstance(index, Array):
            return rows[..., int(index), None]
        is_there = hlo.iota(rows.shape, rows.ndim - 1) == np.maximum(index, 0)
        return where(is_there, rows, -np.inf).max(-1, keepdims=True)

    if method in _ROUNDINGS:
        return at(_ROUNDINGS[method](place))
    low, high, share = at(np.floor(place)), at(np.ceil(place)), place - np.floor(place)
    if method == "midpoint":
        return np.where(low == high, low, (low + high) / 2)
    return np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))


def _median(skips_nan: bool, a: Array, axis: Axis = None, *, keepdims: bool = False) -> DuckArray:
    return quantile(a, 0.5, axis, method="midpoint", keepdims=keepdims, skips_nan=skips_nan)


def searchsorted(
    a: ArrayLike, v: DuckArray, side: str = "left", sorter: ArrayLike | None = None
) -> DuckArray:
    if np.ndim(a) != 1 or side not in ("left", "right"):
        raise Error(f"np.searchsorted takes a vector and the side left or right, not {side!r}")
    if not (size := np.size(a)):
        return np.zeros(np.shape(v), np.int32, like=v)
    fmt, is_before = common_format([a, v]), np.less if side == "left" else np.less_equal
    keys, wanted = (as_ordered_integers(Array(as_value(x, fmt))) for x in (a, v))
    keys = keys if sorter is None else keys[sorter]
    if size <= _MAX_COMPARED:
        return as_array(is_before(keys, wanted[..., None])).sum(-1)
    count: DuckArray = np.zeros_like(wanted)
    for step in (1 << bit for bit in reversed(range(size.bit_length()))):
        more = count + step
        goes_on = is_before(hlo.gather(keys, [more - 1]), wanted) & (more <= size)
        count = np.where(goes_on, more, count)
    return count


def digitize(x: DuckArray, bins: ArrayLike, right: bool = False) -> DuckArray:
    side, bins = "left" if right else "right", as_array(bins)
    falling = len(bins) - searchsorted(bins[::-1], x, side)
    return np.where(bins[0] <= bins[-1], searchsorted(bins, x, side), falling)


def isin(element: ArrayLike, test_elements: ArrayLike, *, invert: bool = False) -> DuckArray:
    found = (as_array(element)[..., None] == reshape(test_elements, -1)).any(-1)
    return ~found if invert else found


_FILLS = {"sum": 0, "prod": 1, "argmax": -np.inf, "argmin": np.inf}
RULES: dict[str, Rule] = {
    **{f"nan{name}": _replacing_nan(getattr(np, name), fill) for name, fill in _FILLS.items()},
    **{rule.__name__: _with_dtype(rule) for rule in (nanmean, nanvar, nanstd)},
    "nanmax": partial(_nan_extreme, np.max, -np.inf),
    "nanmin": partial(_nan_extreme, np.min, np.inf),
}
GRAPH_ONLY_RULES: dict[str, Rule] = {
    **{rule.__name__: rule for rule in (quantile, searchsorted, digitize, isin)},
    "average": in_f32(average),
    "nancumsum": _replacing_nan(np.cumsum, 0),
    "nancumprod": _replacing_nan(np.cumprod, 1),
    "percentile": partial(quantile, whole=100),
    "median": partial(_median, False),
    "nanmedian": partial(_median, True),
    "nanquantile": partial(quantile, skips_nan=True),
    "nanpercentile": partial(quantile, skips_nan=True, whole=100),
}
