"""Judge the machine's outputs against a NumPy reference, within a derived bound on the error."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from tpusim.analysis.bounds import (
    Array,
    Bounded,
    finite_part,
    float_info,
    overflow_limit,
    rounding_bound,
    widened,
)
from tpusim.analysis.dots import PRECISIONS, Mxu
from tpusim.analysis.references import expectations
from tpusim.analysis.ulps import Ulps, distribution, for_json
from tpusim.errors import Error, suggest
from tpusim.numerics.formats import E4M3, Format, format_of

_CHUNK_ELEMENTS = 1 << 14  # a chunk's temporaries stay in the cache
_EXPONENT_BITS = 0x7FF << 52  # of a float64


@dataclass(frozen=True)
class Verdict:
    """How far the outputs are from the reference, and whether a correct machine can be that far.

    A NaN or an infinity where none belongs is an infinite error.
    """

    ok: bool
    max_abs_error: float
    max_ulp: float  # in the output's format
    worst_index: tuple[int, ...]  # where the error is largest for its bound
    worst_output: int  # the output that `worst_index` points into
    bound_used: float  # the largest error over its bound: at most 1 if `ok`
    rounding_error: float  # the most that rounding the operands moves the reference
    unchecked: int  # elements with no bound, as where a partial sum may overflow
    ulps: Ulps

    def to_dict(self) -> dict[str, Any]:
        """For strict JSON: an infinite figure is `None`."""
        figures = {field.name: getattr(self, field.name) for field in fields(Verdict)}
        figures["worst_index"] = list(self.worst_index)
        figures["ulps"] = self.ulps.to_dict()
        return {name: for_json(x) for name, x in figures.items()}


def judge(
    outputs: Array | Sequence[Array],
    reference: Callable[..., Any],
    args: Sequence[Array],
    *,
    pass_rows: int,
    precision: str,
    originals: Sequence[Any] | None = None,
    dot_inputs: Collection[int] = (),
    dot_length: int = 0,
) -> Verdict:
    """Compare `outputs`, which the machine made from `args`, with `reference(*args)`.

    `originals` are the inputs before they were narrowed to `args`. `dot_inputs` (the positions of
    the inputs that feed a dot) and `dot_length` (the largest K) serve only a reference that cannot
    be tracked.
    """
    if precision not in PRECISIONS:
        raise Error(f"unknown precision {precision!r}; {suggest(precision, PRECISIONS)}")
    arrays = [np.asarray(x) for x in (outputs if isinstance(outputs, list | tuple) else [outputs])]
    mxu = Mxu(pass_rows, PRECISIONS[precision])
    max_abs_error = rounding_error = 0.0
    all_ulps, filled = np.empty(sum(x.size for x in arrays)), 0
    bound_used, worst_output, unchecked = -1.0, 0, 0
    worst_index: tuple[int, ...] = ()
    with np.errstate(all="ignore"):
        expected, ideal = expectations(
            arrays, reference, args, originals, mxu, dot_inputs, dot_length
        )
        for position, (output, wanted) in enumerate(zip(arrays, expected, strict=True)):
            for start, part, wanted_part in _chunks(output, wanted):
                error, ulps, bound = _compare(part, wanted_part)
                used = np.fmax(error / bound, 0)  # 0/0 and inf/inf are within the bound
                max_abs_error = max(max_abs_error, float(error.max()))
                all_ulps[filled : filled + part.size] = ulps
                filled += part.size
                unchecked += int(np.count_nonzero(np.isinf(bound)))
                if used[worst := int(used.argmax())] > bound_used:
                    bound_used, worst_output = float(used[worst]), position
                    worst_index = tuple(map(int, np.unravel_index(start + worst, output.shape)))
        for wanted, value in zip(expected, ideal, strict=False):
            rounding_error = max(rounding_error, largest_gap(wanted.value, value))
    bound_used, spread = max(bound_used, 0.0), distribution(all_ulps)
    return Verdict(
        ok=bound_used <= 1,
        max_abs_error=max_abs_error,
        max_ulp=spread.percentiles[100],
        worst_index=worst_index,
        worst_output=worst_output,
        bound_used=bound_used,
        rounding_error=rounding_error,
        unchecked=unchecked,
        ulps=spread,
    )


def _chunks(output: Array, wanted: Bounded) -> Iterator[tuple[int, Array, Bounded]]:
    elements, values, errors = output.ravel(), wanted.value.ravel(), wanted.errors().reshape(-1)
    for start in range(0, output.size, _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        yield start, elements[part], replace(wanted, value=values[part], error=errors[part])


def _compare(output: Array, wanted: Bounded) -> tuple[Array, Array, Array]:
    """Each element's error, the same in units in the last place, and its bound."""
    fmt, bound = format_of(output.dtype), wanted.errors()
    if not fmt.is_float:
        value = wanted.value
        if fmt.dtype.kind == "i":  # whole numbers wrap
            value = np.where(value % 1 == 0, value.astype(np.int64).astype(fmt.dtype), value)
        error = np.abs(np.subtract(output, value, dtype=np.float64))
        error[np.isnan(error)] = np.inf
        return error, error, bound

    found, value = widened(output), wanted.value.astype(np.float64, copy=False)
    error = np.abs(found - value)
    if not np.isfinite(error.max()):
        reach = (np.abs(value) if fmt is E4M3 else np.sign(found) * value) + bound
        is_overflow = np.isnan(found) if fmt is E4M3 else np.isinf(found)
        allowed = (found == value) | np.isnan(found) & np.isnan(value)
        allowed |= is_overflow & (reach >= overflow_limit(fmt)) | np.isinf(bound)
        error = np.where(np.isfinite(error), error, np.where(allowed, 0, np.inf))
    if wanted.fmt is not fmt:
        bound = bound + rounding_bound(wanted.magnitude(), fmt)
    return error, error / _last_place(value, fmt), bound


def _last_place(value: Array, fmt: Format) -> Array:
    info = float_info(fmt)
    power = finite_part((value.view(np.int64) & _EXPONENT_BITS).view(np.float64))
    return np.maximum(power, float(info.smallest_normal)) * float(info.eps)


def largest_gap(first: Array, second: Array) -> float:
    with np.errstate(invalid="ignore"):  # two like infinities
        gap = np.abs(np.subtract(first, second, dtype=np.float64))
    if not math.isnan(largest := float(gap.max(initial=0))):
        return largest
    if (np.isnan(first) != np.isnan(second)).any():
        return math.inf
    return float(np.fmax.reduce(gap, axis=None, initial=0))
