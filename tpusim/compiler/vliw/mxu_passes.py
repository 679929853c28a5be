"""Rewrites a dot as passes of the MXUs, in formats that they take."""

from functools import partial, reduce
from operator import add

import numpy as np

from tpusim.chips import Chip
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import Rewrite, emit, inline, recording
from tpusim.numerics.formats import BF16, F32, INT8
from tpusim.numerics.precision import PASSES
from tpusim.trace.tracer import Array


class DotRewriter:
    """For the dots of a region that is being traced again, with `values` as its map of values."""

    def __init__(self, region: Region, chip: Chip, precision: str) -> None:
        self.region, self.chip, self.precision = region, chip, precision
        self.values: dict[Value, Value] = {}

    def rewrite(self, dot: Op, then: Rewrite) -> tuple[Value, ...]:
        """Trace the passes, and rewrite each new op with `then`."""
        with recording(dot.operand_types, nested=True) as passes:
            a, b = map(Array, passes.parameters)
            passes.results = (as_passes(a, b, self.chip, self.precision).value,)
        return inline(passes, dot.operands, then)


def as_passes(a: Array, b: Array, chip: Chip, precision: str) -> Array:
    formats = [chip.operand_format(x.type.format) for x in _floats_if_mixed(a, b)]
    if formats[0] is not formats[1] and BF16 in formats:
        formats = [BF16, BF16]
    rate = min(map(chip.rows_per_cycle, formats))

    order = PASSES[precision]
    a_terms, b_terms = (_terms(x, 1 + max(i for i, _ in order)) for x in _floats_if_mixed(a, b))
    mxu_pass = partial(ops.MxuPass, formats=tuple(formats), rows_per_cycle=rate)
    dots = [
        Array(emit(mxu_pass((a_terms[i].value, b_terms[j].value), useful=i == j == 0)))
        for i, j in order
        if i < len(a_terms) and j < len(b_terms)
    ]
    if len(dots) == 1:
        return dots[0]
    # An infinite operand has NaN for its low terms, and only the leading dot can be trusted.
    return np.where(np.isfinite(dots[-1]), reduce(add, dots), dots[-1])  # type: ignore[return-value]


def _floats_if_mixed(a: Array, b: Array) -> list[Array]:
    mixed = a.type.format.is_float != b.type.format.is_float
    return [x.astype(BF16) if mixed and x.type.format is INT8 else x for x in (a, b)]


def _terms(x: Array, count: int) -> list[Array]:
    """An f32 operand as bf16 terms that add up to it, largest first."""
    if x.type.format is not F32:
        return [x]
    terms = [x.astype(BF16)]
    while len(terms) < count:
        x = x - terms[-1]
        terms.append(x.astype(BF16))
    return terms
