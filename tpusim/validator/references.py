"""Calls a reference on tracked arrays if it can, and on plain float64 arrays otherwise."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from tpusim.errors import Error
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import BF16, F16, F32, HostArray, format_of
from tpusim.validator.dot_bounds import MxuModel
from tpusim.validator.error_bounds import Arrays, Interval, accumulated, exact, unbounded
from tpusim.validator.floats import finite_part, gamma, widened
from tpusim.validator.numpy_bounds import Untrackable
from tpusim.validator.tracked_array import TrackedArray

Reference = Callable[..., object]

_SPLIT = (F32.dtype, F16.dtype)
_PLAIN_ROUNDINGS = 16  # assumed of the ops around the dot, in a reference that cannot be tracked


class ReferenceResults:
    """What each output should be. Its bound is rigorous if `is_tracked`, and else an estimate."""

    def __init__(self, outputs: Arrays, reference: Reference, args: Arrays, mxu: MxuModel) -> None:
        self._outputs, self._reference, self._args = outputs, reference, args
        inputs = self._inputs = [cast(x, F32) if x.dtype == BF16.dtype else x for x in self._args]
        try:
            self.results = tracked_results(outputs, reference, inputs, args, mxu)
            self.is_tracked = True
        except Exception:  # if the reference itself is at fault, it fails again and says why
            mxu.has_cast, mxu.formats = False, set()
            self.results = _estimated_bounds(outputs, reference, inputs, mxu)
            self.is_tracked = False
        self._has_rounded = mxu.has_rounded
        check_shapes(outputs, [x.value for x in self.results])

        only_integers = not any(format_of(x.dtype).is_float for x in args)
        for i, (output, x) in enumerate(zip(outputs, self.results, strict=True)):
            fmt = format_of(output.dtype)
            if not fmt.is_float and (only_integers or x.fmt.is_float):
                self.results[i] = replace(x, error=None)
            elif x.fmt not in (F32, fmt):
                self.results[i] = x.guard_overflow()

    @cached_property
    def ideal(self) -> list[Interval]:
        """The results with no operand rounded."""
        if self.is_tracked and not self._has_rounded:
            return self.results
        return self.ideal_of(self._inputs)

    def ideal_of(self, values: Arrays) -> list[Interval]:
        if self.is_tracked:
            with suppress(Exception):
                return tracked_results(self._outputs, self._reference, values, self._args, None)
        return plain_results(self._reference, map(widened, values), self._outputs)

    def before_rounding(self, originals: Sequence[ArrayLike] | None) -> list[Interval]:
        """The results with no operand rounded and no input narrowed. Empty if none was."""
        given = [] if originals is None else list(map(np.asarray, originals))
        if any(map(_differ, self._inputs, given)):
            return self.ideal_of(given)
        return self.ideal if self._has_rounded else []


def _differ(array: HostArray, original: HostArray) -> bool:
    if array is original:
        return False
    original = original.astype(np.float32) if original.dtype == BF16.dtype else original
    return not (np.array_equal(array, original) or np.array_equal(array, original, equal_nan=True))


def tracked_results(
    outputs: Arrays, reference: Reference, values: Arrays, args: Arrays, mxu: MxuModel | None
) -> list[Interval]:
    """`reference` of `values`, which it takes to have the dtypes of `args`."""

    def track(value: HostArray, arg: HostArray) -> TrackedArray:
        fmt, own = format_of(arg.dtype), format_of(value.dtype)
        if fmt.is_float:
            return TrackedArray(Interval(value.astype(np.float64), None, fmt), mxu)
        return TrackedArray(Interval(widened(value), None, own if own.is_float else fmt), mxu)

    results = []
    for result, output in zip(_as_list(reference(*map(track, values, args))), outputs, strict=True):
        if isinstance(result, TrackedArray):
            results.append(result.interval)
        elif format_of(output.dtype).is_float:
            raise Untrackable
        else:
            results.append(_exact_interval(result))
    return results


def _estimated_bounds(
    outputs: Arrays, reference: Reference, inputs: Arrays, mxu: MxuModel
) -> list[Interval]:
    """Bound the reference as if it were one sum of products, by evaluating it on magnitudes too."""
    dot_inputs, dot_length = mxu.dot_inputs, mxu.dot_length
    values = [
        mxu.round_operand(widened(x)) if i in dot_inputs and x.dtype in _SPLIT else widened(x)
        for i, x in enumerate(inputs)
    ]
    # Integers are addresses or counts, unless they feed a dot.
    magnitudes = [
        finite_part(np.abs(x)) if x.dtype.kind == "f" or i in dot_inputs else x.copy()
        for i, x in enumerate(values)
    ]
    results = plain_results(reference, values, outputs)
    if not any(format_of(x.dtype).is_float for x in outputs):
        return results
    try:
        sizes = plain_results(reference, magnitudes, outputs)
    except Error:
        sizes = results
    length = dot_length or max((max(x.shape, default=1) for x in inputs), default=1)
    relative = mxu.relative_error(length) if dot_length else gamma(length)
    for i, (result, size) in enumerate(zip(results, sizes, strict=True)):
        if format_of(outputs[i].dtype).is_float:
            scale = np.maximum(result.magnitude(), size.magnitude())
            error = (relative + gamma(_PLAIN_ROUNDINGS)) * scale + mxu.underflow_error(length)
            error = unbounded(error, np.isinf(size.value))  # the reference overflowed itself
            results[i] = accumulated(result.value.astype(np.float64), error, scale)
            if result.fmt.is_float and result.fmt is not F32:  # the reference rounded it too
                results[i] = replace(results[i].rounded(result.fmt), fmt=F32)
    return results


def plain_results(
    reference: Reference, values: Iterable[HostArray], outputs: Arrays | None = None
) -> list[Interval]:
    try:
        results = _as_list(reference(*values))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            f"the reference raised {type(error).__name__}: {reason}; "
            "it must be a NumPy function of the program's inputs, or a JAX one in tpusim.from_jax"
        ) from error
    found = list(map(_exact_interval, results))
    if outputs is not None:
        check_shapes(outputs, [x.value for x in found])
    return found


def _exact_interval(result: object) -> Interval:
    try:
        return exact(np.asarray(result))
    except (Error, TypeError, ValueError):
        raise Error(
            f"the reference returned {type(result).__name__}; it must return arrays of real numbers"
        ) from None


def _as_list(result: object) -> list[object]:
    return list(result) if isinstance(result, list | tuple) else [result]


def check_shapes(outputs: Arrays, results: Arrays) -> None:
    if len(results) != len(outputs):
        raise Error(
            f"the reference gives {len(results)} output(s) and the program {len(outputs)}; "
            "return one array for each output"
        )
    for position, (output, result) in enumerate(zip(outputs, results, strict=True)):
        if result.shape != output.shape:
            raise Error(
                f"output {position} has shape {result.shape} in the reference and {output.shape} "
                "in the program; make them agree"
            )
