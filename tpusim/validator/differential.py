"""Two questions that a bound on the outputs cannot settle, since rounding hides small faults.

Is the formula right? The program, run with no rounding, must give what the reference gives.
Is the rounding honest? The machine must be as near to that as its formats allow.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.graph import Op, Region, Value
from tpusim.ir.traits import Trait
from tpusim.numerics.casts import SMALLEST_NORMAL, cast
from tpusim.numerics.formats import BF16, E4M3, E5M2, F32, Format, format_of
from tpusim.validator.accumulation import all_ops, has_narrow_sums, rounds_products
from tpusim.validator.arithmetic_models import Noisy, Rounding, exact, noise_of
from tpusim.validator.dot_bounds import Mxu
from tpusim.validator.error_bounds import (
    Array,
    Bounded,
    finite_part,
    float_info,
    floats_widened,
    half_step,
    overflow_limit,
    widened,
)
from tpusim.validator.shadow import Arithmetic, Shadow
from tpusim.validator.tolerances import MARGIN, Draw, Finding, Trial, agreement, gap, rms, typical

NARROW = (BF16, E4M3, E5M2)


_FINE = 2.0**-20  # a few roundings of constants to f32
_COARSE = 2.0**-11  # what a reference's own f32 sums may lose
_GROSS = 2.0**-9  # what only the rounding of a constant can excuse
_NUDGE = 2.0**-6  # of the inputs: enough to change how they and their results round
_SMALL_NUDGE = 2.0**-9  # and still enough for bf16
_SPARSE = 1 / 32  # of the elements


@dataclass(frozen=True)
class Opaque:
    """A function whose roundings cannot be seen, such as one that JAX runs."""

    run: Callable[[Sequence[Array]], list[Bounded]]
    takes_float64: bool


@dataclass
class Scrutiny:
    outputs: Sequence[Array]
    shadow: Shadow
    mxu: Mxu
    shares_constants: bool = False  # with what it is compared to
    keeps_products: bool = True  # in f32, outside its kernels, unless it gives a narrow float

    @cached_property
    def exact(self) -> list[Array]:
        return self.shadow.run(exact)

    @cached_property
    def held(self) -> list[Array]:
        """With no rounding but that of the MXU's operands."""
        return self.shadow.run(Rounding(self.mxu, (), self._multiplied))

    @cached_property
    def _multiplied(self) -> set[Value]:
        """These are rounded where they are made, which a program that splits an f32 relies on."""
        products = (op for op in all_ops(self.shadow.region) if isinstance(op, ops.Contraction))
        return {x for op in products for x in op.operands if x.type.format is BF16}

    def is_plainly_right(self, wanted: Sequence[Bounded]) -> bool:
        """Whether the outputs are `wanted` to within f32's noise, and their own rounding."""
        for output, x in zip(self.outputs, wanted, strict=True):
            error = np.abs(_output_gap(output, x.value))
            if (fmt := format_of(output.dtype)) in NARROW:
                error = np.maximum(error - half_step(x.value, fmt), 0)
            size = finite_part(np.abs(x.value, dtype=np.float64))
            shares = error / np.maximum(size, typical(size) or SMALLEST_NORMAL)
            if shares.max(initial=0) > 16 * _FINE * fmt.is_float or rms(shares) > _FINE / 2:
                return False
        return True

    def formula(self, wanted: Sequence[Bounded], bounds: Sequence[Array | float]) -> Finding:
        """Against a reference in which nothing was rounded. `bounds` are those of the machine."""
        wanted = [replace(x, fmt=x.fmt.wide) for x in wanted]
        trials = self._trials(self.exact, wanted, _FINE)
        for trial, bound in zip(trials, bounds, strict=True):  # for elements that are small
            trial.ceiling = 8 * bound + _floor(trial.wanted, F32, _FINE, _FINE * rms(trial.wanted))
            trial.lift = 4 * MARGIN
        finding = agreement(trials, self._draws(self.exact, None))
        if not finding.ok:
            return finding
        # Cancellation, as in 1 − tanh², can magnify f32's noise until it hides even a sign.
        draws = self._draws(self.exact, None, doubts_results=False)
        return max(finding, agreement(self._trials(self.exact, wanted, _GROSS), draws))

    def opaque_formula(self, wanted: Sequence[Bounded], function: Opaque) -> Finding:
        """A difference may be the function's own rounding, if it is small and does not persist."""
        if (finding := agreement(self._trials(self.exact, wanted, _FINE))).ok:
            return finding
        trials = self._trials(self.exact, wanted, _COARSE)
        finding = agreement(trials, self._draws(self.exact, self.mxu, NARROW))
        if not finding.ok or not any(format_of(x.dtype).is_float for x in self.shadow.args):
            return finding
        finding = self._persistence(wanted, function, exact)
        # What no nudge reaches, such as a captured array, may be rounded in the function too.
        if not finding.ok and (fixed := _narrow_constants(self.shadow.region)):
            return min(finding, self._persistence(wanted, function, Rounding(None, (), fixed)))
        return finding

    def rounding(
        self,
        wanted: Sequence[Array],
        formats: set[Format],
        bounds: Sequence[Array | float],
        shown: Sequence[Bounded] = (),
    ) -> Finding:
        """The machine may round results to `formats`, and lose as much as a function has `shown`.

        It may also give the MXU other operands than the reference does, or leave it out.
        """
        own, trials = self._own_formats(), []
        for i, (output, bound) in enumerate(zip(self.outputs, bounds, strict=True)):
            held, fmt = self.held[i], format_of(output.dtype)
            gaps = (_output_gap(output, x) for x in (held, self.exact[i], wanted[i]))
            nearest = min(gaps, key=lambda x: (np.isinf(x).sum(), rms(x)))
            # The bound follows the reference's formula, so it is what an unstable one exceeds.
            slack = max((8 * float(float_info(x).eps) for x in own), default=_COARSE)
            ceiling = bound + _floor(held, fmt, slack, rms(held))
            ceiling = np.where(np.abs(_output_gap(output, wanted[i])) <= bound, np.inf, ceiling)
            trials.append(Trial(held, [nearest], _floor(held, fmt, _FINE, typical(held)), ceiling))
        lost = [gap(x.value, ours) for x, ours in zip(shown, self.exact, strict=False)]
        if any(rms(x) > _COARSE / 8 * rms(y) for x, y in zip(lost, self.exact, strict=False)):
            own |= {BF16}  # which it must round to, at the least
        draws = self._draws(self.held, self.mxu, formats | own)
        return agreement(trials, ([*draw, lost] for draw in draws) if lost else draws)

    def _own_formats(self) -> set[Format]:
        """The narrow formats of the inputs, if the program computes in them and keeps its sums."""
        region = self.shadow.region
        given = {format_of(x.dtype) for x in self.shadow.args} & set(NARROW)
        is_wide = any(format_of(x.dtype) is F32 for x in self.outputs)
        if has_narrow_sums(region) or rounds_products(region, self.keeps_products and is_wide):
            return set()
        return given & {
            x.type.format for op in all_ops(region) if not _only_copies(op) for x in op.results
        }

    def _trials(
        self, found: Sequence[Array], wanted: Sequence[Bounded], share: float
    ) -> list[Trial]:
        """An element that the machine itself got right is right, whatever float64 made of it."""
        return [
            Trial(
                x.value,
                [
                    _wrapped_gap(ours, x.value, output),
                    _wrapped_gap(widened(output), x.value, output),
                ],
                _floor(x.value, x.fmt, share, typical(x.value)),
            )
            for ours, x, output in zip(found, wanted, self.outputs, strict=True)
        ]

    def _draws(
        self,
        centre: Sequence[Array],
        mxu: Mxu | None,
        formats: Collection[Format] = (),
        doubts_results: bool = True,
    ) -> Iterator[Draw]:
        values = self._multiplied if mxu else ()
        for draw in count():
            noisy = Noisy(mxu, formats, values, draw, not self.shares_constants, doubts_results)
            yield [list(map(gap, self.shadow.run(noisy), centre))]

    def _persistence(
        self, wanted: Sequence[Bounded], function: Opaque, arithmetic: Arithmetic
    ) -> Finding:
        """Nudging the inputs leaves a fault much as it was, and changes a rounding error wholly."""
        trials = self._trials(self.shadow.run(arithmetic), wanted, _FINE)
        # A large nudge would change a small element wholly, and its fault with it.
        is_sparse = all(np.mean(x.shares() > 1) <= _SPARSE for x in trials if x.wanted.size)
        amount = _SMALL_NUDGE if is_sparse else _NUDGE

        def draws() -> Iterator[Draw]:
            for seed, (constants,) in enumerate(self._draws(self.exact, None)):
                args = [_nudged(x, amount, seed, function.takes_float64) for x in self.shadow.args]
                ours = self.shadow.run(arithmetic, args)
                try:  # if our loops do not end on these inputs, nor may the function's
                    theirs = wanted if self.shadow.was_cut_off else function.run(args)
                except Error:
                    theirs = wanted
                if theirs is wanted:
                    yield [constants]
                    continue
                triples = zip(ours, theirs, trials, strict=True)
                yield [constants, [gap(gap(a, b.value), trial.gaps[0]) for a, b, trial in triples]]

        return agreement(trials, draws())


