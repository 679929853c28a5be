"""Checks outputs against a reference: by the worst-case bound, then by the differential tests."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpusim.numerics.formats import Format, HostArray, format_of
from tpusim.validator import error_metrics as metrics
from tpusim.validator.accumulation import has_narrow_sums
from tpusim.validator.differential import BlackBox, Bounds, DifferentialTest
from tpusim.validator.dot_bounds import MxuModel
from tpusim.validator.error_bounds import Arrays, Interval, Intervals, saturated
from tpusim.validator.float64_interpreter import Float64Interpreter
from tpusim.validator.floats import (
    OVERFLOW_TO_NAN,
    finite_part,
    float_info,
    overflow_limit,
    rounding_bound,
    widened,
)
from tpusim.validator.references import Reference, ReferenceResults
from tpusim.validator.tolerances import WorstError

_CHUNK_ELEMENTS = 1 << 14  # a chunk's temporaries stay in the cache
_UNBOUNDED_ULPS = 0.5  # an element with no bound must be correctly rounded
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
    unchecked: int  # elements that differ and have no bound, as where a partial sum may overflow
    ulps: metrics.Ulps
    non_finite: int  # elements of the outputs that are NaN or infinite, rightly or not
    problem: str  # what is wrong, unless it is just that an element is beyond its bound

    def to_dict(self) -> dict[str, Any]:
        """For strict JSON: an infinite figure is `None`."""
        figures = {field.name: getattr(self, field.name) for field in fields(Verdict)}
        figures["worst_index"] = list(self.worst_index)
        figures["ulps"] = self.ulps.to_dict()
        return {name: metrics.for_json(x) for name, x in figures.items()}


def check_outputs(
    outputs: Arrays,
    reference: Reference,
    args: Arrays,
    mxu: MxuModel,
    *,
    originals: Sequence[ArrayLike] | None = None,
    program: Float64Interpreter | None = None,
    is_imported: bool = False,
) -> Verdict:
    """Compare `outputs`, which the machine made from `args`, with `reference(*args)`.

    `originals` are the inputs before they were narrowed to `args`. With no `program` to interpret,
    the worst-case bound alone decides.
    """
    arrays, args = list(map(np.asarray, outputs)), list(map(np.asarray, args))
    with np.errstate(all="ignore"):
        expected = ReferenceResults(arrays, reference, args, mxu)
        pairs = zip(expected.results, expected.before_rounding(originals), strict=False)
        moved = max((metrics.max_difference(a.value, b.value) for a, b in pairs), default=0.0)
        verdict = replace(check_bounds(arrays, expected.results), rounding_error=moved)
        # A cast that the reference spells out is part of what the program must do.
        if program is None or (mxu.has_cast and verdict.bound_used > 1):
            return verdict
        # In JAX a dot of bf16 gives bf16, and an untracked reference may round unseen.
        keeps_dots_wide = expected.is_tracked and not is_imported
        test = DifferentialTest(arrays, program, mxu, keeps_dots_wide=keeps_dots_wide)
        return _refined(verdict, expected, test)


def check_bounds(outputs: Arrays, expected: Intervals) -> Verdict:
    """A verdict from the bounds alone."""
    max_abs_error, all_ulps, filled = 0.0, np.empty(sum(x.size for x in outputs)), 0
    worst, unchecked, non_finite = WorstError(-1.0), 0, 0
    for position, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        for start, part, wanted_part in _chunks(output, wanted):
            error, ulps, bound = _compare(part, wanted_part)
            ratios = np.fmax(error / bound, 0)  # 0/0 and inf/inf are not beyond the bound
            max_abs_error = max(max_abs_error, float(error.max()))
            all_ulps[filled : filled + part.size] = ulps
            filled += part.size
            unchecked += int(np.count_nonzero(np.isinf(bound) & (ulps > _UNBOUNDED_ULPS)))
            non_finite += part.size - int(np.count_nonzero(np.isfinite(part)))
            if ratios[at := int(ratios.argmax())] > worst.ratio:
                index = tuple(map(int, np.unravel_index(start + at, output.shape)))
                worst = WorstError(float(ratios[at]), position, index)
    spread = metrics.distribution(all_ulps)
    return Verdict(
        ok=worst.ok and not unchecked,
        max_abs_error=max_abs_error,
        max_ulp=spread.percentiles[100],
        worst_index=worst.index,
        worst_output=worst.output,
        bound_used=max(worst.ratio, 0.0),
        rounding_error=0.0,
        unchecked=unchecked,
        ulps=spread,
        non_finite=non_finite,
        problem="",
    )


def overridden(verdict: Verdict, worst: WorstError, problem: str) -> Verdict:
    """The verdict with a differential test's result in place of the bound's."""
    if worst.bias:
        problem += f", by {worst.bias:+.2%} as a whole"
    return replace(
        verdict,
        ok=worst.ok,
        bound_used=worst.ratio,
        worst_output=worst.output,
        worst_index=worst.index,
        unchecked=0,
        problem="" if worst.ok else problem,
    )


def _refined(verdict: Verdict, expected: ReferenceResults, test: DifferentialTest) -> Verdict:
    """The verdict after the differential tests, unless the errors are plainly f32's alone."""
    if verdict.ok and test.is_within_f32_noise(expected.results):
        return verdict
    bounds: Bounds = [math.inf] * len(test.outputs)
    if expected.is_tracked:
        bounds, observed = list(map(_bound, test.outputs, expected.results)), []
        formula = test.formula(expected.ideal, bounds)
    else:
        observed = [] if has_narrow_sums(test.program.region) else expected.ideal
        formula = test.black_box_formula(expected.ideal, BlackBox(expected.ideal_of, True))
    if not formula.ok:
        return overridden(verdict, formula, "even with no rounding, it differs from the reference")
    wanted = [x.value for x in expected.results]
    rounding = test.rounding(wanted, test.mxu.formats, bounds, observed)
    problem = "its formula is right, but it loses more than rounding should"
    return overridden(verdict, rounding, problem)


