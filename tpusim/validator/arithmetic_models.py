"""Ways to compute an op in float64: exactly, on the MXU's operands, and with noise for rounding."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tpusim.ir import ops
from tpusim.ir.evaluator import evaluate_in_float64
from tpusim.ir.graph import Op, Value
from tpusim.ir.traits import Trait
from tpusim.numerics.casts import cast, flushed
from tpusim.numerics.formats import BF16, F32, Format
from tpusim.validator.accumulation import fold_depth
from tpusim.validator.dot_bounds import Mxu
from tpusim.validator.error_bounds import (
    F32_ROUNDOFF,
    Array,
    finite_part,
    float_info,
    floats_widened,
    half_step,
)
from tpusim.validator.tolerances import MARGIN

_F32_NOISE = 8 * F32_ROUNDOFF  # covers the ALU's functions, and tips any comparison that they could
_SUM_NOISE = 2 * F32_ROUNDOFF  # less, since a long chain of them would hide a dropped term
_FLOAT64_NOISE = 2.0**-40  # covers sums in another order


def exact(op: Op, operands: Sequence[Array]) -> Array:
    return evaluate_in_float64(op, operands)


@dataclass(frozen=True)
class Rounding:
    """Rounds the operands of products as `mxu` does, if there is one, and results in `formats`."""

    mxu: Mxu | None
    formats: Collection[Format] = ()
    values: Collection[Value] = ()  # that are rounded whatever their format

    def __call__(self, op: Op, operands: Sequence[Array]) -> Array:
        result, fmt = exact(op, self._taken(op, operands)), op.result.type.format
        return self._rounded(result, fmt) if self._rounds(op) else result

    def _rounds(self, op: Op) -> bool:
        is_chosen = op.result.type.format in self.formats or op.result in self.values
        return is_chosen and not op.has(Trait.DATA_MOVEMENT)

    def _taken(self, op: Op, operands: Sequence[Array]) -> Sequence[Array]:
        if not self.mxu or not isinstance(op, ops.Contraction):
            return operands
        formats = (value.type.format for value in op.operands)
        return [self._held(self.mxu, x, fmt) for x, fmt in zip(operands, formats, strict=True)]

    def _held(self, mxu: Mxu, x: Array, fmt: Format) -> Array:
        if not fmt.is_float:
            return x
        # FP8 is not the MXU's doing: a cast to it counts only if it is in `formats`.
        return mxu.held(x) if fmt is F32 else self._rounded(x, BF16)

    def _rounded(self, x: Array, fmt: Format) -> Array:
        return floats_widened(cast(x, fmt))


@dataclass(frozen=True)
class Noisy(Rounding):
    """The same, with each inexact value first moved by as much as rounding could move it.

    An odd `draw` moves them the opposite way to the draw before it. Without an `mxu`, nothing is
    taken to be the machine's: only the constants, and each result once, are in doubt.
    """

    draw: int = 0
    doubts_constants: bool = True  # narrow ones, of which a reference may know more digits
    doubts_results: bool = True  # as f32s, and not only as float64s

    def __call__(self, op: Op, operands: Sequence[Array]) -> Array:
        fmt = op.result.type.format
        if op.has(Trait.DATA_MOVEMENT) or isinstance(op, ops.Bitcast) or not fmt.is_float:
            return exact(op, operands)
        if _only_picks(op):  # so that `x == x.max()` still holds somewhere
            return exact(op, list(map(flushed, operands)) if self.mxu else operands)
        if isinstance(op, ops.Constant | ops.Literal):
            return self._doubted(exact(op, operands), fmt)
        if self.mxu:
            operands = self._taken(op, list(map(flushed, operands)))
        result = exact(op, operands)
        if not isinstance(op, ops.Convert):
            amount = _SUM_NOISE if op.scalar_function == "add" else _F32_NOISE
            result = self._shaken(result, amount if self.doubts_results else _FLOAT64_NOISE)
        elif self.doubts_constants and op.result.is_scalar and fmt is not F32:
            result = self._unrounded(result, fmt)
        if self.mxu:
            result = flushed(np.asarray(result + self._drift(self.mxu, op, operands, result)))
        return self._rounded(result, fmt) if self._rounds(op) else result

    def _held(self, mxu: Mxu, x: Array, fmt: Format) -> Array:
        x = self._shaken(x, 2.0 ** (-8 * mxu.precision.terms)) if fmt is F32 else x
        return super()._held(mxu, x, fmt)

    def _rounded(self, x: Array, fmt: Format) -> Array:
        """The noise comes after the rounding, which would undo much of it."""
        nearest, noise = super()._rounded(x, fmt), self._noise(x)
        return np.where(_is_inexact(x), nearest * (1 + noise * _roundoff(fmt)), nearest)

    def _drift(self, mxu: Mxu, op: Op, operands: Sequence[Array], result: Array) -> Array | float:
        """What a long sum may gather. Its roundings all go one way if its terms are alike."""
        sign = (-1) ** self.draw
        if isinstance(op, ops.Add | ops.Subtract):
            return np.asarray(sign * F32_ROUNDOFF / 2 * finite_part(abs(result)))
        if isinstance(op, ops.Contraction):
            relative = mxu.relative_error(op.depth)
        elif depth := fold_depth(op, operands):
            fmt = op.result.type.format
            relative = depth * (_roundoff(fmt) if fmt in self.formats else F32_ROUNDOFF)
        else:
            return 0.0
        size = exact(op, [finite_part(abs(x)) if x.dtype.kind == "f" else x for x in operands])
        return np.asarray(self._noise(result + size) * finite_part(size) * (relative / MARGIN))

    def _doubted(self, x: Array, fmt: Format) -> Array:
        """A constant may have been rounded before it was traced, unless it has few digits."""
        if fmt is not F32 and not self.doubts_constants:
            return x
        is_long = np.frexp(x)[0] * (256 if fmt is F32 else 8) % 1 != 0
        return np.where(is_long, x * (1 + self._noise(x) * _roundoff(fmt)), x)

    def _unrounded(self, x: Array, fmt: Format) -> Array:
        """JAX rounds a number before it is traced. That error is bounded, and needs no margin."""
        if x % 1 == 0 or np.frexp(x)[0] * 8 % 1 == 0 or floats_widened(cast(x, fmt)) != x:
            return x
        return np.asarray(x + np.sign(self._noise(x)) * half_step(x, fmt) * (1.25 / MARGIN))

    def _shaken(self, x: Array, amount: float) -> Array:
        return np.where(_is_inexact(x), x * (1 + self._noise(x) * amount), x)

    def _noise(self, x: Array) -> Array:
        return np.asarray(noise_of(x, self.draw // 2) * (-1) ** self.draw)


def noise_of(x: Array, seed: int) -> Array:
    """From 0.5 to 1 in size, of either sign. Equal values get equal noise, as they round alike."""
    bits = np.array(x, np.float32, ndmin=1).view(np.uint32) + np.uint32(0x9E3779B9 * seed % 2**32)
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # the finaliser of MurmurHash3
        bits ^= bits >> 15
        bits *= np.uint32(factor)
    uniform = bits.view(np.int32).reshape(np.shape(x)) * 2.0**-32
    return np.asarray(uniform + np.copysign(0.5, uniform))


def _only_picks(op: Op) -> bool:
    """Whether each result is one of the operands' elements, or that with another sign."""
    return op.scalar_function in ("maximum", "minimum", "negative", "absolute", "copy")


def _is_inexact(x: Array) -> Array:
    """If f32 holds a value, the machine had the same one, and rounded it the same way."""
    return np.asarray(x.astype(np.float32) != x)


def _roundoff(fmt: Format) -> float:
    return _F32_NOISE if fmt is F32 else math.ldexp(float(float_info(fmt).eps), -1)
