"""Which elements of an op's result are an overflow, an underflow or a new NaN.

Operands and results are float32, int32 or uint32. A kind that cannot have occurred is left out.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpusim.numerics.alu import NARROWINGS
from tpusim.numerics.casts import SMALLEST_NORMAL, cast
from tpusim.numerics.formats import E2M1, E4M3, E4M3B11, INT32, UINT32, Format, HostArray, format_of

Mask = NDArray[np.bool_]
Masks = dict[str, Mask]  # for each kind of anomaly, where it is

KINDS = OVERFLOWS, UNDERFLOWS, NANS = "overflows", "underflows", "nans"

_MASKED_BELOW = -1e8  # an argument of exp below this is a mask: -1e9 or finfo.min for -inf
_WRAPPING = ("add", "subtract", "multiply", "negative", "absolute")
# How many leading operands of each function make its result exactly zero, if one of them is zero.
_FACTORS = dict(multiply=2, divide=1, power=1, exp=0, exp2=0) | dict.fromkeys(NARROWINGS, 1)
_OVERFLOW_TO_NAN = (E4M3, E4M3B11)
_E2M1_OVERFLOW = 7  # it has no infinity and no NaN, so from here on a value is clamped to 6


def held(array: ArrayLike) -> Masks:
    """The infinities and NaNs that an array already holds."""
    values = _as_builtin(array)
    return {OVERFLOWS: np.isinf(values), NANS: np.isnan(values)}


def of_cast(original: ArrayLike, narrowed: HostArray) -> tuple[Format, Masks]:
    """The format of `narrowed`, and where the cast to it overflowed, underflowed or made a NaN."""
    fmt, before = format_of(narrowed.dtype), _as_builtin(original)
    after = cast(narrowed, fmt.wide)
    masks = _non_finite(after, np.isfinite(before), ~np.isnan(before), fmt in _OVERFLOW_TO_NAN)
    if fmt is E2M1:
        masks[OVERFLOWS] = _clamped(before)
    return fmt, masks | {UNDERFLOWS: (after == 0) & (before != 0) & np.isfinite(before)}


def of_elementwise(name: str, result: HostArray, operands: Sequence[HostArray]) -> Masks:
    """`name` is that of an ALU function."""
    if result.dtype.kind != "f":
        return _of_integers(name, result, operands)
    masks: Masks = {}
    if name in ("select", "copy", "maximum", "minimum"):
        return masks
    if not np.isfinite(result).all():
        finite, numbers = np.isfinite(operands).all(axis=0), ~np.isnan(operands).any(axis=0)
        masks = _non_finite(result, finite, numbers, NARROWINGS.get(name) in _OVERFLOW_TO_NAN)
    if NARROWINGS.get(name) is E2M1:
        masks[OVERFLOWS] = _clamped(operands[0])
    if name in _FACTORS and (lost := result == 0).any():
        for position, x in enumerate(operands):
            lost &= np.isfinite(x) & (x != 0) if position < _FACTORS[name] else np.isfinite(x)
        masks[UNDERFLOWS] = lost & (operands[0] > _MASKED_BELOW) if "exp" in name else lost
    elif name in ("add", "subtract") and (lost := result == 0).any():  # but not by cancellation
        masks[UNDERFLOWS] = lost & (getattr(np, name)(*operands) != 0)
    return masks


def of_reduction(name: str, result: HostArray, operand: HostArray, axis: int) -> Masks:
    if name in ("maximum", "minimum"):
        return {}
    if result.dtype.kind != "f":
        exact = operand.sum(axis, np.int64).reshape(result.shape)
        return {OVERFLOWS: exact != result} if name == "add" else {}
    finite = np.isfinite(operand).all(axis).reshape(result.shape)
    masks = _non_finite(result, finite, ~np.isnan(operand).any(axis).reshape(result.shape), True)
    if name == "multiply":
        masks[UNDERFLOWS] = (result == 0) & finite & operand.all(axis).reshape(result.shape)
    return masks


def of_dot(result: HostArray, a: HostArray, b: HostArray) -> Masks:
    masks: Masks = {}
    if result.dtype.kind != "f":
        may_wrap = len(b) * 255 * 255 >= 2**31
        return {OVERFLOWS: a.astype(np.float64) @ b != result} if may_wrap else masks
    if not np.isfinite(result).all():
        finite = np.outer(np.isfinite(a).all(axis=1), np.isfinite(b).all(axis=0))
        numbers = np.outer(~np.isnan(a).any(axis=1), ~np.isnan(b).any(axis=0))
        masks = _non_finite(result, finite, numbers, True)
    if (zero := result == 0).any() and _smallest(a) * _smallest(b) < SMALLEST_NORMAL:
        a = a.astype(np.float64)  # a zero among larger products is cancellation
        masks[UNDERFLOWS] = zero & (a @ b != 0) & (np.abs(a) @ np.abs(b) < SMALLEST_NORMAL)
    return masks


def _of_integers(name: str, result: HostArray, operands: Sequence[HostArray]) -> Masks:
    x = operands[0]
    if fmt := {"to_int": INT32, "to_uint32": UINT32}.get(name):
        beyond = (x >= fmt.maximum + 1.0) | (np.trunc(x) < fmt.minimum)
        return {OVERFLOWS: np.isfinite(x) & beyond}
    if name in NARROWINGS:
        return {OVERFLOWS: result != x}
    if name in _WRAPPING:
        return {OVERFLOWS: getattr(np, name)(*operands, dtype=np.int64) != result}
    return {}


def _clamped(x: HostArray) -> Mask:
    clamped: Mask = np.isfinite(x) & (np.abs(x) >= _E2M1_OVERFLOW)
    return clamped


def _non_finite(
    result: HostArray, finite: Mask | np.bool_, numbers: Mask | np.bool_, may_overflow_to_nan: bool
) -> Masks:
    """`finite` and `numbers` say where every operand is finite, and where none is NaN."""
    too_large = ~np.isfinite(result) if may_overflow_to_nan else np.isinf(result)
    return {OVERFLOWS: too_large & finite, NANS: np.isnan(result) & numbers}


def _smallest(x: HostArray) -> float:
    """The smallest magnitude that is not zero."""
    magnitudes = np.abs(x)
    return float(magnitudes.min(where=magnitudes > 0, initial=np.inf))


def _as_builtin(array: ArrayLike) -> HostArray:
    """Widen ml_dtypes' floats to float32, which is quicker to test. Subnormals are kept."""
    values = np.asarray(array)
    return values.astype(np.float32) if values.dtype.isbuiltin == 2 else values
