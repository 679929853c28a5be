"""Dots and convolutions that state their own precision, whatever the run's is."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tpusim.ir.shaping import as_array
from tpusim.numerics.formats import BF16, F32
from tpusim.numerics.precision import PASSES


def at_precision(product: Callable[[Any, Any], Any], a: Any, b: Any, precision: str | None) -> Any:
    """`product(a, b)` in the passes of "default", "high" or "highest". `None` leaves it to the run.

    The terms are split off and the passes added as the MXU's own are, so the cost is alike too.
    """
    if precision is None:
        return product(a, b)
    lefts, rights = _terms(as_array(a), precision), _terms(as_array(b), precision)
    pairs = [(i, j) for i, j in PASSES[precision] if i < len(lefts) and j < len(rights)]
    *lows, high = (product(lefts[i], rights[j]) for i, j in pairs)
    return np.where(np.isfinite(high), sum(lows[1:], lows[0]) + high, high) if lows else high


def _terms(x: Any, precision: str) -> list[Any]:
    if x.type.format is not F32:
        return [x]
    terms = [x.astype(BF16)]
    for _ in range(max(map(max, PASSES[precision]))):
        x = x - terms[-1]
        terms.append(x.astype(BF16))
    return terms
