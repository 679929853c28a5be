"""How the errors of a result are distributed, in units in the last place."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpusim.validator.error_bounds import Array

PERCENTILES = (50, 90, 99, 99.9, 100)

# Exact; then correctly rounded; then powers of two, as far as float64 goes.
_EDGES = np.array([0, *np.ldexp(1.0, np.arange(-1, 1024)), np.inf])


@dataclass(frozen=True)
class Ulps:
    histogram: dict[float, int]  # a bin's upper edge, which it includes, to its count if not 0
    percentiles: dict[float, float]  # so many per cent of the errors are at most this

    def to_dict(self) -> dict[str, Any]:
        return {
            "histogram": [{"up_to": for_json(x), "count": n} for x, n in self.histogram.items()],
            "percentiles": {f"{p:g}": for_json(x) for p, x in self.percentiles.items()},
        }


def distribution(ulps: Array) -> Ulps:
    """Sorts `ulps` in place."""
    ulps.sort()
    counts = np.diff(np.searchsorted(ulps, _EDGES, side="right"), prepend=0)
    ranks = {p: -(-round(10 * p) * len(ulps) // 1000) for p in PERCENTILES}
    return Ulps(
        {edge: n for edge, n in zip(_EDGES.tolist(), counts.tolist(), strict=True) if n},
        {p: float(ulps[rank - 1]) if rank else 0.0 for p, rank in ranks.items()},
    )


def for_json(figure: Any) -> Any:
    """Strict JSON has no infinity, so that is `None`."""
    return None if isinstance(figure, float) and math.isinf(figure) else figure
