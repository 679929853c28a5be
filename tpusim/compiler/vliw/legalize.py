"""Rewrites arithmetic as what the units really do: ALU functions on words, and MXU passes."""

from collections.abc import Sequence

from tpusim.chips import Chip
from tpusim.compiler.vliw.mxu_passes import as_passes
from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.builder import emit, inline, recording
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, HOLDS_EXACTLY, Format
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array


def legalize(region: Region, chip: Chip, precision: str) -> Region:
    """Afterwards the only arithmetic ops are `Alu`, `Widen` and `MxuPass`."""

    def rewrite(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ops.Dot):
            return _on_words(op)
        with recording([x.type for x in op.operands], nested=True) as passes:
            a, b = map(Array, passes.parameters)
            passes.results = (as_passes(a, b, chip, precision).value,)
        return inline(passes, op.operands, _on_words)

    with recording([value.type for value in region.parameters]) as legal:
        inline(region, legal.parameters, rewrite)
    return legal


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