def _narrow_constants(region: Region) -> set[Value]:
    """The narrow floats that are made from nothing but constants and whole numbers."""
    fixed: set[Value] = set()

    def is_fixed(x: Value) -> bool:
        return x in fixed or not x.type.format.is_float

    for op in all_ops(region):
        if isinstance(op, ops.Call):
            pairs = zip(op.regions[0].parameters, op.operands, strict=True)
            fixed.update(inner for inner, outer in pairs if is_fixed(outer))
        elif not (op.windows or op.regions) and all(map(is_fixed, op.operands)):
            fixed.update(op.results)
    return {x for x in fixed if x.type.format in NARROW}


def _nudged(x: Array, amount: float, seed: int, to_float64: bool) -> Array:
    if not (fmt := format_of(x.dtype)).is_float:
        return x
    amount = amount if to_float64 else max(amount, float(float_info(fmt).eps))
    moved = floats_widened(x) * (1 + amount * noise_of(x, seed))
    return (
        np.asarray(moved)
        if to_float64
        else np.where(np.isfinite(x), cast(moved, fmt, saturate=True), x)
    )


def _floor(value: Array, fmt: Format, share: float, usual: float) -> Array:
    """A share of each element and of a `usual` one, and the rounding to `fmt`."""
    if not fmt.is_float:
        return np.zeros(value.shape)
    size = finite_part(np.abs(value, dtype=np.float64))
    return np.asarray(share * (size + usual) + half_step(value, fmt) + SMALLEST_NORMAL)


def _wrapped_gap(found: Array, wanted: Array, output: Array) -> Array:
    """Whole numbers wrap, as the output's type does."""
    if output.dtype.kind == "i":
        wanted = np.where(wanted % 1 == 0, wanted.astype(np.int64).astype(output.dtype), wanted)
    return gap(found, wanted)


def _output_gap(output: Array, wanted: Array) -> Array:
    """An output may overflow where it should be beyond the range of its format."""
    fmt, difference = format_of(output.dtype), _wrapped_gap(widened(output), wanted, output)
    if not fmt.is_float or np.isfinite(difference).all():
        return difference
    is_beyond = np.abs(wanted) >= overflow_limit(fmt) * (1 - float(float_info(fmt).eps))
    overflowed = widened(cast(np.copysign(np.inf, wanted), fmt))
    return np.where(is_beyond & (gap(widened(output), overflowed) == 0), 0, difference)


def _only_copies(op: Op) -> bool:
    """Whether its results were computed by other ops."""
    passes_on = isinstance(op, ops.Load | ops.KernelCall | ops.Call | ops.Cond | ops.Loop)
    return passes_on or op.has(Trait.DATA_MOVEMENT)
