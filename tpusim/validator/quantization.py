"""Puts arrays into a narrower format, and measures what that does to a result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import BF16, E4M3, E5M2, F32, INT8, Format
from tpusim.validator.error_bounds import Array

# Whether each format is tried as it is, scaled, or both.
SCALINGS = {F32: [False], BF16: [False], E4M3: [False, True], E5M2: [False, True], INT8: [True]}
_LARGEST = {E4M3: 448, E5M2: 57344, INT8: 127}


class Noise(NamedTuple):
    max_abs_error: float
    rms_relative_error: float  # the RMS of the errors over the RMS of the true values
    snr_db: float


def scale_for(values: Array, fmt: Format) -> float:
    """The divisor that takes the largest finite magnitude to the largest value of `fmt`."""
    return float(np.abs(values).max(where=np.isfinite(values), initial=0)) / _LARGEST[fmt] or 1.0


def quantise(values: Array, fmt: Format) -> Array:
    if fmt.is_float:
        return cast(values, fmt)
    if not np.isfinite(values).all():
        raise Error(f"an input holds inf or NaN, which {fmt} cannot")
    return cast(np.rint(values), fmt)


def noise(found: Sequence[Array], true: Sequence[Array], scale: float = 1.0) -> Noise:
    """Of `found` times `scale`, over all outputs. An inf or NaN out of place is infinite noise."""
    x, y = (np.concatenate([z.ravel() for z in zs], dtype=np.float64) for zs in (found, true))
    with np.errstate(all="ignore"):
        x *= scale
        errors = np.where((x == y) | np.isnan(x) & np.isnan(y), 0, np.abs(x - y))
        if not math.isfinite(largest := float(errors.max())):
            return Noise(math.inf, math.inf, -math.inf)
        ratio = np.linalg.norm(errors) / np.linalg.norm(y[np.isfinite(y)]) if largest else 0.0
        return Noise(largest, float(ratio), float(-20 * np.log10(ratio)) + 0.0)
