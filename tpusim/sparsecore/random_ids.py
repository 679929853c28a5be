"""Seeded random ids, in memory that does not grow with the table."""

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error

MAX_EXPONENT = 5


def zipf_ids(count: int, rows: int, exponent: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Id `i` has a chance in proportion to `(i + 1) ** -exponent`. An exponent of 0 is uniform."""
    if not 0 <= exponent <= MAX_EXPONENT:
        raise Error(f"Zipf's exponent is {exponent:g}; give one from 0 to {MAX_EXPONENT}")
    if exponent == 0:
        return rng.integers(0, rows, count)
    # Draw from the continuous density and round. It is convex, so it gives each rank a little
    # too much, which rejection corrects. The small power stands for the limit at 0.
    power = 1 - exponent or 1e-12
    ids = np.empty(0, np.int64)
    while wanted := count - len(ids):
        areas = rng.random(wanted) * np.expm1(power * np.log(2 * rows + 1))
        ranks = np.clip(np.rint(np.exp(np.log1p(areas) / power) / 2), 1, rows)
        given = (ranks - 0.5) ** power * np.expm1(power * np.log1p(1 / (ranks - 0.5))) / power
        kept = ranks[rng.random(wanted) * given <= ranks**-exponent]
        ids = np.append(ids, kept.astype(np.int64) - 1)
    return ids
