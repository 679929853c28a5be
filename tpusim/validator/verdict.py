"""Judge the machine's outputs against a NumPy reference, within a derived bound on the error."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from tpusim.errors import Error, suggest
from tpusim.numerics.formats import E4M3, Format, format_of
from tpusim.validator.accumulation import has_narrow_sums
from tpusim.validator.differential import Opaque, Scrutiny
from tpusim.validator.dot_bounds import PRECISIONS, Mxu
from tpusim.validator.error_bounds import (
    Array,
    Bounded,
    finite_part,
    float_info,
    overflow_limit,
    rounding_bound,
    widened,
)
from tpusim.validator.references import Expectation
from tpusim.validator.shadow import Shadow
from tpusim.validator.tolerances import Finding
from tpusim.validator.ulps import Ulps, distribution, for_json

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
    ulps: Ulps
    non_finite: int  # elements of the outputs that are NaN or infinite, rightly or not
    problem: str  # what is wrong, unless it is just that an element is beyond its bound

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
    sum_depth: float = math.inf,
    program: Shadow | None = None,
    is_imported: bool = False,
) -> Verdict:
    """Compare `outputs`, which the machine made from `args`, with `reference(*args)`.

    `originals` are the inputs before they were narrowed to `args`. `dot_inputs` (the positions of
    the inputs that feed a dot) and `dot_length` (the largest K) serve only a reference that cannot
    be tracked. With no `program` to look into, the worst-case bound alone decides.
    """
    if precision not in PRECISIONS:
        raise Error(f"unknown precision {precision!r}; {suggest(precision, PRECISIONS)}")
    arrays = [np.asarray(x) for x in (outputs if isinstance(outputs, list | tuple) else [outputs])]
    mxu = Mxu(pass_rows, PRECISIONS[precision], sum_depth)
    with np.errstate(all="ignore"):
        expected = Expectation(
            arrays, reference, list(map(np.asarray, args)), mxu, dot_inputs, dot_length
        )
        pairs = zip(expected.results, expected.before_rounding(originals), strict=False)
        moved = max((largest_gap(a.value, b.value) for a, b in pairs), default=0.0)
        verdict = replace(measured(arrays, expected.results), rounding_error=moved)
        # A cast that the reference spells out is part of what the program must do.
        if program is None or (mxu.has_cast and verdict.bound_used > 1):
            return verdict
        # In JAX a dot of bf16 gives bf16, and an untracked reference may round unseen.
        keeps_products = expected.is_tracked and not is_imported
        scrutiny = Scrutiny(arrays, program, mxu, keeps_products=keeps_products)
        return _scrutinised(verdict, expected, scrutiny)


def measured(outputs: Sequence[Array], expected: Sequence[Bounded]) -> Verdict:
    """The errors, and each one's share of its bound."""
    max_abs_error, all_ulps, filled = 0.0, np.empty(sum(x.size for x in outputs)), 0
    worst, unchecked, non_finite = Finding(-1.0), 0, 0
    for position, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        for start, part, wanted_part in _chunks(output, wanted):
            error, ulps, bound = _compare(part, wanted_part)
            used = np.fmax(error / bound, 0)  # 0/0 and inf/inf are not beyond the bound
            max_abs_error = max(max_abs_error, float(error.max()))
            all_ulps[filled : filled + part.size] = ulps
            filled += part.size
            unchecked += int(np.count_nonzero(np.isinf(bound) & (ulps > _UNBOUNDED_ULPS)))
            non_finite += part.size - int(np.count_nonzero(np.isfinite(part)))
            if used[at := int(used.argmax())] > worst.used:
                index = tuple(map(int, np.unravel_index(start + at, output.shape)))
                worst = Finding(float(used[at]), position, index)
    spread = distribution(all_ulps)
    return Verdict(
        ok=worst.ok and not unchecked,
        max_abs_error=max_abs_error,
        max_ulp=spread.percentiles[100],
        worst_index=worst.index,
        worst_output=worst.output,
        bound_used=max(worst.used, 0.0),
        rounding_error=0.0,
        unchecked=unchecked,
        ulps=spread,
        non_finite=non_finite,
        problem="",
    )


def overruled(verdict: Verdict, finding: Finding, problem: str) -> Verdict:
    """With a closer look's finding in place of the bound's."""
    if finding.bias:
        problem += f", by {finding.bias:+.2%} as a whole"
    return replace(
        verdict,
        ok=finding.ok,
        bound_used=finding.used,
        worst_output=finding.output,
        worst_index=finding.index,
        unchecked=0,
        problem="" if finding.ok else problem,
    )


def _scrutinised(verdict: Verdict, expected: Expectation, scrutiny: Scrutiny) -> Verdict:
    if verdict.ok and scrutiny.is_plainly_right(expected.results):
        return verdict
    bounds: Sequence[Array | float] = [math.inf] * len(scrutiny.outputs)
    if expected.is_tracked:
        bounds, shown = list(map(_bound, scrutiny.outputs, expected.results)), []
        formula = scrutiny.formula(expected.ideal, bounds)
    else:
        shown = [] if has_narrow_sums(scrutiny.shadow.region) else expected.ideal
        formula = scrutiny.opaque_formula(expected.ideal, Opaque(expected.ideal_of, True))
    if not formula.ok:
        return overruled(verdict, formula, "even with no rounding, it differs from the reference")
    wanted = [x.value for x in expected.results]
    rounding = scrutiny.rounding(wanted, scrutiny.mxu.formats, bounds, shown)
    return overruled(
        verdict, rounding, "its formula is right, but it loses more than rounding should"
    )


def _chunks(output: Array, wanted: Bounded) -> Iterator[tuple[int, Array, Bounded]]:
    elements, values, errors = output.ravel(), wanted.value.ravel(), wanted.errors().reshape(-1)
    for start in range(0, output.size, _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        yield start, elements[part], replace(wanted, value=values[part], error=errors[part])


def _compare(output: Array, wanted: Bounded) -> tuple[Array, Array, Array]:
    """Each element's error, the same in units in the last place, and its bound."""
    fmt, bound = format_of(output.dtype), _bound(output, wanted)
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
        reach = (np.abs(value) if fmt is E4M3 else np.sign(found) * value) + wanted.errors()
        is_overflow = np.isnan(found) if fmt is E4M3 else np.isinf(found)
        allowed = (found == value) | np.isnan(found) & np.isnan(value)
        allowed |= is_overflow & (reach >= overflow_limit(fmt)) & np.isfinite(bound)
        error = np.where(np.isfinite(error), error, np.where(allowed, 0, np.inf))
    return error, error / _last_place(value, fmt), bound


def _bound(output: Array, wanted: Bounded) -> Array:
    fmt = format_of(output.dtype)
    if not fmt.is_float or wanted.fmt is fmt:
        return wanted.errors()
    return np.asarray(wanted.errors() + rounding_bound(wanted.magnitude(), fmt))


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
