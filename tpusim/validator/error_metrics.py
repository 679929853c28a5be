"""Measures of error: differences that allow for NaN, typical sizes, and histograms of ULPs."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tpusim.numerics.formats import BOOL, HostArray, format_of
from tpusim.validator.floats import finite_abs

PERCENTILES = (50, 90, 99, 99.9, 100)

_SUBSET = 1 << 15  # elements, from which the typical one is found
# Exact; then correctly rounded; then powers of two, as far as float64 goes.
_EDGES = np.array([0, *np.ldexp(1.0, np.arange(-1, 1024)), np.inf])


@dataclass(frozen=True)
class Ulps:
    histogram: dict[float, int]  # a bin's upper edge, which it includes, to its count if not 0
    percentiles: dict[float, float]  # so many per cent of the errors are at most this

    def to_dict(self) -> dict[str, object]:
        return {
            "histogram": [{"up_to": for_json(x), "count": n} for x, n in self.histogram.items()],
            "percentiles": {f"{p:g}": for_json(x) for p, x in self.percentiles.items()},
        }


def distribution(ulps: NDArray[np.float64]) -> Ulps:
    """Sorts `ulps` in place."""
    ulps.sort()
    counts = np.diff(np.searchsorted(ulps, _EDGES, side="right"), prepend=0)
    ranks = {p: -(-round(10 * p) * len(ulps) // 1000) for p in PERCENTILES}
    return Ulps(
        {edge: n for edge, n in zip(_EDGES.tolist(), counts.tolist(), strict=True) if n},
        {p: float(ulps[rank - 1]) if rank else 0.0 for p, rank in ranks.items()},
    )


def for_json(figure: object) -> object:
    """Strict JSON has no infinity, so that is `None`."""
    return None if isinstance(figure, float) and math.isinf(figure) else figure


def difference(found: HostArray, wanted: HostArray) -> HostArray:
    """`found - wanted`. It is 0 where NaNs or infinities match, and infinite where they do not."""
    error = np.asarray(np.subtract(found, wanted, dtype=np.float64))
    if np.isfinite(error).all():
        return error
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return np.where(same, 0, np.where(np.isnan(error), np.inf, error))


def wrapped_difference(found: HostArray, wanted: HostArray, output: HostArray) -> HostArray:
    """The same, where integers wrap as they do in the dtype of `output`."""
    if not (fmt := format_of(output.dtype)).is_float and fmt is not BOOL:
        wanted = np.where(wanted % 1 == 0, wanted.astype(np.int64).astype(output.dtype), wanted)
    return difference(found, wanted)


def max_difference(found: HostArray, wanted: HostArray) -> float:
    with np.errstate(invalid="ignore"):  # two like infinities
        return float(np.abs(difference(found, wanted)).max(initial=0))


def rms(x: HostArray) -> float:
    """Of the finite elements, counting the others as zeros."""
    size = finite_abs(x)
    return float(np.sqrt(np.vdot(size, size) / max(size.size, 1)))


def typical(x: HostArray) -> float:
    """The RMS, unless most values are far smaller. A mask counts once, however often it occurs."""
    subset = np.abs(np.ravel(x)[:: np.size(x) // _SUBSET | 1], dtype=np.float64)
    sizes = np.unique(subset.astype(np.float32))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return min(rms(x), 2 * float(sizes[(len(sizes) - 1) // 2])) if len(sizes) else rms(x)
