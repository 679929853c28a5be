"""Models of rounding for `float64_interpreter`. Each computes one op in float64.

`RoundedArithmetic` rounds chosen values as the machine does. `PerturbedArithmetic` is Monte Carlo
arithmetic: it adds random errors the size of roundings, to measure how far they move the outputs.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from tpusim.ir import Op, Trait, Value, ops
from tpusim.ir.evaluator import evaluate_in_float64
from tpusim.numerics.casts import cast, flushed
from tpusim.numerics.formats import BF16, F16, F32, Format, HostArray
from tpusim.validator.accumulation import reduction_depth
from tpusim.validator.dot_bounds import MxuModel
from tpusim.validator.error_bounds import Arrays
from tpusim.validator.floats import (
    F32_ROUNDOFF,
    finite_part,
    float_info,
    floats_widened,
    half_ulp,
    is_split,
)
from tpusim.validator.tolerances import MARGIN

_F32_NOISE = 8 * F32_ROUNDOFF  # covers the ALU's functions, and any comparison that they could flip
_SUM_NOISE = 2 * F32_ROUNDOFF  # less, since a long chain of them would hide a dropped term
_FLOAT64_NOISE = 2.0**-40  # covers sums in another order


@dataclass(frozen=True)
class RoundedArithmetic:
    """Rounds the operands of dots as `mxu` does, if there is one, and the results in `formats`."""

    mxu: MxuModel | None
    formats: Collection[Format] = ()
    values: Collection[Value] = ()  # that are rounded whatever their format

    def __call__(self, op: Op, operands: Arrays) -> HostArray:
        result, fmt = evaluate_in_float64(op, self._operands(op, operands)), op.result.type.format
        return self._rounded(result, fmt) if self._rounds(op) else result

    def _rounds(self, op: Op) -> bool:
        is_chosen = op.result.type.format in self.formats or op.result in self.values
        return is_chosen and not op.has(Trait.DATA_MOVEMENT)

    def _operands(self, op: Op, operands: Arrays) -> Arrays:
        if not self.mxu or not isinstance(op, ops.Contraction):
            return operands
        formats = (value.type.format for value in op.operands[:2])
        return [*map(partial(self._mxu_operand, self.mxu), operands, formats), *operands[2:]]

    def _mxu_operand(self, mxu: MxuModel, x: HostArray, fmt: Format) -> HostArray:
        if not fmt.is_float:
            return x
        # FP8 is not the MXU's doing: a cast to it counts only if it is in `formats`.
        return mxu.round_operand(x) if is_split(fmt) else self._rounded(x, BF16)

    def _rounded(self, x: HostArray, fmt: Format) -> HostArray:
        return floats_widened(cast(x, fmt))


@dataclass(frozen=True)
class PerturbedArithmetic(RoundedArithmetic):
    """Also perturbs each inexact value by as much as rounding could.

    Samples come in antithetic pairs: an odd one has the opposite noise to the one before it.
    Without an `mxu`, nothing is flushed and long sums do not drift.
    """

    sample: int = 0
    perturbs_constants: bool = True  # in narrow formats, of which a reference may know more digits
    has_f32_noise: bool = True  # results get the noise of f32, or else only that of float64

    def __call__(self, op: Op, operands: Arrays) -> HostArray:
        fmt = op.result.type.format
        on_bits = isinstance(op, ops.Bitcast | ops.BitcastRows | ops.Alu)
        if op.has(Trait.DATA_MOVEMENT) or on_bits or not fmt.is_float:
            return evaluate_in_float64(op, operands)
        if _never_rounds(op):  # so that `x == x.max()` still holds somewhere
            return evaluate_in_float64(op, list(map(flushed, operands)) if self.mxu else operands)
        if isinstance(op, ops.Constant | ops.Preloaded):
            return self._perturbed_constant(evaluate_in_float64(op, operands), fmt)
        if self.mxu:
            operands = self._operands(op, list(map(flushed, operands)))
        result = evaluate_in_float64(op, operands)
        if not isinstance(op, ops.Convert):
            amount = _SUM_NOISE if op.scalar_function == "add" else _F32_NOISE
            result = self._perturbed(result, amount if self.has_f32_noise else _FLOAT64_NOISE)
        elif self.perturbs_constants and op.result.is_scalar and fmt is not F32:
            result = self._perturbed_scalar(result, fmt)
        if self.mxu:
            result = flushed(np.asarray(result + self._drift(self.mxu, op, operands, result)))
        return self._rounded(result, fmt) if self._rounds(op) else result

    def _mxu_operand(self, mxu: MxuModel, x: HostArray, fmt: Format) -> HostArray:
        x = self._perturbed(x, 2.0 ** (-8 * mxu.precision.terms)) if fmt in (F32, F16) else x
        return super()._mxu_operand(mxu, x, fmt)

    def _rounded(self, x: HostArray, fmt: Format) -> HostArray:
        """The noise comes after the rounding, which would undo much of it."""
        nearest, noise = super()._rounded(x, fmt), self._noise(x)
        return np.where(_is_inexact(x), nearest * (1 + noise * _roundoff(fmt)), nearest)

    def _drift(
        self, mxu: MxuModel, op: Op, operands: Arrays, result: HostArray
    ) -> HostArray | float:
        """The error that a long sum may build up. Similar terms all round the same way."""
        sign = (-1) ** self.sample
        if isinstance(op, ops.Add | ops.Subtract):
            return np.asarray(sign * F32_ROUNDOFF / 2 * finite_part(abs(result)))
        if isinstance(op, ops.Contraction):
            relative = mxu.relative_error(op.depth)
        elif depth := reduction_depth(op, operands):
            fmt = op.result.type.format
            relative = depth * (_roundoff(fmt) if fmt in self.formats else F32_ROUNDOFF)
        else:
            return 0.0
        magnitudes = [finite_part(abs(x)) if x.dtype.kind == "f" else x for x in operands]
        size = evaluate_in_float64(op, magnitudes)
        return np.asarray(self._noise(result + size) * finite_part(size) * (relative / MARGIN))

    def _perturbed_constant(self, x: HostArray, fmt: Format) -> HostArray:
        """A constant may have been rounded before it was traced, unless it has few digits."""
        if fmt is not F32 and not self.perturbs_constants:
            return x
        is_long = np.frexp(x)[0] * (256 if fmt is F32 else 8) % 1 != 0
        return np.where(is_long, x * (1 + self._noise(x) * _roundoff(fmt)), x)

    def _perturbed_scalar(self, x: HostArray, fmt: Format) -> HostArray:
        """JAX rounds a scalar before it is traced. That error is bounded, and needs no margin."""
        if x % 1 == 0 or np.frexp(x)[0] * 8 % 1 == 0 or floats_widened(cast(x, fmt)) != x:
            return x
        step = half_ulp(x, fmt) * (1.25 / MARGIN)
        return np.asarray(x + np.sign(self._noise(x)) * step)

    def _perturbed(self, x: HostArray, amount: float) -> HostArray:
        return np.where(_is_inexact(x), x * (1 + self._noise(x) * amount), x)

    def _noise(self, x: HostArray) -> HostArray:
        return np.asarray(noise_of(x, self.sample // 2) * (-1) ** self.sample)


def noise_of(x: HostArray, seed: int) -> HostArray:
    """From 0.5 to 1 in size, of either sign. Equal values get equal noise, as they round alike."""
    bits = np.array(x, np.float32, ndmin=1).view(np.uint32) + np.uint32(0x9E3779B9 * seed % 2**32)
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # the finaliser of MurmurHash3
        bits ^= bits >> 15
        bits *= np.uint32(factor)
    uniform = bits.view(np.int32).reshape(np.shape(x)) * 2.0**-32
    return np.asarray(uniform + np.copysign(0.5, uniform))


def _never_rounds(op: Op) -> bool:
    """Whether each result is one of the operands' elements, or that with another sign."""
    return op.scalar_function == "copy" or ops.UFUNCS.get(op.scalar_function, Op).has(Trait.EXACT)


def _is_inexact(x: HostArray) -> HostArray:
    """If f32 holds a value, the machine had the same one, and rounded it the same way."""
    return np.asarray(x.astype(np.float32) != x)


def _roundoff(fmt: Format) -> float:
    return _F32_NOISE if fmt is F32 else math.ldexp(float(float_info(fmt).eps), -1)
