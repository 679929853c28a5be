"""Rewrites arithmetic as what the units really do: ALU functions on words, and MXU passes."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add

import numpy as np

from tpusim.chips import Chip
from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.builder import emit, inline, recording
from tpusim.numerics import alu
from tpusim.numerics.formats import BF16, BOOL, F32, HOLDS_EXACTLY, INT8, Format
from tpusim.numerics.precision import PASSES
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array


def legalize(region: Region, chip: Chip, precision: str) -> Region:
    """Afterwards the only arithmetic ops are `Alu`, `Widen` and `MxuPass`."""

    def rewrite(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.Dot):
            return _on_words(op)
        with recording([x.type for x in op.operands], nested=True) as passes:
            a, b = map(Array, passes.parameters)
            passes.results = (_dot(a, b, chip, precision).value,)
        return inline(passes, op.operands, _on_words)

    with recording([value.type for value in region.parameters]) as legal:
        inline(region, legal.parameters, rewrite)
    return legal


def _dot(a: Array, b: Array, chip: Chip, precision: str) -> Array:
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


def _on_words(op: Op) -> Sequence[Value] | None:
    if isinstance(op, ops.Convert):
        return [_convert(op.operands[0], op.format)]
    if isinstance(op, ops.Bitcast):
        (bits,), fmt = op.operands, op.format
        return [_alu("copy", fmt.is_float, fmt, bits)]  # which makes NaNs canonical
    if isinstance(op, ops.Select):
        return [_alu("select", False, op.operands[1].type.format, *op.operands)]
    if not isinstance(op, ops.Ufunc):
        return None
    fmt = op.operands[0].type.format
    if op.has(Trait.COMPARISON):
        return [_alu(op.opcode, fmt.is_float, BOOL, *op.operands)]
    if fmt is BOOL and isinstance(op, ops.BitwiseOr):  # a clean True must drop the other's poison
        return [_alu("logical_or", False, BOOL, *op.operands)]
    if fmt is BOOL or (fmt.is_float and op.has(Trait.EXACT)):  # a narrow result needs no rounding
        return [_alu(op.opcode, fmt.is_float, fmt, *op.operands)]
    return [_convert(_alu(op.opcode, fmt.is_float, fmt.wide, *op.operands), fmt)]


def _alu(name: str, on_floats: bool, result: Format, *operands: Value) -> Value:
    return emit(ops.Alu(operands, function=alu.function(name, on_floats), format=result))


def _convert(value: Value, target: Format) -> Value:
    source = value.type.format
    if source is target:
        return value
    if source.is_float == target.is_float and source in HOLDS_EXACTLY.get(target, ()):
        return emit(ops.Widen((value,), format=target))
    if target is BOOL:
        zero = as_value(0, source.wide, value.type.shape)
        return _alu("not_equal", source.is_float, BOOL, value, zero)
    if source.is_float != target.is_float:
        name = "to_float" if target.is_float else "to_int"
        return _convert(_alu(name, source.is_float, target.wide, value), target)
    return _alu(f"to_{target.name}", False, target, value)
