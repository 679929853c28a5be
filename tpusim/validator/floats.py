"""Arrays in float64, and how far rounding to each of the machine's formats can move them."""

from functools import cache

import ml_dtypes
import numpy as np

from tpusim.numerics.casts import SMALLEST_NORMAL
from tpusim.numerics.formats import (
    BF16,
    BOOL,
    E4M3,
    E4M3B11,
    F32,
    HOLDS_EXACTLY,
    Format,
    HostArray,
    format_of,
)

F32_ROUNDOFF = 2.0**-24
OVERFLOW_TO_NAN = (E4M3, E4M3B11)  # they have no infinity


def is_split(fmt: Format) -> bool:
    """Whether the MXU takes it as bf16 terms, beside a float."""
    return fmt is not BF16 and fmt not in HOLDS_EXACTLY[BF16]


def widened(array: HostArray) -> HostArray:
    """A copy in float64, int64 or bool."""
    fmt = format_of(array.dtype)
    return array.astype(np.float64 if fmt.is_float else np.bool_ if fmt is BOOL else np.int64)


def floats_widened(array: HostArray) -> HostArray:
    return array.astype(np.float64, copy=False) if format_of(array.dtype).is_float else array


def finite_part(sizes: HostArray) -> HostArray:
    """Non-negative numbers, with zero for infinity and NaN."""
    if np.isfinite(sizes.max(initial=0)):
        return np.asarray(sizes)
    return np.where(np.isfinite(sizes), sizes, 0)


def finite_abs(x: HostArray) -> HostArray:
    return finite_part(np.abs(x, dtype=np.float64))


def gamma(roundings: float) -> float:
    """Higham's gamma: the relative error of so many f32 roundings in a row."""
    return float(np.expm1(roundings * np.log1p(F32_ROUNDOFF)))


@cache
def float_info(fmt: Format) -> "np.finfo[np.float32]":
    return ml_dtypes.finfo(fmt.dtype)  # type: ignore[no-untyped-call]


def overflow_limit(fmt: Format) -> float:
    """The magnitude from which rounding to `fmt` overflows."""
    info = float_info(fmt)
    return float(info.max) + 2.0 ** int(info.maxexp - info.nmant - 2)


def rounding_bound(magnitude: HostArray, fmt: Format) -> HostArray:
    """The most that rounding to nearest changes a number no larger than `magnitude`."""
    info = float_info(fmt)
    underflow = SMALLEST_NORMAL if fmt in (F32, BF16) else float(info.smallest_subnormal) / 2
    return np.maximum(magnitude * (float(info.eps) / 2), np.minimum(magnitude, underflow))


def half_ulp(value: HostArray, fmt: Format) -> HostArray:
    """Half the spacing of the numbers of `fmt` around `value`."""
    size = finite_abs(value)
    power = np.ldexp(0.5 * (size > 0), np.frexp(size)[1])
    return rounding_bound(np.where(size < float(float_info(fmt).smallest_normal), size, power), fmt)
