"""What `compare_dtypes` finds for one format, and its measures of error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tpusim.chips import Chip
from tpusim.errors import Error
from tpusim.numerics.anomalies import KINDS
from tpusim.numerics.formats import Format, HostArray, format_of
from tpusim.validator.error_metrics import difference


@dataclass(frozen=True)
class Row:
    """One format. If it cannot be compared, `problem` says why and the figures are `None`."""

    dtype: str
    scaled: bool
    problem: str | None = None
    max_abs_error: float | None = None
    rms_relative_error: float | None = None
    snr_db: float | None = None
    overflows: int | None = None
    underflows: int | None = None
    nans: int | None = None
    cycles: int | None = None
    top1_agreement: float | None = None
    narrowed: str = "inputs"  # or "products": what takes the format

    def with_counts(self, counts: Mapping[str, int]) -> "Row":
        overflows, underflows, nans = (counts.get(kind, 0) for kind in KINDS)
        return replace(self, overflows=overflows, underflows=underflows, nans=nans)


class Errors(NamedTuple):
    max_abs_error: float
    rms_relative_error: float  # the RMS of the errors over the RMS of the true values
    snr_db: float


def errors(found: Sequence[HostArray], true: Sequence[HostArray], scale: float = 1.0) -> Errors:
    """The errors of `found * scale` over all outputs. A stray inf or NaN is an infinite error."""
    largest = noise = signal = 0.0
    with np.errstate(all="ignore"):
        for x, y in zip(found, true, strict=True):
            wrong = difference(x if scale == 1 else np.multiply(x, scale, dtype=np.float64), y)
            largest = max(largest, float(wrong.max(initial=0)), -float(wrong.min(initial=0)))
            noise, signal = noise + energy(wrong), signal + energy(y)
        if not math.isfinite(largest):
            return Errors(math.inf, math.inf, -math.inf)
        ratio = np.sqrt(np.divide(noise, signal)) if largest else 0.0
        return Errors(largest, float(ratio), snr_db(noise, signal))


def energy(x: HostArray) -> float:
    """The sum of the squares of its finite elements."""
    x = np.ravel(x if x.dtype in (np.float32, np.float64) else x.astype(np.float64))
    with np.errstate(all="ignore"):
        if not np.finfo(x.dtype).tiny < (total := float(x @ x)) < math.inf:
            x = x[np.isfinite(x)].astype(np.float64)
            total = float(x @ x)
    return total


def snr_db(noise: float, signal: float) -> float:
    with np.errstate(all="ignore"):
        return float(10 * np.log10(np.divide(signal, noise))) + 0.0 if noise else math.inf


def top1_agreement(found: Sequence[HostArray], true: Sequence[HostArray]) -> float | None:
    """Of the first output that is a float matrix: how many rows peak where they should."""
    for x, y in zip(found, true, strict=True):
        if x.ndim > 1 and x.shape[-1] > 1 and x.size and format_of(x.dtype).is_float:
            return float((x.astype(np.float32, copy=False).argmax(-1) == y.argmax(-1)).mean())
    return None


def chip_refusal(chip: Chip, fmt: Format) -> str | None:
    try:
        chip.operand_format(fmt)
    except Error as error:
        return str(error).partition(";")[0]
    return None
