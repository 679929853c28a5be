"""Rewrites arithmetic as what the units really do: ALU functions on words, and MXU passes."""

from collections.abc import Sequence

from tpusim.chips import Chip
from tpusim.compiler.vliw.mxu_passes import DotRewriter
from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.builder import constant, emit, inline, recording
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, E4M3B11, INT32, UINT32, Format, keeps_words
from tpusim.trace.promotion import as_value


def legalize(region: Region, chip: Chip, precision: str) -> Region:
    """Afterwards the only arithmetic ops are `Alu`, `Widen` and `MxuPass`."""
    dots = DotRewriter(region, chip, precision)

    def rewrite(op: Op) -> Sequence[Value] | None:
        return dots.rewrite(op, _on_words) if isinstance(op, ops.Dot) else _on_words(op)

    with recording([value.type for value in region.parameters]) as legal:
        inline(region, legal.parameters, rewrite, dots.values)
    return legal


def _on_words(op: Op) -> Sequence[Value] | None:
    if isinstance(op, ops.Convert):
        return [_convert(op.operands[0], op.format)]
    if isinstance(op, ops.Bitcast):
        return [_bitcast(op.operands[0], op.format)]
    if isinstance(op, ops.Select):
        return [_alu("select", INT32, op.operands[1].type.format, *op.operands)]
    if isinstance(op, ops.Reduce) and op.result.type.format is UINT32:
        function = alu.function_on(op.function.name, UINT32)
        return [emit(ops.Reduce(op.operands, function=function, axis=op.axis))]
    if not isinstance(op, ops.Ufunc):
        return None
    fmt = op.operands[0].type.format
    if op.has(Trait.COMPARISON):
        return [_alu(op.opcode, fmt, BOOL, *op.operands)]
    if fmt is BOOL and isinstance(op, ops.BitwiseOr):  # a clean True must drop the other's poison
        return [_alu("logical_or", BOOL, BOOL, *op.operands)]
    is_exact = fmt.is_float and op.has(Trait.EXACT) and fmt is not E4M3B11  # which has no -0
    if fmt is BOOL or is_exact:  # a narrow result needs no rounding
        return [_alu(op.opcode, fmt, fmt, *op.operands)]
    return [_convert(_alu(op.opcode, fmt, fmt.wide, *op.operands), fmt)]


def _alu(name: str, on: Format, result: Format, *operands: Value) -> Value:
    return emit(ops.Alu(operands, function=alu.function_on(name, on), format=result))


def _convert(value: Value, target: Format) -> Value:
    source = value.type.format
    if source is target:
        return value
    if keeps_words(source, target):
        return emit(ops.Widen((value,), format=target))
    if target is BOOL:
        zero = as_value(0, source.wide, value.type.shape)
        return _alu("not_equal", source, BOOL, value, zero)
    if source.is_float != target.is_float:
        name = "to_float" if target.is_float else "to_uint32" if target is UINT32 else "to_int"
        return _convert(_alu(name, source, target.wide, value), target)
    return _alu(f"to_{target.name}", INT32, target, value)


def _bitcast(value: Value, target: Format) -> Value:
    """A block's packed vregs are read in another format, while a scalar has only its word."""
    source = value.type.format
    if source.bits == 32:
        return emit(ops.Widen((value,), format=target))
    if not value.is_scalar:
        return emit(ops.BitcastRows((value,), format=target))
    bits = _alu("encode", INT32, INT32, value, constant(source.code))
    return _alu("decode", INT32, target, bits, constant(target.code))
