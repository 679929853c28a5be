"""Rewrites a dot as passes of the MXUs, in formats that they take.

An operand that is too wide for one pass is split: a float into bf16 terms, and an integer into
digits. Weights that the program transposes are taken from before that, and pushed transposed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from operator import add

import numpy as np

from tpusim.chips import Chip
from tpusim.chips.model import mxu_formats
from tpusim.chips.mxu_formats import IN_DIGITS
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import Rewrite, emit, inline, recording
from tpusim.memory.layout import LANES
from tpusim.numerics import alu
from tpusim.numerics.formats import BF16, F32, INT8, INT32, UINT8
from tpusim.numerics.precision import PASSES
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

_EXACT_SUM = 2**24  # the PEs add in f32, which holds every integer up to this


class DotRewriter:
    """For the dots of a region that is being traced again, with `values` as its map of values."""

    def __init__(self, region: Region, chip: Chip, precision: str) -> None:
        self.chip, self.precision = chip, precision
        self.producers = {result: op for op in region.walk() for result in op.results}
        self.values: dict[Value, Value] = {}

    def rewrite(self, dot: Op, then: Rewrite) -> tuple[Value, ...]:
        """Trace the passes, and rewrite each new op with `then`."""
        transpose, since = self._transpose_behind(self.producers[dot.result].operands[1])
        rows, weights = dot.operands
        if transpose:
            weights = self.values.get(transpose.operands[0], transpose.operands[0])
        with recording([rows.type, weights.type], nested=True) as region:
            a, b = region.parameters
            # Casts go last, so that only the matrix that is needed is cast.
            for op in sorted(since, key=lambda op: isinstance(op, ops.Convert)):
                b = emit(_before_a_transpose(op).on(b))
            passes = _Passes(self.chip, transposed=transpose is not None)
            region.results = (passes.dot(Array(a), Array(b), self.precision).value,)
        return inline(region, (rows, weights), then)

    def _transpose_behind(self, value: Value) -> tuple[Op | None, list[Op]]:
        """The swap of the last two axes that `value` comes from, if any, and the ops since."""
        since: list[Op] = []
        while op := self.producers.get(value):
            if isinstance(op, ops.Transpose) and op.axes == _swapped(tuple(range(len(op.axes)))):
                return op, since
            if not _keeps_matrices(op):
                break
            since, value = [op, *since], op.operands[0]
        return None, []


def _keeps_matrices(op: Op) -> bool:
    """Whether it could as well be done before a swap of its operand's last two axes."""
    if isinstance(op, ops.Reshape | ops.Broadcast):
        return op.operands[0].type.shape[-2:] == op.shape[-2:]
    if isinstance(op, ops.Transpose):
        return op.axes[-2:] == (len(op.axes) - 2, len(op.axes) - 1)
    return isinstance(op, ops.Convert | ops.Slice)


def _before_a_transpose(op: Op) -> Op:
    if isinstance(op, ops.Reshape | ops.Broadcast):
        return replace(op, shape=_swapped(op.shape))
    if isinstance(op, ops.Slice):
        return op.transposed(_swapped(tuple(range(len(op.shape)))))
    return op


def _swapped(items: tuple[int, ...]) -> tuple[int, ...]:
    return *items[:-2], *items[:-3:-1]


@dataclass(frozen=True)
class _Passes:
    chip: Chip
    transposed: bool  # whether the weights are given as [n, k]

    def dot(self, a: Array, b: Array, precision: str) -> Array:
        mxu_formats(self.chip).chosen(a.type.format, b.type.format)  # or refuse them
        if not (a.type.format.is_float or b.type.format.is_float):
            return reduce(add, self._integer_dots(a, b))
        order = PASSES[precision]
        a_terms, b_terms = (_terms(x, 1 + max(i for i, _ in order)) for x in (a, b))
        dots = [
            self._pass(a_terms[i], b_terms[j], useful=i == j == 0)
            for i, j in order
            if i < len(a_terms) and j < len(b_terms)
        ]
        if len(dots) == 1:
            return dots[0]
        # An infinite operand has NaN for its low terms, and only the leading dot can be trusted.
        return as_array(np.where(np.isfinite(dots[-1]), reduce(add, dots), dots[-1]))

    def _integer_dots(self, a: Array, b: Array) -> Iterator[Array]:
        """Parts of the product, each of them exact."""
        k = a.shape[1]
        for (x, i), (y, j) in product(self._digits(a), self._digits(b)):
            depth = _EXACT_SUM // (_magnitude(x) * _magnitude(y)) // LANES * LANES
            parts = [(x, y)]
            if depth < min(k, self.chip.mxu_size):
                spans = [slice(at, at + depth) for at in range(0, k, depth)]
                parts = [(x[:, at], y[:, at] if self.transposed else y[at]) for at in spans]
            dot = reduce(add, (self._pass(*part, useful=i == j == 0) for part in parts))
            yield dot << i + j if i + j else dot

    def _digits(self, x: Array) -> list[tuple[Array, int]]:
        """An integer as bytes, or as 7 bits at a time if only int8 will do; with their shifts."""
        fmt = x.type.format
        if fmt not in IN_DIGITS:
            return [(x, 0)]
        digit, bits = (INT8, 7) if self.chip.operand_format(fmt) is INT8 else (UINT8, 8)
        if fmt is digit:
            return [(x, 0)]
        *lows, top = range(0, fmt.bits, bits)
        word = x.astype(INT32)
        digits = [((word >> at if at else word) & (1 << bits) - 1).astype(digit) for at in lows]
        digits.append((word >> top).astype(INT8 if fmt.is_signed else digit))
        return list(zip(digits, (*lows, top), strict=True))

    def _pass(self, a: Array, b: Array, useful: bool) -> Array:
        formats = mxu_formats(self.chip).cheapest(a.type.format, b.type.format)
        if a.type.format.is_float != b.type.format.is_float:
            a, b = (
                x if x.type.format.is_float else x.astype(fmt)
                for x, fmt in zip((a, b), formats, strict=True)
            )
        weights = b.value
        if a.type.format.is_float and not b.type.format.is_float:
            to_float = alu.function("to_float")
            weights = emit(ops.WeightCast((weights,), function=to_float, format=BF16))
        if self.transposed:
            weights = emit(ops.WeightTranspose((weights,), axes=(1, 0)))
        op = ops.MxuPass(
            (a.value, weights),
            formats=formats,
            rows_per_cycle=self.chip.rows_per_cycle(*formats),
            useful=useful,
            weights_transposed=self.transposed,
        )
        return Array(emit(op))


def _terms(x: Array, count: int) -> list[Array]:
    """A float dot's operand as terms that bf16 holds and that add up to it, largest first."""
    fmt = x.type.format
    if fmt is BF16 or fmt.bits <= 8:
        return [x]
    x = x.astype(F32)
    terms = [x.astype(BF16)]
    while len(terms) < count:
        x = x - terms[-1]
        terms.append(x.astype(BF16))
    return terms


def _magnitude(x: Array) -> int:
    return int(max(-x.type.format.minimum, x.type.format.maximum))
