"""Differential tests, for faults that are small enough to hide inside a worst-case bound.

The formula test: the program, run with no rounding, must give what the reference gives. The
rounding test: the machine's outputs must be as near to that as the program's formats allow.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.evaluator import evaluate_in_float64
from tpusim.numerics.casts import SMALLEST_NORMAL, cast
from tpusim.numerics.formats import BF16, F32, FORMATS, Format, HostArray, format_of
from tpusim.validator import floats
from tpusim.validator.accumulation import all_ops, has_narrow_sums, narrows_dot_results
from tpusim.validator.arithmetic_models import PerturbedArithmetic, RoundedArithmetic, noise_of
from tpusim.validator.dot_bounds import MxuModel
from tpusim.validator.error_bounds import Arrays, Interval, Intervals, saturated
from tpusim.validator.error_metrics import difference, rms, typical, wrapped_difference
from tpusim.validator.float64_interpreter import Arithmetic, Float64Interpreter
from tpusim.validator.tolerances import MARGIN, NoiseSample, Tolerance, WorstError, worst_error

Bounds = Sequence[HostArray | float]  # on the error of each output

NARROW = tuple(fmt for fmt in FORMATS if fmt.is_float and fmt is not F32)

_FINE = 2.0**-20  # a few roundings of constants to f32
_COARSE = 2.0**-11  # what a reference's own f32 sums may lose
_GROSS = 2.0**-9  # what only the rounding of a constant can excuse
_PERTURBATION = 2.0**-6  # of the inputs: enough to change how they and their results round
_SMALL_PERTURBATION = 2.0**-9  # and still enough for bf16
_SPARSE = 1 / 32  # of the elements


@dataclass(frozen=True)
class BlackBox:
    """A function whose roundings cannot be seen, such as one that JAX runs."""

    run: Callable[[Arrays], list[Interval]]
    takes_float64: bool


@dataclass
class DifferentialTest:
    """The machine's outputs, and the same program to interpret in float64 beside them."""

    outputs: Arrays
    program: Float64Interpreter
    mxu: MxuModel
    shares_constants: bool = False  # with the reference, so that their rounding is no excuse
    keeps_dots_wide: bool = True  # dots outside kernels must stay in f32 if an output is f32

    @cached_property
    def exact(self) -> list[HostArray]:
        return self.program.run()

    @cached_property
    def mxu_rounded(self) -> list[HostArray]:
        """The outputs with no rounding but that of the MXU's operands."""
        return self.program.run(RoundedArithmetic(self.mxu, (), self._dot_operands))

    @cached_property
    def _dot_operands(self) -> set[Value]:
        """These are rounded where they are defined: a program that splits an f32 relies on it."""
        dots = (op for op in all_ops(self.program.region) if isinstance(op, ops.Contraction))
        return {x for op in dots for x in op.operands if x.type.format is BF16}

    def is_within_f32_noise(self, wanted: Intervals) -> bool:
        """Whether the outputs are `wanted` to within f32's noise, and their own rounding."""
        for output, x in zip(self.outputs, wanted, strict=True):
            error = np.abs(_output_error(output, x.value))
            if (fmt := format_of(output.dtype)) in NARROW:
                error = np.maximum(error - floats.half_ulp(x.value, fmt), 0)
            size = floats.finite_abs(x.value)
            ratios = error / np.maximum(size, typical(size) or SMALLEST_NORMAL)
            if ratios.max(initial=0) > 16 * _FINE * fmt.is_float or rms(ratios) > _FINE / 2:
                return False
        return True

    def formula(self, wanted: Intervals, bounds: Bounds) -> WorstError:
        """The formula test, against an unrounded reference with these worst-case `bounds`."""
        wanted = [replace(x, fmt=x.fmt.wide) for x in wanted]
        tolerances = self._tolerances(self.exact, wanted, _FINE)
        for each, bound in zip(tolerances, bounds, strict=True):  # for elements that are small
            each.ceiling = 8 * bound + _floor(each.wanted, F32, _FINE, _FINE * rms(each.wanted))
            each.lift = 4 * MARGIN
        worst = worst_error(tolerances, self._samples(self.exact, None))
        if not worst.ok:
            return worst
        # Cancellation, as in 1 − tanh², can magnify f32's noise until it hides even a sign.
        samples = self._samples(self.exact, None, has_f32_noise=False)
        return max(worst, worst_error(self._tolerances(self.exact, wanted, _GROSS), samples))

    def black_box_formula(self, wanted: Intervals, function: BlackBox) -> WorstError:
        """The formula test. A small error that does not persist is the function's own rounding."""
        if (worst := worst_error(self._tolerances(self.exact, wanted, _FINE))).ok:
            return worst
        tolerances = self._tolerances(self.exact, wanted, _COARSE)
        worst = worst_error(tolerances, self._samples(self.exact, self.mxu, NARROW))
        if not worst.ok or not any(format_of(x.dtype).is_float for x in self.program.args):
            return worst
        worst = self._persistent_error(wanted, function, evaluate_in_float64)
        # What does not depend on the inputs, like a captured array, may be rounded there too.
        if not worst.ok and (fixed := _narrow_constants(self.program.region)):
            rounded = RoundedArithmetic(None, (), fixed)
            return min(worst, self._persistent_error(wanted, function, rounded))
        return worst

    def rounding(
        self, wanted: Arrays, formats: set[Format], bounds: Bounds, observed: Intervals = ()
    ) -> WorstError:
        """The rounding test. The machine may round results to `formats`.

        It may lose as much as a black box did to give `observed`. It may also give the MXU other
        operands than the reference does, or leave the MXU out.
        """
        own, tolerances = self._compute_formats(), []
        for i, (output, bound) in enumerate(zip(self.outputs, bounds, strict=True)):
            centre, fmt = self.mxu_rounded[i], format_of(output.dtype)
            errors = [_output_error(output, x) for x in (centre, self.exact[i], wanted[i])]
            nearest = min(errors, key=lambda x: (np.isinf(x).sum(), rms(x)))
            # The bound follows the reference's formula, so it is what an unstable one exceeds.
            slack = max((8 * _epsilon(x) for x in own), default=_COARSE)
            ceiling = bound + _floor(centre, fmt, slack, rms(centre))
            ceiling = np.where(np.abs(errors[-1]) <= bound, np.inf, ceiling)
            floor = _floor(centre, fmt, _FINE, typical(centre))
            tolerances.append(Tolerance(centre, [nearest], floor, ceiling))
        lost = [difference(x.value, ours) for x, ours in zip(observed, self.exact, strict=False)]
        if any(rms(x) > _COARSE / 8 * rms(y) for x, y in zip(lost, self.exact, strict=False)):
            own |= {BF16}  # which it must round to, at the least
        samples = self._samples(self.mxu_rounded, self.mxu, formats | own)
        return worst_error(tolerances, ([*sample, lost] for sample in samples) if lost else samples)

    def _compute_formats(self) -> set[Format]:
        """The inputs' narrow formats that the program computes in, unless it accumulates in one."""
        region = self.program.region
        given = {format_of(x.dtype) for x in self.program.args} & set(NARROW)
        is_wide = any(format_of(x.dtype) is F32 for x in self.outputs)
        if has_narrow_sums(region) or narrows_dot_results(region, self.keeps_dots_wide and is_wide):
            return set()
        computed = (x for op in all_ops(region) if not _only_copies(op) for x in op.results)
        return given & {x.type.format for x in computed}

    def _tolerances(self, found: Arrays, wanted: Intervals, share: float) -> list[Tolerance]:
        """An element that the machine itself got right is right, whatever float64 made of it."""
        return [
            Tolerance(
                x.value,
                [wrapped_difference(y, x.value, output) for y in (ours, floats.widened(output))],
                _floor(x.value, x.fmt, share, typical(x.value)),
            )
            for ours, x, output in zip(found, wanted, self.outputs, strict=True)
        ]

    def _samples(
        self,
        centre: Arrays,
        mxu: MxuModel | None,
        formats: Collection[Format] = (),
        has_f32_noise: bool = True,
    ) -> Iterator[NoiseSample]:
        values, constants = self._dot_operands if mxu else (), not self.shares_constants
        for sample in count():
            noisy = PerturbedArithmetic(mxu, formats, values, sample, constants, has_f32_noise)
            yield [list(map(difference, self.program.run(noisy), centre))]

    def _persistent_error(
        self, wanted: Intervals, function: BlackBox, arithmetic: Arithmetic
    ) -> WorstError:
        """Perturbing the inputs leaves a fault much as it was, and changes a rounding error."""
        tolerances = self._tolerances(self.program.run(arithmetic), wanted, _FINE)
        # A large perturbation would change a small element wholly, and its fault with it.
        is_sparse = all(np.mean(x.ratios() > 1) <= _SPARSE for x in tolerances if x.wanted.size)
        amount = _SMALL_PERTURBATION if is_sparse else _PERTURBATION
        to_float64, before = function.takes_float64, [x.differences[0] for x in tolerances]

        def samples() -> Iterator[NoiseSample]:
            for seed, (constants,) in enumerate(self._samples(self.exact, None)):
                args = [_perturbed(x, amount, seed, to_float64) for x in self.program.args]
                ours = self.program.run(arithmetic, args)
                try:  # if our loops do not end on these inputs, nor may the function's
                    theirs = wanted if self.program.was_cut_off else function.run(args)
                except Error:
                    theirs = wanted
                if theirs is wanted:
                    yield [constants]
                    continue
                after = map(difference, ours, (x.value for x in theirs))
                yield [constants, list(map(difference, after, before))]

        return worst_error(tolerances, samples())


