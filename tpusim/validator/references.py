"""Run a reference: on tracked arrays where it lets itself be tracked, and otherwise plainly."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import BF16, F32, format_of
from tpusim.validator.dot_bounds import Mxu
from tpusim.validator.error_bounds import (
    Array,
    Bounded,
    accumulated,
    finite_part,
    gamma,
    rounded,
    settled,
    unbounded,
    widened,
)
from tpusim.validator.numpy_bounds import Untrackable
from tpusim.validator.tracked_array import Tracked

Reference = Callable[..., Any]

_PLAIN_ROUNDINGS = 16  # assumed of the ops around the dot, in a reference that cannot be tracked


class Expectation:
    """What each output should be. Its bound is a proof if `is_tracked`, and else an estimate."""

    def __init__(
        self,
        outputs: Sequence[Array],
        reference: Reference,
        args: Sequence[Array],
        mxu: Mxu,
        dot_inputs: Collection[int],
        dot_length: int,
    ) -> None:
        self._outputs, self._reference, self._args = outputs, reference, list(map(np.asarray, args))
        # The machine reads a bf16 subnormal as zero.
        inputs = self._inputs = [cast(x, F32) if x.dtype == BF16.dtype else x for x in self._args]
        try:
            self.results, self.is_tracked = (
                tracked_results(outputs, reference, inputs, args, mxu),
                True,
            )
        except Exception:  # if the reference itself is at fault, it fails again and says why
            mxu.has_cast, mxu.formats = False, set()
            results = _plain(outputs, reference, inputs, mxu, dot_inputs, dot_length)
            self.results, self.is_tracked = results, False
        self._has_rounded = mxu.has_rounded
        check_shapes(outputs, [x.value for x in self.results])

        only_integers = not any(format_of(x.dtype).is_float for x in args)
        for i, (output, x) in enumerate(zip(outputs, self.results, strict=True)):
            fmt = format_of(output.dtype)
            if not fmt.is_float and (only_integers or x.fmt.is_float):
                self.results[i] = replace(x, error=None)
            elif x.fmt not in (F32, fmt):
                self.results[i] = settled(x)

    @cached_property
    def ideal(self) -> list[Bounded]:
        """With no operand rounded."""
        if self.is_tracked and not self._has_rounded:
            return self.results
        return self.ideal_of(self._inputs)

    def ideal_of(self, values: Sequence[Array]) -> list[Bounded]:
        if self.is_tracked:
            with suppress(Exception):
                return tracked_results(self._outputs, self._reference, values, self._args, None)
        return _evaluate(self._outputs, self._reference, map(widened, values))

    def before_rounding(self, originals: Sequence[Any] | None) -> list[Bounded]:
        """With no operand rounded, and no input narrowed; or nothing, if none was."""
        given = [] if originals is None else list(map(np.asarray, originals))
        if any(map(_differ, self._inputs, given)):
            return self.ideal_of(given)
        return self.ideal if self._has_rounded else []


def _differ(array: Array, original: Array) -> bool:
    if array is original:
        return False
    original = original.astype(np.float32) if original.dtype == BF16.dtype else original
    return not (np.array_equal(array, original) or np.array_equal(array, original, equal_nan=True))


def tracked_results(
    outputs: Sequence[Array],
    reference: Reference,
    values: Sequence[Array],
    args: Sequence[Array],
    mxu: Mxu | None,
) -> list[Bounded]:
    """`reference` of `values`, which it takes to have the dtypes of `args`."""

    def track(value: Array, arg: Array) -> Tracked:
        fmt, own = format_of(arg.dtype), format_of(value.dtype)
        if fmt.is_float:
            return Tracked(Bounded(value.astype(np.float64), None, fmt), mxu)
        return Tracked(Bounded(widened(value), None, own if own.is_float else fmt), mxu)

    results = []
    for result, output in zip(listed(reference(*map(track, values, args))), outputs, strict=True):
        if isinstance(result, Tracked):
            results.append(result.bounded)
        elif format_of(output.dtype).is_float:
            raise Untrackable
        else:
            results.append(_exactly(result))
    return results


def _plain(
    outputs: Sequence[Array],
    reference: Reference,
    inputs: Sequence[Array],
    mxu: Mxu,
    dot_inputs: Collection[int],
    dot_length: int,
) -> list[Bounded]:
    """Bound the reference as if it were one sum of products, by evaluating it on magnitudes too."""
    values = [
        mxu.held(widened(x)) if i in dot_inputs and x.dtype == F32.dtype else widened(x)
        for i, x in enumerate(inputs)
    ]
    # Integers are addresses or counts, unless they feed a dot.
    magnitudes = [
        finite_part(np.abs(x)) if x.dtype.kind == "f" or i in dot_inputs else x.copy()
        for i, x in enumerate(values)
    ]
    results = _evaluate(outputs, reference, values)
    if not any(format_of(x.dtype).is_float for x in outputs):
        return results
    try:
        sizes = _evaluate(outputs, reference, magnitudes)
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
                results[i] = replace(rounded(results[i], result.fmt), fmt=F32)
    return results


def _evaluate(outputs: Sequence[Array], reference: Reference, values: Any) -> list[Bounded]:
    results = plain_results(reference, values)
    check_shapes(outputs, [x.value for x in results])
    return results


def plain_results(reference: Reference, values: Any) -> list[Bounded]:
    try:
        results = listed(reference(*values))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            f"the reference raised {type(error).__name__}: {reason}; "
            "it must be a NumPy function of the program's inputs, or a JAX one in tpusim.from_jax"
        ) from error
    return list(map(_exactly, results))


def _exactly(result: Any) -> Bounded:
    try:
        array = np.asarray(result)
        return Bounded(widened(array), None, format_of(array.dtype))
    except (Error, TypeError, ValueError):
        raise Error(
            f"the reference returned {type(result).__name__}; it must return arrays of real numbers"
        ) from None


def listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def check_shapes(outputs: Sequence[Array], results: Sequence[Array]) -> None:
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