def _chunks(output: HostArray, wanted: Interval) -> Iterator[tuple[int, HostArray, Interval]]:
    elements, values, errors = output.ravel(), wanted.value.ravel(), wanted.errors().reshape(-1)
    for start in range(0, output.size, _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        yield start, elements[part], replace(wanted, value=values[part], error=errors[part])


def _compare(output: HostArray, wanted: Interval) -> tuple[HostArray, HostArray, HostArray]:
    """Each element's error, the same in units in the last place, and its bound."""
    fmt, bound = format_of(output.dtype), _bound(output, wanted)
    if not fmt.is_float:
        error = np.abs(metrics.wrapped_difference(output, wanted.value, output))
        return error, error, bound

    found, value = widened(output), saturated(wanted.value.astype(np.float64, copy=False), fmt)
    error = np.abs(found - value)
    if not np.isfinite(error.max()):
        to_nan = fmt in OVERFLOW_TO_NAN
        reach = (np.abs(value) if to_nan else np.sign(found) * value) + wanted.errors()
        is_overflow = np.isnan(found) if to_nan else np.isinf(found)
        allowed = (found == value) | np.isnan(found) & np.isnan(value)
        allowed |= is_overflow & (reach >= overflow_limit(fmt)) & np.isfinite(bound)
        error = np.where(np.isfinite(error), error, np.where(allowed, 0, np.inf))
    return error, error / _ulp(value, fmt), bound


def _bound(output: HostArray, wanted: Interval) -> HostArray:
    fmt = format_of(output.dtype)
    if not fmt.is_float or wanted.fmt is fmt:
        return wanted.errors()
    return np.asarray(wanted.errors() + rounding_bound(wanted.magnitude(), fmt))


def _ulp(value: HostArray, fmt: Format) -> HostArray:
    info = float_info(fmt)
    power = finite_part((value.view(np.int64) & _EXPONENT_BITS).view(np.float64))
    return np.maximum(power, float(info.smallest_normal)) * float(info.eps)