def _narrow_constants(region: Region) -> set[Value]:
    """The narrow floats that are computed from nothing but constants and integers."""
    fixed: set[Value] = set()

    def is_fixed(x: Value) -> bool:
        return x in fixed or not x.type.format.is_float

    for op in all_ops(region):
        if isinstance(op, ops.Call):
            pairs = zip(op.body.parameters, op.operands, strict=True)
            fixed.update(inner for inner, outer in pairs if is_fixed(outer))
        elif not (op.windows or op.regions) and all(map(is_fixed, op.operands)):
            fixed.update(op.results)
    return {x for x in fixed if x.type.format in NARROW}


def _perturbed(x: HostArray, amount: float, seed: int, to_float64: bool) -> HostArray:
    if not (fmt := format_of(x.dtype)).is_float:
        return x
    amount = amount if to_float64 else max(amount, _epsilon(fmt))
    moved = floats.floats_widened(x) * (1 + amount * noise_of(x, seed))
    if to_float64:
        return np.asarray(moved)
    return np.where(np.isfinite(x), cast(moved, fmt, saturate=True), x)


def _epsilon(fmt: Format) -> float:
    return float(floats.float_info(fmt).eps)


def _floor(value: HostArray, fmt: Format, share: float, usual: float) -> HostArray:
    """A tolerance: a share of each element and of a `usual` one, plus one rounding to `fmt`."""
    if not fmt.is_float:
        return np.zeros(value.shape)
    size = floats.finite_abs(value)
    return np.asarray(share * (size + usual) + floats.half_ulp(value, fmt) + SMALLEST_NORMAL)


def _output_error(output: HostArray, wanted: HostArray) -> HostArray:
    """An output may overflow where it should be beyond the range of its format."""
    if (fmt := format_of(output.dtype)).is_float:
        wanted = saturated(wanted, fmt)
    error = wrapped_difference(floats.widened(output), wanted, output)
    if not fmt.is_float or np.isfinite(error).all():
        return error
    is_beyond = np.abs(wanted) >= floats.overflow_limit(fmt) * (1 - _epsilon(fmt))
    overflowed = floats.widened(cast(np.copysign(np.inf, wanted), fmt))
    return np.where(is_beyond & (difference(floats.widened(output), overflowed) == 0), 0, error)


def _only_copies(op: Op) -> bool:
    """Whether its results were computed by other ops."""
    passes_on = isinstance(op, ops.Load | ops.KernelCall | ops.Call | ops.Cond | ops.Loop)
    return passes_on or op.has(Trait.DATA_MOVEMENT)
